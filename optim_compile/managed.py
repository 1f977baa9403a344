"""What every optimizer whose `step` is ours has in common: its runtime, its hooks and its copies."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch.optim import Optimizer

from .adapters import core
from .graph.declarations import is_whole_function
from .runtime.engine import Options

Closure = Callable[[], Any]


def loss_of(closure: Closure | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def _with_hooks(compiled: bool) -> Callable[..., Any]:
    """Hooks see the arguments of `step`, so `compiled` cannot be one."""
    return Optimizer.profile_hook_step(lambda self, *a, **k: self._run_step(compiled, *a, **k))


_RUN_WITH_HOOKS = {compiled: _with_hooks(compiled) for compiled in (False, True)}


def opaque_step(self: "ManagedStep", *args: Any, **kwargs: Any) -> Any:
    """Takes one optimization step, and returns what `closure` returns if one is given."""
    if not torch.compiler.is_dynamo_compiling():
        return self._step_untraced(args, kwargs, self._compile_options is not None)
    if not args and not kwargs and is_whole_function():
        return torch.ops.optim_compile.step(self._runtime.handle)
    return step_outside_graph(self, args, kwargs, True)


class ManagedStep(Optimizer):
    # Set on the classes that `compile` makes.
    _compile_options: ClassVar[Options | None] = None
    # False if another `step` calls ours: torch runs the hooks around that one.
    _runs_hooks: ClassVar[bool]
    _runtime: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        self = super().__new__(cls)
        self._attach_runtime()
        return self

    @classmethod
    def _adopt_step(cls, step: Callable[..., Any], written: Callable[..., Any]) -> None:
        """Gives the class its own copy of `step`, which presents itself as `written`."""
        own = core.copy_of_step(step, cls)
        own.__doc__, own.__signature__ = written.__doc__ or step.__doc__, inspect.signature(written)
        cls.step = own  # type: ignore[method-assign]

    @classmethod
    def _keeps_step_of(cls, mixin: type) -> bool:
        is_first = mixin in cls.__bases__ and "step" not in vars(cls)
        return is_first or core.is_step_code(getattr(cls.step, "__code__", None))

    def _make_runtime(self) -> Any:
        raise NotImplementedError

    def _run_step(self, compiled: bool, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _uses_kernels(self, compiled: bool) -> bool:
        is_asked = compiled or any(group.get("fused") for group in self.param_groups)
        return is_asked and not self.defaults.get("differentiable")

    def _attach_runtime(self) -> None:
        from .adapters import dynamo

        dynamo.trace_as_plain_object(type(self))
        vars(self)["_runtime"] = self._make_runtime()

    def _step_untraced(self, args: tuple[Any, ...], kwargs: dict[str, Any], compiled: bool) -> Any:
        attributes = vars(self)
        attributes["_opt_called"] = True  # schedulers look for it
        try:
            # Torch's wrapper costs more than a small model's whole update, so it runs only when it has work.
            if self._runs_hooks and (core.has_step_hooks(self) or core.profiler_is_on()):
                return _RUN_WITH_HOOKS[compiled](self, *args, **kwargs)
            return self._run_step(compiled, *args, **kwargs)
        except BaseException:
            # GradScaler would leave these behind, and square the scale at the next step.
            if "found_inf" in attributes:
                del attributes["found_inf"]
                attributes.pop("grad_scale", None)
            raise


step_outside_graph = core.never_traced(ManagedStep._step_untraced)
