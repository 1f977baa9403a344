"""Prints a `Program` as one C++ kernel over a table. It includes no header, so it builds in a blink."""

from string import Template
from textwrap import indent

import torch

from ..ir import table
from ..ir.program import Domain, Kind, Value
from ..ir.stages import Loop, Schedule, Stage
from . import layout, library, maths, packing
from .loops import LoopPrinter
from .operands import Operands, blocks_of, box_of, braced, operator_of, remainders_of, size_of
from .ops import TYPES, assignments, has_vector_form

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


def _over_rows(name: str, before: list[str], body: list[str]) -> list[str]:
    """Prints a function that runs `body` for each tensor of a batch that has a gradient."""
    each = ["const Row row = table + r;", "if (row.word(NUMEL) == ABSENT) continue;", *body]
    lines = [*before, *braced("for (i64 r = first; r < last; ++r)", each)]
    return braced(f"static void {name}(const Row table, i64 first, i64 last, const double* scalars)", lines)


def _split_scalars(stage: Stage) -> tuple[list[Value], list[Value]]:
    """Returns the maths on hyperparameters and counters alone, and then what is a tensor's own."""
    own: dict[Value, None] = {}
    for value in stage.scalars:
        if value.is_reduction or value.op == "extent" or any(arg in own for arg in value.args):
            own[value] = None
    return [value for value in stage.scalars if value not in own], list(own)


class _Printer(Operands):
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
            *braced(f"if ({has_changed})", afresh),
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
        lines, count = [blocks_of(loop.domain)], f"blocks.first_from({size_of(loop.domain)})"
        for value in loop.reductions:
            if value.domain is Domain.TENSOR:
                total = f"pairwise<{operator_of(value)}>({self.area('blocks', value)}, {count})"
                lines.append(f"{self.slot(value)} = {total};")
            elif value.domain is Domain.COLUMN:
                arguments = [self.area("points", value), self.area("bands", value), *box_of(loop.domain)]
                lines.append(f"fold_bands<{operator_of(value)}>({', '.join(arguments)}, blocks);")
        return _over_rows(f"finish_{loop.name}", [], lines)

    def stage(self, stage: Stage) -> list[str]:
        lines = [f"prepare_{stage.number}(table, first, last, scalars);"]
        for loop in stage.loops:
            size = f"[](const Row& row) {{ return {size_of(loop.domain)}; }}"
            # An only loop is inlined, for the sake of tiny tensors. Several share one copy of `run_loop`.
            inlined = f"[](const Row& row, i64 begin, i64 end) {{ {loop.name}(row, begin, end); }}"
            function = inlined if len(self.schedule.loops) == 1 else loop.name
            lines.append(f"run_loop(a, first, last, {size}, {function});")
            if loop.reductions:
                lines.append(f"finish_{loop.name}(table, first, last, scalars);")
        return braced(f"if (stage < 0 || stage == {stage.number})", lines)

    def functions(self, stage: Stage) -> list[list[str]]:
        loops = (LoopPrinter(self, loop).function() for loop in stage.loops)
        return [self.prepare(stage), *loops, *(self.finish(loop) for loop in stage.loops if loop.reductions)]


def _library(schedule: Schedule) -> str:
    program = schedule.program
    parts = {
        library.LOOPS: True,
        library.BASICS: True,
        library.FLOAT16: any(item.dtype == torch.float16 for item in program.inputs)
        or any(value.op == "round_to_float16" for value in program.live),
        maths.SOURCE: any(map(has_vector_form, program.live)),
        library.NOISE: any(value.op == "noise_key" for value in program.live),
        packing.CODES: bool(program.scales),
        packing.REMAINDERS: bool(program.positions(Kind.REST)),
        packing.HALVES: bool(program.scales and remainders_of(program, range(len(program.inputs)))),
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
