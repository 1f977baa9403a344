"""Adafactor (Shazeer and Stern, 2018): a matrix keeps second moments for its rows and columns only."""

import torch
from typing_extensions import Unpack

from optim_compile.rules.ops import at_least, at_most, mean_square, where
from optim_compile.rules.options import OptionKeywords
from optim_compile.rules.rule import Buffer, Counter, Elements, Hypers, Rule, State

from .base import Number, Params, RuleOptimizer, arguments, require_one_element
from .terms import add_scaled_


def adafactor(param: Elements, grad: Elements, state: State, h: Hypers) -> None:
    limits, (eps1, eps2) = torch.finfo(state.param_dtype), h.eps
    eps1 = where(eps1 != eps1, limits.eps, eps1)
    state.step += 1
    weight = state.step**h.beta2_decay
    step_size = at_least(mean_square(param) ** 0.5, eps2) * at_most(h.lr, state.step**-0.5)
    if h.has_weight_decay:
        param.mul_(1 - h.lr * h.weight_decay)
    if h.is_matrix:
        rows = state.row_var.lerp_(mean_square(grad, -1), weight)
        columns = state.col_var.lerp_(mean_square(grad, -2), weight)
        # The roots are taken before the product, so no element needs one.
        scale = (rows / rows.mean(-2, keepdim=True).clamp_min(eps1)).rsqrt_() * columns.rsqrt()
    else:
        scale = state.variance.lerp_(grad * grad, weight).rsqrt()
    update = scale.clamp_max_(at_most(1 / at_least(eps1, 1e-300), limits.max)).mul_(grad)
    add_scaled_(param, update, -step_size / at_least(mean_square(update) ** 0.5 / h.d, 1.0))


class Adafactor(RuleOptimizer, torch.optim.Adafactor):
    """Takes the arguments of `torch.optim.Adafactor`. `fused=True` runs the generated kernel."""

    rule = Rule(
        adafactor,
        scalars=("lr", "beta2_decay", "d", "weight_decay"),
        pairs=("eps",),
        optional=("eps",),
        terms=("weight_decay",),
        state=(
            Counter("step"),
            Buffer("row_var", when="is_matrix", per="row"),
            Buffer("col_var", when="is_matrix", per="column"),
            Buffer("variance", when="is_vector", in_8_bits="unsigned"),
        ),
        takes_complex=False,
    )

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        fused: bool | None = None,
        **options: Unpack[OptionKeywords],
    ) -> None:
        defaults = arguments(locals())
        require_one_element("lr", lr)
        for label, value, bound, is_valid in (
            ("Learning rate", lr, ">= 0", lr >= 0),
            ("beta2_decay", beta2_decay, "<= 0", beta2_decay <= 0),
            ("epsilon1", eps[0], ">= 0", eps[0] is None or eps[0] >= 0),
            ("epsilon2", eps[1], ">= 0", eps[1] >= 0),
            ("Clipping threshold d", d, ">= 1", d >= 1),
            ("weight_decay", weight_decay, ">= 0", weight_decay >= 0),
        ):
            if not is_valid:
                raise ValueError(f"{label} should be {bound} but is: {value}")
        super().__init__(params, defaults, **options)
