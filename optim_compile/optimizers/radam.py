"""RAdam: Adam with its variance rectified (Liu et al., 2020)."""

import torch
from typing_extensions import Unpack

from optim_compile.rules.ops import at_least, where
from optim_compile.rules.options import OptionKeywords
from optim_compile.rules.rule import Buffer, Counter, Elements, Hypers, Rule, State

from .base import Betas, Number, Params, RuleOptimizer, arguments, require_betas, require_non_negative
from .terms import apply_weight_decay, average_square_


def radam(param: Elements, grad: Elements, state: State, h: Hypers) -> None:
    beta1, beta2 = h.betas
    state.step += 1
    grad = apply_weight_decay(grad, param, h)
    state.exp_avg.lerp_(grad, 1 - beta1)
    average_square_(state.exp_avg_sq, grad, beta2)

    correction2 = 1 - beta2**state.step
    rho_limit = 2 / (1 - beta2) - 1
    rho = rho_limit - 2 * state.step * beta2**state.step / correction2
    is_tractable = rho > 5
    # Until then the rectifier is unused; the floors only keep it real.
    rho, rho_limit = at_least(rho, 5.0), at_least(rho_limit, 5.0)
    rectifier = ((rho - 4) * (rho - 2) * rho_limit / ((rho_limit - 4) * (rho_limit - 2) * rho)) ** 0.5

    step_size = h.lr / (1 - beta1**state.step) * where(is_tractable, rectifier * correction2**0.5, 1.0)
    direction = state.exp_avg_sq.sqrt().add_(h.eps).reciprocal_().mul_(state.exp_avg)
    if is_tractable is not True:  # if the host knows that it is, no copy is needed
        direction = where(is_tractable, direction, state.exp_avg)
    param.add_(direction, alpha=-step_size)


class RAdam(RuleOptimizer, torch.optim.RAdam):
    """Takes the arguments of `torch.optim.RAdam`. `fused=True` runs the generated kernel."""

    rule = Rule(
        radam,
        scalars=("lr", "eps", "weight_decay"),
        pairs=("betas",),
        flags=("decoupled_weight_decay",),
        terms=("weight_decay",),
        state=(Counter("step"), Buffer("exp_avg"), Buffer("exp_avg_sq", square_of="exp_avg")),
    )

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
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
        require_non_negative(defaults, "lr", "eps", "weight_decay")
        require_betas(betas)
        super().__init__(params, defaults, **options)
