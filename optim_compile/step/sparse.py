"""The parameters of one launch whose gradients are sparse. Nothing is coalesced: the kernel sums repeats."""

import math
from collections.abc import Sequence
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


class _Entries:
    """Takes apart the sparse gradients of one parameter, while they have one shape."""

    def __init__(self, name: str, sizes: torch.Size, sparse_dims: int, backend: str) -> None:
        # Triton's interpreter sorts as a card does, so that both count the same launches.
        self._sort = checks().sort_indices if backend == "cpp" else None
        self._name, self.kind, self._sizes = name, (sizes, sparse_dims), sizes[:sparse_dims]
        self._shape = Shape(-1, 1, math.prod(sizes[sparse_dims:]), math.prod(self._sizes))

    def _sorted(self, rows: Tensor) -> Sequence[Tensor]:
        limit, sort = self._shape.index_limit, self._sort
        if sort and rows.is_cpu:
            rows = rows.contiguous().resolve_neg()
            if sort(rows.data_ptr(), self._shape.stack, limit, self._in_order[0].data_ptr()):
                return self._in_order
        # On a card, looking for an index out of range would make the host wait. The kernel passes over it.
        elif not (rows.is_cpu and rows.numpy().view(numpy.uint64).max(initial=0) >= limit):
            return rows[0].sort(stable=True)
        raise IndexError(f"the sparse gradient of {self._name} has an index out of range")

    def of(self, grad: Tensor) -> tuple[Any, ...]:
        """Returns the shape, the values, their rows in ascending order, and the value of each such row."""
        indices, values = core.sparse_parts(grad)
        if checks().spans_of([indices, values]) is None:
            raise RuntimeError(f"the storage of the sparse gradient of {self._name} was freed")
        (dims, count), shape = indices.shape, self._shape
        if dims != len(self._sizes) or values.numel() != count * shape.width:
            raise RuntimeError(f"the sparse gradient of {self._name} is malformed")
        if not shape.width * shape.index_limit:
            return _UNFIT
        if count != shape.stack:
            self._shape = shape = shape._replace(stack=count)
            self._in_order = torch.empty(4, count, dtype=torch.int64, device="cpu").unbind()[:2]
        rows = indices if dims == 1 else indices[:1]
        for dim in range(1, dims):
            rows = torch.add(indices[dim], rows, alpha=self._sizes[dim])
        return shape, values.contiguous(), *self._sorted(rows)


class SparseBucket(GatheredBucket):
    """Its table has a row for each member that has a gradient, with the shape of that gradient's entries."""

    def _new_launch(self, spec: KernelSpec, kernels: Sequence[Kernel]) -> Launch:
        self._entries: dict[int, _Entries] = {}
        return Launch(kernels, spec.signature(kernels, is_gathered=True), measures_rows=False)

    def _row(self, work: Work, index: int) -> tuple[Any, ...]:
        grad, param, state = work.grads[index], work.params[index], work.states[index] or {}
        kind = type(grad) is Tensor and grad.is_sparse and (grad.shape, grad.sparse_dim())
        if not (kind and kind[1] and kind[0] == param.shape):
            shape, values, *indices = _UNFIT
        else:
            if index not in self._entries or self._entries[index].kind != kind:
                self._entries[index] = _Entries(work.describe(index), *kind, self.spec.backend)
            shape, values, *indices = self._entries[index].of(grad)
        return shape, values, param, *map(state.get, self.spec.variant.state_keys), *indices

    def bind(self, work: Work) -> dict[int, str]:
        indices = [index for index in sorted(self.groups) if work.grads[index] is not None]
        if indices != self._indices or not indices:
            self._indices = indices
            self.launch.set_rows(range(len(indices)), self._scalar_rows(indices))
        if not indices:
            return {}
        shapes, *columns = map(list, zip(*[self._row(work, index) for index in indices]))
        self.launch.set_shapes(shapes)
        return self._bind_columns(columns)
