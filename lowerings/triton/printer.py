"""Prints the kernels of a step as one module of Triton functions over their tables.

Each loop, each reduction along an axis and each stage's scalar maths is a *task*. Tasks that need not wait
for each other share a launch, also if they belong to different kernels: each has a range of its programs.
So groups with different flags or dtypes cost no more launches than one group does.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..ir.program import Kind
from ..ir.stages import Schedule
from . import packing
from .layout import Column, Grid
from .library import HELPERS
from .loops import LoopPrinter
from .operands import Operands, blocks_of
from .ops import LIBRARY
from .scalars import ScalarPrinter
from .step_totals import Links, StepTotals, terms_of
from .tasks import Task, block, launches_of

# Every launch ends with these, which change from step to step. Zero means that there is none.
STEP_ARGUMENTS = "found_inf", "grad_norm", "skipped_steps", "clocks"
# The other arguments are fixed once the host has placed the tables. Each is an address or a count.
_POINTEES = {
    **dict.fromkeys(("table", "shapes", "addresses"), "tl.int64"),
    **dict.fromkeys(("slots", "scratch", "numbers", "totals", "terms", "own_terms"), "tl.float64"),
    "blocks": "tl.int32",
}
_OF_KERNEL = "table", "rows", "shapes", "slots", "scratch", "own_terms"
_COUNTS = "rows", "term_count", "end", "clocks"
_USED = re.compile(
    rf"\b(?:({'|'.join((*_OF_KERNEL, 'blocks', 'numbers', 'addresses', 'totals', *STEP_ARGUMENTS))})"
    r"|(terms|term_count)(\d+))\b"
)


class Argument(NamedTuple):
    """`owner` is the number of a kernel, of a total, or of a task within its launch, as the role needs."""

    role: str
    owner: int = 0

    @property
    def name(self) -> str:
        return self.role if self.role in STEP_ARGUMENTS else f"{self.role}_{self.owner}"

    @property
    def type(self) -> str:
        return "i32" if self.role in _COUNTS else "i64"

    @property
    def expression(self) -> str:
        """Addresses arrive as integers, which spares the driver a look-up for each."""
        if self.role in _COUNTS:
            return self.name
        wide = f"{self.name}.to(tl.int64)"  # The interpreter gives a small integer 32 bits.
        return f"{wide}.to(tl.pointer_type({_POINTEES[self.role]}))" if self.role in _POINTEES else wide


class Launch(NamedTuple):
    name: str
    stage: int
    grids: list[tuple[int, Grid]]  # Each task has the number of its kernel, and its programs.
    arguments: list[Argument]  # `STEP_ARGUMENTS` follow these.


class KernelMemory(NamedTuple):
    slots: int
    columns: list[Column]
    terms: Grid | None  # It leaves a term of its total for each program of this grid.


class Module(NamedTuple):
    source: str
    launches: list[Launch]
    kernels: list[KernelMemory]


def _is_plain_sum(schedule: Schedule) -> bool:
    """Whether its result is one sum over the elements, so that no tensor needs a total of its own."""
    (value,) = schedule.program.results
    while value.op == "to_dtype" and value.dtype.is_floating_point:
        value = value.args[0]
    return value.op == "sum" and [loop.reductions for loop in schedule.loops] == [[value]]


def _tasks_of(operands: Operands, step: StepTotals, turn: int, in_stages: bool) -> Iterator[Task]:
    schedule, scalars = operands.schedule, ScalarPrinter(operands, step, turn)
    terms = terms_of(turn, operands.part) if not scalars.is_update and _is_plain_sum(schedule) else None
    for stage in schedule.stages[:1] if terms else schedule.stages:
        if prepare := scalars.prepare(stage):
            yield prepare
        for loop in stage.loops:
            yield from LoopPrinter(operands, scalars, loop).tasks(terms)
            if in_stages and loop.totals:
                yield scalars.combine(loop)


def _memory_of(operands: Operands, is_total: bool) -> KernelMemory:
    schedule, terms = operands.schedule, None
    if is_total:
        terms = Grid(blocks_of(schedule.loops[0])) if _is_plain_sum(schedule) else Grid(rows=1)
    return KernelMemory(
        len(schedule.program.results) + len(schedule.slots), [*operands.columns.values()], terms
    )


def _arguments_of(task: Task, position: int) -> dict[str, Argument]:
    """By the names under which its lines use them."""
    arguments = {}
    for found in _USED.finditer("\n".join(task.lines)):
        role, numbered_role, number = found.groups()
        owner = task.kernel if role in _OF_KERNEL else position if role == "blocks" else int(number or 0)
        arguments[found[0]] = Argument(role or numbered_role, owner)
    return arguments


def _function(name: str, arguments: Sequence[str], lines: list[str]) -> str:
    return "\n\n@jit\n" + "\n".join(block(f"def {name}({', '.join(arguments)})", lines)) + "\n"


def _launch(number: int, tasks: list[Task]) -> tuple[str, Launch]:
    """The tasks' functions, and the one that gives each its programs."""
    text, lines, used = "", ["program = tl.program_id(0)"], list[Argument]()
    for position, task in enumerate(tasks):
        name, arguments = f"kernel_{task.kernel}_{task.name}", _arguments_of(task, position)
        text += _function(name, ["program", *arguments], task.lines)
        program = f"program - {Argument('end', position - 1).name}" if position else "program"
        call = f"{name}({', '.join([program, *(argument.expression for argument in arguments.values())])})"
        used += arguments.values()
        if position < len(tasks) - 1:
            used.append(Argument("end", position))
            lines += block(f"{'elif' if position else 'if'} program < {used[-1].name}", [call])
        else:
            lines += block("else", [call]) if position else [call]
    fixed = [argument for argument in dict.fromkeys(used) if argument.role not in STEP_ARGUMENTS]
    grids = [(task.kernel, task.grid) for task in tasks]
    launch = Launch(f"launch_{number}_{tasks[-1].name}", tasks[0].stage, grids, fixed)
    return text + _function(launch.name, [*(a.name for a in fixed), *STEP_ARGUMENTS], lines), launch


def generate(parts: Sequence[Sequence[Schedule]], links: Links | None = None) -> Module:
    """A part is the kernels of one pointer table: one for each total of `links`, and then the update.

    Without `links` there is one kernel, whose stages can be launched one at a time.
    """
    in_stages, step = links is None, StepTotals(links or Links(), len(parts))
    turns = len(step.links.totals) + 1
    kernels = [
        Operands(schedule, part * turns + turn, part)
        for part, schedules in enumerate(parts)
        for turn, schedule in enumerate(schedules)
    ]
    tasks: list[Task] = []
    for turn in range(turns):
        for operands in kernels[turn::turns]:
            tasks += _tasks_of(operands, step, turn, in_stages)
        if turn < turns - 1:
            tasks.append(step.keep(turn))
    if step.links.clock is not None:
        tasks.append(step.advance_clocks(len(kernels[0].program.positions(Kind.SCALAR))))
    printed = [_launch(number, launch) for number, launch in enumerate(launches_of(tasks, in_stages))]
    memory = [_memory_of(operands, operands.number % turns < turns - 1) for operands in kernels]
    source = LIBRARY + HELPERS + packing.SOURCE + "".join(text for text, _ in printed)
    return Module(source, [launch for _, launch in printed], memory)
