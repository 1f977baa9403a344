"""The parameters of one launch, their table, and the check that the table still holds."""

from array import array
from collections.abc import Sequence
from itertools import compress
from typing import Any

from torch import Tensor

from optim_compile.adapters import core
from optim_compile.adapters.distributed import local
from optim_compile.lowerings.ir import table as layout
from optim_compile.lowerings.ir.table import Shape
from optim_compile.runtime import memory
from optim_compile.runtime.addresses import addresses_of
from optim_compile.runtime.backend import Kernel
from optim_compile.runtime.pointer_table import PointerTable

from .slots import Slot
from .spec import GRAD_POSITION, KernelSpec, RuleKernels
from .totals import Part
from .work import Selection, Work


class Members:
    """What a launch writes. It remembers addresses and metadata, and trusts no object's identity."""

    def __init__(self, spec: KernelSpec, slots: Sequence[Slot], work: Work) -> None:
        self.selection = Selection([slot.index for slot in slots], spec.variant.state_keys)
        written, _ = self.operands(work)
        self._guard, self.addresses = core.metadata_guard(written), array("q", map(Tensor.data_ptr, written))
        self.groups = [slot.group for slot in slots]
        # New state reads the second half of the scalar rows, for its first step only.
        self.first_rows = [slot.group + len(work.groups) * slot.is_new for slot in slots]

    def operands(self, work: Work) -> tuple[list[Tensor], list[Tensor]]:
        """The tensors whose memory it writes, and any others that stand for those."""
        return self.selection.written(work), []

    def gradients(self, work: Work) -> Sequence[Any]:
        """Empty if they cannot be what they were."""
        return self.selection.pick(work.grads)

    @staticmethod
    def shape_of(kernel: Kernel, param: Tensor) -> Shape:
        return kernel.shape_of(param)

    def written(self, work: Work) -> list[Tensor]:
        """Column after column. Empty if any has changed, moved or lost its storage."""
        written, others = self.operands(work)
        is_same = written and self._guard(*written) and addresses_of(written) == self.addresses
        return (written + others if others else written) if is_same else []


class Bucket:
    """Between steps it holds no tensor."""

    members_class = Members

    def __init__(self, spec: KernelSpec, kernels: RuleKernels, slots: Sequence[Slot], work: Work) -> None:
        self._unscales, self._rows = spec.unscales, len(slots)
        self._members = members = self.members_class(spec, slots, work)
        written, grads = members.written(work), [local(slot.grad) for slot in slots]
        self._grad_guard = core.metadata_guard(grads)
        self._grad_sizes = array("q", map(memory.range_size, grads))
        self._has_new_state = members.first_rows != members.groups

        def shapes_for(kernel: Kernel) -> list[Shape]:
            return [members.shape_of(kernel, slot.param) for slot in slots]

        shapes = shapes_for(kernels.update)
        self._table = PointerTable(shapes, members.first_rows, 1 + len(members.addresses) // self._rows)
        self._table.point_at(members.addresses, GRAD_POSITION + 1)
        self._launch = kernels.update.bind(self._table.words, shapes)
        self._totals = {name: k.bind(self._table.words, shapes_for(k)) for name, k in kernels.totals.items()}

        self._present: list[bool] | None = None  # None when every gradient is there
        self._grad_addresses = array("q")
        self._to_bump: list[Tensor] = []
        present = [work.grads[slot.index] is not None for slot in slots]
        self._accept(written, grads, None if all(present) else present, None)

    def refresh(self, work: Work, written_memory: memory.WrittenMemory) -> bool:
        """Points the table at this step's gradients. False if anything else has changed."""
        if not (written := self._members.written(work)):
            return False
        grads, present = self._members.gradients(work), None
        if not grads:
            return False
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
        if (addresses := addresses_of(grads)) is None:
            return False
        if self._unscales:
            written += grads
        if present is not None:
            addresses = array("q", [at if there else memory.NOWHERE for at, there in zip(addresses, present)])
            written = list(compress(written, present * (len(written) // self._rows)))
        if addresses != self._grad_addresses:
            if written_memory is not None and not written_memory.avoids(addresses, self._grad_sizes):
                return False
            self._table.point_at(addresses, GRAD_POSITION)
            self._grad_addresses = addresses
        if present != self._present:
            numels = zip(self._table.numels, present or [True] * self._rows)
            self._table.fill(layout.NUMEL, [numel if there else layout.ABSENT for numel, there in numels])
            self._present = present
        self._to_bump = written
        return True

    def grad_spans(self) -> list[memory.Span]:
        ranges = zip(self._grad_addresses, self._grad_sizes)
        return [
            memory.Span(at, at + size, 0, True) for at, size in ranges if size > 0 and at != memory.NOWHERE
        ]

    def total(self, name: str, scalars: Sequence[Any]) -> Part:
        self._totals[name](scalars, None)
        return self._totals[name].sum_of_results()

    def release(self) -> None:
        """In place of `launch`."""
        self._to_bump = []

    def launch(self, scalars: Sequence[Any], found_inf: Tensor | None, has_run: bool = False) -> None:
        """`has_run` if its kernel has been run stage by stage, and only the books are left."""
        written, self._to_bump = self._to_bump, []
        if written:
            core.bump_versions(written)
        if written and not has_run:
            self._launch(scalars, found_inf)
        if self._has_new_state:
            self._table.fill(layout.SCALAR_ROW, self._members.groups)
            self._has_new_state = False
