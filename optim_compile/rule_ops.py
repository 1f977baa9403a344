"""What a rule calls in place of Python's `if`, `max` and `min`, and of a shape."""

from typing import Any

import torch
from torch.overrides import handle_torch_function, has_torch_function_unary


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


def mean_square(x: Any, dim: int | None = None) -> Any:
    """Over the whole tensor in at least float32, or along `dim`, which stays. Eager makes no temporary."""
    if has_torch_function_unary(x):
        return handle_torch_function(mean_square, (x,), x, dim)
    if dim is not None:
        return torch.linalg.vector_norm(x, dim=dim, keepdim=True).square().div_(max(x.size(dim), 1))
    wide = torch.promote_types(x.dtype, torch.float32)
    return torch.linalg.vector_norm(x, dtype=wide).square().div_(max(x.numel(), 1))
