"""What a rule calls in place of Python's `if`, `max` and `min`, and of a shape."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from .rule import is_on_host
from .scalars import Scalar, choose, is_number


def _either(condition: Any, chosen: Any, otherwise: Any) -> Any:
    if type(condition) is Scalar:
        return choose(condition.truth(), chosen, otherwise)
    return chosen if condition else otherwise


def where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """A rule's `if` on a run-time value. Both sides are computed, and a tensor comes back as a copy."""
    if type(condition) is bool and type(chosen) is float and type(otherwise) is float:  # the usual case
        return chosen if condition else otherwise
    if not is_number(condition):
        return torch.where(condition, chosen, otherwise)
    if is_number(chosen) and is_number(otherwise):
        return _either(condition, chosen, otherwise)
    if isinstance(condition, Scalar):
        return torch.where(condition.truth().held, chosen, otherwise)
    if _are_alike(chosen, otherwise):
        return (chosen if condition else otherwise).clone()
    device = (otherwise if is_number(chosen) else chosen).device
    return torch.where(torch.full((), bool(condition), device=device), chosen, otherwise)


def _are_alike(a: Any, b: Any) -> bool:
    """Whether neither needs the other's dtype or shape. A traced tensor does not tell its shape."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)) or has_torch_function_unary(a):
        return False
    return a.dtype == b.dtype and a.shape == b.shape


def at_least(value: Any, floor: Any) -> Any:
    """`max` for numbers and tensors. A NaN on either side gives NaN."""
    if type(value) is float and type(floor) is float:
        return floor if floor > value or floor != floor else value
    return _bounded(value, floor, "clamp_min", operator.gt)


def at_most(value: Any, ceiling: Any) -> Any:
    """`min` for numbers and tensors. A NaN on either side gives NaN."""
    if type(value) is float and type(ceiling) is float:
        return ceiling if ceiling < value or ceiling != ceiling else value
    return _bounded(value, ceiling, "clamp_max", operator.lt)


def _bounded(value: Any, bound: Any, clamp: str, replaces: Callable[[Any, Any], Any]) -> Any:
    for first, second in ((value, bound), (bound, value)):
        if not is_number(first):
            return getattr(first, clamp)(second)
    for first, second in ((value, bound), (bound, value)):
        if type(first) is Scalar and first.kind is float and not isinstance(second, Scalar):
            return Scalar(getattr(first.held, clamp)(float(second)))
    return _either(replaces(bound, value) | (bound != bound), bound, value)


def _as_number(result: Any) -> Any:
    return result if is_number(result) else Scalar.of(result)


def squared_norm(x: Any) -> Any:
    """A number, since maths on 0-d tensors is slow. It cannot overflow float16."""
    if has_torch_function_unary(x):
        return _as_number(handle_torch_function(squared_norm, (x,), x))
    norm = torch.linalg.vector_norm(x, dtype=torch.float32 if x.dtype == torch.float16 else None)
    if type(norm) is Tensor and is_on_host(norm):
        norm = norm.item()
        return norm * norm
    if norm.dtype == torch.bfloat16:
        norm = norm.float()
    return Scalar.of(norm * norm)


def mean_square(x: Any, dim: int | None = None) -> Any:
    """Over the whole tensor, like `squared_norm`, or along `dim`, which stays. Eager makes no temporary."""
    if has_torch_function_unary(x):
        result = handle_torch_function(mean_square, (x,), x, dim)
        return _as_number(result) if dim is None else result
    if dim is None:
        return squared_norm(x) / max(x.numel(), 1)
    return torch.linalg.vector_norm(x, dim=dim, keepdim=True).square().div_(max(x.size(dim), 1))
