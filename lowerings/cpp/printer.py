"""Prints a `Program` as one C++ kernel over a table. It includes no header, so it builds in a blink."""

from string import Template
from textwrap import indent

import torch

from ..ir import rounding, table
from ..ir.program import Domain, Kind, Value
from ..ir.stages import Loop, Schedule, Stage
from . import layout, library, maths
from .ops import TYPES, assignments, has_vector_form

_TILE_BYTES = 256  # of each operand between prefetches; smaller and larger both measured slower
_SPARSE_TILE_BYTES = 4096  # a whole row of most embeddings, so that its repeats are found once
_SPREADS = {Domain.MATRIX: "spread_matrices", Domain.ROW: "spread_rows", Domain.COLUMN: "spread_columns"}

_KERNEL = Template("""\
$library
const i64 NUMEL = $numel, SCALAR_ROW = $scalar_row, ABSENT = $absent;
const bool GOES_BACKWARDS = $goes_backwards, HAS_FIXED_SHARES = $has_fixed_shares;
$launch
$functions

// Runs one stage, or all of them for a negative number.
static void run_stages(const Arguments& a, const double* scalars, i64 stage) {
  const Row table = a.table;
  for (i64 word = 0; word < $result_count * table.rows; ++word) table.slots[word] = 0;
  for (i64 first = 0, last; first < table.rows; first = last) {
    last = $batch_end;
$stages
  }
  double sum = 0;
  for (i64 r = 0; $result_count > 0 && r < table.rows; ++r) sum += table.slots[r];
  *a.sum = sum;
}

$binding""")
_BITS = {2: "short", 4: "int", 8: "i64"}


def _block(header: str, lines: list[str]) -> list[str]:
    return [header + " {", *(f"  {line}" for line in lines), "}"]


def _over_rows(name: str, before: list[str], body: list[str]) -> list[str]:
    """Prints a function that runs `body` for each tensor of a batch that has a gradient."""
    each = ["const Row row = table + r;", "if (row.word(NUMEL) == ABSENT) continue;", *body]
    lines = [*before, *_block("for (i64 r = first; r < last; ++r)", each)]
    return _block(f"static void {name}(const Row table, i64 first, i64 last, const double* scalars)", lines)


def _split_scalars(stage: Stage) -> tuple[list[Value], list[Value]]:
    """Returns the maths on hyperparameters and counters alone, and then what is a tensor's own."""
    own: dict[Value, None] = {}
    for value in stage.scalars:
        if value.is_reduction or value.op == "extent" or any(arg in own for arg in value.args):
            own[value] = None
    return [value for value in stage.scalars if value not in own], list(own)


def _operator(reduction: Value) -> str:
    return reduction.op.capitalize()


def _box(domain: Domain) -> list[str]:
    """As `Shape.box`."""
    stack, height, width = (f"row.shape({column})" for column in table.AXIS_COLUMNS.values())
    if domain is Domain.ELEMENT:
        return [stack, height, width]
    return [stack, "1", {Domain.ROW: height, Domain.COLUMN: width}.get(domain, "1")]


def _blocks(domain: Domain) -> str:
    column = layout.FIRST_CUT + 2 * layout.DOMAINS.index(domain)
    return f"const Blocks blocks = {{row.shape({column}), row.shape({column + 1})}};"


def _size(domain: Domain) -> str:
    return "row.word(NUMEL)" if domain is Domain.ELEMENT else " * ".join(_box(domain))


