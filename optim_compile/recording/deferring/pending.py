"""The ops that have been held back, in runs that each become one launch."""

import weakref
from collections.abc import Collection, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from optim_compile.adapters import dispatching

from ..costs import Tally
from ..fusion.effects import Effect
from ..fusion.layout import Layout
from ..fusion.planning import KernelStage, Plan
from ..fusion.running import Batch, Runner
from ..fusion.tape import Cell, Tape

_LONGEST_RUN = 96
_MOST_PLANS = 4096
_MOST_KERNELS = 32  # A step whose runs keep changing would otherwise never stop compiling.
# Held-back ops keep alive what the step has replaced or dropped. When it has made this much, old ones run.
_MOST_NEW_BYTES = 1 << 28
_RECENT_RUNS = 4  # These may belong to the parameter at hand, so they go on waiting.


class _Memory:
    """A storage that held-back ops use. It is not kept alive, so a dead temporary is never stored."""

    __slots__ = ("is_written", "runs", "slots", "storage")

    def __init__(self, storage: UntypedStorage) -> None:
        self.storage = weakref.ref(storage)
        self.runs: _Runs = {}
        self.slots: list[_Slot] = []  # It has one for each offset and layout with which it is used.
        self.is_written = False  # If it is set, there is one run and one slot.


class _Slot:
    __slots__ = ("layout", "memory", "offset", "tensor")

    def __init__(self, memory: _Memory, offset: Any, layout: Layout, tensor: Tensor | None) -> None:
        self.memory, self.offset, self.layout = memory, offset, layout
        self.tensor = tensor  # It is None for the result of a held-back op.

    def find_tensor(self) -> Tensor | None:
        """Returns None for a result that nothing can read any more."""
        if self.tensor is not None or (storage := self.memory.storage()) is None:
            return self.tensor
        shape, strides, dtype, device = self.layout
        return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, shape, strides)


class _Run:
    __slots__ = ("memories", "ops", "shape")

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.memories: dict[_Memory, None] = {}
        # Each op has its place in the step, its effect, its operands and new result, and its numbers.
        self.ops: list[tuple[int, Effect, list[_Slot], Sequence[Any]]] = []


_Runs = dict[_Run, None]  # This is a set that keeps its order.


class _Planned(NamedTuple):
    plan: Plan
    tally: Tally  # This is what each run with the plan adds to the step's.


class _Outline(NamedTuple):
    """All that a run's plan depends on. Slots are numbered by their first use, as the plan's cells are."""

    effects: tuple[Effect, ...]
    slots: tuple[int, ...]  # This has the operands and the new result of each op in turn.
    kept: tuple[int, ...]  # These results can still be read.

    def planned(self, backend: str | None, fuses: bool) -> _Planned:
        tape, ops, slots, number_count, tally = Tape(), [], iter(self.slots), 0, Tally()
        for effect in self.effects:
            operands: list[Cell] = []
            for layout, slot in zip(effect.form.layouts, slots):
                operands.append(tape.cells[slot] if slot < len(tape.cells) else tape.new_cell(layout))
            if not effect.written:
                next(slots)
            places = range(number_count, number_count + len(effect.form.number_types))
            number_count = places.stop
            ops.append(tape.op(effect, operands, places, effect.written))  # Versions have been bumped.
            tally.add_op(effect)
        plan = Plan(tape, ops, {tape.cells[slot] for slot in self.kept}, backend, fuses, starts_state=False)
        tally.add_run(plan)
        return _Planned(plan, tally)


class Plans:
    """An optimizer's plans, by the runs that they serve."""

    def __init__(self, backend: str | None) -> None:
        self._backend, self._plans, self.runner = backend, dict[_Outline, _Planned](), Runner()
        self._kernels: set[object] = set()
        self.obstacle: str | None = None  # This says why a kernel could not be built.
        self.is_building = False

    def get(self, outline: _Outline) -> _Planned:
        if (planned := self._plans.get(outline)) is not None:
            return planned
        try:
            self.is_building = True
            with dispatching.shown_to_function_modes():  # Tracing a kernel relies on some.
                planned = outline.planned(self._backend, fuses=len(self._kernels) < _MOST_KERNELS)
        finally:
            self.is_building = False
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        self._plans[outline], plan = planned, planned.plan
        self._kernels.update(stage.key for stage in plan.stages if isinstance(stage, KernelStage))
        self.obstacle = self.obstacle or plan.build_failure
        return planned


