"""Lamb (You et al., 2020): Adam's update, scaled for each tensor by its weight's norm over its own."""

from typing import Any

from optim_compile.rules.ops import at_least, at_most, squared_norm, where
from optim_compile.rules.rule import Buffer, Elements, Hypers, Rule, State

from .base import Betas, Number, Params, RuleOptimizer, arguments, require_betas, require_non_negative
from .terms import add_scaled_, average_square_


def lamb(param: Elements, grad: Elements, state: State, h: Hypers) -> None:
    (beta1, beta2), step = h.betas, h.step + 1
    if h.grad_averaging:
        state.exp_avg.lerp_(grad, 1 - beta1)
    else:
        state.exp_avg.mul_(beta1).add_(grad)
    first, second = (1 - beta1**step, 1 - beta2**step) if h.bias_correction else (1.0, 1.0)
    root = average_square_(state.exp_avg_sq, grad, beta2).sqrt()
    update = state.exp_avg / root.mul_(first * second**-0.5).add_(first * h.eps)
    if h.caution:  # Liang et al., 2024
        agrees = (update * grad > 0).to(grad.dtype)
        update.mul_(agrees.div_(at_least(agrees.mean(), 1e-3)))
    if h.has_weight_decay and h.decoupled_decay:
        rate = h.lr**2 / h.max_lr_snapshot if h.corrected_weight_decay else h.lr
        param.mul_(1 - rate * h.weight_decay)
    elif h.has_weight_decay:
        update.add_(param, alpha=h.weight_decay)
    if not (h.has_weight_decay or h.always_adapt):
        param.add_(update, alpha=-h.lr)
        return
    param_square, update_square = squared_norm(param), squared_norm(update)
    is_defined = (param_square > 0) & (update_square > 0)
    if not h.always_adapt and (decays := h.weight_decay != 0) is not True:  # not known on the host
        is_defined = is_defined & decays
    trust = where(is_defined, param_square**0.5 / where(is_defined, update_square, 1.0) ** 0.5, 1.0)
    add_scaled_(param, update, (at_most(trust, 1.0) if h.trust_clip else trust) * -h.lr)


class Lamb(RuleOptimizer):
    """Takes the arguments of `timm.optim.Lamb`. `fused=True` runs the generated kernel."""

    rule = Rule(
        lamb,
        scalars=("lr", "eps", "weight_decay", "max_lr_snapshot"),
        pairs=("betas",),
        flags=(
            *("bias_correction", "grad_averaging", "trust_clip", "always_adapt", "caution"),
            *("decoupled_decay", "corrected_weight_decay"),
        ),
        terms=("weight_decay",),
        state=(Buffer("exp_avg"), Buffer("exp_avg_sq", square_of="exp_avg")),
        clock="step",
        clip_epsilon=0.0,
        takes_complex=False,
    )

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        bias_correction: bool = True,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        grad_averaging: bool = True,
        max_grad_norm: float | None = 1.0,
        trust_clip: bool = False,
        always_adapt: bool = False,
        caution: bool = False,
        decoupled_decay: bool = False,
        corrected_weight_decay: bool = False,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        fused: bool | None = None,
        **options: Any,
    ) -> None:
        defaults = arguments(locals())
        require_non_negative(defaults, "lr", "eps", "weight_decay")
        require_betas(betas)
        if corrected_weight_decay and not lr > 0:
            raise ValueError(f"corrected_weight_decay divides by the initial lr, so that cannot be {lr}")
        options["max_grad_norm"] = defaults.pop("max_grad_norm")
        super().__init__(params, defaults | {"max_lr_snapshot": float(lr)}, **options)

    def _complete_group(self, group: dict[str, Any], replaced: dict[str, Any]) -> None:
        super()._complete_group(group, replaced)
        group.setdefault("max_lr_snapshot", self.defaults["max_lr_snapshot"])
