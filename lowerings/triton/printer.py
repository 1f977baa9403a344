"""Prints a `Program` as Triton kernels over a table.

Programs of one launch cannot wait for each other, so each loop is a launch, and so is each reduction
along an axis and each combining of totals. Counters advance in a launch of their own, since the blocks
of a tensor would race on them. The source uses only what Triton's interpreter also has, so a machine
without a GPU tests the text that a GPU runs.
"""

from collections.abc import Iterator

import torch

from ..ir import table
from ..ir.program import Domain, Kind, Value
from ..ir.stages import Loop, Schedule, Stage
from .layout import (
    BLOCK_POINTS,
    FIRST_AREA,
    FOLD_DEPTH,
    FOLD_OUTPUTS,
    PREPARE_ROWS,
    WORDS_PER_SCALAR,
    Launch,
    areas_of,
)
from .ops import LIBRARY, TYPES, assignments, cast

_ARGUMENTS = "table, rows, slots, found_inf, shapes, scratch, block_rows, first_blocks"
_IDENTITIES = {"sum": "0.0", "max": "float('-inf')"}
_COMBINE = {"sum": "{0} + {1}", "max": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)"}
_GEOMETRY = [
    f"{name} = tl.load(shapes + {column} * rows + r)"
    for name, column in zip(("stack", "height", "width"), table.AXIS_COLUMNS.values())
]
_POINTS_PER_MATRIX = {
    Domain.ELEMENT: "(height * width)",
    Domain.ROW: "height",
    Domain.COLUMN: "width",
    Domain.MATRIX: "1",
}
_NUMEL = f"tl.load(row + {table.NUMEL} * rows)"
_IS_LIVE = f"live = ({_NUMEL} != {table.ABSENT}) & (tl.load(found_inf) == 0)"

Function = tuple[Launch, list[str]]


def _block(header: str, lines: list[str]) -> list[str]:
    return [f"{header}:", *(f"    {line}" for line in lines)]


def _size(domain: Domain) -> str:
    return _NUMEL if domain is Domain.ELEMENT else f"stack * {_POINTS_PER_MATRIX[domain]}"


def _index_in(narrow: Domain, wide: Domain) -> str:
    """Of the point that `points` belongs to."""
    if narrow is wide:
        return "points"
    matrix = f"points // {_POINTS_PER_MATRIX[wide]}"
    return {Domain.ROW: "points // width", Domain.COLUMN: f"{matrix} * width + points % width"}.get(
        narrow, matrix
    )


