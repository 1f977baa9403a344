"""Torch's reductions, in terms of the two that a kernel has: `sum` and `amax`.

Tensors are traced as a stack of matrices, so a dimension means something only if counted from the end.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .program import LoweringError


def _along(x: Tensor, dim: Any, keepdim: bool) -> dict[str, Any]:
    dims = sorted(dim) if isinstance(dim, (list, tuple)) else [] if dim is None else [dim]
    if not dims and not keepdim:
        return {"dim": list(range(-x.dim(), 0)), "keepdim": False}
    if dims not in ([-1], [-2], [-2, -1]) or not keepdim:
        raise LoweringError("a reduction must cover the whole tensor, or dim -1 or -2 with keepdim=True")
    return {"dim": dims, "keepdim": True}


def _sum(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    return torch.sum(x.to(dtype or x.dtype), **_along(x, dim, keepdim))


def _count(x: Tensor, dim: Any, keepdim: bool) -> Tensor:
    return _sum(torch.ones_like(x), dim, keepdim)


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    x = x.to(dtype or x.dtype)
    return _sum(x, dim, keepdim) / _count(x, dim, keepdim)


def _amax(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return torch.amax(x, **_along(x, dim, keepdim))


def _amin(x: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return -_amax(-x, dim, keepdim)


def _vector_norm(
    x: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    x = x.to(dtype or x.dtype)
    if ord in (2, "fro", None):
        return _sum(x * x, dim, keepdim).sqrt()
    if not isinstance(ord, (int, float)) or ord <= 0:
        raise LoweringError(f"a kernel has no norm of order {ord}")
    return (
        _amax(x.abs(), dim, keepdim) if ord == math.inf else _sum(x.abs() ** ord, dim, keepdim) ** (1 / ord)
    )


def _norm(
    x: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False, out: None = None, dtype: Any = None
) -> Tensor:
    return _vector_norm(x, p, dim, keepdim, dtype=dtype)


def _var(
    x: Tensor, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> Tensor:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    deviation = x - _mean(x, dim, keepdim)
    freedom = _count(x, dim, keepdim) - (int(unbiased) if correction is None else correction)
    return _sum(deviation * deviation, dim, keepdim) / freedom.clamp_min(0)


def _extreme(whole: Callable[..., Tensor], pairwise: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def extreme(x: Tensor, *others: object, **options: object) -> Tensor:
        if options or not all(isinstance(other, Tensor) for other in others):
            raise LoweringError("a kernel has no indices to return; use amax or amin")
        return pairwise(x, *others) if others else whole(x)

    return extreme


BY_NAME: dict[str, Callable[..., Tensor]] = {
    "sum": _sum,
    "mean": _mean,
    "mean_square": lambda x, dim: _mean(x * x, dim, dim is not None),
    "squared_norm": lambda x: _sum(x * x),
    "amax": _amax,
    "amin": _amin,
    "max": _extreme(_amax, torch.maximum),
    "min": _extreme(_amin, torch.minimum),
    "norm": _norm,
    "linalg_vector_norm": _vector_norm,
    "var": _var,
    "std": lambda *args, **kwargs: _var(*args, **kwargs).sqrt(),
}
