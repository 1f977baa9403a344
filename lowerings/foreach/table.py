"""What each foreach overload that Inductor cannot lower does to one row of its lists."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_UNARY = (
    *("acos", "asin", "atan", "ceil", "cos", "cosh", "erf", "erfc", "exp", "expm1", "floor", "frac"),
    *("lgamma", "log", "log10", "log1p", "log2", "round", "sigmoid", "sin", "sinh", "tan", "tanh", "trunc"),
)
_BINARY = ("add", "sub", "mul", "div", "pow", "clamp_min", "clamp_max")


def _scaled(op: Callable[..., Tensor], combine: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def row(input: Tensor, tensor1: Tensor, tensor2: Tensor, value: object) -> Tensor:
        if not isinstance(value, Tensor):
            return op(input, tensor1, tensor2, value=value)
        dtype = op(input, tensor1, tensor2).dtype
        wide = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
        return (input.to(wide) + combine(tensor1.to(wide) * value.to(wide), tensor2.to(wide))).to(dtype)

    return row


def _norm(input: Tensor, ord: Any = 2, dtype: torch.dtype | None = None) -> Tensor:
    return torch.linalg.vector_norm(input, ord, dtype=dtype)


def _powsum(input: Tensor, ord: Any = 2, dtype: torch.dtype | None = None) -> Tensor:
    dtype = dtype or input.dtype
    wide = torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype
    return input.to(wide).abs().pow(ord).sum().to(dtype)


_addcmul = _scaled(torch.addcmul, torch.mul)
_addcdiv = _scaled(torch.addcdiv, torch.div)

# Keys are overloads of `aten._foreach_*`. A tensor outside the lists holds one scalar for each row.
FALLBACKS: dict[str, Callable[..., Tensor]] = {
    **{f"{name}.default": getattr(torch, name) for name in _UNARY},
    **{f"{name}.ScalarList": getattr(torch, name) for name in _BINARY},
    "maximum.ScalarList": torch.clamp_min,
    "minimum.ScalarList": torch.clamp_max,
    "addcmul.ScalarList": _addcmul,
    "addcmul.Tensor": _addcmul,
    "addcdiv.ScalarList": _addcdiv,
    "addcdiv.Tensor": _addcdiv,
    "lerp.List": torch.lerp,
    "norm.Scalar": _norm,
    "powsum.Scalar": _powsum,
    "max.default": torch.max,
    "zero.default": torch.zeros_like,
}

# Inductor lowers these, but drops or refuses their keyword in some versions.
WITH_KEYWORDS: dict[str, Callable[..., Tensor]] = {
    "sub.List": torch.sub,
    "clone.default": torch.clone,
}

# A batched library call beats one generated kernel for each product.
LIBRARY_CALLS = ("mm.default",)


def apply(row: Callable[..., Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    """The whole foreach op, from its entry in a table."""
    count = len(args[0])
    columns = [x if isinstance(x, (list, tuple, Tensor)) else [x] * count for x in args]
    return [row(*(column[i] for column in columns), **kwargs) for i in range(count)]
