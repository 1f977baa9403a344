"""The tasks that run one loop of a stage: over its points, and along the axes that it reduces.

`points` are indices in the loop's domain, and `offsets` say where those lie in memory. Most cards are slow
at float64, so each lane adds its few terms in their own dtype. Which terms share a lane depends on neither
the layout nor the alignment, and so the sum does not either.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial, reduce

import torch

from ..ir import table
from ..ir.program import Domain, Kind, Value
from ..ir.stages import Loop
from .layout import FINISH_DEPTH, FINISH_OUTPUTS, FOLD_LANES, SCALAR_TILE, THREADS, Count, Grid
from .library import COMBINE, IDENTITIES
from .operands import GEOMETRY, NUMEL, POINTS_PER_MATRIX, Area, Operands, blocks_of, size_of
from .ops import TYPES, assignments, cast
from .scalars import ScalarPrinter
from .tasks import Task, block

_INSIDE = ", mask=inside"
_VECTOR_BYTES = 16

Divide = Callable[[str], str]  # It spells `points // divisor`.
_ANY_POINTS: Divide = "points // {}".format
_ADJACENT_POINTS: Divide = "quotients(start, steps, {})".format


def _index_in(narrow: Domain, wide: Domain, divide: Divide) -> str:
    """Of the point of a narrower domain that each of `points` belongs to."""
    if narrow is wide:
        return "points"
    row, matrix = divide("width"), divide(POINTS_PER_MATRIX[wide])
    return {Domain.ROW: row, Domain.COLUMN: f"points + ({matrix} - {row}) * width"}.get(narrow, matrix)


def _term(reduction: Value) -> tuple[Value, torch.dtype]:
    """What it adds up, and in which dtype. The count of a block's true values is exact in float32."""
    term = reduction.args[0]
    if term.op == "to_dtype" and term.args[0].dtype == torch.bool and not reduction.domain:
        return term.args[0], torch.float32
    return term, term.dtype


def _start_lanes(reductions: Sequence[Value], name: Callable[[Value], str], *shape: int) -> list[str]:
    return [
        f"{name(v)} = tl.full({list(shape)}, {IDENTITIES[v.op]}, {TYPES[_term(v)[1]]})" for v in reductions
    ]


