"""`torch._foreach_*` ops with a tensor for their scalar, written as one op for each tensor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import tensor_ops


def _each(value: Any, count: int) -> Sequence[Any]:
    return value if isinstance(value, (list, tuple)) else [value] * count


def foreach_lerp_(self: Sequence[Tensor], tensors1: Sequence[Tensor], weight: Any) -> Sequence[Tensor]:
    for start, end, share in zip(self, tensors1, _each(weight, len(self)), strict=True):
        start.lerp_(end, share)
    return self


def foreach_pow(self: Any, exponent: Any) -> tuple[Tensor, ...]:
    count = len(self if isinstance(self, (list, tuple)) else exponent)
    return tuple(map(torch.pow, _each(self, count), _each(exponent, count)))


def foreach_addcmul_(
    self: Sequence[Tensor], tensor1: Sequence[Tensor], tensor2: Sequence[Tensor], value: Any
) -> Sequence[Tensor]:
    for target, left, right, scale in zip(self, tensor1, tensor2, _each(value, len(self)), strict=True):
        tensor_ops.addcmul_(target, left, right, value=scale)
    return self


BY_NAME: dict[str, Callable[..., Any]] = {
    "_foreach_lerp_": foreach_lerp_,
    "_foreach_pow": foreach_pow,
    "_foreach_addcmul_": foreach_addcmul_,
}
