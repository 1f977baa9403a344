"""The tensor work of a traced step, in phases. A phase ends where the step needs a result of all parameters."""

from collections import defaultdict
from dataclasses import dataclass, field

from ..fusion.tape import Cell, Op
from .values import Scope


@dataclass(eq=False)
class Gather:
    """Stacks single values in the order of their parameters, and sums them if its result is 0-d."""

    stretches: list[list[tuple[Scope, Cell]]]  # The parameters of one stretch come from one group.
    result: Cell

    @property
    def cells(self) -> list[Cell]:
        return [cell for stretch in self.stretches for _, cell in stretch]


@dataclass(eq=False)
class Phase:
    """It gathers, then runs the ops of the step as a whole, and then those of the kinds."""

    gathers: list[Gather] = field(default_factory=list)
    ops: dict[Scope, list[Op]] = field(default_factory=lambda: defaultdict(list))
    read_by_kinds: set[Cell] = field(default_factory=set)


class Program:
    def __init__(self, whole: Scope) -> None:
        self._whole, self.phases = whole, [Phase()]

    def add(self, scope: Scope, op: Op) -> None:
        if scope is not self._whole:
            self.phases[-1].read_by_kinds.update(
                *((x, x.base) for x in op.operands if x.tape is self._whole.tape)
            )
        elif any(cell.base in self.phases[-1].read_by_kinds for cell in op.written):
            self.phases.append(Phase())
        self.phases[-1].ops[scope].append(op)

    def gather(self, gather: Gather) -> None:
        last = self.phases[-1]
        ops = (op for stretch in gather.stretches for scope, _ in stretch for op in last.ops.get(scope, ()))
        if next(ops, None) is not None:
            self.phases.append(Phase())
        self.phases[-1].gathers.append(gather)
