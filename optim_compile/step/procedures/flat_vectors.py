"""Treats a list of parameters as one real vector, in the order that `torch.optim.LBFGS` saves."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optim_compile.runtime.lists import KernelLists, Lists

_CHUNK = 1 << 19


class Vector(NamedTuple):
    flat: Tensor
    pieces: list[Tensor]  # views of it, one for each parameter


def gather(piece: Tensor, grad: Tensor, sign: Any) -> tuple[Tensor, ...]:
    piece.copy_(grad).mul_(sign)
    return (piece.abs().amax(),)


def gather_with_slope(piece: Tensor, grad: Tensor, direction: Tensor, sign: Any) -> tuple[Tensor, ...]:
    return *gather(piece, grad, sign), (piece * direction).sum()


def move(param: Tensor, direction: Tensor, length: Any) -> None:
    param.add_(direction, alpha=length)


def save_and_move(param: Tensor, origin: Tensor, direction: Tensor, length: Any) -> None:
    origin.copy_(param)
    move(param, direction, length)


def move_from(param: Tensor, origin: Tensor, direction: Tensor, length: Any) -> None:
    move(param.copy_(origin), direction, length)


def columns_of(*vectors: Tensor) -> list[Sequence[Tensor]]:
    """On a CPU a long vector goes in chunks, so that eager ops and their temporaries stay in the cache."""
    return [x.split(_CHUNK) if x.is_cpu and x.numel() > _CHUNK else [x] for x in vectors]


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _as_dense_real(grad: Tensor) -> Tensor:
    if grad.layout is not torch.strided:
        grad = grad.to_dense()
    return torch.view_as_real(grad.resolve_conj()) if grad.is_complex() else grad


def largest_of(values: list[float]) -> float:
    """Python's `max` may drop a NaN."""
    return math.nan if any(map(math.isnan, values)) else max(values)


class Layout(NamedTuple):
    """What the vectors of some parameters have in common."""

    shapes: list[torch.Size]
    dtype: torch.dtype
    device: torch.device

    @property
    def size(self) -> int:
        return sum(shape.numel() for shape in self.shapes)

    def scalar(self, value: float) -> Tensor:
        """Rounded now as loading a checkpoint would round it later."""
        return torch.tensor(value, dtype=self.dtype, device=self.device)

    def new_flat(self) -> Tensor:
        # Scratch memory outlives an inference mode, outside which its tensors could not be written.
        with torch.inference_mode(False):
            return torch.empty(self.size, dtype=self.dtype, device=self.device)

    def new_vector(self) -> Vector:
        flat = self.new_flat()
        pieces = flat.split([shape.numel() for shape in self.shapes])
        return Vector(flat, [piece.view(shape) for piece, shape in zip(pieces, self.shapes)])


class FlatParameters:
    """For one step, since the closure may replace gradients but not parameters."""

    def __init__(self, params: Sequence[Tensor], lists: Lists) -> None:
        devices = {param.device for param in params}
        if len(devices) > 1:
            raise RuntimeError(f"LBFGS needs all parameters on one device, not {sorted(map(str, devices))}")
        self._lists, self._params = lists, [param for param in params if param.numel()]
        self._reals = list(map(_as_real, self._params))
        dtype = reduce(torch.promote_types, {param.dtype.to_real() for param in params})
        if dtype is torch.float16:  # Products of gradients underflow in it, and their inverses overflow.
            dtype = torch.float32
        self.layout = Layout([real.shape for real in self._reals], dtype, devices.pop())

    def read_gradient(self, into: Vector, sign: float, direction: Vector | None) -> tuple[float, float]:
        """Returns the largest magnitude in it, and its product with `direction` if there is one."""
        grads: list[Any] = [param.grad for param in self._params]
        columns: list[Any] = [into.pieces, grads, *([direction.pieces] if direction else [])]
        if any(grad is None for grad in grads):
            torch._foreach_zero_([piece for piece, grad in zip(into.pieces, grads) if grad is None])
            columns = [[item for item, grad in zip(column, grads) if grad is not None] for column in columns]
        if not columns[0]:
            return 0.0, 0.0
        columns[1] = list(map(_as_dense_real, columns[1]))
        if not isinstance(self._lists, KernelLists):  # eager ops are cheaper on the whole than on each piece
            torch._foreach_copy_(columns[0], columns[1])
            columns = columns_of(into.flat, into.flat, *([direction.flat] if direction else []))
        function = gather_with_slope if direction else gather
        largest, *slopes = self._lists.apply(function, columns, (sign,)).tolist()
        return largest_of(largest), sum(slopes[0]) if slopes else 0.0

    def move(self, direction: Vector, length: float) -> None:
        self._lists.apply(move, (self._reals, direction.pieces), (length,))

    def save_and_move(self, origin: Vector, direction: Vector, length: float) -> None:
        self._lists.apply(save_and_move, (self._reals, origin.pieces, direction.pieces), (length,))

    def move_from(self, origin: Vector, direction: Vector, length: float) -> None:
        self._lists.apply(move_from, (self._reals, origin.pieces, direction.pieces), (length,))

    def restore(self, origin: Vector) -> None:
        torch._foreach_copy_(self._reals, origin.pieces)
