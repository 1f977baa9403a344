"""`step` for every optimizer that has a rule: ours, and stock ones that `compile` has changed."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from .adapters import core
from .graph.declarations import is_whole_function
from .graph.traced import update_in_graph
from .managed import Closure, ManagedStep, loss_of, step_outside_graph
from .rule import Counter, Rule
from .runtime.engine import Options
from .runtime.handle import Runtime
from .work import Work


def _in_graph(self: "RuleStep", closure: Closure | None = None) -> Any:
    loss = loss_of(closure)
    update_in_graph(self)
    self._opt_called = True
    return loss


_in_graph_with_hooks = Optimizer.profile_hook_step(_in_graph)


def step(self: "RuleStep", *args: Any, **kwargs: Any) -> Any:
    """Takes one optimization step, and returns what `closure` returns if one is given."""
    if not torch.compiler.is_dynamo_compiling():
        return self._step_untraced(args, kwargs, self._compile_options is not None)
    if self.defaults.get("differentiable"):
        return step_outside_graph(self, args, kwargs, False)
    if not args and not kwargs and is_whole_function():
        return torch.ops.optim_compile.step(self._runtime.handle)
    if self._runs_hooks and core.has_step_hooks(self):
        return _in_graph_with_hooks(self, *args, **kwargs)
    return _in_graph(self, *args, **kwargs)


class RuleStep(ManagedStep):
    rule: ClassVar[Rule]
    _runtime: Runtime

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._runs_hooks = cls._keeps_step_of(RuleStep)
        if cls._runs_hooks:
            cls._adopt_step(step, _in_graph)

    def _make_runtime(self) -> Runtime:
        return Runtime(self, self.rule, self._compile_options or Options())

    def _run_step(self, compiled: bool, /, closure: Closure | None = None) -> Any:
        loss, runtime = loss_of(closure), self._runtime
        engine = runtime.engine if self._uses_kernels(compiled) else runtime.eager
        engine.step(Work.of(self, runtime.unstarted))
        return loss

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({key: value for key, value in state.items() if key != "_runtime"})
        self._runtime.unstarted.clear()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with self.register_load_state_dict_pre_hook(_shield_counters):
            super().load_state_dict(state_dict)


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
