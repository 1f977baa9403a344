"""Orders a tape's ops into stages. A stage is one kernel, or calls that are left to torch."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache

from optim_compile.lowerings.ir.program import Domain
from optim_compile.runtime.backend import Kernel
from optim_compile.runtime.eligibility import Column, Extent, Order, Signature
from optim_compile.runtime.kernels import NO_KERNEL, backend_for, load_kernel, no_backend

from .body import body_of, lowering_obstacle, trial_of
from .fused import Fused, obstacle_of
from .layout import Layout
from .tape import Cell, Op, Tape

_EXTENTS = {
    Domain.ELEMENT: Extent.ELEMENTS,
    Domain.TENSOR: Extent.COUNTER,
    Domain.ROW: Extent.ROWS,
    Domain.COLUMN: Extent.COLUMNS,
}


@dataclass(frozen=True, eq=False)
class LaunchKey:
    """Stages with the same key can share a launch."""

    kernel: Kernel
    signature: Signature


_launch_key = cache(LaunchKey)


@dataclass
class KernelStage:
    ops: list[Op]
    key: LaunchKey
    kernel: Kernel  # This is the key's, with this step's variable names.
    operands: list[int]  # Cells are given by their indices.
    outputs: list[Cell]  # These are the operands that do not exist before it.
    bumped: list[int]
    numbers: list[int]
    borrowed: list[Cell]
    moved: list[Layout]  # It reads or writes each of these.
    dropped: Sequence[int] = ()  # Nothing needs these cells after it.


@dataclass
class TorchStage:
    ops: list[Op]
    dropped: Sequence[Sequence[int]] = ()  # This has the cells to let go after each op.


class _Scheduler:
    """Puts each op in the last kernel that can take it, or among the first torch calls that it may join."""

    def __init__(self, tape: Tape) -> None:
        self.tape, self.stages = tape, list[Fused | list[Op]]([[]])
        self._maker: dict[Cell, Fused | list[Op]] = {}
        self._uses: dict[Cell, list[tuple[Fused | list[Op], Cell, bool]]] = defaultdict(list)

    def _earliest(self, op: Op, accesses: list[tuple[Cell, bool]]) -> int:
        places = {id(stage): at for at, stage in enumerate(self.stages)}
        bounds = [places[id(self._maker[cell])] for cell in op.operands if cell in self._maker]
        for cell, writes in accesses:
            for stage, other, other_writes in self._uses[cell.base]:
                if writes or other_writes:  # A kernel takes two views of one tensor for unrelated.
                    bounds.append(places[id(stage)] + (other is not cell and isinstance(stage, Fused)))
        return max(bounds, default=0)

    def add(self, op: Op, is_fused: bool) -> None:
        is_view = not op.written and all(cell.viewed for cell in op.made)
        accesses = [] if is_view else [(cell, cell in op.written or cell in op.made) for cell in op.operands]
        accesses += [(cell, True) for cell in op.made if not cell.viewed]
        at = self._earliest(op, accesses)
        stage: Fused | list[Op] | None
        if is_fused:
            stage = next(
                (s for s in reversed(self.stages[at:]) if isinstance(s, Fused) and s.takes(op)), None
            )
            if stage is None:
                self.stages.append(stage := Fused(self.tape))
            stage.add(op)
        else:
            stage = next((s for s in self.stages[at:] if isinstance(s, list)), None)
            if stage is None:
                self.stages.insert(at + 1, stage := [])
            stage.append(op)
        self._maker.update(dict.fromkeys(op.made, stage))
        for cell, writes in accesses:
            self._uses[cell.base].append((stage, cell, writes))


def _extent_of(cell: Cell, fused: Fused) -> Extent:
    """In a kernel on single values their shapes may differ, and only a counter can have any."""
    is_single = fused.frame is not None and fused.frame.size == 1
    if is_single and cell.layout.shape != fused.operands[0].layout.shape:
        return Extent.COUNTER
    return _EXTENTS[fused.domain_of(cell)]


def _starts_state(op: Op, ops: Sequence[Op], kept: Collection[Cell]) -> bool:
    """Torch makes new state, so that the first step can use the kernel of the later ones."""
    if op.effect.call is None or op.effect.call.name != "same" or not op.made or op.made[0] not in kept:
        return False
    return not op.read_by_kernel or any(op.made[0] in later.written for later in ops)


class Plan:
    def __init__(
        self,
        tape: Tape,
        ops: Sequence[Op],
        kept: Collection[Cell],
        backend: str | None,
        fuses: bool = True,
        starts_state: bool = True,
    ) -> None:
        """`kept` are the cells that something reads after these ops."""
        self.tape, self._backend = tape, backend
        self.build_failure: str | None = None
        self.left_to_torch: dict[Op, str] = {}  # This gives the reason for each, if there is one to tell.
        for op in ops:
            reason = obstacle_of(op, tape) if fuses else ""
            if reason is not None or (starts_state and _starts_state(op, ops, kept)):
                self.left_to_torch[op] = reason or ""
        self.stages: list[KernelStage | TorchStage] = []
        while not self._schedule(ops, kept):
            pass
        self._drop_after_last_use(kept)

    def _schedule(self, ops: Sequence[Op], kept: Collection[Cell]) -> bool:
        """Returns False if it has found more ops that must be left to torch."""
        scheduler, users = _Scheduler(self.tape), defaultdict(set)
        for op in ops:
            scheduler.add(op, op not in self.left_to_torch)
        for number, stage in enumerate(scheduler.stages):
            for op in stage if isinstance(stage, list) else stage.ops:
                for cell in (*op.operands, *op.results):
                    users[cell].add(number)
        needed = {*kept, *(cell for cell, numbers in users.items() if len(numbers) > 1)}
        for stage in scheduler.stages:
            if isinstance(stage, Fused) and (misfits := stage.find_operands(needed)):
                self.left_to_torch |= dict.fromkeys(misfits, "a kernel cannot keep such a tensor in memory")
                return False
        self.stages = []
        for stage in scheduler.stages:
            if isinstance(stage, list):
                self.stages += [TorchStage(stage)] if stage else []
            elif stage.has_effect:
                if isinstance(built := self._kernel_stage(stage), str):
                    self._leave_out_culprits(stage, built)
                    return False
                self.stages.append(built)
        return True

    def _leave_out_culprits(self, fused: Fused, failure: str) -> None:
        """If no single op is to blame for a kernel that could not be built, torch gets all of them."""
        assert fused.frame is not None
        backend, culprits = backend_for(fused.frame.device, self._backend), dict[Op, str]()
        if backend and failure.startswith(NO_KERNEL):
            reasons = {op: lowering_obstacle(trial_of(op, fused), backend) for op in fused.ops}
            culprits = {op: reason for op, reason in reasons.items() if reason}
        if not culprits:
            self.build_failure = failure
        self.left_to_torch |= culprits or dict.fromkeys(fused.ops, failure)

    def _kernel_stage(self, fused: Fused) -> KernelStage | str:
        assert fused.frame is not None
        (body, numbers), device = body_of(fused), fused.frame.device
        name = backend_for(device, self._backend)
        kernel = load_kernel(body, name, device) if name else no_backend(device)
        if isinstance(kernel, str):
            return kernel
        # No column counts as written, since a launch would then bump the versions that `.data` hides.
        columns = (
            Column(_extent_of(cell, fused), cell.layout.dtype, False, at)
            for at, cell in enumerate(fused.operands)
        )
        signature = Signature(tuple(columns), device, Order.MATRICES if fused.uses_axes else Order.DENSE)
        versioned = {
            op.operands[at] for op in fused.ops for at in op.effect.written if at not in op.unversioned
        }
        return KernelStage(
            fused.ops,
            _launch_key(kernel, signature),
            replace(kernel, source=body),
            [cell.index for cell in fused.operands],
            [cell for cell in fused.operands if cell in fused.made],
            [cell.index for cell in fused.operands if cell in versioned and cell not in fused.made],
            numbers,
            fused.borrowed,
            [x.layout for x in fused.operands for _ in range((x not in fused.made) + (x in fused.changed))],
        )

    def _drop_after_last_use(self, kept: Collection[Cell]) -> None:
        made = {cell for stage in self.stages for op in stage.ops for cell in op.made}.difference(kept)
        self.has_temporaries = False

        def last_used_by(ops: list[Op]) -> list[int]:
            ending = made.intersection(cell for op in ops for cell in (*op.operands, *op.results))
            made.difference_update(ending)
            return [cell.index for cell in ending]

        for stage in reversed(self.stages):
            in_memory = (
                stage.outputs if isinstance(stage, KernelStage) else [c for x in stage.ops for c in x.made]
            )
            self.has_temporaries |= any(not (c.layout.size == 1 or c.viewed or c in kept) for c in in_memory)
            if isinstance(stage, KernelStage):
                stage.dropped = last_used_by(stage.ops)
            else:
                stage.dropped = [last_used_by([op]) for op in reversed(stage.ops)][::-1]

    @property
    def has_kernels(self) -> bool:
        return any(isinstance(stage, KernelStage) for stage in self.stages)
