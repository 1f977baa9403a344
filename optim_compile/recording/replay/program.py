"""The tensor work of a traced step, in the order in which the step asks for it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from torch import Tensor

from ..fusion.effects import effect_of
from ..fusion.forms import Reader, form_of
from ..fusion.tape import Cell, Op
from .values import Refusal, Scope


@dataclass(eq=False)
class Gather:
    """Stacks tensors in the order of their parameters, and sums them if its result is 0-d."""

    stretches: list[list[tuple[int, Cell]]]  # Each term has its kind's number. A stretch is from one group.
    result: Cell
    is_alone: bool = False  # If so, there is one term, and the result is that very tensor.

    @property
    def operands(self) -> list[Cell]:
        return [cell for stretch in self.stretches for _, cell in stretch]

    @property
    def made(self) -> list[Cell]:
        return [self.result]

    @property
    def written(self) -> list[Cell]:
        return []


@dataclass(eq=False)
class Scatter:
    """Gives each member of some kinds its slice of a stack."""

    source: Cell
    targets: list[tuple[int, Cell]]
    is_alone: bool  # If so, there is one member, and it gets the whole tensor.

    @property
    def operands(self) -> list[Cell]:
        return [self.source]

    @property
    def made(self) -> list[Cell]:
        return [cell for _, cell in self.targets]

    @property
    def written(self) -> list[Cell]:
        return []


Entry = tuple[Scope, Op | Gather | Scatter]


def needed_for(entries: Sequence[Entry], cells: Iterable[Cell]) -> list[Entry]:
    """Leaves out all that does not affect the last values of these cells."""
    needed, kept = {own for cell in cells for own in (cell, cell.base)}, []
    for scope, op in reversed(entries):
        if not needed.isdisjoint((*op.made, *(cell.base for cell in op.written))):
            needed.update(own for cell in op.operands for own in (cell, cell.base))
            kept.append((scope, op))
    return kept[::-1]


def unary_op(function: object, cell: Cell) -> Op:
    form = form_of(function, [cell], {}, Reader(lambda operand: operand.layout))[0]
    return cell.tape.op(effect_of(form), [cell], [])


def without_writes(entries: Sequence[Entry]) -> tuple[list[Entry], dict[Cell, Cell]]:
    """The same work on copies of what it would change. It also returns each cell's counterpart."""
    written = {cell.base for _, op in entries for cell in op.written}
    copies, copied = dict[Cell, Cell](), list[Entry]()

    def counterpart(scope: Scope, cell: Cell) -> Cell:
        if cell not in copies and cell in written:
            copy = unary_op(Tensor.clone, cell)
            if not copy.results[0].layout.is_like(cell.layout):
                raise Refusal("it reads a value that depends on its write to a tensor with gaps")
            copied.append((scope if cell.tape is scope.tape else scope.outer or scope, copy))
            copies[cell] = copy.results[0]
        return copies.get(cell, cell)

    for scope, op in entries:
        # What a probe gathers is used again, so it must be a copy, and a small one.
        if isinstance(op, Scatter) or (
            isinstance(op, Gather) and (op.is_alone or op.result.layout.shape[1:])
        ):
            raise Refusal("it reads a value after it has used its parameters' tensors outside their loop")
        if isinstance(op, Gather):
            stretches = [[(kind, copies.get(cell, cell)) for kind, cell in own] for own in op.stretches]
            copied.append((scope, Gather(stretches, op.result)))
        else:
            again = scope.tape.op(op.effect, [counterpart(scope, cell) for cell in op.operands], op.numbers)
            copies.update((old, new) for old, new in zip(op.results, again.results) if old in op.made)
            copied.append((scope, again))
    return copied, copies
