"""All that is known of a tensor before it exists."""

import math
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optim_compile.adapters import core
from optim_compile.runtime.memory import order_of


def is_plain(x: Any) -> bool:
    """Whether a kernel could read it, and every op on it gives an ordinary tensor."""
    if not isinstance(x, Tensor) or not (type(x) is Tensor or isinstance(x, torch.nn.Parameter)):
        return False
    is_hooked = (
        type(x) is not Tensor and type(x).__torch_function__ is not torch.nn.Parameter.__torch_function__
    )
    if is_hooked or torch.nn.parameter.is_lazy(x) or not core.has_plain_storage(x):
        return False
    return (x.is_cpu or x.is_cuda) and not (x.is_conj() or x.is_neg() or x.is_quantized)


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def order(self) -> tuple[int, ...] | None:
        """Empty if it is contiguous, and None if its elements have gaps or repeats."""
        return _order(self.shape, self.strides)

    @property
    def has_usual_strides(self) -> bool:
        """Whether they are those of a new contiguous tensor, also along dimensions of size 1."""
        return self.strides == tuple(math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape)))

    def is_like(self, other: "Layout") -> bool:
        """Whether the two can be walked together as flat arrays."""
        return self.shape == other.shape and self.order == other.order and self.order is not None

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def ones(self) -> Tensor:
        extent = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))
        memory = torch.ones(extent if self.size else 0, dtype=self.dtype, device=self.device)
        return memory.as_strided(self.shape, self.strides)

    def shrunk(self) -> "Layout":
        """A dense layout with the same order, and at most two elements along each dimension."""
        shape, strides, stride = tuple(min(size, 2) for size in self.shape), [1] * len(self.shape), 1
        for dim in self.order or reversed(range(len(shape))):
            strides[dim], stride = stride, stride * shape[dim]
        return self._replace(shape=shape, strides=tuple(strides))


_order = lru_cache(maxsize=4096)(order_of)
