"""`step` for every optimizer that has a rule: ours, and stock ones that `compile` has changed."""

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_compile.adapters import core
from optim_compile.rules.new_state import convert_buffer, late_state
from optim_compile.rules.options import StepOptions
from optim_compile.rules.rule import Buffer, Counter, Rule
from optim_compile.step.blank_averages import states_of
from optim_compile.step.kernel_path import Options
from optim_compile.step.rule_stepper import RuleRuntime

from .checkpoints import saved_parameters
from .graph.declarations import is_whole_function
from .graph.traced import update_in_graph
from .optimizer import Closure, ManagedStep, loss_of, step_outside_graph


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
    _runtime: RuleRuntime

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._runs_hooks = cls._keeps_step_of(RuleStep)
        if cls._runs_hooks:
            cls._adopt_step(step, _in_graph)

    def _make_runtime(self) -> RuleRuntime:
        rule = self.rule.for_new_optimizer()
        return RuleRuntime(self, rule, self._compile_options or Options(), self._step_options)

    def _run_step(self, compiled: bool, /, closure: Closure | None = None) -> Any:
        loss, runtime = loss_of(closure), self._runtime
        runtime.step(runtime.work(self), self._uses_kernels(compiled))
        return loss

    @classmethod
    def _refuse(cls, options: StepOptions) -> None:
        """A rule takes them all."""

    def _configure(self, options: StepOptions, before: StepOptions) -> None:
        self._runtime.configure(options)
        if options.state_dtype != before.state_dtype:
            self._conform_state()

    def _conform_state(self) -> None:
        buffers = [item for item in self._runtime.rule.state if isinstance(item, Buffer)]
        for param, state in states_of(self):
            for item in buffers if state else ():
                if isinstance(state.get(item.key), Tensor):
                    state[item.key] = convert_buffer(item, state, param.dtype)

    def _take_buffers(self, param: Tensor, state: dict[str, Any]) -> dict[str, Tensor]:
        buffers = {
            item.key: convert_buffer(item, state, param.dtype)
            for item in self._runtime.rule.state
            if isinstance(item, Buffer)
            and isinstance(state.get(item.key), Tensor)
            and item.has_own_dtype(param)
        }
        for key in buffers:
            del state[key]
        return buffers

    def _reserve_state(self) -> None:
        super()._reserve_state()
        members = ((group, param) for group in self.param_groups for param in group["params"])
        for position, (group, param) in enumerate(members):
            if param.requires_grad and (state := self.state.get(param)):
                state.update(late_state(self._runtime.rule, group, param, position, state))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._runtime.unstarted.clear()

    def state_dict(self) -> dict[str, Any]:
        with self.register_state_dict_post_hook(_counters_as_integers, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        with self.register_load_state_dict_pre_hook(_shield_counters):
            super().load_state_dict(state_dict)


def with_integer_counters(rule: Rule, state: dict[str, Any]) -> dict[str, Any]:
    keys = (item.key for item in rule.state if isinstance(item, Counter) and item.saved_as_int)
    integers = {key: int(state[key]) for key in keys if key in state}
    return state | integers if integers else state


def _counters_as_integers(optimizer: Any, state_dict: dict[str, Any]) -> None:
    states = state_dict["state"]
    for number, _ in saved_parameters(optimizer, state_dict):
        states[number] = with_integer_counters(optimizer.rule, states[number])


def _shield_counters(optimizer: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Torch would round counters to a half-precision parameter's dtype. As numbers they pass whole."""
    keys = {item.key for item in optimizer.rule.state if isinstance(item, Counter)} - {"step"}
    states = dict(state_dict["state"])
    for number, param in saved_parameters(optimizer, state_dict):
        if param.dtype in (torch.float16, torch.bfloat16):
            items = states[number].items()
            states[number] = {k: float(v) if k in keys and isinstance(v, Tensor) else v for k, v in items}
    return {**state_dict, "state": states}
