"""The parameters of one launch, their table, and the check that the table still holds."""

from array import array
from collections.abc import Sequence
from itertools import compress
from typing import Any

from torch import Tensor

from ..adapters import core
from ..lowerings import table as layout
from ..slots import Slot
from ..work import Selection, Work
from . import memory
from .backend import Kernel
from .spec import GRAD_POSITION, KernelSpec

_address_of = Tensor.data_ptr


class Bucket:
    """It remembers addresses and metadata but holds no tensor, and trusts no object's identity."""

    def __init__(self, spec: KernelSpec, kernel: Kernel, slots: Sequence[Slot], work: Work) -> None:
        self._unscales, self._rows = spec.unscales, len(slots)
        self._selection = Selection([slot.index for slot in slots], spec.variant.state_keys)

        written, grads = self._selection.written(work), [slot.grad for slot in slots]
        self._written_guard, self._grad_guard = core.metadata_guard(written), core.metadata_guard(grads)
        self._written_addresses = list(map(_address_of, written))
        self._grad_sizes = list(map(memory.range_size, grads))
        self._numels = [slot.param.nbytes // spec.dtype.itemsize for slot in slots]
        self._groups = [slot.group for slot in slots]

        # New state reads the second half of the scalar rows, for this step only.
        scalar_rows = [slot.group + len(work.groups) * slot.is_new for slot in slots]
        self._has_new_state = scalar_rows != self._groups
        self._table = array("q", [*self._numels, *scalar_rows, *[0] * self._rows, *self._written_addresses])
        self._launch = kernel(self._table, self._numels)

        self._present: list[bool] | None = None  # None when every gradient is there
        self._grad_addresses: list[int] = []
        self._to_bump: list[Tensor] = []
        present = [work.grads[slot.index] is not None for slot in slots]
        self._accept(written, grads, None if all(present) else present, None)

    def _set_column(self, column: int, values: Sequence[int]) -> None:
        self._table[column * self._rows : (column + 1) * self._rows] = array("q", values)

    def refresh(self, work: Work, written_memory: memory.WrittenMemory) -> bool:
        """Points the table at this step's gradients. False if anything else has changed."""
        written = self._selection.written(work)
        if not written:
            return False
        if not self._written_guard(*written) or list(map(_address_of, written)) != self._written_addresses:
            return False
        grads, present = self._selection.pick(work.grads), None
        if not self._grad_guard(*grads):
            present = [grad is not None for grad in grads]
            grads = [param.detach() if grad is None else grad for param, grad in zip(written, grads)]
            if not self._grad_guard(*grads):
                return False
        return self._accept(written, grads, present, written_memory)

    def _accept(
        self,
        written: list[Tensor],
        grads: Sequence[Tensor],
        present: list[bool] | None,
        written_memory: memory.WrittenMemory | None,
    ) -> bool:
        addresses = list(map(_address_of, grads))
        if self._unscales:
            written += grads
        if present is not None:
            addresses = [at if there else memory.NOWHERE for at, there in zip(addresses, present)]
            written = list(compress(written, present * (len(written) // self._rows)))
        if addresses != self._grad_addresses:
            if written_memory is not None and not written_memory.avoids(addresses, self._grad_sizes):
                return False
            self._set_column(layout.FIRST_ADDRESS + GRAD_POSITION, addresses)
            self._grad_addresses = addresses
        if present != self._present:
            numels = zip(self._numels, present or [True] * self._rows)
            self._set_column(layout.NUMEL, [numel if there else layout.ABSENT for numel, there in numels])
            self._present = present
        self._to_bump = written
        return True

    def grad_spans(self) -> list[memory.Span]:
        ranges = zip(self._grad_addresses, self._grad_sizes)
        return [
            memory.Span(at, at + size, 0, True) for at, size in ranges if size > 0 and at != memory.NOWHERE
        ]

    def launch(self, scalars: Sequence[Any], found_inf: Tensor | None) -> None:
        written, self._to_bump = self._to_bump, []
        if written:
            core.bump_versions(written)
            self._launch(scalars, found_inf)
        if self._has_new_state:
            self._set_column(layout.SCALAR_ROW, self._groups)
            self._has_new_state = False
