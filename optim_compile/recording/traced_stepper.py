"""`step` for an optimizer without a rule that `compile` has changed."""

from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from optim_compile.adapters import core
from optim_compile.frontend.ema import refuse_step_on_average
from optim_compile.frontend.optimizer import Closure, ManagedStep, opaque_step
from optim_compile.rules.options import EMA
from optim_compile.runtime.addresses import refuse_freed_in
from optim_compile.step import preflight, unfused
from optim_compile.step.kernel_path import Options

if TYPE_CHECKING:
    from .tracer import TracingEngine


class TracedStep(ManagedStep):
    _uncompiled: ClassVar[Any]
    _compile_options: ClassVar[Options]
    _runtime: "TracingEngine"

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_uncompiled" in vars(cls):
            cls._adopt_step(opaque_step, cls._uncompiled.step)

    def _make_runtime(self) -> "TracingEngine":
        from .tracer import TracingEngine

        return TracingEngine(self, core.without_hooks(self._uncompiled.step), self._compile_options)

    @property
    def _runs_hooks(self) -> bool:  # type: ignore[override]
        """A class that never ran `Optimizer.__init__`, as some wrappers do not, has no hooks to run."""
        return core.without_hooks(self._uncompiled.step) is not self._uncompiled.step

    def _run_step(self, compiled: bool, /, *args: Any, **kwargs: Any) -> Any:
        refuse_step_on_average(self)
        closure = args[0] if args else kwargs.get("closure")
        check_storage = None
        if self._step_options.spans_parameters:  # These read tensors before any launch has checked them.
            check_storage = partial(refuse_freed_in, self, gradients=closure is None, only_key=EMA)
        with unfused.Admission(self, self._check_step, check_storage) as admission:
            if callable(closure) and self._step_options.needs_norm:
                clipping = self._clipping(closure, admission)
                args, kwargs = (
                    ((clipping, *args[1:]), kwargs) if args else (args, kwargs | {"closure": clipping})
                )
            elif not admission.admits_gradients():
                return None
            return self._update(compiled, args, kwargs)

    def _check_step(self, is_first: bool) -> None:
        if is_first:
            preflight.require_kernels(self, self._compile_options)

    def _update(self, compiled: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not compiled:
            return unfused.averaged(
                self, lambda: core.without_hooks(self._uncompiled.step)(self, *args, **kwargs)
            )
        return unfused.averaged(self, lambda: self._runtime.step(self, args, kwargs))

    def _clipping(self, closure: Closure, admission: unfused.Admission) -> Closure:
        if self._step_options.skip_nonfinite:
            raise ValueError(
                f"{type(self).__name__} has no rule, so a step with a closure cannot be skipped half-way. "
                "Call the closure first, or leave out `skip_nonfinite`."
            )

        def evaluate_and_clip() -> Any:
            loss = closure()
            admission.admits_gradients()
            return loss

        return evaluate_and_clip