class _Printer:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.program, self.names = schedule, schedule.program, schedule.program.names
        self._areas = list(areas_of(schedule))

    def area(self, value: Value) -> str:
        dtype = table.scratch_dtype(value) if value.domain else torch.float64
        offset = f"tl.load(shapes + {FIRST_AREA + self._areas.index(value)} * rows + r)"
        return f"(scratch + {offset}).to(tl.pointer_type({TYPES[dtype]}))"

    def slot(self, value: Value) -> str:
        return f"slots + {self.schedule.slots[value]} * rows + r"

    def addresses(self, positions: list[int], mask: str = "") -> list[str]:
        return [
            f"{self.program.identifier(p)}_at = tl.load(row + {table.FIRST_ADDRESS + p} * rows{mask})"
            for p in positions
        ]

    def pointer(self, position: int) -> str:
        stored = TYPES[self.program.inputs[position].dtype]
        return f"{self.program.identifier(position)}_at.to(tl.pointer_type({stored}))"

    def load(self, position: int, pointer: str, mask: str) -> str:
        item, loaded = self.program.inputs[position], f"tl.load({pointer}{mask and f'{mask}, other=0'})"
        return cast(
            f"from_bfloat16({loaded})" if item.dtype == torch.bfloat16 else loaded, item.compute_dtype
        )

    def store(self, position: int, pointer: str, mask: str) -> str:
        dtype, name = self.program.inputs[position].dtype, self.names[self.program.stores[position]]
        stored = f"to_bfloat16({name})" if dtype == torch.bfloat16 else cast(name, dtype)
        return f"tl.store({pointer}, {stored}{mask})"

    def scalar_maths(self, stage: Stage) -> list[str]:
        """The hyperparameter matrix follows the table's last column."""
        scalars, mask = self.program.positions(Kind.SCALAR), ", mask=live"
        columns = table.index_column(self.program) + 2 * self.program.is_sparse

        def read(value: Value) -> str:
            position = int(value.literal)
            if value.is_reduction:
                return f"tl.load({self.slot(value)}{mask}, other=0)"
            if position in scalars:
                return f"scalar(scalars + {scalars.index(position) * WORDS_PER_SCALAR}, live)"
            return self.load(position, self.pointer(position), mask)

        return [
            f"scalar_row = tl.load(row + {table.SCALAR_ROW} * rows{mask}, other=0)",
            f"scalars = table + {columns} * rows + scalar_row * {len(scalars) * WORDS_PER_SCALAR}",
            *self.addresses(self.program.positions(Kind.COUNTER), f"{mask}, other=0"),
            *assignments(self.program, stage.scalars, read),
        ]

    def prepare(self, stage: Stage) -> Function:
        wide = {value: cast(self.names[value], torch.float64) for value in (*stage.hoisted, *stage.results)}
        return Launch(f"prepare_{stage.number}", stage.number, rows_per_program=PREPARE_ROWS), [
            f"r = tl.program_id(0) * {PREPARE_ROWS} + tl.arange(0, {PREPARE_ROWS})",
            "row = table + r",
            f"numel = tl.load(row + {table.NUMEL} * rows, mask=r < rows, other={table.ABSENT})",
            f"live = tl.where(tl.load(found_inf) == 0, numel, {table.ABSENT}) != {table.ABSENT}",
            *self.scalar_maths(stage),
            *(self.store(position, self.pointer(position), ", mask=live") for position in stage.counters),
            *(f"tl.store({self.slot(value)}, {wide[value]}, mask=live)" for value in stage.hoisted),
            *(
                f"tl.store(slots + {number} * rows + r, tl.where(live, {wide[value]}, 0), mask=r < rows)"
                for number, value in enumerate(stage.results)
            ),
        ]

    def totals(self, loop: Loop) -> Function:
        """Combines what the blocks of one tensor left."""
        lines = [*_GEOMETRY, f"count = ({_size(loop.domain)} + {BLOCK_POINTS - 1}) // {BLOCK_POINTS}"]
        for value in loop.totals:
            identity = _IDENTITIES[value.op]
            part = f"tl.load({self.area(value)} + blocks, mask=blocks < count, other={identity})"
            more = [
                "blocks = done + tl.arange(0, 1024)",
                f"lanes = {_COMBINE[value.op].format('lanes', part)}",
                "done += 1024",
            ]
            lines += [
                f"lanes = tl.full([1024], {identity}, tl.float64)",
                "done = tl.full([], 0, tl.int64)",
                *_block("while done < count", more),
                f"tl.store({self.slot(value)}, {value.op}_along(lanes, 0))",
            ]
        start = ["r = tl.program_id(0)", "row = table + r", _IS_LIVE]
        return Launch(f"totals_of_{loop.name}", loop.stage), [*start, *_block("if live", lines)]

    def functions(self, stage: Stage) -> Iterator[Function]:
        # Each block can repeat a little scalar maths, which saves a launch.
        is_prepared = bool(stage.counters or stage.results) or any(v.op == "pow" for v in stage.scalars)
        if is_prepared:
            yield self.prepare(stage)
        for loop in stage.loops:
            if is_prepared:
                scalars = [
                    f"{self.names[v]} = {cast(f'tl.load({self.slot(v)})', v.dtype)}" for v in loop.hoisted
                ]
            else:
                scalars = self.scalar_maths(stage)
            printer = _LoopPrinter(self, loop, scalars)
            for domain in sorted({value.domain for value in loop.reductions if value.domain}):
                yield printer.fold(domain)  # ahead of the stores, since it reads the same inputs
            if loop.stores or loop.kept or loop.totals:
                yield printer.points()
            if loop.totals:
                yield self.totals(loop)


