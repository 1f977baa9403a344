"""Recorded torch calls. One tape can serve many parameters, each with tensors and numbers of its own."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ..account import Frames
from .effects import Effect
from .layout import Layout


@dataclass(eq=False)
class Cell:
    """A tensor, under all the names that the step has for it."""

    tape: "Tape"
    index: int
    layout: Layout
    viewed: "Cell | None" = None

    @property
    def base(self) -> "Cell":
        """The cell that owns its memory."""
        return self.viewed or self

    @property
    def is_scalar(self) -> bool:
        return not self.layout.shape


@dataclass(eq=False)
class Op:
    effect: Effect
    operands: Sequence[Cell]
    numbers: Sequence[int]  # These are places in a row of the tape's numbers.
    results: list[Cell]
    # These operands are reached through `.data`, so a write to one leaves its version counter alone.
    unversioned: Sequence[int] = ()
    frames: Frames = ()
    label: str | None = None  # This is the variable that held its result.

    @cached_property
    def written(self) -> list[Cell]:
        return [self.operands[at] for at in self.effect.written]

    @cached_property
    def made(self) -> list[Cell]:
        return [cell for cell in self.results if cell not in self.operands]

    @cached_property
    def read_by_kernel(self) -> list[Cell]:
        return [self.operands[at] for at in self.effect.read_by_call]


@dataclass(eq=False)
class Tape:
    cells: list[Cell] = field(default_factory=list)
    # If the tape serves tensors of any shape, this cell stands for that shape.
    model: Cell | None = None

    def new_cell(self, layout: Layout, viewed: Cell | None = None) -> Cell:
        self.cells.append(Cell(self, len(self.cells), layout, viewed))
        return self.cells[-1]

    def op(
        self,
        effect: Effect,
        operands: Sequence[Cell],
        numbers: Sequence[int],
        unversioned: Sequence[int] = (),
    ) -> Op:
        results = []
        for layout, source, is_source in effect.results:
            if source is None:
                results.append(self.new_cell(layout))
            else:
                results.append(
                    operands[source] if is_source else self.new_cell(layout, operands[source].base)
                )
        return Op(effect, operands, numbers, results, unversioned)
