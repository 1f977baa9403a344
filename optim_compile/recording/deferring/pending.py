"""The ops that have been held back, in runs that each become one launch."""

import weakref
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..costs import Tally
from ..fusion.effects import Effect
from ..fusion.layout import Layout
from ..fusion.planning import KernelStage, Plan
from ..fusion.running import Batch, Runner
from ..fusion.tape import Cell, Tape

_LONGEST_RUN = 96
_MOST_PLANS = 4096
_MOST_KERNELS = 32  # A step whose runs keep changing would otherwise never stop compiling.


@dataclass(eq=False)
class _Memory:
    """A storage that held-back ops use. It is not kept alive, so a dead temporary is never stored."""

    storage: "weakref.ref[UntypedStorage]"
    slots: dict[tuple[Any, Layout], "_Slot"] = field(default_factory=dict)
    runs: dict["_Run", None] = field(default_factory=dict)
    written: "_Slot | None" = None  # If it is set, there is one run, which uses no other slot.


@dataclass(eq=False)
class _Slot:
    memory: _Memory
    layout: Layout
    tensor: Tensor | None  # It is None for the result of a held-back op.


@dataclass(eq=False)
class _Run:
    shape: tuple[int, ...]
    # Each op has its place in the step, its effect, its operands and new result, and its numbers.
    ops: list[tuple[int, Effect, tuple[_Slot, ...], Sequence[Any]]] = field(default_factory=list)
    memories: dict[_Memory, None] = field(default_factory=dict)


class Plans:
    """An optimizer's plans, by the runs that they serve."""

    def __init__(self, backend: str | None) -> None:
        self._backend, self._plans, self.runner = backend, dict[Hashable, Plan](), Runner()
        self._kernels: set[object] = set()
        self.obstacle: str | None = None  # This says why a kernel could not be built.

    def get(self, ops: tuple[tuple[Effect, tuple[int, ...]], ...], kept: tuple[int, ...]) -> Plan:
        """Slots are numbered in the order of their first use, as the plan's cells are."""
        if (plan := self._plans.get((ops, kept))) is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[ops, kept] = self._build(ops, kept)
        return plan

    def _build(self, ops: tuple[tuple[Effect, tuple[int, ...]], ...], kept: tuple[int, ...]) -> Plan:
        tape, recorded, numbers = Tape(), [], 0
        for effect, slots in ops:
            operands: list[Cell] = []
            for slot, layout in zip(slots, effect.form.layouts):
                operands.append(tape.cells[slot] if slot < len(tape.cells) else tape.new_cell(layout))
            places = range(numbers, numbers := numbers + len(effect.form.number_types))
            recorded.append(tape.op(effect, operands, places, effect.written))  # Versions have been bumped.
        fuses = len(self._kernels) < _MOST_KERNELS
        plan = Plan(
            tape, recorded, {tape.cells[slot] for slot in kept}, self._backend, fuses, starts_state=False
        )
        self._kernels.update(stage.key for stage in plan.stages if isinstance(stage, KernelStage))
        self.obstacle = self.obstacle or plan.build_failure
        return plan


