"""Averaged stochastic gradient descent (Polyak and Juditsky, 1992)."""

import torch
from typing_extensions import Unpack

from optim_compile.rules.ops import at_least, where
from optim_compile.rules.options import OptionKeywords
from optim_compile.rules.rule import Buffer, Counter, Elements, Hypers, Rule, State

from .base import Number, Params, RuleOptimizer, arguments, require_non_negative
from .terms import with_l2


def asgd(param: Elements, grad: Elements, state: State, h: Hypers) -> None:
    state.step += 1
    grad = with_l2(grad, param, h)
    param.mul_(1 - h.lambd * state.eta).add_(grad, alpha=-state.eta)
    is_averaging = state.mu != 1
    if is_averaging is False:  # known on the host, so the average need not be read
        state.ax.copy_(param)
    elif is_averaging is True:
        state.ax.lerp_(param, state.mu)
    else:
        state.ax.copy_(where(is_averaging, state.ax.lerp(param, state.mu), param))
    state.eta = h.lr / (1 + h.lambd * h.lr * state.step) ** h.alpha
    state.mu = 1 / at_least(state.step - h.t0, 1.0)


class ASGD(RuleOptimizer, torch.optim.ASGD):
    """Takes the arguments of `torch.optim.ASGD`. `fused=True` runs the generated kernel."""

    rule = Rule(
        asgd,
        scalars=("lr", "lambd", "alpha", "t0", "weight_decay"),
        terms=("weight_decay",),
        state=(
            Counter("step", on_device=True),
            Counter("eta", lambda group, defaults: group["lr"], on_device=True),
            Counter("mu", 1.0, on_device=True),
            Buffer("ax", in_8_bits=False),
        ),
    )

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        *,
        fused: bool | None = None,
        **options: Unpack[OptionKeywords],
    ) -> None:
        defaults = arguments(locals())
        require_non_negative(defaults, "lr", "weight_decay")
        super().__init__(params, defaults, **options)
