"""Each option of a cell twice: as our keywords, and as a user of torch would write it by hand."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from optim_compile.rules.transforms import start_average

from ..harness.trial import Step, params_of

MAX_NORM, DECAY = 1.0, 0.999
_KEYWORDS: dict[str, dict[str, Any]] = {
    "clip": {"max_grad_norm": MAX_NORM},
    "skip": {"skip_nonfinite": True},
    "ema": {"ema_decay": DECAY},
    "bf16-state": {"state_dtype": torch.bfloat16},
    "int8-state": {"state_dtype": torch.int8},
    "master": {"master_weights": True},
    "stochastic": {"stochastic_rounding": True},
}


def keywords_of(options: Collection[str]) -> dict[str, Any]:
    return {name: value for option in options for name, value in _KEYWORDS[option].items()}


def master_copies(params: Sequence[Any]) -> list[Tensor]:
    """Float32 parameters with gradients of their own."""
    copies: list[Tensor] = [Parameter(param.detach().float()) for param in params]
    for copy in copies:
        copy.grad = torch.zeros_like(copy)
    return copies


def through_copies(step: Step, params: Sequence[Any], copies: Sequence[Any]) -> Step:
    """Widens the gradients, steps the copies, and rounds those into the parameters."""
    grads: list[Any] = [copy.grad for copy in copies]

    @torch.no_grad()
    def whole_step() -> None:
        torch._foreach_copy_(grads, [param.grad for param in params])
        step()
        torch._foreach_copy_(list(params), list(copies))

    return whole_step


def by_hand(optimizer: Optimizer, options: Collection[str], foreach: bool) -> Step:
    """Torch has nothing like narrow state or stochastic rounding, so those add nothing."""
    clips, skips, averages_weights = (name in options for name in ("clip", "skip", "ema"))
    if not (clips or skips or averages_weights):
        return optimizer.step
    averages: list[Tensor] = list(map(start_average, params_of(optimizer))) if averages_weights else []
    widens = averages_weights and averages[0].dtype != params_of(optimizer)[0].dtype

    @torch.no_grad()
    def step() -> None:
        params = params_of(optimizer)  # A workload may have replaced them.
        if clips:
            norm = torch.nn.utils.clip_grad_norm_(params, MAX_NORM, foreach=foreach)
        elif skips:
            grads = [param.grad for param in params if param.grad is not None]
            norm = torch.nn.utils.get_total_norm(grads, foreach=foreach)
        if skips and not norm.isfinite():
            return
        optimizer.step()
        weights = [param.float() for param in params] if widens else params
        if averages and foreach:
            torch._foreach_lerp_(averages, weights, 1 - DECAY)
        else:
            for average, weight in zip(averages, weights):
                average.lerp_(weight, 1 - DECAY)

    return step
