"""RMSprop (Tieleman and Hinton, 2012) and its centered form (Graves, 2013)."""

import torch
from typing_extensions import Unpack

from optim_compile.rules.options import OptionKeywords
from optim_compile.rules.rule import Buffer, Counter, Elements, Hypers, Rule, State

from .base import Number, Params, RuleOptimizer, arguments, require_non_negative
from .terms import average_square_, with_l2


def rmsprop(param: Elements, grad: Elements, state: State, h: Hypers) -> None:
    state.step += 1
    grad = with_l2(grad, param, h)
    average_square_(state.square_avg, grad, h.alpha)
    if h.centered:
        mean = state.grad_avg.lerp_(grad, 1 - h.alpha)
        deviation = state.square_avg.addcmul(mean, mean, value=-1).sqrt_()
    else:
        deviation = state.square_avg.sqrt()
    deviation.add_(h.eps)
    if h.has_momentum:
        param.add_(state.momentum_buffer.mul_(h.momentum).addcdiv_(grad, deviation), alpha=-h.lr)
    else:
        param.addcdiv_(grad, deviation, value=-h.lr)


class RMSprop(RuleOptimizer, torch.optim.RMSprop):
    """Takes the arguments of `torch.optim.RMSprop`. `fused=True` runs the generated kernel."""

    rule = Rule(
        rmsprop,
        scalars=("lr", "alpha", "eps", "weight_decay", "momentum"),
        flags=("centered",),
        terms=("weight_decay", "momentum"),
        state=(
            Counter("step"),
            # Rounded to 8 bits, the square of the mean could exceed the mean of the square.
            Buffer("square_avg", square_of="grad_avg", wide_if="centered"),
            Buffer("momentum_buffer", when="has_momentum", in_8_bits="signed"),
            Buffer("grad_avg", when="centered", in_8_bits=False),
        ),
    )

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        fused: bool | None = None,
        **options: Unpack[OptionKeywords],
    ) -> None:
        defaults = arguments(locals())
        require_non_negative(defaults, "lr", "eps", "momentum", "weight_decay", "alpha")
        super().__init__(params, defaults, **options)
