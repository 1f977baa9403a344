"""The tasks that work on one number for each tensor: scalar maths, counters and totals."""

from collections.abc import Hashable, Iterable, Sequence

import torch

from ..ir import table
from ..ir.program import Kind, Value
from ..ir.stages import Loop, Stage
from .layout import THREADS, Grid
from .operands import GEOMETRY, NUMEL, Area, Operands, blocks_of, size_of
from .ops import assignments, cast
from .step_totals import CLOCKS, Reading, StepTotals, terms_of
from .tasks import Task

_LIVE = ", mask=live"
# Every thread of a loop can repeat these, which saves a launch. They are few instructions even in float64.
_CHEAP_OPS = {
    *("load", "constant", "extent", "to_dtype", "add", "sub", "mul", "fma", "neg", "abs", "where"),
    *("eq", "ne", "lt", "le", "gt", "ge", "maximum", "minimum", "noise_key"),
    *("logical_and", "logical_or", "logical_not", "round_to_bfloat16", "round_to_float16"),
}


class ScalarPrinter:
    """It is asked for a kernel's stages in order, and remembers which values have reached their slots."""

    def __init__(self, operands: Operands, step: StepTotals, turn: int) -> None:
        """`turn` counts the kernels of its part. The last is the update, and the others give totals."""
        self._operands, self._step, self._turn = operands, step, turn
        self._program, self._names = operands.program, operands.names
        self._scalars = self._program.positions(Kind.SCALAR)
        self._in_slots: set[Value] = set()
        self.is_update = turn == len(step.links.totals)

    def _needed(self, roots: Iterable[Value]) -> list[Value]:
        needed = set(roots)
        for value in reversed(self._program.values):
            if value in needed and not (value.is_reduction or value in self._in_slots):
                needed.update(value.args)
        return [value for value in self._program.values if value in needed]

    def _place_of(self, value: Value) -> int | None:
        """In a row of hyperparameters."""
        is_scalar = value.op == "load" and value.literal in self._scalars
        return self._scalars.index(int(value.literal)) if is_scalar else None

    def _total_read_by(self, value: Value) -> int | None:
        place, earlier = self._place_of(value), self._step.links.totals[: self._turn]
        return earlier.index(place) if place in earlier else None

    def skips(self, adds_terms: bool = False) -> Reading:
        """A total is taken even for a step that is skipped, since its norm is reported."""
        return self._step.skips(adds_terms) if self.is_update else Reading("0", [], set())

    def maths(self, roots: Iterable[Value], stored: Iterable[int] = ()) -> tuple[list[str], set[Hashable]]:
        """Lines that compute `roots` where `live`, and what they read. `stored` counters get addresses."""
        operands, values, reads = self._operands, self._needed(roots), set[Hashable]()
        loads = [int(v.literal) for v in values if v.op == "load" and v not in self._in_slots]
        counters = [position for position in loads if position not in self._scalars]
        reads |= operands.inputs(counters) | operands.own(self._in_slots.intersection(values))

        def read(value: Value) -> str:
            if value.is_reduction:
                return f"{self._names[value]}_combined"
            if (total := self._total_read_by(value)) is not None:
                return f"total{total}"
            if (place := self._place_of(value)) is None:
                return operands.load(int(value.literal), operands.pointer(int(value.literal)), _LIVE)
            if place == self._step.links.clock:
                reads.add(CLOCKS)
            return f"scalar(numbers, addresses, first_scalar + {place}, live)"

        lines = operands.addresses(sorted({*counters, *stored}), _LIVE)
        if len(counters) < len(loads):
            group = f"tl.load(table + {table.SCALAR_ROW} * rows + r{_LIVE}, other=0)"
            lines.append(f"first_scalar = {group} * {len(self._scalars)}")
        for value in values:
            if value in self._in_slots:
                lines.append(f"{self._names[value]} = {operands.load_slot(value, _LIVE)}")
            else:
                lines += assignments(self._program, [value], read)
        return lines, reads

    def _combining(self, totals: Sequence[Value]) -> list[str]:
        """One program combines what the blocks of one tensor have left."""
        lines = list(GEOMETRY) if totals else []
        for value in totals:
            loop = next(loop for loop in self._operands.schedule.loops if value in loop.totals)
            size, parts = blocks_of(loop).block, self._operands.area(Area(value, has_parts=True))
            count = f"tl.where(live, ({size_of(loop.domain)} + {size - 1}) // {size}, 0)"
            lines.append(f"{self._names[value]}_combined = {value.op}_of({parts}, {count})")
        return lines

    def combine(self, loop: Loop) -> Task:
        """Leaves a loop's totals in their slots, where the host may add those of other ranks."""
        operands, skips = self._operands, self.skips()
        lines = [
            "r = program",
            f"live = ({NUMEL} != {table.ABSENT}) & ({skips.expression} == 0)",
            *self._combining(loop.totals),
            *(operands.store_slot(v, f"{self._names[v]}_combined", _LIVE) for v in loop.totals),
        ]
        self._in_slots.update(loop.totals)
        reads = skips.reads | operands.own(Area(value, has_parts=True) for value in loop.totals)
        name, writes = f"totals_of_{loop.name}", operands.own(loop.totals)
        return Task(name, operands.number, loop.stage, Grid(rows=1), lines, reads, writes)

    def _results(self, stage: Stage) -> list[str]:
        places = [f"slots + {number} * rows" for number in range(len(stage.results))]
        return [
            f"tl.store({place} + r, tl.where(live, {cast(self._names[v], torch.float64)}, 0), mask=r < rows)"
            for place, v in zip(places if self.is_update else ["own_terms"], stage.results)
        ]

    def prepare(self, stage: Stage) -> Task | None:
        """None if the stage's loops can do its scalar maths themselves."""
        operands, roots = self._operands, [*stage.hoisted, *stage.counters.values(), *stage.results]
        fresh = [value for value in self._needed(roots) if value not in self._in_slots]
        numbers = sorted({n for n in map(self._total_read_by, fresh) if n is not None})
        if not (stage.counters or stage.results or numbers) and _CHEAP_OPS.issuperset(v.op for v in fresh):
            return None
        combined = [value for value in fresh if value.is_reduction]
        latest = self._turn - 1 if stage.number == 0 else None  # Only this total would make it wait.
        skips = self.skips(adds_terms=latest == 0)
        readings = [skips, *(self._step.total(number, number == latest) for number in numbers)]
        maths, reads = self.maths(roots, stage.counters)
        kept = [value for value in dict.fromkeys([*combined, *stage.hoisted]) if value not in self._in_slots]
        numel = f"tl.load(table + {table.NUMEL} * rows + r, mask=r < rows, other={table.ABSENT})"
        lines = [
            *dict.fromkeys(line for reading in readings for line in reading.lines),
            "r = program" if combined else f"r = program * {THREADS} + tl.arange(0, {THREADS})",
            f"live = tl.where({skips.expression} == 0, {numel}, {table.ABSENT}) != {table.ABSENT}",
            *self._combining(combined),
            *maths,
            # Several threads may have one row, and each must have read its counters before they advance.
            *(["tl.debug_barrier()"] if stage.counters else []),
            *(operands.store(position, operands.pointer(position), _LIVE) for position in stage.counters),
            *(operands.store_slot(value, self._names[value], _LIVE) for value in kept),
            *self._results(stage),
        ]
        self._in_slots.update(kept)
        reads = reads.union(*(reading.reads for reading in readings))
        reads |= operands.own(Area(value, has_parts=True) for value in combined)
        writes = operands.inputs(stage.counters) | operands.own(kept)
        if stage.results and not self.is_update:
            writes.add(terms_of(self._turn, operands.part))
        grid = Grid(rows=1 if combined else THREADS)
        return Task(f"prepare_{stage.number}", operands.number, stage.number, grid, lines, reads, writes)
