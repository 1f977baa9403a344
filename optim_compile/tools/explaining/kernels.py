"""Describes the kernels that a step launched."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from optim_compile.lowerings.cpp import printer as cpp
from optim_compile.lowerings.ir import listing, table
from optim_compile.lowerings.ir.program import Domain, Kind, LoweringError, Program
from optim_compile.lowerings.ir.stages import Loop, Schedule
from optim_compile.lowerings.triton import printer as triton

from .diagnosis import KernelUse, LoopSummary
from .formatting import count_of
from .observer import ObservedLaunch, Owner


def _present(launch: ObservedLaunch) -> list[int]:
    rows = len(launch.shapes)
    return [row for row in range(rows) if launch.table[table.NUMEL * rows + row] != table.ABSENT]


def _owners(launch: ObservedLaunch, position: int, owners: dict[int, Owner]) -> list[Owner]:
    start = (table.FIRST_ADDRESS + position) * len(launch.shapes)
    addresses = (launch.table[start + row] for row in _present(launch))
    return [owners[address] for address in addresses if address in owners]


def _with_roles(program: Program, launch: ObservedLaunch, owners: dict[int, Owner]) -> Program:
    """A traced step's operands have no names, but their addresses tell what they are."""
    inputs = list(program.inputs)
    for position, item in enumerate(inputs):
        if item.name == "tensor" and (found := _owners(launch, position, owners)):
            inputs[position] = replace(item, name=found[0].role)
    return replace(program, inputs=tuple(inputs))


def _summary(program: Program, loop: Loop, shapes: Sequence[table.Shape]) -> LoopSummary:
    def moved(domain: Domain, itemsize: int) -> int:
        return itemsize * sum(shape.size(domain) for shape in shapes)

    kinds = Counter(
        (value.op.replace("max", "extreme"), value.domain.name.lower()) for value in loop.reductions
    )
    in_scratch = (value for value in (*loop.borrowed, *loop.kept, *loop.reductions) if value.domain)
    operands = (program.inputs[position] for position in (*loop.reads, *loop.stores))
    return LoopSummary(
        loop.stage,
        loop.domain.name.lower(),
        reads=[program.inputs[position].name for position in loop.reads],
        writes=[program.inputs[position].name for position in loop.stores],
        reduces=[f"{count_of(count, op)} for each {domain}" for (op, domain), count in kinds.items()],
        bytes=sum(moved(loop.domain, item.dtype.itemsize) for item in operands)
        + sum(moved(value.domain, table.scratch_dtype(value).itemsize) for value in in_scratch),
    )


def _code(schedule: Schedule) -> dict[str, str]:
    code = {"graph": listing.generate(schedule.program)}
    for name, generate in (("cpp", cpp.generate), ("triton", lambda s: triton.generate([[s]]).source)):
        try:
            code[name] = generate(schedule)
        except LoweringError as error:
            code[name] = f"None: {error}."
    return code


def kernel_uses(
    launches: list[ObservedLaunch], owners: dict[int, Owner], names: list[str], with_code: bool
) -> tuple[list[KernelUse], set[int]]:
    """Returns each kernel once, however often it was launched, and the parameters that any of them writes."""
    by_kernel = defaultdict(list)
    for launch in launches:
        by_kernel[launch.kernel].append(launch)
    uses, updated = [], set[int]()
    for kernel, own in by_kernel.items():
        program = _with_roles(kernel.source.lower(), own[0], owners)
        schedule, touched = Schedule(program), set[int]()
        for position, item in enumerate(program.inputs):
            if item.kind is Kind.SCALAR:
                continue
            for launch in own:
                found = _owners(launch, position, owners)
                touched.update(owner.position for owner in found)
                updated.update(o.position for o in found if o.role == "param" and position in program.stores)
        shapes = [launch.shapes[row] for launch in own for row in _present(launch)]
        loops = [_summary(program, loop, shapes) for loop in schedule.loops]
        parameters = [names[position] for position in sorted(touched)]
        code = _code(schedule) if with_code else {}
        uses.append(KernelUse(kernel.source.title, kernel.backend, parameters, loops, code))
    return uses, updated
