"""Steps an optimizer without a rule, with the options as ordinary torch ops around its traced step."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.optim import Optimizer

from optim_compile.adapters import core
from optim_compile.rules.options import EMA
from optim_compile.runtime.checks import refuse_freed_in
from optim_compile.step import unfused
from optim_compile.step.stepper import Closure, CompileSettings, Stepper


class TracedStepper(Stepper):
    def __init__(self, optimizer: Optimizer, settings: CompileSettings, step: Callable[..., Any]) -> None:
        from .tracer import Tracer  # It imports most of Dynamo.

        super().__init__(optimizer, settings)
        self.written_step = core.without_hooks(step)
        self.tracer = Tracer(self.name, self.written_step, settings)
        # A class that never ran `Optimizer.__init__`, as some wrappers do not, has no hooks to run.
        self.runs_hooks = self.written_step is not step

    def step(self, optimizer: Optimizer, is_compiled: bool, /, *args: Any, **kwargs: Any) -> Any:
        self.refuse_step_on_average()
        closure = args[0] if args else kwargs.get("closure")
        check_storage = None
        if self.options.spans_parameters:  # These read tensors before any launch has checked them.
            check_storage = partial(refuse_freed_in, optimizer, gradients=closure is None, only_key=EMA)
        with unfused.Admission(self, optimizer, None, check_storage) as admission:
            if callable(closure) and self.options.needs_norm:
                clipping = self._clipping(closure, admission)
                args, kwargs = (
                    ((clipping, *args[1:]), kwargs) if args else (args, kwargs | {"closure": clipping})
                )
            elif not admission.admits_gradients():
                return None
            if is_compiled:
                return unfused.averaged(self, optimizer, partial(self.tracer.step, optimizer, args, kwargs))
            return unfused.averaged(self, optimizer, partial(self.written_step, optimizer, *args, **kwargs))

    def _clipping(self, closure: Closure, admission: unfused.Admission) -> Closure:
        if self.options.skip_nonfinite:
            raise ValueError(
                f"{self.name} has no rule, so a step with a closure cannot be skipped half-way. "
                "Call the closure first, or leave out `skip_nonfinite`."
            )

        def evaluate_and_clip() -> Any:
            loss = closure()
            admission.admits_gradients()
            return loss

        return evaluate_and_clip

    @property
    def eager_reason(self) -> str | None:
        return self.tracer.reason
