"""Steps an optimizer without a rule, with the options as ordinary torch ops around its traced step."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from optim_compile.adapters import core
from optim_compile.rules.options import NO_OPTIONS, StepOptions
from optim_compile.runtime.checks import refuse_freed
from optim_compile.step import capture
from optim_compile.step.averages import averaged, averages_in, parameters_of
from optim_compile.step.method_code import is_stub
from optim_compile.step.stepper import Closure, CompileSettings, Stepper
from optim_compile.step.unfused import Admission, has_gradients

from .closures import Args, Keywords, Run, closure_in, run_with_closure
from .host_values import HostValues
from .tracer import Tracer


class TracedStepper(Stepper):
    def __init__(self, optimizer: Optimizer, settings: CompileSettings, step: Callable[..., Any]) -> None:
        super().__init__(optimizer, settings)
        self.written_step = core.without_hooks(step)
        self.tracer = Tracer(self.name, self.written_step, settings)
        # A class that never ran `Optimizer.__init__`, as some wrappers do not, has no hooks to run.
        self.runs_hooks = self.written_step is not step

    def step(self, optimizer: Optimizer, is_compiled: bool, /, *args: Any, **kwargs: Any) -> Any:
        run = self._run_under_capture if core.is_capturing() else self.run
        self.follow_groups(optimizer)
        has_options = self.options is not NO_OPTIONS or self.followed
        if not (has_options or self.shows_average or self.team.may_have_ranks()):
            return run(optimizer, is_compiled, args, kwargs)
        return self.run_with_options(optimizer, partial(run, optimizer, is_compiled), args, kwargs)

    def _run_under_capture(
        self, optimizer: Optimizer, is_compiled: bool, args: Args, kwargs: Keywords
    ) -> Any:
        """Only running such a step shows what it changes on the host."""
        has_closure = closure_in(args, kwargs) is not None
        capture.check_options(optimizer, NO_OPTIONS, False, self.backend, has_closure)
        if not capture.steps_on_card(optimizer, has_closure):
            return self.run(optimizer, is_compiled, args, kwargs)
        before = HostValues(optimizer)
        try:
            result = self.run(optimizer, is_compiled, args, kwargs)
            if change := before.first_change():
                raise capture.refusal(optimizer, *change)
        except BaseException:
            before.restore()
            raise
        return result

    def run(self, optimizer: Optimizer, is_compiled: bool, args: Args, kwargs: Keywords) -> Any:
        """Takes the step alone, without the options."""
        if is_compiled:
            return self.tracer.step(optimizer, args, kwargs)
        return self.written_step(optimizer, *args, **kwargs)

    def run_with_options(self, optimizer: Optimizer, run: Run, args: Args, kwargs: Keywords) -> Any:
        if self.is_stepping:  # The step has called itself, and the options are around the outermost call.
            return run(args, kwargs)
        self.refuse_step_on_average()
        step, closure = partial(run_with_closure, run, args, kwargs), closure_in(args, kwargs)
        self.check_capture(optimizer, closure is not None)
        check_storage = partial(self.check_storage, optimizer, closure is None)
        self.is_stepping = True
        try:
            with Admission(self, optimizer, None, check_storage) as admission:
                if closure is not None and self.options.needs_norm:
                    check_storage()
                    closure = self._clipping(closure, admission)
                elif not admission.admits_gradients():
                    return None
                had_gradients = self.options.needs_norm and has_gradients(optimizer)
                result = averaged(self, optimizer, step, closure, watches_weights=True)
        finally:
            self.is_stepping = False
        is_missed = self.options.needs_norm and not admission.has_seen_gradients
        if is_missed and (has_gradients(optimizer) or (had_gradients and not admission.has_looked)):
            raise ValueError(
                f"{self.name} has stepped on gradients that `max_grad_norm` and `skip_nonfinite` could not "
                "see. Compute them before `step()`, or in a closure that the step calls."
            )
        return result

    def check_capture(self, optimizer: Optimizer, has_closure: bool) -> None:
        if self.spans_parameters and core.is_capturing():
            capture.check_options(optimizer, self.options, self.takes_averages, self.backend, has_closure)

    def check_storage(self, optimizer: Optimizer, reads_gradients: bool) -> None:
        """The options read tensors before any launch has checked them."""
        if self.spans_parameters:
            params, averages = parameters_of(optimizer), averages_in(optimizer)
            params = [param for param in params if param.grad is not None or not reads_gradients]
            grads = [param.grad for param in params if reads_gradients]
            refuse_freed(self.name, [*params, *grads, *map(averages.get, params)])

    def _clipping(self, closure: Closure, admission: Admission) -> Closure:
        if self.options.skip_nonfinite:
            raise ValueError(
                f"{self.name} has no rule, so a step with a closure cannot be skipped half-way. "
                "Call the closure first, or leave out `skip_nonfinite`."
            )

        def evaluate_and_clip(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            admission.admits_gradients()
            return loss

        return evaluate_and_clip

    def check_options(self, optimizer: Optimizer, options: StepOptions) -> None:
        self.check_storage_options(optimizer, options)
        if options.spans_parameters and is_stub(self.written_step):
            raise ValueError(
                f"{self.name} does not update its weights in `step`, which is what clipping, skipping "
                "and averaging apply to"
            )
        for name in options.readings:
            if not isinstance(getattr(optimizer, name, None), Tensor | None):
                raise ValueError(
                    f"{self.name} has a `{name}` of its own, which clipping or skipping would replace"
                )

    def check_storage_options(self, optimizer: Optimizer, options: StepOptions) -> None:
        super().check_options(optimizer, options)

    @property
    def eager_reason(self) -> str | None:
        return self.tracer.reason
