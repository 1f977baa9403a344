"""Pieces that several rules share."""

from typing import Any

import torch

from optim_compile.rules.rule import Elements, Hypers
from optim_compile.rules.scalars import Scalar


def with_l2(grad: Elements, param: Elements, h: Hypers) -> Elements:
    return grad.add(param, alpha=h.weight_decay) if h.has_weight_decay else grad


def apply_weight_decay(grad: Elements, param: Elements, h: Hypers) -> Elements:
    """Shrinks the parameter if the decay is decoupled, and otherwise adds it to the gradient."""
    if h.has_weight_decay and h.decoupled_weight_decay:
        param.mul_(1 - h.lr * h.weight_decay)
        return grad
    return with_l2(grad, param, h)


def average_square_(average: Elements, value: Elements, decay: Any) -> Elements:
    return average.mul_(decay).addcmul_(value, value, value=1 - decay)


def add_scaled_(target: Elements, value: Elements, scale: Any) -> Elements:
    """For a scale that comes from a reduction. As `alpha`, a tensor would make the host wait."""
    if isinstance(scale, float):
        return target.add_(value, alpha=scale)
    if isinstance(scale, Scalar):  # cast once, and not for each tensor of a list
        scale = scale.held.to(torch.promote_types(target.dtype, torch.float32))
    return target.addcmul_(value, scale)