class Pending:
    def __init__(self, plans: Plans, tally: Tally) -> None:
        self._plans, self._tally, self._count = plans, tally, 0
        self._memories: dict[int, _Memory] = {}
        self.runs: dict[_Run, None] = {}

    def _find(self, storage: UntypedStorage) -> _Memory | None:
        memory = self._memories.get(id(storage))
        return memory if memory is not None and memory.runs and memory.storage() is storage else None

    def is_written(self, storage: UntypedStorage) -> bool:
        memory = self._find(storage)
        return memory is not None and memory.written is not None

    def flush_for(self, storages: Iterable[UntypedStorage]) -> None:
        """Runs what reads or writes these."""
        runs = [run for memory in map(self._find, storages) if memory for run in memory.runs]
        if runs:
            self.flush(dict.fromkeys(runs))

    def _runs_before(
        self, effect: Effect, tensors: list[Tensor], storages: list[UntypedStorage]
    ) -> list[_Run]:
        """Returns the runs that the op can join, and flushes the others that it has to follow."""
        shape = max((effect.results[0].layout.shape, *(x.shape for x in effect.form.layouts)), key=len)
        joined, flushed, shares_elements = dict[_Run, None](), dict[_Run, None](), set[_Run]()
        for at, (tensor, storage, layout) in enumerate(zip(tensors, storages, effect.form.layouts)):
            if (memory := self._find(storage)) is None:
                continue
            if layout.shape:
                shares_elements.update(memory.runs)
            if memory.written or at in effect.written:
                is_same = len(memory.slots) == 1 and (tensor.storage_offset(), layout) in memory.slots
                (joined if is_same else flushed).update(memory.runs)
        for run in joined:
            # A single value may come from any parameter. Joining through it would tie all of them together.
            fits = run in shares_elements if shape else len(joined) == 1
            if not fits or len(run.ops) >= _LONGEST_RUN or (len(joined) > 1 and run.shape != shape):
                flushed[run] = None
        if flushed:
            self.flush(flushed)
        return [run for run in joined if run not in flushed] or [_Run(shape)]

    def _slot(
        self, run: _Run, storage: UntypedStorage, key: tuple[Any, Layout], tensor: Tensor | None
    ) -> _Slot:
        if (memory := self._find(storage)) is None:
            memory = self._memories[id(storage)] = _Memory(weakref.ref(storage))
        memory.runs[run] = run.memories[memory] = None
        if key not in memory.slots:
            memory.slots[key] = _Slot(memory, key[1], tensor)
        return memory.slots[key]

    def add(
        self, effect: Effect, tensors: list[Tensor], storages: list[UntypedStorage], numbers: list[Any]
    ) -> Tensor:
        """Returns the op's result, which has no values yet."""
        run, *others = self._runs_before(effect, tensors, storages)
        for other in others:
            run.ops = sorted(run.ops + other.ops, key=itemgetter(0))
            del self.runs[other]
            for memory in other.memories:
                del memory.runs[other]
                memory.runs[run] = run.memories[memory] = None
        slots = [
            self._slot(run, storage, (tensor.storage_offset(), layout), tensor)
            for tensor, storage, layout in zip(tensors, storages, effect.form.layouts)
        ]
        if effect.written:
            result, target = tensors[effect.written[0]], slots[effect.written[0]]
        else:
            result = (layout := effect.results[0].layout).empty()
            slots.append(target := self._slot(run, result.untyped_storage(), (0, layout), None))
        target.memory.written, self._count, self.runs[run] = target, self._count + 1, None
        run.ops.append((self._count, effect, tuple(slots), numbers))
        return result

    def flush(self, runs: dict[_Run, None] | None = None) -> None:
        """Without `runs`, it runs everything. Runs never depend on each other."""
        batches: dict[Plan, Batch] = {}
        for run in list(self.runs if runs is None else runs):
            numbers: dict[_Slot, int] = {}
            ops = tuple(
                [(op[1], tuple([numbers.setdefault(x, len(numbers)) for x in op[2]])) for op in run.ops]
            )
            tensors = list(map(_tensor_of, numbers))
            kept = [at for at, slot in enumerate(numbers) if slot.tensor is None and tensors[at] is not None]
            plan = self._plans.get(ops, tuple(kept))
            if plan not in batches:
                batches[plan] = Batch([None if x is None else [] for x in tensors], [], [])
            batch = batches[plan]
            batch.rows = range(len(batch.rows) + 1)
            batch.numbers.append(tuple([number for op in run.ops for number in op[3]]))
            for column, tensor in zip(batch.columns, tensors):
                if column is not None:
                    column.append(tensor)
            del self.runs[run]
            for memory in run.memories:
                del memory.runs[run]
                if not memory.runs:
                    memory.slots.clear()
                    memory.written = None
            self._tally.add_run(plan)
        if batches:
            self._tally.launches += len(batches)
            self._plans.runner.run(list(batches.items()))


def _tensor_of(slot: _Slot) -> Tensor | None:
    """None for a result that nothing can read any more."""
    if slot.tensor is not None or (storage := slot.memory.storage()) is None:
        return slot.tensor
    shape, strides, dtype, device = slot.layout
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)
