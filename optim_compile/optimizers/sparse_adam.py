"""Adam on the entries that a sparse gradient names. The moments of the others do not decay."""

import torch
from typing_extensions import Unpack

from optim_compile.rules.options import OptionKeywords
from optim_compile.rules.rule import Buffer, Counter, Elements, Hypers, Rule, State

from .base import Betas, Number, Params, RuleOptimizer, arguments, require_betas, require_one_element
from .terms import average_square_


def sparse_adam(param: Elements, grad: Elements, state: State, h: Hypers) -> None:
    beta1, beta2 = h.betas
    state.step += 1
    state.exp_avg.lerp_(grad, 1 - beta1)
    denominator = average_square_(state.exp_avg_sq, grad, beta2).sqrt().add_(h.eps)
    step_size = h.lr * (1 - beta2**state.step) ** 0.5 / (1 - beta1**state.step)
    param.addcdiv_(state.exp_avg, denominator, value=-step_size)


class SparseAdam(RuleOptimizer, torch.optim.SparseAdam):
    """Takes the arguments of `torch.optim.SparseAdam`. `fused=True` runs the generated kernel."""

    rule = Rule(
        sparse_adam,
        scalars=("lr", "eps"),
        pairs=("betas",),
        state=(
            Counter("step", dtype=torch.float64, saved_as_int=True),
            Buffer("exp_avg"),
            Buffer("exp_avg_sq", square_of="exp_avg"),
        ),
        sparse="only",
        takes_complex=False,
    )

    # Unscaling in the kernel would write to a gradient's duplicates once for each.
    _step_supports_amp_scaling = False

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        fused: bool | None = None,
        **options: Unpack[OptionKeywords],
    ) -> None:
        defaults = arguments(locals())
        require_one_element("lr", lr)
        for label, value in (("learning rate", lr), ("epsilon value", eps)):
            if not value > 0:
                raise ValueError(f"Invalid {label}: {value}")
        require_betas(betas)
        super().__init__(params, defaults, **options)
        places = {
            (g, p): param
            for g, group in enumerate(self.param_groups)
            for p, param in enumerate(group["params"])
        }
        if found := [list(place) for place, param in places.items() if param.is_sparse]:
            raise ValueError(f"Sparse params at indices {found}: SparseAdam requires dense parameter tensors")
        if found := [list(place) for place, param in places.items() if param.is_complex()]:
            raise ValueError(
                f"Complex params at indices {found}: SparseAdam does not support complex parameters"
            )
