"""NAdam: Adam with Nesterov momentum and a momentum schedule (Dozat, 2016)."""

import torch
from typing_extensions import Unpack

from optim_compile.rules.options import OptionKeywords
from optim_compile.rules.rule import Buffer, Counter, Elements, Hypers, Rule, State

from .base import Betas, Number, Params, RuleOptimizer, arguments, require_betas, require_non_negative
from .terms import apply_weight_decay, average_square_


def nadam(param: Elements, grad: Elements, state: State, h: Hypers) -> None:
    beta1, beta2 = h.betas
    state.step += 1
    mu, next_mu = (beta1 * (1 - 0.5 * 0.96 ** (t * h.momentum_decay)) for t in (state.step, state.step + 1))
    state.mu_product *= mu
    grad = apply_weight_decay(grad, param, h)
    state.exp_avg.lerp_(grad, 1 - beta1)
    average_square_(state.exp_avg_sq, grad, beta2)
    denominator = state.exp_avg_sq.sqrt().mul_((1 - beta2**state.step) ** -0.5).add_(h.eps)
    param.addcdiv_(grad, denominator, value=-h.lr * (1 - mu) / (1 - state.mu_product))
    param.addcdiv_(state.exp_avg, denominator, value=-h.lr * next_mu / (1 - state.mu_product * next_mu))


class NAdam(RuleOptimizer, torch.optim.NAdam):
    """Takes the arguments of `torch.optim.NAdam`. `fused=True` runs the generated kernel."""

    rule = Rule(
        nadam,
        scalars=("lr", "eps", "weight_decay", "momentum_decay"),
        pairs=("betas",),
        flags=("decoupled_weight_decay",),
        terms=("weight_decay",),
        state=(
            Counter("step"),
            Counter("mu_product", 1.0),
            Buffer("exp_avg"),
            Buffer("exp_avg_sq", square_of="exp_avg"),
        ),
    )

    def __init__(
        self,
        params: Params,
        lr: Number = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[OptionKeywords],
    ) -> None:
        defaults = arguments(locals())
        require_non_negative(defaults, "lr", "eps", "weight_decay", "momentum_decay")
        require_betas(betas)
        super().__init__(params, defaults, **options)