class LoopPrinter:
    def __init__(self, operands: Operands, scalars: ScalarPrinter, loop: Loop) -> None:
        self._operands, self._scalars, self._loop = operands, scalars, loop
        self._program, self._names = operands.program, operands.names
        is_interleaved = self._program.is_channels_last and self._program.uses_axes
        self._is_interleaved = is_interleaved and loop.domain is Domain.ELEMENT

    def tasks(self, terms: Hashable | None = None) -> Iterator[Task]:
        """With `terms`, each block's sum is a term of a total of the step."""
        loop = self._loop
        for target in sorted({value.domain for value in loop.reductions if value.domain}):
            reductions = [value for value in loop.reductions if value.domain is target]
            yield self._fold(target, reductions)  # It comes ahead of the stores, which replace its inputs.
            yield self._finish_fold(target, reductions)
        if loop.stores or loop.kept or loop.totals:
            yield self._points(terms)

    def _task(self, name: str, blocks: Count, lines: list[str], writes: set[Hashable]) -> Task:
        skips = self._scalars.skips()
        start = [
            "r = tl.load(blocks + rows + program)",
            "block = (program - tl.load(blocks + r)).to(tl.int64)",
            f"live = ({NUMEL} != {table.ABSENT}) & ({skips.expression} == 0)",
        ]
        lines = [*start, *block("if live", lines)]
        return Task(name, self._operands.number, self._loop.stage, Grid(blocks), lines, skips.reads, writes)

    def _on_values(self, name: str, blocks: Count, lines: list[str], writes: set[Hashable]) -> Task:
        """A task that computes the loop's values."""
        operands, loop = self._operands, self._loop
        maths, reads = self._scalars.maths(loop.invariants)
        scales = [place for codes, place in self._program.scales.items() if codes in loop.operands]
        geometry = GEOMETRY if self._program.uses_axes or self._program.is_sparse else []
        task = self._task(
            name, blocks, [*geometry, *maths, *operands.addresses([*loop.operands, *scales]), *lines], writes
        )
        task.reads = task.reads | reads | operands.inputs(loop.reads) | operands.own(map(Area, loop.borrowed))
        return task

    def _offsets(self, divide: Divide) -> list[str]:
        if not self._is_interleaved:
            return ["offsets = points"]
        return [
            f"channels = tl.load(shapes + {table.CHANNELS} * rows + r)",
            f"matrix = {divide('(height * width)')}",
            f"first_matrix = {divide('(height * width * channels)')} * channels",
            "within = points - matrix * height * width",
            "offsets = first_matrix * height * width + within * channels + (matrix - first_matrix)",
        ]

    def _pointer(self, position: int, is_aligned: bool) -> str:
        base = self._operands.pointer(position)
        return f"{f'tl.multiple_of({base}, {_VECTOR_BYTES})' if is_aligned else base} + offsets"

    def _values(self, divide: Divide, is_aligned: bool = False) -> list[str]:
        operands, loop = self._operands, self._loop

        def load(position: int) -> str:
            if self._program.inputs[position].kind is Kind.ENTRIES:
                return "gathered"
            pointer = self._pointer(position, is_aligned)
            if position in self._program.scales:
                return operands.on_codes("load_codes", position, pointer, "offsets, inside")
            return operands.load(position, pointer, _INSIDE)

        def borrow(value: Value) -> str:
            place = f"{operands.area(Area(value))} + ({_index_in(value.domain, loop.domain, divide)})"
            return cast(f"tl.load({place}{_INSIDE}, other=0)", value.dtype)

        return [
            *(f"{self._names[value]} = {borrow(value)}" for value in loop.borrowed),
            *(f"{self._names[value]} = {load(position)}" for value, position in loop.reloaded.items()),
            *assignments(self._program, loop.values, lambda value: load(int(value.literal))),
        ]

    def _lanes(self, value: Value, suffix: str = "lanes") -> str:
        return f"{self._names[value]}_{suffix}"

    def _accumulate(self, reductions: Sequence[Value], name: Callable[[Value], str]) -> list[str]:
        lines = []
        for value in reductions:
            term, dtype = _term(value)
            inside = f"tl.where(inside, {cast(self._names[term], dtype)}, {IDENTITIES[value.op]})"
            lines.append(f"{name(value)} = {COMBINE[value.op].format(name(value), inside)}")
        return lines

    def _gather(self, tile: int) -> list[str]:
        """The entries are sorted by index. The first of each index sums its duplicates, in their order."""
        operands, column = self._operands, table.index_column(self._program)
        lines = [
            f"indices = tl.load(table + {column} * rows + r).to(tl.pointer_type(tl.int64))",
            f"order = tl.load(table + {column + 1} * rows + r).to(tl.pointer_type(tl.int64))",
            f"entry = {_ADJACENT_POINTS('width')}",
            "within = points - entry * width",
            "index = tl.load(indices + entry, mask=inside, other=-1)",
            "inside = inside & (index != tl.load(indices + entry - 1, mask=inside & (entry > 0), other=-1))",
            f"inside = inside & (index >= 0) & (index < tl.load(shapes + {table.INDEX_LIMIT} * rows + r))",
            "offsets = index * width + within",
        ]
        for position in set(self._program.positions(Kind.ENTRIES)).intersection(self._loop.operands):
            at = f"{operands.pointer(position)} + tl.load(order + entry, mask=more, other=0) * width + within"
            duplicates = [
                f"gathered += {operands.load(position, at, ', mask=more')}",
                "entry += 1",
                "more = more & (tl.load(indices + entry, mask=more & (entry < stack), other=-1) == index)",
            ]
            lines += [
                f"gathered = tl.full([{tile}], 0, {TYPES[self._program.inputs[position].compute_dtype]})",
                "more = inside",
                *block("while sum_along(more.to(tl.int32), 0) > 0", duplicates),
            ]
        return lines

    def _store(self, position: int, is_aligned: bool, tile: int) -> str:
        pointer = self._pointer(position, is_aligned)
        if position not in self._program.scales:
            return self._operands.store(position, pointer, _INSIDE)
        value, done = self._names[self._program.stores[position]], f"tile * {tile}"
        arguments = f"{value}, start + {done}, count - {done}, inside"
        return self._operands.on_codes("store_codes", position, pointer, arguments, tile)

    def _vector_tile(self) -> tuple[int, int]:
        """Its points, and how many adjacent ones are accessed at once.

        A thread has vectors of the widest dtype, so that all operands can share a layout.
        """
        loop, inputs = self._loop, self._program.inputs
        group = _VECTOR_BYTES // max((inputs[p].dtype.itemsize for p in loop.operands), default=4)
        is_light = len(loop.operands) == 1 and not loop.borrowed  # It needs more loads under way.
        return max(THREADS * group, SCALAR_TILE * (4 if is_light else 2)), group

    def _block_total(self, value: Value, parts: Sequence[str]) -> str:
        is_rounded = value.op == "sum" and _term(value)[0].dtype != torch.bool
        lanes = reduce(COMBINE[value.op].format, [cast(p, torch.float64) if is_rounded else p for p in parts])
        return cast(f"{value.op}_along({lanes}, 0)", torch.float64)

    def _tiles(self, is_aligned: bool, places: Sequence[str]) -> list[str]:
        """Walks one block. Without vectors a tile is smaller, so several sets of lanes take turns."""
        operands, loop = self._operands, self._loop
        lane_count, group = self._vector_tile()
        tile = lane_count if is_aligned else SCALAR_TILE
        turns = [partial(self._lanes, suffix=f"lanes{tile}_{turn}") for turn in range(lane_count // tile)]
        sets = {value: [name(value) for name in turns] for value in loop.totals}
        kept = {value: cast(self._names[value], Area(value).dtype) for value in loop.kept}
        body = [
            f"steps = tile * {tile} + tl.arange(0, {tile})",
            # The compiler learns from this form that a mask never splits a group.
            f"inside = steps < count // {group} * {group}" if is_aligned else "inside = steps < count",
            "points = start + steps",
            *(self._gather(tile) if self._program.is_sparse else self._offsets(_ADJACENT_POINTS)),
            *self._values(_ADJACENT_POINTS, is_aligned),
            *(self._store(position, is_aligned, tile) for position in loop.stores),
            *(f"tl.store({operands.area(Area(v))} + points, {name}{_INSIDE})" for v, name in kept.items()),
            *self._accumulate(loop.totals, turns[0]),
            *(f"{', '.join(own)} = {', '.join(own[1:])}, {own[0]}" for own in sets.values() if own[1:]),
            "tile += 1",
        ]
        return [
            *(line for name in turns for line in _start_lanes(loop.totals, name, tile)),
            "tile = tl.full([], 0, tl.int32)",
            *block(f"while tile * {tile} < count", body),
            *(f"tl.store({place}, {self._block_total(v, sets[v])})" for v, place in zip(loop.totals, places)),
        ]

    def _points(self, terms: Hashable | None) -> Task:
        operands, loop, blocks = self._operands, self._loop, blocks_of(self._loop)
        parts = [] if terms else [Area(value, has_parts=True) for value in loop.totals]
        places = ["own_terms + program"] if terms else [f"{operands.area(area)} + block" for area in parts]
        lines = [
            f"start = block * {blocks.block}",
            f"count = tl.minimum({size_of(loop.domain)} - start, {blocks.block}).to(tl.int32)",
        ]
        unaligned = self._tiles(False, places)
        is_flat = loop.domain is Domain.ELEMENT and not (self._program.is_sparse or self._is_interleaved)
        if is_flat and loop.operands:
            group = self._vector_tile()[1]
            addresses = " | ".join(map(operands.address, loop.operands))
            is_aligned = f"((({addresses}) & {_VECTOR_BYTES - 1}) == 0) & (count % {group} == 0)"
            lines += block(f"if {is_aligned}", self._tiles(True, places))
            lines += block("else", unaligned)
        else:
            lines += unaligned
        writes = operands.inputs(loop.stores) | operands.own([*parts, *map(Area, loop.kept)])
        task = self._on_values(loop.name, blocks, lines, writes)
        if terms:
            task.lines += block("else", [f"tl.store({places[0]}, tl.full([], 0, tl.float64))"])
            task.writes.add(terms)
        return task

    def _box(self, target: Domain) -> list[str]:
        """As in `layout.Fold`."""
        source = self._loop.domain
        is_down = target is Domain.COLUMN or source is Domain.ROW
        return [
            f"length = {'height' if is_down else 'width'}",
            f"inner = {'width' if target is Domain.COLUMN else 'tl.full([], 1, tl.int64)'}",
            f"splits = {self._operands.splits(source, target)}",
        ]

    def _fold(self, target: Domain, reductions: Sequence[Value]) -> Task:
        """Each lane walks its share of one row or column."""
        operands, loop = self._operands, self._loop
        walk = [
            "inside = is_lane & (along + done < length * inner)",
            "points = outer * length * inner + along + done",
            *self._offsets(_ANY_POINTS),
            *self._values(_ANY_POINTS),
            *self._accumulate(reductions, self._lanes),
            "done += splits * inner",
        ]
        lines = [
            *self._box(target),
            f"lanes = block * {FOLD_LANES} + tl.arange(0, {FOLD_LANES})",
            f"is_lane = lanes < {size_of(target)} * splits",
            f"outer = quotients(block * {FOLD_LANES}, tl.arange(0, {FOLD_LANES}), splits * inner)",
            "along = lanes - outer * splits * inner",
            *_start_lanes(reductions, self._lanes, FOLD_LANES),
            "done = tl.full([], 0, tl.int64)",
            *block("while done < length * inner", walk),
        ]
        areas = [(Area(value), Area(value, has_parts=True)) for value in reductions]
        for whole, parts in areas:
            offset = f"tl.where(splits == 1, {operands.offset(whole)}, {operands.offset(parts)})"
            lines.append(
                f"tl.store({operands.area(whole, offset)} + lanes, {self._lanes(whole.value)}, mask=is_lane)"
            )
        blocks, writes = Count("lanes", loop.domain, target, FOLD_LANES), operands.own(sum(areas, ()))
        return self._on_values(f"{target.name.lower()}_fold_of_{loop.name}", blocks, lines, writes)

    def _finish_fold(self, target: Domain, reductions: Sequence[Value]) -> Task:
        """Combines the lanes of each output. A tensor whose fold is not split has no program here."""
        operands, loop = self._operands, self._loop
        parts = [Area(value, has_parts=True) for value in reductions]
        walk = [
            f"split = done + tl.arange(0, {FINISH_DEPTH})[None, :]",
            "inside = is_output[:, None] & (split < splits)",
            "lanes = first_lanes[:, None] + split * inner",
        ]
        for area in parts:
            op, name = area.value.op, self._lanes(area.value)
            loaded = f"tl.load({operands.area(area)} + lanes{_INSIDE}, other={IDENTITIES[op]})"
            walk.append(f"{name} = {COMBINE[op].format(name, loaded)}")
        lines = [
            *GEOMETRY,
            *self._box(target),
            f"outputs = block * {FINISH_OUTPUTS} + tl.arange(0, {FINISH_OUTPUTS})",
            f"is_output = outputs < {size_of(target)}",
            "first_lanes = outputs + outputs // inner * (splits - 1) * inner",
            *_start_lanes(reductions, self._lanes, FINISH_OUTPUTS, FINISH_DEPTH),
            "done = tl.full([], 0, tl.int64)",
            *block("while done < splits", [*walk, f"done += {FINISH_DEPTH}"]),
        ]
        for value in reductions:
            total = f"{value.op}_along({self._lanes(value)}, 1)"
            lines.append(f"tl.store({operands.area(Area(value))} + outputs, {total}, mask=is_output)")
        name = f"{target.name.lower()}_totals_of_{loop.name}"
        blocks = Count("outputs", loop.domain, target, FINISH_OUTPUTS)
        task = self._task(name, blocks, lines, operands.own(map(Area, reductions)))
        task.reads = task.reads | operands.own(parts)
        return task