class _Printer:
    def __init__(self, schedule: Schedule) -> None:
        self.schedule, self.program, self.names = schedule, schedule.program, schedule.program.names
        self._areas = list(layout.areas_of(schedule))

    def area(self, holds: str, value: Value) -> str:
        ctype = TYPES[table.scratch_dtype(value)] if holds == "points" else "double"
        return f"row.area<{ctype}>({layout.FIRST_AREA + self._areas.index((holds, value))})"

    def slot(self, value: Value) -> str:
        return f"row.slot({self.schedule.slots[value]})"

    def pointers(self, positions: list[int]) -> list[str]:
        program = self.program
        return [
            f"auto* const {program.identifier(p)}_at = "
            f"({TYPES[program.inputs[p].dtype]}*)row.word({table.FIRST_ADDRESS + p});"
            for p in positions
        ]

    def prepare(self, stage: Stage) -> list[str]:
        """Prints a stage's scalar maths. A tensor with the inputs of the one before reuses its values."""
        program, names, scalars = self.program, self.names, self.program.positions(Kind.SCALAR)
        common, own = _split_scalars(stage)

        def read(value: Value) -> str:
            position = int(value.literal)
            if value.is_reduction:
                return self.slot(value)
            if position in scalars:
                return f"scalars[row.word(SCALAR_ROW) * {len(scalars)} + {scalars.index(position)}]"
            return f"widen(*{program.identifier(position)}_at)"

        # Counters are compared by their bits, which tell the two zeros apart.
        inputs = {"scalar_row": "row.word(SCALAR_ROW)"}
        for position in (int(value.literal) for value in common if value.op == "load"):
            if position not in scalars:
                name, bits = program.identifier(position), _BITS[program.inputs[position].dtype.itemsize]
                inputs[f"{name}_bits"] = f"__builtin_bit_cast({bits}, *{name}_at)"
        used = {*stage.hoisted, *stage.counters.values(), *stage.results, *(x for v in own for x in v.args)}
        kept = [value for value in common if value in used]
        fields = [
            *(f"i64 {name} = -1;" for name in inputs),
            *(f"{TYPES[value.dtype]} {names[value]} = 0;" for value in kept),
        ]
        afresh = [
            *(f"seen.{name} = {now};" for name, now in inputs.items()),
            *assignments(program, common, read),
            *(f"seen.{names[value]} = {names[value]};" for value in kept),
        ]
        has_changed = " || ".join(f"seen.{name} != {now}" for name, now in inputs.items())
        body = [
            *self.pointers(program.positions(Kind.COUNTER)),
            *_block(f"if ({has_changed})", afresh),
            *(f"const {TYPES[value.dtype]} {names[value]} = seen.{names[value]};" for value in kept),
            *assignments(program, own, read),
            *(f"narrow(*{program.identifier(p)}_at, {names[v]});" for p, v in stage.counters.items()),
            *(f"{self.slot(value)} = {names[value]};" for value in stage.hoisted),
            *(f"row.slot({number}) = {names[v]};" for number, v in enumerate(stage.results)),
        ]
        return _over_rows(
            f"prepare_{stage.number}", ["struct {", *(f"  {f}" for f in fields), "} seen;"], body
        )

    def finish(self, loop: Loop) -> list[str]:
        """Combines what the blocks of one tensor left."""
        lines, count = [_blocks(loop.domain)], f"blocks.first_from({_size(loop.domain)})"
        for value in loop.reductions:
            if value.domain is Domain.TENSOR:
                total = f"pairwise<{_operator(value)}>({self.area('blocks', value)}, {count})"
                lines.append(f"{self.slot(value)} = {total};")
            elif value.domain is Domain.COLUMN:
                arguments = [self.area("points", value), self.area("bands", value), *_box(loop.domain)]
                lines.append(f"fold_bands<{_operator(value)}>({', '.join(arguments)}, blocks);")
        return _over_rows(f"finish_{loop.name}", [], lines)

    def stage(self, stage: Stage) -> list[str]:
        lines = [f"prepare_{stage.number}(table, first, last, scalars);"]
        for loop in stage.loops:
            size = f"[](const Row& row) {{ return {_size(loop.domain)}; }}"
            # An only loop is inlined, for the sake of tiny tensors. Several share one copy of `run_loop`.
            inlined = f"[](const Row& row, i64 begin, i64 end) {{ {loop.name}(row, begin, end); }}"
            function = inlined if len(self.schedule.loops) == 1 else loop.name
            lines.append(f"run_loop(a, first, last, {size}, {function});")
            if loop.reductions:
                lines.append(f"finish_{loop.name}(table, first, last, scalars);")
        return _block(f"if (stage < 0 || stage == {stage.number})", lines)

    def functions(self, stage: Stage) -> list[list[str]]:
        loops = (_LoopPrinter(self, loop).function() for loop in stage.loops)
        return [self.prepare(stage), *loops, *(self.finish(loop) for loop in stage.loops if loop.reductions)]


