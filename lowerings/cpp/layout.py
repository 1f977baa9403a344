"""What a C++ kernel is given: its arguments, and a shape table of blocks, batches and scratch memory."""

from array import array
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from ..ir.program import Domain, Value
from ..ir.stages import Schedule
from ..ir.table import Shape, scratch_dtype

_WIDE_TILE = 256  # as in library.AXES
_BLOCK_POINTS = 1 << 14
_BAND_ROWS = 64
# All stages run over this many elements before the next are touched, so that later ones hit the cache.
_BATCH_ELEMENTS = 1 << 19
_SPARE_WORDS = 8

DOMAINS = [domain for domain in Domain if domain]
BATCH_END = len(Shape._fields)  # in the first row of a batch, the row after its last
FIRST_CUT = BATCH_END + 1  # a period and a unit for each of DOMAINS
FIRST_AREA = FIRST_CUT + 2 * len(DOMAINS)


class Arguments(NamedTuple):
    """The `Arguments` of `library.LAUNCH`, as 64-bit words. All but `rows` are addresses."""

    threads: int
    pointers: int
    shapes: int
    slots: int
    scratch: int
    rows: int
    starts: int
    sum: int


class Area(NamedTuple):
    holds: str  # "points", "blocks" (a total for each) or "bands" (a total for each column of each block)
    domain: int
    itemsize: int


def areas_of(schedule: Schedule) -> dict[tuple[str, Value], Area]:
    areas = {("blocks", v): Area("blocks", v.args[0].domain, 8) for v in schedule.totals}
    for value in schedule.in_scratch:
        areas["points", value] = Area("points", value.domain, scratch_dtype(value).itemsize)
        if value.is_reduction and value.domain is Domain.COLUMN:
            areas["bands", value] = Area("bands", Domain.ELEMENT, 8)
    return areas


def _cut(shape: Shape, domain: int) -> tuple[int, int]:
    """A block is whole matrices if a tile is, and otherwise a band of whole rows of one matrix."""
    stack, height, width = (max(length, 1) for length in shape.box(domain))
    matrix = height * width
    if matrix <= _WIDE_TILE:
        return stack * matrix, _BLOCK_POINTS // matrix * matrix
    return matrix, max(_BAND_ROWS, _BLOCK_POINTS // width) * width


def _words(area: Area, shape: Shape) -> int:
    count = shape.size(area.domain)
    if area.holds != "points":
        period, unit = _cut(shape, area.domain)
        count = count // period * -(-period // unit)
    if area.holds == "bands":
        count *= shape.width if shape.height * shape.width > _WIDE_TILE else 0
    return -(-count * area.itemsize // 64) * 8 + _SPARE_WORDS


def is_batched(schedule: Schedule) -> bool:
    return len(schedule.loops) > 1


@lru_cache(maxsize=1024)
def _row_of(shape: Shape, areas: tuple[Area, ...]) -> tuple[bytes, int, tuple[int, ...]]:
    """Returns the shape's row with zeros for its batch and offsets, its size, and each area's words."""
    cuts = (number for domain in DOMAINS for number in _cut(shape, domain))
    row = array("q", [*shape, 0, *cuts, *[0] * len(areas)])
    return row.tobytes(), shape.size(), tuple(_words(area, shape) for area in areas)


def shape_table(shapes: Sequence[Shape], areas: tuple[Area, ...], batched: bool) -> tuple["array[int]", int]:
    """The table, and the words of scratch memory that it needs. Batches take turns with that memory."""
    known = {shape: _row_of(shape, areas) for shape in set(shapes)}
    rows, width = [known[shape] for shape in shapes], FIRST_AREA + len(areas)
    by_row = array("q", b"".join([row for row, _, _ in rows]))
    first = elements = used = most = 0
    for number, (_, size, area_words) in enumerate(rows):
        if batched and (elements + size > 2 * _BATCH_ELEMENTS or elements >= _BATCH_ELEMENTS):
            first, elements, used, most = number, 0, 0, max(most, used)
        by_row[first * width + BATCH_END] = number + 1
        elements += size
        for place, words in enumerate(area_words, number * width + FIRST_AREA):
            by_row[place] = used
            used += words
    by_column = array("q")
    for column in range(width):
        by_column += by_row[column::width]
    return by_column, max(most, used)
