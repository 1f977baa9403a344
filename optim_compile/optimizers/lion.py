"""Lion: the sign of an interpolated momentum (Chen et al., 2023)."""

from typing_extensions import Unpack

from optim_compile.rules.options import OptionKeywords
from optim_compile.rules.rule import Buffer, Elements, Hypers, Rule, State

from .base import Betas, Number, Params, RuleOptimizer, arguments, require_betas, require_non_negative


def lion(param: Elements, grad: Elements, state: State, h: Hypers) -> None:
    beta1, beta2 = h.betas
    if h.has_weight_decay:
        param.mul_(1 - h.lr * h.weight_decay)
    param.sub_(state.exp_avg.lerp(grad, 1 - beta1).sign_(), alpha=h.lr)
    state.exp_avg.lerp_(grad, 1 - beta2)


class Lion(RuleOptimizer):
    """Weight decay is decoupled. `fused=True` runs the generated kernel."""

    rule = Rule(
        lion,
        scalars=("lr", "weight_decay"),
        pairs=("betas",),
        terms=("weight_decay",),
        state=(Buffer("exp_avg", in_8_bits="signed"),),
    )

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-4,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 0,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[OptionKeywords],
    ) -> None:
        defaults = arguments(locals())
        require_non_negative(defaults, "lr", "weight_decay")
        require_betas(betas)
        super().__init__(params, defaults, **options)
