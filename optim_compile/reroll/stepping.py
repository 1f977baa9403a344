"""`step` for an optimizer without a rule that `compile` has changed."""

import inspect
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch.optim import Optimizer

from ..adapters import core
from ..graph.declarations import is_whole_function
from ..runtime.engine import Options

if TYPE_CHECKING:
    from .engine import TracingEngine


def _traced(self: "TracedStep", *args: Any, **kwargs: Any) -> Any:
    return self._runtime.step(self, args, kwargs)


_traced_with_hooks = Optimizer.profile_hook_step(_traced)


def step(self: "TracedStep", *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling() and not args and not kwargs and is_whole_function():
        return torch.ops.optim_compile.step(self._runtime.handle)
    return _step_outside_graph(self, args, kwargs, True)


class TracedStep(Optimizer):
    _uncompiled: ClassVar[Any]
    _compile_options: ClassVar[Options]
    _runtime: "TracingEngine"

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_uncompiled" in vars(cls):
            own = core.copy_of_step(step, cls)
            own.__doc__, own.__signature__ = (
                cls._uncompiled.step.__doc__,
                inspect.signature(cls._uncompiled.step),
            )
            cls.step = own  # type: ignore[method-assign]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        self = super().__new__(cls)
        self._attach_runtime()
        return self

    def _attach_runtime(self) -> None:
        from ..adapters import dynamo
        from .engine import TracingEngine

        dynamo.trace_as_plain_object(type(self))
        written = core.without_hooks(self._uncompiled.step)
        vars(self)["_runtime"] = TracingEngine(self, written, self._compile_options)

    def _step_untraced(self, args: tuple[Any, ...], kwargs: dict[str, Any], compiled: bool) -> Any:
        vars(self)["_opt_called"] = True  # schedulers look for it
        # A class that never ran `Optimizer.__init__`, as some wrappers do not, has no hooks to run.
        can_have_hooks = core.without_hooks(self._uncompiled.step) is not self._uncompiled.step
        hooked = can_have_hooks and (core.has_step_hooks(self) or core.profiler_is_on())
        return (_traced_with_hooks if hooked else _traced)(self, *args, **kwargs)


_step_outside_graph = core.never_traced(TracedStep._step_untraced)
