"""How the tasks of one kernel find their operands: tensors, slots and scratch memory."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import torch

from ..ir import packing, rounding, table
from ..ir.program import Domain, Value
from ..ir.stages import Loop, Schedule
from .layout import BLOCK_POINTS, FIRST_EXTRA_COLUMN, REDUCING_BLOCK_POINTS, Column, Count
from .ops import TYPES, cast

GEOMETRY = [
    f"{name} = tl.load(shapes + {column} * rows + r)"
    for name, column in zip(("stack", "height", "width"), table.AXIS_COLUMNS.values())
]
POINTS_PER_MATRIX = {
    Domain.ELEMENT: "(height * width)",
    Domain.ROW: "height",
    Domain.COLUMN: "width",
    Domain.MATRIX: "1",
}
NUMEL = f"tl.load(table + {table.NUMEL} * rows + r)"


def size_of(domain: Domain) -> str:
    return NUMEL if domain is Domain.ELEMENT else f"stack * {POINTS_PER_MATRIX[domain]}"


def blocks_of(loop: Loop) -> Count:
    return Count("points", loop.domain, block=REDUCING_BLOCK_POINTS if loop.totals else BLOCK_POINTS)


class Area(NamedTuple):
    """Scratch memory for a value itself, or for the parts from which a reduction is combined."""

    value: Value
    has_parts: bool = False

    @property
    def dtype(self) -> torch.dtype:
        return table.scratch_dtype(self.value)


class Operands:
    """Its expressions are about the row `r`. It adds a column to the shape table when one is asked for."""

    def __init__(self, schedule: Schedule, number: int, part: int) -> None:
        """`number` counts all kernels of a module. Those of one `part` read the same pointer table."""
        self.schedule, self.program, self.names = schedule, schedule.program, schedule.program.names
        self.number, self.part = number, part
        self.columns: dict[Hashable, Column] = {}

    def _column(self, key: Hashable, column: Column) -> str:
        self.columns[key] = column
        return f"tl.load(shapes + {FIRST_EXTRA_COLUMN + list(self.columns).index(key)} * rows + r)"

    def splits(self, source: Domain, target: Domain) -> str:
        return self._column((source, target), Column(Count("splits", source, target)))

    def offset(self, area: Area) -> str:
        value = area.value
        if not area.has_parts:
            items = Count("points", value.domain)
        elif value.domain:
            items = Count("partials", value.args[0].domain, value.domain)
        else:
            items = next(blocks_of(loop) for loop in self.schedule.loops if value in loop.totals)
        return self._column(area, Column(items, area.dtype.itemsize))

    def area(self, area: Area, offset: str | None = None) -> str:
        return f"(scratch + {offset or self.offset(area)}).to(tl.pointer_type({TYPES[area.dtype]}))"

    def _slot(self, value: Value) -> str:
        """A slot has eight bytes. It holds a value in its own dtype, so that no loop has to convert it."""
        place = f"(slots + {self.schedule.slots[value]} * rows + r)"
        return f"{place}.to(tl.pointer_type({TYPES[_slot_dtype(value)]}))"

    def load_slot(self, value: Value, mask: str = "") -> str:
        return cast(f"tl.load({self._slot(value)}{_or_zero(mask)})", value.dtype)

    def store_slot(self, value: Value, name: str, mask: str = "") -> str:
        return f"tl.store({self._slot(value)}, {cast(name, _slot_dtype(value))}{mask})"

    def addresses(self, positions: Iterable[int], mask: str = "") -> list[str]:
        return [
            f"{self.address(p)} = tl.load(table + {table.FIRST_ADDRESS + p} * rows + r{_or_zero(mask)})"
            for p in positions
        ]

    def address(self, position: int) -> str:
        return f"{self.program.identifier(position)}_at"

    def pointer(self, position: int) -> str:
        return f"{self.address(position)}.to(tl.pointer_type({TYPES[self.program.inputs[position].dtype]}))"

    def load(self, position: int, pointer: str, mask: str) -> str:
        item, loaded = self.program.inputs[position], f"tl.load({pointer}{_or_zero(mask)})"
        return cast(
            f"from_bfloat16({loaded})" if item.dtype == torch.bfloat16 else loaded, item.compute_dtype
        )

    def store(self, position: int, pointer: str, mask: str) -> str:
        dtype, value = self.program.inputs[position].dtype, self.program.stores[position]
        if dtype != torch.bfloat16:
            stored = cast(self.names[value], dtype)
        elif value.op in rounding.EXACT_IN_BFLOAT16:
            stored = f"({self.names[value]}.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16)"
        else:
            stored = f"to_bfloat16({self.names[value]})"
        return f"tl.store({pointer}, {stored}{mask})"

    def on_codes(self, function: str, position: int, pointer: str, arguments: str, *last: int) -> str:
        """A call of a function of `packing.SOURCE`."""
        scales, top = self.program.scales[position], packing.TOP_CODES[self.program.inputs[position].dtype]
        return (
            f"{function}({pointer}, {self.pointer(scales)}, {arguments}, {', '.join(map(str, (top, *last)))})"
        )

    # A task names what it reads and writes by these keys.

    def inputs(self, positions: Iterable[int]) -> set[Hashable]:
        return {("input", self.part, position) for position in positions}

    def own(self, places: Iterable[Value | Area]) -> set[Hashable]:
        """A value stands for its slot."""
        return {("own", self.number, place) for place in places}


def _slot_dtype(value: Value) -> torch.dtype:
    return torch.float32 if value.dtype == torch.bool else value.dtype


def _or_zero(mask: str) -> str:
    return mask and f"{mask}, other=0"
