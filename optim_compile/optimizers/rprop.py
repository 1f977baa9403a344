"""Resilient backpropagation (Riedmiller and Braun, 1993), without weight backtracking."""

from ..rule import Buffer, Counter, Elements, Hypers, Rule, State, where
from .base import Number, Params, RuleOptimizer, arguments, require_non_negative


def rprop(param: Elements, grad: Elements, state: State, h: Hypers) -> None:
    shrink, grow = h.etas
    smallest, largest = h.step_sizes
    state.step += 1
    agreement = grad * state.prev
    flipped = agreement < 0
    step_size = state.step_size
    step_size.copy_(where(flipped, step_size * shrink, where(agreement > 0, step_size * grow, step_size)))
    step_size.clamp_min_(smallest).clamp_max_(largest)
    state.prev.copy_(where(flipped, 0.0, grad))
    param.addcmul_(state.prev.sign(), step_size, value=-1)


class Rprop(RuleOptimizer):
    """Takes the arguments of `torch.optim.Rprop`. `fused=True` runs the generated kernel."""

    rule = Rule(
        rprop,
        scalars=("lr",),
        pairs=("etas", "step_sizes"),
        state=(Counter("step"), Buffer("prev"), Buffer("step_size", lambda group, defaults: group["lr"])),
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
    ) -> None:
        defaults = arguments(locals())
        require_non_negative(defaults, "lr")
        if not 0 < etas[0] < 1 < etas[1]:
            raise ValueError(f"Invalid eta values: {etas[0]}, {etas[1]}")
        super().__init__(params, defaults)