class _LoopPrinter:
    """`points` are indices in the loop's domain, and `offsets` where those lie in memory."""

    def __init__(self, printer: _Printer, loop: Loop, scalars: list[str]) -> None:
        self.printer, self.loop, self.program, self.names = printer, loop, printer.program, printer.names
        self.setup = [
            *(_GEOMETRY if self.program.uses_axes or self.program.is_sparse else []),
            *scalars,
            *assignments(self.program, loop.constants, printer.slot),
            *printer.addresses(loop.operands),
        ]

    @property
    def is_interleaved(self) -> bool:
        return self.program.is_channels_last and self.program.uses_axes and self.loop.domain is Domain.ELEMENT

    def offsets(self) -> list[str]:
        if not self.is_interleaved:
            return ["offsets = points"]
        return [
            f"channels = tl.load(shapes + {table.CHANNELS} * rows + r)",
            "matrix = points // (height * width)",
            "channel = matrix % channels",
            "offsets = (matrix - channel) * height * width + points % (height * width) * channels + channel",
        ]

    def function(self, launch: Launch, lines: list[str]) -> Function:
        return launch, [
            "r = tl.load(block_rows + tl.program_id(0))",
            "row = table + r",
            "block = tl.program_id(0).to(tl.int64) - tl.load(first_blocks + r)",
            _IS_LIVE,
            *_block("if live", [*self.setup, *lines]),
        ]

    def pointer(self, position: int, is_whole: bool) -> str:
        base = self.printer.pointer(position)
        return f"{f'tl.multiple_of({base}, 16)' if is_whole else base} + offsets"

    def values(self, is_whole: bool) -> list[str]:
        printer, mask = self.printer, "" if is_whole else ", mask=inside"

        def read(value: Value) -> str:
            position = int(value.literal)
            if self.program.inputs[position].kind is Kind.ENTRIES:
                return "gathered"
            return printer.load(position, self.pointer(position, is_whole), mask)

        borrowed = {
            v: f"{printer.area(v)} + {_index_in(v.domain, self.loop.domain)}" for v in self.loop.borrowed
        }
        return [
            *(f"{self.names[v]} = {cast(f'tl.load({at}{mask})', v.dtype)}" for v, at in borrowed.items()),
            *(
                f"{self.names[value]} = {printer.load(position, self.pointer(position, is_whole), mask)}"
                for value, position in self.loop.reloaded.items()
            ),
            *assignments(self.program, self.loop.values, read),
        ]

    def term(self, reduction: Value) -> str:
        return (
            f"tl.where(inside, {self.names[reduction.args[0]]}.to(tl.float64), {_IDENTITIES[reduction.op]})"
        )

    def body(self, is_whole: bool) -> list[str]:
        printer, loop, mask = self.printer, self.loop, "" if is_whole else ", mask=inside"
        return [
            *self.values(is_whole),
            *(printer.store(position, self.pointer(position, is_whole), mask) for position in loop.stores),
            *(
                f"tl.store({printer.area(v)} + points, {cast(self.names[v], table.scratch_dtype(v))}{mask})"
                for v in loop.kept
            ),
            *(f"{self.names[value]}_terms = {self.term(value)}" for value in loop.totals),
        ]

    def gather(self) -> list[str]:
        """The entries are sorted by index. The first of each index sums its duplicates, in their order."""
        column = table.index_column(self.program)
        lines = [
            f"indices = tl.load(row + {column} * rows).to(tl.pointer_type(tl.int64))",
            f"order = tl.load(row + {column + 1} * rows).to(tl.pointer_type(tl.int64))",
            "entry = points // width",
            "index = tl.load(indices + entry, mask=inside, other=-1)",
            "inside = inside & (index != tl.load(indices + entry - 1, mask=inside & (entry > 0), other=-1))",
            f"inside = inside & (index >= 0) & (index < tl.load(shapes + {table.INDEX_LIMIT} * rows + r))",
            "offsets = index * width + points % width",
        ]
        for position in set(self.program.positions(Kind.ENTRIES)).intersection(self.loop.operands):
            place = "tl.load(order + entry, mask=more, other=0) * width + points % width"
            at, wide = (
                f"{self.printer.pointer(position)} + {place}",
                self.program.inputs[position].compute_dtype,
            )
            duplicates = [
                f"gathered += {self.printer.load(position, at, ', mask=more')}",
                "entry += 1",
                "more = more & (tl.load(indices + entry, mask=more & (entry < stack), other=-1) == index)",
            ]
            lines += [
                f"gathered = tl.full([{BLOCK_POINTS}], 0, {TYPES[wide]})",
                "more = inside",
                *_block("while sum_along(more.to(tl.int32), 0) > 0", duplicates),
            ]
        return lines

    def points(self) -> Function:
        loop = self.loop
        lines = [
            f"points = block * {BLOCK_POINTS} + tl.arange(0, {BLOCK_POINTS})",
            f"left = {_size(loop.domain)} - block * {BLOCK_POINTS}",
            f"inside = tl.arange(0, {BLOCK_POINTS}) < left",
            *(self.gather() if self.program.is_sparse else self.offsets()),
        ]
        is_flat = loop.domain is Domain.ELEMENT and not (self.program.is_sparse or self.is_interleaved)
        if not (is_flat and loop.operands):
            lines += self.body(is_whole=False)
        else:
            addresses = " | ".join(f"{self.program.identifier(position)}_at" for position in loop.operands)
            lines += [
                "# Only a whole, aligned block may promise the compiler 16-byte accesses.",
                *_block(
                    f"if (left >= {BLOCK_POINTS}) & ((({addresses}) & 15) == 0)", self.body(is_whole=True)
                ),
                *_block("else", self.body(is_whole=False)),
            ]
        for value in loop.totals:
            total = f"{value.op}_along({self.names[value]}_terms, 0)"
            lines.append(f"tl.store({self.printer.area(value)} + block, {total})")
        return self.function(Launch(loop.name, loop.stage, loop.domain, BLOCK_POINTS), lines)

    def fold(self, domain: Domain) -> Function:
        """Each program owns a few rows or columns, and walks their whole length."""
        loop = self.loop
        reductions = [value for value in loop.reductions if value.domain is domain]
        if domain is Domain.COLUMN:
            length, points = (
                "height",
                "(outputs[:, None] // width * height + along) * width + outputs[:, None] % width",
            )
        else:
            length = "height" if loop.domain is Domain.ROW else "width"
            points = f"outputs[:, None] * {length} + along"
        lanes = {value: f"{self.names[value]}_lanes" for value in reductions}
        more = [
            f"along = done + tl.arange(0, {FOLD_DEPTH})[None, :]",
            f"inside = is_output[:, None] & (along < {length})",
            f"points = {points}",
            *self.offsets(),
            *self.values(is_whole=False),
            *(f"{name} = {_COMBINE[v.op].format(name, self.term(v))}" for v, name in lanes.items()),
            f"done += {FOLD_DEPTH}",
        ]
        lines = [
            f"outputs = block * {FOLD_OUTPUTS} + tl.arange(0, {FOLD_OUTPUTS})",
            f"is_output = outputs < {_size(domain)}",
            *(
                f"{name} = tl.full([{FOLD_OUTPUTS}, {FOLD_DEPTH}], {_IDENTITIES[v.op]}, tl.float64)"
                for v, name in lanes.items()
            ),
            "done = tl.full([], 0, tl.int64)",
            *_block(f"while done < {length}", more),
        ]
        for value, name in lanes.items():
            total = cast(f"{value.op}_along({name}, 1)", value.dtype)
            lines.append(f"tl.store({self.printer.area(value)} + outputs, {total}, mask=is_output)")
        name = f"{domain.name.lower()}_totals_of_{loop.name}"
        return self.function(Launch(name, loop.stage, domain, FOLD_OUTPUTS), lines)


def generate(schedule: Schedule) -> tuple[str, list[Launch]]:
    """The source, and its launches in order."""
    printer = _Printer(schedule)
    functions = [function for stage in schedule.stages for function in printer.functions(stage)]
    texts = ("\n".join(_block(f"def {launch.name}({_ARGUMENTS})", lines)) for launch, lines in functions)
    return LIBRARY + "".join(f"\n\n@jit\n{text}\n" for text in texts), [launch for launch, _ in functions]
