"""What a rule calls in place of Python's `if`, `max` and `min`, and of a shape."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from .rule import is_on_host


def where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """A rule's `if` on a run-time value. Both sides are computed."""
    if isinstance(condition, bool):
        return chosen if condition else otherwise
    return torch.where(condition, chosen, otherwise)


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float))


def at_least(value: Any, floor: Any) -> Any:
    """`max` for scalars that may be numbers or tensors."""
    if not _is_number(value):
        return value.clamp_min(floor)
    return max(value, floor) if _is_number(floor) else floor.clamp_min(value)


def at_most(value: Any, ceiling: Any) -> Any:
    """`min` for scalars that may be numbers or tensors."""
    if not _is_number(value):
        return value.clamp_max(ceiling)
    return min(value, ceiling) if _is_number(ceiling) else ceiling.clamp_max(value)


def squared_norm(x: Any) -> Any:
    """It cannot overflow float16. On the host it is a number, since maths on 0-d tensors is slow."""
    if has_torch_function_unary(x):
        return handle_torch_function(squared_norm, (x,), x)
    norm = torch.linalg.vector_norm(x, dtype=torch.float32 if x.dtype == torch.float16 else None)
    if type(norm) is Tensor and is_on_host(norm):
        norm = norm.item()
    elif norm.dtype == torch.bfloat16:
        norm = norm.float()
    return norm * norm


def mean_square(x: Any, dim: int | None = None) -> Any:
    """Over the whole tensor, like `squared_norm`, or along `dim`, which stays. Eager makes no temporary."""
    if has_torch_function_unary(x):
        return handle_torch_function(mean_square, (x,), x, dim)
    if dim is None:
        return squared_norm(x) / max(x.numel(), 1)
    return torch.linalg.vector_norm(x, dim=dim, keepdim=True).square().div_(max(x.size(dim), 1))
