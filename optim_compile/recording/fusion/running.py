"""Runs plans on real tensors. Stages that have the same kernel share a launch, whatever their plans."""

from collections.abc import Container, Iterator, Sequence
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from optim_compile.runtime.checks import checks
from optim_compile.runtime.launch import Launch

from .planning import KernelStage, LaunchKey, Plan, TorchStage
from .tape import Cell, Op

_MOST_LAUNCHES = 128
_SHAPES_KEPT = 64
# Plans with temporaries take this many elements at a time. That bounds their memory, and suits a CPU's cache.
_WAVE_ELEMENTS = {"cpu": 1 << 19}
_WAVE_ELEMENTS_ON_GPU = 1 << 26


class Batch:
    """The tensors and numbers of a tape, for each of the parameters that it serves."""

    __slots__ = ("columns", "numbers", "rows", "shared")

    def __init__(
        self,
        columns: list[Any],
        numbers: list[tuple[Any, ...]],
        rows: Sequence[int],
        shared: "Batch | None" = None,
    ) -> None:
        self.columns = columns  # For each cell, this has a list of tensors, or None while there are none.
        self.numbers, self.rows = numbers, rows  # Each parameter names its row of numbers.
        self.shared = shared  # This has the cells of another tape, with one tensor each.

    def part(self, start: int, stop: int) -> "Batch":
        columns = [column and column[start:stop] for column in self.columns]
        return Batch(columns, self.numbers, self.rows[start:stop], self.shared)

    def adopt_results(self, parts: list["Batch"]) -> None:
        """Takes over the tensors that its parts have made and kept."""
        for index, column in enumerate(parts[0].columns):
            if column and self.columns[index] is None:
                self.columns[index] = [tensor for part in parts for tensor in part.columns[index]]


Job = tuple[Plan, Batch]


def _column(cell: Cell, plan: Plan, batch: Batch) -> list[Tensor]:
    if cell.tape is plan.tape:
        return batch.columns[cell.index]
    assert batch.shared is not None
    return batch.shared.columns[cell.index] * len(batch.rows)


def _call_torch(op: Op, plan: Plan, batch: Batch) -> None:
    columns: list[Any] = [_column(cell, plan, batch) for cell in op.operands]
    for at in op.unversioned:
        columns[at] = [tensor.data for tensor in columns[at]]
    columns += [[batch.numbers[row][at] for row in batch.rows] for at in op.numbers]
    returned = list(map(op.effect.caller, *columns or [batch.rows]))
    for cell, tensors in zip(
        op.results, [returned] if op.effect.container is None else zip(*filter(None, returned))
    ):
        if cell in op.made:
            if (given := batch.columns[cell.index]) is None:
                batch.columns[cell.index] = list(tensors)
            else:
                for target, tensor in zip(given, tensors):
                    target.data.copy_(tensor)


def _run_torch_stage(stage: TorchStage, plan: Plan, batch: Batch) -> None:
    with torch.no_grad():
        for op, dropped in zip(stage.ops, stage.dropped):
            _call_torch(op, plan, batch)
            for index in dropped:
                batch.columns[index] = None


def _allocate(cell: Cell, batch: Batch) -> list[Tensor]:
    layout, model = cell.layout, cell.tape.model
    if model is None or layout.size == 1:
        return [layout.empty() for _ in batch.rows]
    return [torch.empty_like(x, dtype=layout.dtype, device=layout.device) for x in batch.columns[model.index]]


def _scalars_of(stage: KernelStage, plan: Plan, batch: Batch) -> tuple[list[Any], Sequence[int]]:
    """Returns the rows of scalars end to end, and which row each parameter reads."""
    places = stage.numbers
    if not stage.borrowed:
        return [row[at] for row in batch.numbers for at in places], batch.rows
    rows = [[row[at] for at in places] for row in batch.numbers]
    borrowed = [_column(cell, plan, batch) for cell in stage.borrowed]
    if all(cell.tape is not plan.tape for cell in stage.borrowed):
        shared = [column[0].item() if column[0].is_cpu else column[0] for column in borrowed]
        return [value for row in rows for value in (*row, *shared)], batch.rows
    own = (value for row, *tensors in zip(batch.rows, *borrowed) for value in (*rows[row], *tensors))
    return list(own), range(len(batch.rows))


def _run_in_torch(parts: list[tuple[KernelStage, Plan, Batch]], rejected: Container[int]) -> None:
    """A launch rejects a row only if an op has laid out its result by chance, or by value."""
    rows = [(*part, at) for part in parts for at in range(len(part[2].rows))]
    for row, (stage, plan, batch, at) in enumerate(rows):
        if row in rejected:
            _run_torch_stage(TorchStage(stage.ops, [()] * len(stage.ops)), plan, batch.part(at, at + 1))


