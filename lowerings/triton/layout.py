"""How a Triton kernel's launches cover the tensors, and where its scratch memory lies."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from ..ir.program import Domain, Value
from ..ir.stages import Schedule
from ..ir.table import Shape, scratch_dtype

# A hyperparameter is a float64 followed by two addresses, of a float32 and a float64 on the device;
# at most one of the three is not zero.
WORDS_PER_SCALAR = 3
BLOCK_POINTS = 2048
PREPARE_ROWS = 128
FOLD_OUTPUTS, FOLD_DEPTH = 32, 64  # the tile in which rows or columns are reduced

FIRST_AREA = len(Shape._fields)


class Launch(NamedTuple):
    """With a `block`, each tensor gets a program for that many points of `domain`."""

    name: str
    stage: int
    domain: int = Domain.TENSOR
    block: int = 0
    rows_per_program: int = 1

    def programs(self, shape: Shape) -> int:
        return -(-shape.size(self.domain) // self.block)


class Area(NamedTuple):
    domain: int
    points_per_item: int
    itemsize: int


def areas_of(schedule: Schedule) -> dict[Value, Area]:
    return {
        **{value: Area(value.args[0].domain, BLOCK_POINTS, 8) for value in schedule.totals},
        **{value: Area(value.domain, 1, scratch_dtype(value).itemsize) for value in schedule.in_scratch},
    }


def shape_table(shapes: Sequence[Shape], areas: Sequence[Area]) -> tuple["array[int]", int]:
    """The table, and the words of scratch memory that it needs."""
    words, used = array("q", [number for column in zip(*shapes) for number in column]), 0
    for area in areas:
        for shape in shapes:
            words.append(used)
            items = -(-shape.size(area.domain) // area.points_per_item)
            used += -(-items * area.itemsize // 8)
    return words, used