class _LoopPrinter:
    """A loop goes tile by tile. A tile has `n` points from `begin`, and lies at `at` in memory."""

    def __init__(self, printer: _Printer, loop: Loop) -> None:
        self.printer, self.loop, self.program, self.names = printer, loop, printer.program, printer.names
        inputs = self.program.inputs
        self.operands = {position: self.program.identifier(position) for position in loop.operands}
        self.entries = [position for position in self.operands if inputs[position].kind is Kind.ENTRIES]
        self.dense = [position for position in self.operands if position not in self.entries]
        self.spread = [value for value in loop.borrowed if value.domain is not loop.domain]
        self.folded = [value for value in loop.reductions if value.domain is not Domain.TENSOR]
        self.has_axes = bool(self.spread or self.folded)
        is_interleaved = self.program.is_channels_last and self.has_axes and loop.domain is Domain.ELEMENT
        self.interleaved = self.dense if is_interleaved else []
        self.float16 = [p for p in self.dense if inputs[p].dtype == torch.float16 and not is_interleaved]
        widest = max((inputs[position].dtype.itemsize for position in self.operands), default=4)
        tile_bytes = _SPARSE_TILE_BYTES if self.program.is_sparse else _TILE_BYTES
        self.tile = "WIDE_TILE" if self.has_axes else str(tile_bytes // widest)

    def element(self, position: int) -> str:
        is_tiled = position in (*self.float16, *self.entries, *self.interleaved)
        return f"{self.operands[position]}_tile[i]" if is_tiled else f"{self.operands[position]}_at[at + i]"

    def body(self) -> list[str]:
        loop, names = self.loop, self.names
        lines = [f"const {TYPES[v.dtype]} {names[v]} = {names[v]}_here[i];" for v in loop.borrowed]
        lines += [f"const auto {names[v]} = {self.element(p)};" for v, p in loop.reloaded.items()]
        lines += assignments(self.program, loop.values, lambda v: f"widen({self.element(int(v.literal))})")
        for position, value in loop.stores.items():
            is_exact = (
                value.op in (*rounding.OPS, "round_to_bfloat16")
                and self.program.inputs[position].dtype == torch.bfloat16
            )
            lines.append(f"narrow{'_exactly' * is_exact}({self.element(position)}, {names[value]});")
        lines += [f"{names[v]}_area[begin + i] = {names[v]};" for v in loop.kept]
        lines += [f"{names[v]}_lanes.add(i, {names[v.args[0]]});" for v in loop.totals]
        return lines + [f"{names[v]}_tile[i] = {names[v.args[0]]};" for v in self.folded]

    def next_tile(self) -> list[str]:
        if self.program.is_sparse:
            return self.next_sparse_tile()
        lines = [f"n = least(end - begin, {self.tile});"]
        if self.has_axes:
            lines = [f"const Tile tile({', '.join(_box(self.loop.domain)[1:])}, begin, end);", "n = tile.n;"]
        prefetches = [f"prefetch<{self.tile}>({name}_at + at);" for name in self.operands.values()]
        # What lies after a tensor that is smaller than a tile is seldom needed next.
        return [*lines, "const i64 at = begin;", *_block(f"if (end >= {self.tile})", prefetches)]

    def next_sparse_tile(self) -> list[str]:
        entries, _, width = _box(Domain.ELEMENT)
        column = table.index_column(self.program)
        lines = [
            f"const i64 *indices = (i64*)row.word({column}), *order = (i64*)row.word({column + 1});",
            f"const i64 entries = {entries}, width = {width}, entry = begin / width, column = begin % width;",
            "const i64 index = indices[entry], at = index * width + column;",
            "const i64 ahead = least(entry + 4, entries - 1);",
            f"n = least(least(end - begin, width - column), {self.tile});",
            f"if (index < 0 || index >= row.shape({table.INDEX_LIMIT})) continue;",
            "if (entry && indices[entry - 1] == index) continue;",
        ]
        for position, name in self.operands.items():
            ahead = "order[ahead]" if position in self.entries else "indices[ahead]"
            lines.append(f"prefetch_row({name}_at + {ahead} * width + column, n);")
        for position in self.entries:
            name, wide = self.operands[position], TYPES[self.program.inputs[position].compute_dtype]
            lines.append(f"alignas(64) {wide} {name}_tile[{self.tile}];")
            lines.append(
                f"gather_entry({name}_tile, {name}_at + column, indices, order, entry, entries, width, n);"
            )
        return lines

    def through_channels(self, positions: list[int], statement: str) -> list[str]:
        moves = " ".join(statement.format(self.operands[position]) for position in positions)
        return [f"interleaved(tile, row.shape({table.CHANNELS}), [&](i64 i, i64 at) {{ {moves} }});"] * bool(
            moves
        )

    def before_body(self) -> list[str]:
        stored = {position: TYPES[self.program.inputs[position].dtype] for position in self.interleaved}
        lines = [f"alignas(64) {ctype} {self.operands[p]}_tile[WIDE_TILE];" for p, ctype in stored.items()]
        lines += self.through_channels(
            [p for p in stored if p in self.loop.reads], "{0}_tile[i] = {0}_at[at];"
        )
        for name in (self.operands[position] for position in self.float16):
            lines += (
                f"alignas(64) float {name}_tile[{self.tile}];",
                f"widen_tile({name}_tile, {name}_at + at, n);",
            )
        for value in self.loop.borrowed:
            name = self.names[value]
            if value in self.spread:
                here = f"{_SPREADS[value.domain]}({name}_tile, {name}_area, tile)"
            else:
                here = f"{name}_area + begin"
            lines.append(f"const auto* const {name}_here = {here};")
        return lines

    def after_body(self) -> list[str]:
        stored = (self.operands[position] for position in self.float16 if position in self.loop.stores)
        lines = [f"narrow_tile({name}_at + at, {name}_tile, n);" for name in stored]
        written = [position for position in self.interleaved if position in self.loop.stores]
        lines += self.through_channels(written, "{0}_at[at] = {0}_tile[i];")
        for value in self.folded:
            name, operator = self.names[value], _operator(value)
            if value.domain is Domain.COLUMN:
                band = f"{self.printer.area('bands', value)} + block * tile.width"
                lines.append(
                    f"fold_columns<{operator}>({name}_area, {band}, {name}_tile, tile, block_begin);"
                )
            else:
                lines.append(f"fold_rows<{operator}>({name}_area, {name}_tile, tile, {name}_carry);")
        return lines

    def over_blocks(self, tiles: list[str]) -> list[str]:
        """A block belongs to the share in which it begins."""
        names, totals = self.names, self.loop.totals
        block = [
            "const i64 block_begin = blocks.begin(block), end = least(blocks.begin(block + 1), size);",
            "i64 begin = block_begin;",
            *(f"Lanes<{_operator(v)}, {self.tile}> {names[v]}_lanes;" for v in totals),
            *(f"double {names[v]}_carry = 0;" for v in self.folded if v.domain is not Domain.COLUMN),
            *tiles,
            *(f"{self.printer.area('blocks', v)}[block] = {names[v]}_lanes.total();" for v in totals),
        ]
        header = (
            "for (i64 block = blocks.first_from(from), stop = blocks.first_from(to); block < stop; ++block)"
        )
        return [
            _blocks(self.loop.domain),
            f"const i64 size = {_size(self.loop.domain)};",
            *_block(header, block),
        ]

    def function(self) -> list[str]:
        loop, printer, names = self.loop, self.printer, self.names
        points = ["VECTORISE", *_block("for (i64 i = 0; i < n; ++i)", self.body())]
        tile = [*self.next_tile(), *self.before_body(), *points, *self.after_body()]
        tiles = _block("for (i64 n; begin < end; begin += n)", tile)
        rounds_to_bfloat16 = any(value.op == "round_to_bfloat16" for value in self.program.live)
        hoisted = "with_plain_nan({})" if rounds_to_bfloat16 else "{}"
        in_scratch = (*loop.borrowed, *loop.kept, *self.folded)
        lines = [
            *printer.pointers(loop.operands),
            *(f"auto* const {names[v]}_area = {printer.area('points', v)};" for v in in_scratch),
            *(
                f"alignas(64) {TYPES[table.scratch_dtype(v)]} {names[v]}_tile[WIDE_TILE + CHUNK] = {{}};"
                for v in (*self.spread, *self.folded)
            ),
            *(
                f"const {TYPES[v.dtype]} {names[v]} = {hoisted.format(printer.slot(v))};"
                for v in loop.hoisted
            ),
            *assignments(self.program, loop.constants, printer.slot),
        ]
        if loop.reductions or self.has_axes:
            return _block(
                f"static void {loop.name}(const Row& row, i64 from, i64 to)", lines + self.over_blocks(tiles)
            )
        return _block(f"static void {loop.name}(const Row& row, i64 begin, i64 end)", lines + tiles)


def _library(schedule: Schedule) -> str:
    program = schedule.program
    parts = {
        library.LOOPS: True,
        library.BASICS: True,
        library.FLOAT16: any(item.dtype == torch.float16 for item in program.inputs)
        or any(value.op == "round_to_float16" for value in program.live),
        maths.SOURCE: any(map(has_vector_form, program.live)),
        library.NOISE: any(value.op == "noise" for value in program.live),
        library.REDUCTIONS: bool(schedule.totals or schedule.in_scratch),
        library.AXES: bool(schedule.in_scratch),
        library.SPARSE: program.is_sparse,
    }
    return "".join(part for part, is_needed in parts.items() if is_needed)


def generate(schedule: Schedule) -> str:
    printer, program = _Printer(schedule), schedule.program
    functions = (function for stage in schedule.stages for function in printer.functions(stage))
    stages = (line for stage in schedule.stages for line in printer.stage(stage))
    return _KERNEL.substitute(
        library=_library(schedule),
        launch=library.LAUNCH,
        functions="\n\n".join(map("\n".join, functions)),
        stages=indent("\n".join(stages), "    "),
        binding=library.BINDING,
        batch_end=f"(table + first).shape({layout.BATCH_END})"
        if layout.is_batched(schedule)
        else "table.rows",
        # A kernel that only reads goes backwards, so that the one after it starts in the cache.
        goes_backwards="false" if program.stores else "true",
        # So that each stage finds its elements in the cache of the core that had them last.
        has_fixed_shares="true" if layout.is_batched(schedule) else "false",
        result_count=len(program.results),
        numel=table.NUMEL,
        scalar_row=table.SCALAR_ROW,
        absent=table.ABSENT,
    )
