"""How a kernel's functions find their operands: tensors, slots, scratch memory and sizes."""

from collections.abc import Iterable

import torch

from ..ir import table
from ..ir.program import Domain, Kind, Program, Value
from ..ir.stages import Schedule
from . import layout
from .ops import TYPES


def braced(header: str, lines: list[str]) -> list[str]:
    return [header + " {", *(f"  {line}" for line in lines), "}"]


def operator_of(reduction: Value) -> str:
    return reduction.op.capitalize()


def box_of(domain: Domain) -> list[str]:
    """As `Shape.box`."""
    stack, height, width = (f"row.shape({column})" for column in table.AXIS_COLUMNS.values())
    if domain is Domain.ELEMENT:
        return [stack, height, width]
    return [stack, "1", {Domain.ROW: height, Domain.COLUMN: width}.get(domain, "1")]


def blocks_of(domain: Domain) -> str:
    column = layout.FIRST_CUT + 2 * layout.DOMAINS.index(domain)
    return f"const Blocks blocks = {{row.shape({column}), row.shape({column + 1})}};"


def size_of(domain: Domain) -> str:
    return "row.word(NUMEL)" if domain is Domain.ELEMENT else " * ".join(box_of(domain))


def remainders_of(program: Program, positions: Iterable[int]) -> dict[int, int]:
    rests = ((program.inputs[position], position) for position in positions)
    return {item.owner or 0: at for item, at in rests if item.kind is Kind.REST and item.dtype == torch.int16}


class Operands:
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
