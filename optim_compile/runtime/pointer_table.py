"""The host's side of a kernel's pointer table."""

from array import array
from collections.abc import Iterable, Sequence

from optim_compile.lowerings.ir.table import FIRST_ADDRESS, Shape


class PointerTable:
    def __init__(self, shapes: Sequence[Shape], scalar_rows: Iterable[int], address_columns: int) -> None:
        self.rows, self.numels = len(shapes), [shape.size() for shape in shapes]
        self.words = array("q", [*self.numels, *scalar_rows]) + array("q", [0]) * (
            self.rows * address_columns
        )

    def fill(self, column: int, values: Iterable[int]) -> None:
        """From the top of `column`, and on into the next ones."""
        words = array("q", values)
        self.words[column * self.rows : column * self.rows + len(words)] = words

    def point_at(self, addresses: Iterable[int], position: int = 0) -> None:
        self.fill(FIRST_ADDRESS + position, addresses)
