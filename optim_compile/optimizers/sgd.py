"""Stochastic gradient descent, with the momentum of Polyak (1964) or Sutskever et al. (2013)."""

import torch
from typing_extensions import Unpack

from optim_compile.rules.ops import where
from optim_compile.rules.options import OptionKeywords
from optim_compile.rules.rule import Buffer, Elements, Hypers, Rule, State

from .base import Number, Params, RuleOptimizer, arguments, require_non_negative
from .terms import with_l2


def sgd(param: Elements, grad: Elements, state: State, h: Hypers) -> None:
    grad = with_l2(grad, param, h)
    if h.has_momentum:
        velocity = state.momentum_buffer.mul_(h.momentum)
        velocity.add_(grad, alpha=where(state.is_new, 1.0, 1 - h.dampening))  # the first enters undamped
        grad = grad.add(velocity, alpha=h.momentum) if h.nesterov else velocity
    param.add_(grad, alpha=-h.lr)


class SGD(RuleOptimizer, torch.optim.SGD):
    """Takes the arguments of `torch.optim.SGD`. `fused=True` runs the generated kernel."""

    rule = Rule(
        sgd,
        scalars=("lr", "momentum", "dampening", "weight_decay"),
        flags=("nesterov",),
        terms=("momentum", "weight_decay"),
        state=(Buffer("momentum_buffer", when="has_momentum", in_8_bits="signed"),),
        sparse="whole",
    )

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: Number = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[OptionKeywords],
    ) -> None:
        defaults = arguments(locals())
        require_non_negative(defaults, "lr", "momentum", "weight_decay")
        if nesterov and (momentum == 0 or dampening != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        super().__init__(params, defaults, **options)
