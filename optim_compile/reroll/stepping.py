"""`step` for an optimizer without a rule that `compile` has changed."""

from typing import TYPE_CHECKING, Any, ClassVar

from ..adapters import core
from ..managed import ManagedStep, opaque_step
from ..runtime.engine import Options

if TYPE_CHECKING:
    from .engine import TracingEngine


class TracedStep(ManagedStep):
    _uncompiled: ClassVar[Any]
    _compile_options: ClassVar[Options]
    _runtime: "TracingEngine"

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_uncompiled" in vars(cls):
            cls._adopt_step(opaque_step, cls._uncompiled.step)

    def _make_runtime(self) -> "TracingEngine":
        from .engine import TracingEngine

        return TracingEngine(self, core.without_hooks(self._uncompiled.step), self._compile_options)

    @property
    def _runs_hooks(self) -> bool:  # type: ignore[override]
        """A class that never ran `Optimizer.__init__`, as some wrappers do not, has no hooks to run."""
        return core.without_hooks(self._uncompiled.step) is not self._uncompiled.step

    def _run_step(self, compiled: bool, /, *args: Any, **kwargs: Any) -> Any:
        return self._runtime.step(self, args, kwargs)