class Pending:
    def __init__(self, plans: Plans, tally: Tally) -> None:
        self._plans, self._tally, self._count = plans, tally, 0
        self._memories: dict[int, _Memory] = {}  # They are found by the ids of their storages.
        self.runs: _Runs = {}
        self.new_bytes = 0  # The step has made tensors of about this size since old runs were last flushed.

    def _find(self, storage: UntypedStorage) -> _Memory | None:
        memory = self._memories.get(id(storage))
        return memory if memory is not None and memory.runs and memory.storage() is storage else None

    def is_written(self, storage: UntypedStorage) -> bool:
        memory = self._find(storage)
        return memory is not None and memory.is_written

    def flush_for(self, storages: Iterable[UntypedStorage]) -> None:
        """Runs what reads or writes these."""
        if runs := {run: None for memory in map(self._find, storages) if memory for run in memory.runs}:
            self.flush(runs)

    def _run_for(self, effect: Effect, tensors: list[Tensor], storages: list[UntypedStorage]) -> _Run:
        """Of the runs that the op has to follow, this merges those that it can join, and flushes the rest."""
        joined: _Runs = {}
        flushed: _Runs = {}
        shares_elements: _Runs = {}
        for at, layout in enumerate(effect.form.layouts):
            if (memory := self._find(storages[at])) is None:
                continue
            if layout.shape:
                shares_elements |= memory.runs
            if memory.is_written or at in effect.written:
                slot, *others = memory.slots
                is_same = not others and slot.layout == layout and slot.offset == tensors[at].storage_offset()
                (joined if is_same else flushed).update(memory.runs)
        for run in joined:
            # A single value may come from any parameter. Joining through it would tie all of them together.
            fits = run in shares_elements if effect.shape else len(joined) == 1
            if not fits or len(run.ops) >= _LONGEST_RUN or (len(joined) > 1 and run.shape != effect.shape):
                flushed[run] = None
        if flushed:
            self.flush(flushed)
            joined = {run: None for run in joined if run not in flushed}
        if not joined:
            return self._new_run(effect.shape)
        first, *rest = joined
        for run in rest:
            first.ops = sorted(first.ops + run.ops, key=itemgetter(0))
            del self.runs[run]
            for memory in run.memories:
                del memory.runs[run]
                memory.runs[first] = first.memories[memory] = None
        return first

    def _new_run(self, shape: tuple[int, ...]) -> _Run:
        if self.new_bytes > _MOST_NEW_BYTES:
            self.new_bytes = 0
            self.flush(list(self.runs)[:-_RECENT_RUNS])
        return _Run(shape)

    def _slot(self, run: _Run, storage: UntypedStorage, layout: Layout, tensor: Tensor | None) -> _Slot:
        if (memory := self._find(storage)) is None:
            memory = self._memories[id(storage)] = _Memory(storage)
        memory.runs[run] = run.memories[memory] = None
        if memory.is_written:  # The op could not have joined this run with another view of it.
            return memory.slots[0]
        offset = 0 if tensor is None else tensor.storage_offset()
        for slot in memory.slots:
            if slot.offset == offset and slot.layout == layout:
                return slot
        memory.slots.append(slot := _Slot(memory, offset, layout, tensor))
        return slot

    def add(
        self, effect: Effect, tensors: list[Tensor], storages: list[UntypedStorage], numbers: list[Any]
    ) -> Tensor:
        """Returns the op's result, which has no values yet."""
        run, layout = self._run_for(effect, tensors, storages), effect.results[0].layout
        # An allocation can fail, so it comes before the run changes.
        result = tensors[effect.written[0]] if effect.written else layout.empty()
        slots = [self._slot(run, *operand) for operand in zip(storages, effect.form.layouts, tensors)]
        if effect.written:
            slots[effect.written[0]].memory.is_written = True
        else:
            slots.append(self._slot(run, storage := result.untyped_storage(), layout, None))
            slots[-1].memory.is_written = True
            self.new_bytes += storage.nbytes()
        self._count += 1
        self.runs[run] = None
        run.ops.append((self._count, effect, slots, numbers))
        return result

    def _take(self, run: _Run) -> tuple[_Outline, list[Tensor | None], tuple[Any, ...]]:
        """Forgets the run. Returns its outline, and the tensors and numbers for its plan."""
        places: dict[_Slot, int] = {}
        _, effects, operands, numbers = zip(*run.ops)
        slots = tuple([places.setdefault(slot, len(places)) for own in operands for slot in own])
        tensors = [slot.find_tensor() for slot in places]
        kept = tuple([at for slot, at in places.items() if slot.tensor is not tensors[at]])
        del self.runs[run]
        for memory in run.memories:
            del memory.runs[run]
            if not memory.runs:
                memory.slots.clear()
        return _Outline(effects, slots, kept), tensors, tuple([x for own in numbers for x in own])

    def flush(self, runs: Collection[_Run] | None = None) -> None:
        """Without `runs`, it runs everything. Runs never depend on each other."""
        if runs is None:
            runs, self.new_bytes = list(self.runs), 0
        if not runs:
            return
        with dispatching.hidden_from_function_modes():
            alike: dict[_Outline, list[Any]] = {}
            for outline, *row in map(self._take, runs):
                alike.setdefault(outline, []).append(row)
            plans: dict[_Outline, _Planned] = {}
            try:
                for outline in alike:
                    plans[outline] = self._plans.get(outline)
            finally:  # If a build is interrupted, the ops must still take effect.
                self._run([(plans.get(x) or x.planned(None, fuses=False), rows) for x, rows in alike.items()])

    def _run(self, work: list[tuple[_Planned, list[Any]]]) -> None:
        jobs = []
        for (plan, tally), rows in work:
            tensors, numbers = zip(*rows)
            columns = [None if column[0] is None else list(column) for column in zip(*tensors)]
            jobs.append((plan, Batch(columns, list(numbers), range(len(rows)))))
            self._tally.runs += len(rows)
            self._tally.ops += tally.ops * len(rows)
            self._tally.saved += tally.saved * len(rows)
        self._tally.launches += len(jobs)
        self._plans.runner.run(jobs)
