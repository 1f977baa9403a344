"""The parameters of one launch whose gradients are sparse. Nothing is coalesced: the kernel sums repeats."""

import math
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy
import torch
from torch import Tensor

from optim_compile.adapters import core
from optim_compile.lowerings.ir.table import ABSENT, NUMEL, SCALAR_ROW, Shape
from optim_compile.runtime import memory
from optim_compile.runtime.backend import Kernel, Launcher
from optim_compile.runtime.pointer_table import PointerTable

from .bucket import Members
from .slots import Slot
from .spec import GRAD_POSITION, KernelSpec, RuleKernels
from .totals import Part
from .work import Work


def _sorted_on_host(rows: Tensor, limit: int) -> tuple[Tensor, Tensor] | None:
    """Each index carries its place in its low bits, so NumPy's fast, unstable sort will do."""
    numbers, bits = rows.numpy(), len(rows).bit_length()
    if limit.bit_length() + bits > 63:
        return None
    keys = (numbers << bits) | numpy.arange(len(numbers))
    keys.sort()
    return torch.from_numpy(keys >> bits), torch.from_numpy(keys & (1 << bits) - 1)


class _Gradient:
    """What one parameter's sparse gradients have in common."""

    def __init__(self, slot: Slot, backend: str) -> None:
        self.index, self._sorts_on_host = slot.index, backend == "cpp"
        self._kind = self._kind_of(slot.grad)
        self._sizes, dims = slot.param.shape[: slot.grad.sparse_dim()], slot.grad.sparse_dim()
        self.empty = Shape(0, 1, math.prod(slot.param.shape[dims:]), math.prod(self._sizes))

    @staticmethod
    def _kind_of(grad: Tensor) -> tuple[Any, ...]:
        return type(grad), grad.is_sparse and grad.sparse_dim(), grad.shape, grad.dtype, grad.device

    def entries(self, grad: Tensor, work: Work) -> tuple[Tensor, Tensor, Tensor] | None:
        """The values, their rows in ascending order, and which value belongs to each."""
        if self._kind_of(grad) != self._kind:
            return None
        indices, values = core.sparse_parts(grad)
        if not memory.fits_storage(values) or not memory.fits_storage(indices):
            raise RuntimeError(f"the storage of the sparse gradient of {work.describe(self.index)} was freed")
        if values.is_neg():
            return None
        if values.shape[0] != indices.shape[1] or values.numel() != values.shape[0] * self.empty.width:
            raise RuntimeError(f"the sparse gradient of {work.describe(self.index)} is malformed")
        rows, limit = indices[0], self.empty.index_limit
        for dim in range(1, len(self._sizes)):
            rows = torch.add(indices[dim], rows, alpha=self._sizes[dim])
        # A kernel passes over such an entry. On a card, looking for one would make the host wait.
        if rows.is_cpu and rows.numpy().view(numpy.uint64).max(initial=0) >= limit:
            raise IndexError(f"the sparse gradient of {work.describe(self.index)} has an index out of range")
        in_order = _sorted_on_host(rows, limit) if self._sorts_on_host else None
        return values.contiguous(), *(in_order or rows.sort(stable=True))


class SparseBucket:
    def __init__(self, spec: KernelSpec, kernels: RuleKernels, slots: Sequence[Slot], work: Work) -> None:
        self._kernels, self._members = kernels, Members(spec, slots, work)
        self._gradients = [_Gradient(slot, spec.backend) for slot in slots]
        self._shapes: list[Shape] = []
        self._launchers: dict[str | None, Launcher] = {}
        self._entries: list[Any] = []  # kept alive until the launch
        self._to_bump: list[Tensor] = []
        self.refresh(work, None)

    def _bind(self, shapes: list[Shape]) -> None:
        """Anew whenever a gradient has another number of entries."""
        members = self._members
        columns = len(members.addresses) // len(shapes) + 3
        self._shapes, self._table = shapes, PointerTable(shapes, members.groups, columns)
        self._table.point_at(members.addresses, GRAD_POSITION + 1)
        self._index_position = columns - 2
        kernels: dict[Any, Kernel] = {None: self._kernels.update, **self._kernels.totals}
        self._launchers = {name: kernel.bind(self._table.words, shapes) for name, kernel in kernels.items()}

    def refresh(self, work: Work, written_memory: memory.WrittenMemory | None) -> bool:
        """Points the table at this step's entries. False if anything else has changed."""
        if not (written := self._members.written(work)):
            return False
        shapes, present, entries = [], [], []
        for gradient in self._gradients:
            grad = work.grads[gradient.index]
            found = None if grad is None else gradient.entries(grad, work)
            if grad is not None and found is None:
                return False
            ranges = ([found[0].data_ptr()], [memory.range_size(found[0])]) if found else ([], [])
            if written_memory is not None and not written_memory.avoids(*ranges):
                return False
            shapes.append(gradient.empty._replace(stack=found[1].shape[0]) if found else gradient.empty)
            present.append(found is not None)
            entries.append(found)
        if shapes != self._shapes:
            self._bind(shapes)
        values, *indices = zip(*(map(Tensor.data_ptr, found) if found else (0, 0, 0) for found in entries))
        self._table.point_at(values, GRAD_POSITION)
        self._table.point_at((*indices[0], *indices[1]), self._index_position)
        self._table.fill(
            NUMEL, [numel if there else ABSENT for numel, there in zip(self._table.numels, present)]
        )
        self._table.fill(
            SCALAR_ROW, self._members.first_rows if written_memory is None else self._members.groups
        )
        self._entries, self._to_bump = (
            entries,
            list(compress(written, present * (len(written) // len(present)))),
        )
        return True

    def grad_spans(self) -> list[memory.Span]:
        return []  # a gradient that is to be unscaled runs eagerly

    def total(self, name: str, scalars: Sequence[Any]) -> Part:
        self._launchers[name](scalars, None)
        return self._launchers[name].sum_of_results()

    def release(self) -> None:
        self._entries, self._to_bump = [], []

    def launch(self, scalars: Sequence[Any], found_inf: Tensor | None) -> None:
        if self._to_bump:
            core.bump_versions(self._to_bump)
            self._launchers[None](scalars, found_inf)
        self.release()
