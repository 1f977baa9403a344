"""Parameters with sparse gradients. Their tables are made anew each step, since the entries change."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..adapters import core
from ..lowerings.table import Shape
from ..slots import Slot
from ..totals import Part
from ..work import Work
from .pointer_table import PointerTable
from .spec import RuleKernels


def _sorted_entries(work: Work, slot: Slot) -> tuple[Shape, list[Tensor]]:
    """The values, their rows in ascending order, and which value belongs to each. Nothing is coalesced."""
    indices, values = core.sparse_parts(slot.grad)
    sizes, row_shape = slot.param.shape[: len(indices)], slot.param.shape[len(indices) :]
    rows = indices[0]
    for size, index in zip(sizes[1:], indices[1:]):
        rows = torch.add(index, rows, alpha=size)
    rows, order = rows.sort(stable=True)
    limit = math.prod(sizes)
    # A kernel passes over such an entry. On a card, looking for one would make the host wait.
    if rows.is_cpu and len(rows) and not 0 <= rows[0].item() <= rows[-1].item() < limit:
        raise IndexError(f"the sparse gradient of {work.describe(slot.index)} has an index out of range")
    return Shape(len(rows), 1, math.prod(row_shape), limit), [values.contiguous(), rows, order]


class SparseBucket:
    def __init__(self, kernels: RuleKernels, slots: Sequence[Slot], work: Work) -> None:
        self._shapes, entries = zip(*(_sorted_entries(work, slot) for slot in slots))
        values, *indices = zip(*entries)
        written = list(zip(*(slot.written() for slot in slots)))
        self._kernels, self._written = kernels, [tensor for column in written for tensor in column]
        self._operands = [tensor for column in (values, *written, *indices) for tensor in column]
        scalar_rows = (slot.group + len(work.groups) * slot.is_new for slot in slots)
        self._table = PointerTable(self._shapes, scalar_rows, len(self._operands) // len(slots))
        self._table.point_at(map(Tensor.data_ptr, self._operands))

    def total(self, name: str, scalars: Sequence[Any]) -> Part:
        return self._kernels.totals[name].bind(self._table.words, self._shapes).total(scalars)

    def launch(self, scalars: Sequence[Any], found_inf: Tensor | None) -> None:
        core.bump_versions(self._written)
        self._kernels.update.bind(self._table.words, self._shapes)(scalars, found_inf)
