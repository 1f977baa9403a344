"""`step` for every optimizer that has a rule: ours, and stock ones that `compile` has changed."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from .adapters import core
from .graph.declarations import is_whole_function
from .graph.traced import update_in_graph
from .rule import Counter, Rule
from .runtime.engine import Options
from .runtime.handle import Runtime
from .work import Work

Closure = Callable[[], Any]


def _loss_of(closure: Closure | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def _on_chosen_path(self: "RuleStep", closure: Closure | None = None) -> Any:
    for group in self.param_groups:
        if group.get("fused") and not self.defaults.get("differentiable"):
            return _in_kernel(self, closure)
    loss = _loss_of(closure)
    self._runtime.eager.step(Work.of(self, self._runtime.unstarted))
    return loss


def _in_kernel(self: "RuleStep", closure: Closure | None = None) -> Any:
    loss = _loss_of(closure)
    self._runtime.engine.step(Work.of(self, self._runtime.unstarted))
    return loss


def _in_graph(self: "RuleStep", closure: Closure | None = None) -> Any:
    loss = _loss_of(closure)
    update_in_graph(self)
    self._opt_called = True
    return loss


_on_chosen_path_with_hooks = Optimizer.profile_hook_step(_on_chosen_path)
_in_kernel_with_hooks = Optimizer.profile_hook_step(_in_kernel)
_in_graph_with_hooks = Optimizer.profile_hook_step(_in_graph)


def step(self: "RuleStep", *args: Any, **kwargs: Any) -> Any:
    """Takes one optimization step, and returns what `closure` returns if one is given."""
    if not torch.compiler.is_dynamo_compiling():
        return self._step_untraced(args, kwargs, self._compile_options is not None)
    if self.defaults.get("differentiable"):
        return _step_outside_graph(self, args, kwargs, False)
    if not args and not kwargs and is_whole_function():
        return torch.ops.optim_compile.step(self._runtime.handle)
    if self._runs_hooks and core.has_step_hooks(self):
        return _in_graph_with_hooks(self, *args, **kwargs)
    return _in_graph(self, *args, **kwargs)


class RuleStep(Optimizer):
    rule: ClassVar[Rule]
    # Set on the classes that `compile` makes.
    _compile_options: ClassVar[Options | None] = None
    # False in a subclass with its own `step`: torch runs the hooks around that one.
    _runs_hooks: ClassVar[bool]
    _runtime: Runtime

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        is_first_with_rule = RuleStep in cls.__bases__ and "step" not in vars(cls)
        cls._runs_hooks = is_first_with_rule or core.is_step_code(getattr(cls.step, "__code__", None))
        if cls._runs_hooks:
            own = core.copy_of_step(step, cls)
            own.__signature__ = inspect.signature(_in_kernel)
            cls.step = own  # type: ignore[method-assign]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        self = super().__new__(cls)
        self._attach_runtime()
        return self

    def _attach_runtime(self) -> None:
        from .adapters import dynamo

        dynamo.trace_as_plain_object(type(self))
        self._runtime = Runtime(self, self.rule, self._compile_options or Options())

    def _step_untraced(self, args: tuple[Any, ...], kwargs: dict[str, Any], compiled: bool) -> Any:
        self._opt_called = True  # schedulers look for it
        # Torch's wrapper costs more than a small model's whole update, so it runs only when it has work.
        hooked = self._runs_hooks and (core.has_step_hooks(self) or core.profiler_is_on())
        if compiled and not self.defaults.get("differentiable"):
            run = _in_kernel_with_hooks if hooked else _in_kernel
        else:
            run = _on_chosen_path_with_hooks if hooked else _on_chosen_path
        try:
            return run(self, *args, **kwargs)
        except BaseException:
            # GradScaler would leave these behind, and square the scale at the next step.
            if "found_inf" in vars(self):
                del self.found_inf  # type: ignore[attr-defined]
                vars(self).pop("grad_scale", None)
            raise

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in state.items() if key != "_runtime"})
        self._runtime.unstarted.clear()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with self.register_load_state_dict_pre_hook(_shield_counters):
            super().load_state_dict(state_dict)


_step_outside_graph = core.never_traced(RuleStep._step_untraced)


def _shield_counters(optimizer: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Torch would round counters to a half-precision parameter's dtype. As numbers they pass whole."""
    keys = {item.key for item in optimizer.rule.state if isinstance(item, Counter)} - {"step"}
    states = dict(state_dict["state"])
    for saved, group in zip(state_dict["param_groups"], optimizer.param_groups):
        for number, param in zip(saved["params"], group["params"]):
            if number in states and param.dtype in (torch.float16, torch.bfloat16):
                items = states[number].items()
                states[number] = {k: float(v) if k in keys and isinstance(v, Tensor) else v for k, v in items}
    return {**state_dict, "state": states}
