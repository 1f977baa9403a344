"""The parameters of one launch whose gradients are sparse. Nothing is coalesced: the kernel sums repeats."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor

from optim_compile.adapters import core
from optim_compile.lowerings.ir.table import Shape
from optim_compile.runtime.backend import Kernel
from optim_compile.runtime.checks import checks
from optim_compile.runtime.launch import Launch

from .buckets import GatheredBucket
from .spec import KernelSpec
from .work import Work

_UNFIT = Shape(0), False, False, False  # The table rejects a row whose operands are no tensors.


def _sorted_on_host(rows: Tensor, limit: int, name: Callable[[], str]) -> tuple[Tensor, Tensor] | None:
    """Each index carries its place in its low bits, so NumPy's fast, unstable sort will do."""
    numbers = rows.numpy()[0]
    if numbers.view(numpy.uint64).max(initial=0) >= limit:
        raise IndexError(f"the sparse gradient of {name()} has an index out of range")
    if limit.bit_length() + (bits := len(numbers).bit_length()) > 63:
        return None
    keys = (numbers << bits) | numpy.arange(len(numbers))
    keys.sort()
    return torch.from_numpy(keys >> bits), torch.from_numpy(keys & (1 << bits) - 1)


class SparseBucket(GatheredBucket):
    """Its table has a row for each member that has a gradient, with the shape of that gradient's entries."""

    def _new_launch(self, spec: KernelSpec, kernels: Sequence[Kernel]) -> Launch:
        return Launch(kernels, spec.signature(kernels, is_gathered=True), measures_rows=False)

    def _entries(self, grad: Tensor, param: Tensor, name: Callable[[], str]) -> tuple[Any, ...]:
        """The shape, the values, their rows in ascending order, and which value belongs to each row."""
        is_alike = type(grad) is Tensor and grad.is_sparse and grad.device == self.spec.device
        if not (is_alike and (dims := grad.sparse_dim()) and (sizes := grad.shape) == param.shape):
            return _UNFIT
        indices, values = core.sparse_parts(grad)
        if checks().spans_of([indices, values]) is None:
            raise RuntimeError(f"the storage of the sparse gradient of {name()} was freed")
        count, width, limit = indices.shape[1], math.prod(sizes[dims:]), math.prod(sizes[:dims])
        if values.shape[0] != count or values.numel() != count * width:
            raise RuntimeError(f"the sparse gradient of {name()} is malformed")
        if not width * limit:
            return _UNFIT
        rows = indices
        if dims > 1:
            rows = indices[:1]
            for dim in range(1, dims):
                rows = torch.add(indices[dim], rows, alpha=sizes[dim])
        in_order = _sorted_on_host(rows, limit, name) if rows.is_cpu else None
        # On a card, looking for an index out of range would make the host wait. The kernel passes over it.
        return Shape(count, 1, width, limit), values.contiguous(), *(in_order or rows[0].sort(stable=True))

    def bind(self, work: Work) -> dict[int, str]:
        indices = [index for index in sorted(self.groups) if work.grads[index] is not None]
        if indices != self._indices or not indices:
            self._indices = indices
            self.launch.set_rows(range(len(indices)), self._scalar_rows(indices))
        if not indices:
            return {}
        grads, *columns = self._columns(work)
        found = [
            self._entries(g, p, partial(work.describe, i)) for g, p, i in zip(grads, columns[0], indices)
        ]
        shapes, values, rows, order = map(list, zip(*found))
        self.launch.set_shapes(shapes)
        return self._bind_columns([values, *columns, rows, order])
