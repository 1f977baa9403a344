"""Adadelta (Zeiler, 2012)."""

import torch
from typing_extensions import Unpack

from optim_compile.rules.options import OptionKeywords
from optim_compile.rules.rule import Buffer, Counter, Elements, Hypers, Rule, State

from .base import Number, Params, RuleOptimizer, arguments, require_non_negative
from .terms import average_square_, with_l2


def adadelta(param: Elements, grad: Elements, state: State, h: Hypers) -> None:
    state.step += 1
    grad = with_l2(grad, param, h)
    average_square_(state.square_avg, grad, h.rho)
    delta = state.acc_delta.add(h.eps).sqrt_().div_(state.square_avg.add(h.eps).sqrt_()).mul_(grad)
    average_square_(state.acc_delta, delta, h.rho)
    param.add_(delta, alpha=-h.lr)


class Adadelta(RuleOptimizer, torch.optim.Adadelta):
    """Takes the arguments of `torch.optim.Adadelta`. `fused=True` runs the generated kernel."""

    rule = Rule(
        adadelta,
        scalars=("lr", "rho", "eps", "weight_decay"),
        terms=("weight_decay",),
        state=(
            Counter("step"),
            Buffer("square_avg", in_8_bits="unsigned"),
            Buffer("acc_delta", in_8_bits="unsigned"),
        ),
    )

    def __init__(
        self,
        params: Params,
        lr: Number = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[OptionKeywords],
    ) -> None:
        defaults = arguments(locals())
        require_non_negative(defaults, "lr", "eps", "weight_decay")
        if not 0 <= rho <= 1:
            raise ValueError(f"Invalid rho value: {rho}")
        super().__init__(params, defaults, **options)
