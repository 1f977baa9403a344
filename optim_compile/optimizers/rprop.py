"""Resilient backpropagation (Riedmiller and Braun, 1993), without weight backtracking."""

import torch
from typing_extensions import Unpack

from optim_compile.rules.options import OptionKeywords
from optim_compile.rules.rule import Buffer, Counter, Elements, Hypers, Rule, State

from .base import Number, Params, RuleOptimizer, arguments, require_non_negative


def rprop(param: Elements, grad: Elements, state: State, h: Hypers) -> None:
    shrink, grow = h.etas
    smallest, largest = h.step_sizes
    state.step += 1
    agreement = grad * state.prev
    held, flipped = agreement > 0, agreement < 0
    factor = agreement.fill_(1).masked_fill_(held, grow).masked_fill_(flipped, shrink)
    state.step_size.mul_(factor).clamp_min_(smallest).clamp_max_(largest)
    state.prev.copy_(grad).masked_fill_(flipped, 0)
    param.addcmul_(factor.copy_(state.prev).sign_(), state.step_size, value=-1)


class Rprop(RuleOptimizer, torch.optim.Rprop):
    """Takes the arguments of `torch.optim.Rprop`. `fused=True` runs the generated kernel."""

    rule = Rule(
        rprop,
        scalars=("lr",),
        pairs=("etas", "step_sizes"),
        state=(
            Counter("step"),
            Buffer("prev", in_8_bits="signed"),
            Buffer("step_size", lambda group, defaults: group["lr"], in_8_bits="unsigned"),
        ),
    )

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[OptionKeywords],
    ) -> None:
        defaults = arguments(locals())
        require_non_negative(defaults, "lr")
        if not 0 < etas[0] < 1 < etas[1]:
            raise ValueError(f"Invalid eta values: {etas[0]}, {etas[1]}")
        super().__init__(params, defaults, **options)
