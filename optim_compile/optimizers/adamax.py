"""Adamax: Adam under the infinity norm (Kingma and Ba, 2015)."""

import torch
from typing_extensions import Unpack

from optim_compile.rules.options import OptionKeywords
from optim_compile.rules.rule import Buffer, Counter, Elements, Hypers, Rule, State

from .base import Betas, Number, Params, RuleOptimizer, arguments, require_betas, require_non_negative
from .terms import with_l2


def adamax(param: Elements, grad: Elements, state: State, h: Hypers) -> None:
    beta1, beta2 = h.betas
    state.step += 1
    grad = with_l2(grad, param, h)
    state.exp_avg.lerp_(grad, 1 - beta1)
    state.exp_inf.mul_(beta2).clamp_min_(grad.abs().add_(h.eps))
    param.addcdiv_(state.exp_avg, state.exp_inf, value=-h.lr / (1 - beta1**state.step))


class Adamax(RuleOptimizer, torch.optim.Adamax):
    """Takes the arguments of `torch.optim.Adamax`. `fused=True` runs the generated kernel."""

    rule = Rule(
        adamax,
        scalars=("lr", "eps", "weight_decay"),
        pairs=("betas",),
        terms=("weight_decay",),
        state=(
            Counter("step"),
            Buffer("exp_avg", in_8_bits="signed"),
            Buffer("exp_inf", in_8_bits="unsigned"),
        ),
    )

    def __init__(
        self,
        params: Params,
        lr: Number = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        fused: bool | None = None,
        **options: Unpack[OptionKeywords],
    ) -> None:
        defaults = arguments(locals())
        require_non_negative(defaults, "lr", "eps", "weight_decay")
        require_betas(betas)
        super().__init__(params, defaults, **options)