def _waves(jobs: list[Job]) -> Iterator[list[Job]]:
    """Each wave is run to its end before the next starts. A batch may be split among several."""
    wave: list[Job] = []
    filled = 0
    for plan, batch in jobs:
        inputs = [column for column in batch.columns if column] if plan.has_temporaries else ()
        if not inputs:
            wave.append((plan, batch))
            continue
        largest, start, parts = max(inputs, key=lambda column: column[0].numel()), 0, []
        capacity = _WAVE_ELEMENTS.get(largest[0].device.type, _WAVE_ELEMENTS_ON_GPU)
        for at, size in enumerate(map(Tensor.numel, largest)):
            if filled and filled + size > capacity:
                if at > start:
                    parts.append(batch.part(start, at))
                    wave.append((plan, parts[-1]))
                yield wave
                wave, filled, start = [], 0, at
            filled += size
        if not parts:
            wave.append((plan, batch))
            continue
        parts.append(batch.part(start, len(largest)))
        yield [*wave, (plan, parts[-1])]
        wave, filled = [], 0
        batch.adopt_results(parts)
    yield wave


class Runner:
    """Keeps the launches of one optimizer. Between steps they hold no tensor."""

    def __init__(self) -> None:
        self._launches: dict[tuple[LaunchKey, int], tuple[Launch, list[int]]] = {}

    def run(self, jobs: list[Job]) -> None:
        """The jobs must not write what another one reads or writes."""
        for wave in _waves(jobs) if any([plan.has_temporaries for plan, _ in jobs]) else (jobs,):
            pending = [(iter(plan.stages), plan, batch) for plan, batch in wave]
            while pending:
                pending = self._advance(pending)

    def _advance(self, pending: list[Any]) -> list[Any]:
        """Runs each job up to its next kernel, and then those kernels."""
        by_key: dict[LaunchKey, list[tuple[KernelStage, Plan, Batch]]] = {}
        unfinished = []
        for job in pending:
            stages, plan, batch = job
            for stage in stages:
                if type(stage) is TorchStage:
                    _run_torch_stage(stage, plan, batch)
                    continue
                by_key.setdefault(stage.key, []).append((stage, plan, batch))
                if stage is not plan.stages[-1]:
                    unfinished.append(job)
                break
        for key, parts in by_key.items():
            self._launch(key, parts)
        return unfinished

    def _launch_for(self, stage: KernelStage, scalar_rows: list[int]) -> Launch:
        key = stage.key, len(scalar_rows)
        launch, known_rows = self._launches.get(key) or (None, None)
        if launch is None:
            if len(self._launches) >= _MOST_LAUNCHES:
                del self._launches[next(iter(self._launches))]
            launch = Launch([stage.kernel], stage.key.signature, shapes_kept=_SHAPES_KEPT)
            launch.set_rows(range(len(scalar_rows)), scalar_rows)
        elif scalar_rows == known_rows:
            return launch
        launch.table.set_scalar_rows(scalar_rows)
        self._launches[key] = launch, scalar_rows
        return launch

    def _launch(self, key: LaunchKey, parts: list[tuple[KernelStage, Plan, Batch]]) -> None:
        sources: list[list[Tensor]] = [[] for _ in key.signature.columns]
        scalars: list[Any] = []
        scalar_rows: list[int] = []
        bumped: list[Tensor] = []
        offset = 0  # The earlier parts have this many rows of scalars.
        for stage, plan, batch in parts:
            columns = batch.columns
            for cell in stage.outputs:
                if columns[cell.index] is None:
                    columns[cell.index] = _allocate(cell, batch)
            for source, index in zip(sources, stage.operands):
                source += columns[index]
            for index in stage.bumped:
                bumped += columns[index]
            values, rows = _scalars_of(stage, plan, batch)
            scalars += values
            scalar_rows += map(int.__add__, rows, repeat(offset)) if offset else rows
            offset += len(batch.numbers) if rows is batch.rows else len(rows)
        launch = self._launch_for(parts[0][0], scalar_rows)
        try:
            rejected = launch.bind(sources)
            checks().bump_versions(bumped)
            launch.run(scalars)
        finally:
            launch.release()
        if rejected:
            _run_in_torch(parts, rejected)
        for stage, _, batch in parts:
            for index in stage.dropped:
                batch.columns[index] = None
