"""Adam (Kingma and Ba, 2015), AMSGrad (Reddi et al., 2018) and AdamW (Loshchilov and Hutter, 2019)."""

from typing import Any

import numpy
import torch
from torch import Tensor
from typing_extensions import Unpack

from optim_compile.rules.options import OptionKeywords
from optim_compile.rules.rule import Buffer, Counter, Elements, Hypers, Rule, State

from .base import Betas, Number, Params, RuleOptimizer, arguments, require_betas, require_non_negative
from .terms import apply_weight_decay, average_square_


def adam(param: Elements, grad: Elements, state: State, h: Hypers) -> None:
    beta1, beta2 = h.betas
    state.step += 1
    grad = apply_weight_decay(grad, param, h)
    state.exp_avg.lerp_(grad, 1 - beta1)
    second_moment = average_square_(state.exp_avg_sq, grad, beta2)
    if h.amsgrad:
        second_moment = state.max_exp_avg_sq.clamp_min_(second_moment)
    denominator = second_moment.sqrt().mul_((1 - beta2**state.step) ** -0.5).add_(h.eps)
    param.addcdiv_(state.exp_avg, denominator, value=-h.lr / (1 - beta1**state.step))


class Adam(RuleOptimizer, torch.optim.Adam):
    """Takes the arguments of `torch.optim.Adam`. `fused=True` runs the generated kernel."""

    rule = Rule(
        adam,
        scalars=("lr", "eps", "weight_decay"),
        pairs=("betas",),
        flags=("amsgrad", "decoupled_weight_decay"),
        terms=("weight_decay",),
        state=(
            Counter("step"),
            Buffer("exp_avg"),
            Buffer("exp_avg_sq", square_of="exp_avg"),
            Buffer("max_exp_avg_sq", when="amsgrad", in_8_bits="unsigned"),
        ),
    )

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Unpack[OptionKeywords],
    ) -> None:
        defaults = arguments(locals())
        require_non_negative(defaults, "lr", "eps", "weight_decay")
        require_betas(betas)
        if not any(
            all(isinstance(beta, kind) for beta in betas) for kind in ((float, numpy.floating), Tensor)
        ):
            raise ValueError("betas must be either both floats or both Tensors")
        super().__init__(params, defaults | {"betas": tuple(betas)}, **options)


class AdamW(Adam, torch.optim.AdamW):
    """Takes the arguments of `torch.optim.AdamW`. `fused=True` runs the generated kernel."""

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[OptionKeywords],
    ) -> None:
        super().__init__(params, **arguments(locals()), decoupled_weight_decay=True, **options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True  # whatever wrote the checkpoint
