"""How a task's programs cover the tensors, and where their scratch memory lies."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy
from numpy.typing import NDArray

from ..ir.program import Domain
from ..ir.table import Shape

THREADS = 256  # Each program has this many, on any card.
BLOCK_POINTS = 2048
REDUCING_BLOCK_POINTS = 8192  # A block that has a total pays for adding its lanes in float64.
# Triton spreads all loads of one shape over the threads alike. So a tile that is accessed point by point must
# not have the shape of one that is accessed in vectors, or it would change its layout ahead of each store.
SCALAR_TILE = FOLD_LANES = 512
FINISH_OUTPUTS, FINISH_DEPTH = 32, 64  # The partial results of a fold are combined in tiles of this shape.

FIRST_EXTRA_COLUMN = len(Shape._fields)

_SECTOR = 8  # A card fetches this many float32 values at once.
_LARGE_FOLD = 1 << 18


def _ceil_div(count: int, size: int) -> int:
    return -(-count // size)


class Fold(NamedTuple):
    """A reduction along one axis, of points that form a box of `outer` by `length` by `inner`.

    Each output has `splits` lanes, which take its terms in turn. So neighbouring lanes read neighbouring
    points along any axis, a long axis is shared by many programs, and a short one leaves no lane idle.
    """

    source: int
    target: int

    def box(self, shape: Shape) -> tuple[int, int, int]:
        if self.target == Domain.COLUMN:
            return shape.stack, shape.height, shape.width
        return shape.size(self.target), shape.height if self.source == Domain.ROW else shape.width, 1

    def splits(self, shape: Shape) -> int:
        outer, length, inner = self.box(shape)
        # Long walks leave few partial results, and short ones give a small tensor more lanes.
        walk = 64 if outer * length * inner >= _LARGE_FOLD else 16
        if length <= walk:
            return 1
        group = _ceil_div(_SECTOR, inner)
        return _ceil_div(length, walk * group) * group


class Count(NamedTuple):
    """How many of something a tensor has, in blocks of `block`.

    A fold has `lanes`. If it is split, these leave `partials`, which are combined into `outputs`.
    """

    of: Literal["points", "splits", "lanes", "partials", "outputs"]
    domain: int
    target: int = Domain.TENSOR
    block: int = 1

    def in_shape(self, shape: Shape) -> int:
        if self.of == "points":
            return _ceil_div(shape.size(self.domain), self.block)
        splits, outputs = Fold(self.domain, self.target).splits(shape), shape.size(self.target)
        counts = {
            "splits": splits,
            "lanes": outputs * splits,
            "partials": outputs * splits if splits > 1 else 0,
            "outputs": outputs if splits > 1 else 0,
        }
        return _ceil_div(counts[self.of], self.block)

    def in_shapes(self, shapes: Sequence[Shape]) -> NDArray[numpy.int64]:
        known = {shape: self.in_shape(shape) for shape in set(shapes)}
        return numpy.fromiter(map(known.__getitem__, shapes), numpy.int64, len(shapes))


class Grid(NamedTuple):
    """The programs of a task: `blocks` for each tensor, or one for `rows` tensors, or else one in all."""

    blocks: Count | None = None
    rows: int = 0

    def programs(self, shapes: Sequence[Shape]) -> int:
        if self.blocks:
            return int(self.blocks.in_shapes(shapes).sum())
        return _ceil_div(len(shapes), self.rows) if self.rows else 1


class Column(NamedTuple):
    """Follows the fixed columns of the shape table. With an `itemsize`, it locates an area of scratch."""

    items: Count
    itemsize: int = 0


def block_table(blocks: Count, shapes: Sequence[Shape]) -> bytes:
    """The first program of each row and then the row of each program, as int32."""
    counts = blocks.in_shapes(shapes)
    rows = numpy.arange(len(shapes), dtype=numpy.int32).repeat(counts)
    return (counts.cumsum() - counts).astype(numpy.int32).tobytes() + rows.tobytes()


def shape_table(shapes: Sequence[Shape], columns: Sequence[Column]) -> tuple[bytes, int]:
    """The table, and the words of scratch memory that it needs."""
    table, used = [numpy.array(shapes, numpy.int64).T.tobytes()], 0
    for items, itemsize in columns:
        numbers = items.in_shapes(shapes)
        if itemsize:
            words = -(-numbers * itemsize // 8)
            numbers, used = used + words.cumsum() - words, used + int(words.sum())
        table.append(numbers.tobytes())
    return b"".join(table), used
