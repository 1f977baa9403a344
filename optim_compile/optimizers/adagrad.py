"""Adagrad (Duchi et al., 2011)."""

import torch
from typing_extensions import Unpack

from optim_compile.rules.new_state import initial_state
from optim_compile.rules.options import OptionKeywords
from optim_compile.rules.rule import Buffer, Counter, Elements, Hypers, Rule, State
from optim_compile.step.blank_averages import states_of

from .base import Number, Params, RuleOptimizer, arguments, require_non_negative
from .terms import with_l2


def adagrad(param: Elements, grad: Elements, state: State, h: Hypers) -> None:
    state.step += 1
    grad = with_l2(grad, param, h)
    state.sum.addcmul_(grad, grad)
    step_size = h.lr / (1 + (state.step - 1) * h.lr_decay)
    param.addcdiv_(grad, state.sum.sqrt().add_(h.eps), value=-step_size)


class Adagrad(RuleOptimizer, torch.optim.Adagrad):
    """Takes the arguments of `torch.optim.Adagrad`. `fused=True` runs the generated kernel."""

    rule = Rule(
        adagrad,
        scalars=("lr", "lr_decay", "weight_decay", "eps"),
        terms=("weight_decay",),
        state=(
            Counter("step"),
            Buffer("sum", lambda group, defaults: defaults["initial_accumulator_value"], in_8_bits=False),
        ),
        sparse="entries",
    )

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[OptionKeywords],
    ) -> None:
        defaults = arguments(locals())
        require_non_negative(defaults, "lr", "lr_decay", "weight_decay", "initial_accumulator_value", "eps")
        super().__init__(params, defaults, **options)
        # As in torch, the state exists from the start, so that it can be shared before any step.
        for group in self.param_groups:
            for param in group["params"]:
                if not torch.nn.parameter.is_lazy(param):
                    self.state[param] = initial_state(self.rule, group, self.defaults, param)
        self._stepper.conform_state(self)
        self._stepper.reserve_state(self)

    def share_memory(self) -> None:
        for _, state in states_of(self):
            if state:
                state["sum"].share_memory_()
