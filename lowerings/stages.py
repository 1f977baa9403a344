"""Cuts a program at its reductions into stages, and each stage into a loop for each domain.

A later stage computes again what it needs of the elements, and everything is stored as late as it
can be. That costs less than writing temporaries, and each loop sees the inputs as they were.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from .program import Domain, Program, Value


@dataclass
class Loop:
    """One pass over the points of a domain."""

    stage: int
    domain: Domain
    stores: dict[int, Value]
    reductions: list[Value]
    kept: list[Value]  # written to scratch memory, for wider loops
    values: list[Value] = field(default_factory=list)  # computed at each point
    borrowed: list[Value] = field(default_factory=list)  # read from scratch memory
    invariants: list[Value] = field(default_factory=list)  # the same for the whole tensor

    @property
    def name(self) -> str:
        return f"{self.domain.name.lower()}_loop_{self.stage}"

    @property
    def operands(self) -> list[int]:
        """The inputs that it reads or writes."""
        return sorted({int(value.literal) for value in self.values if value.op == "load"} | set(self.stores))

    @property
    def constants(self) -> list[Value]:
        return [value for value in self.invariants if value.op == "constant"]

    @property
    def hoisted(self) -> list[Value]:
        return [value for value in self.invariants if value.op != "constant"]

    @property
    def totals(self) -> list[Value]:
        return [value for value in self.reductions if value.domain is Domain.TENSOR]


@dataclass
class Stage:
    """Scalar maths for each tensor, and then its loops from the narrowest to the widest."""

    number: int
    loops: list[Loop]
    hoisted: list[Value]  # what the loops need of that maths
    counters: dict[int, Value]  # stored, in the last stage only
    results: tuple[Value, ...]  # likewise
    scalars: list[Value]  # all that those take, back to loads and to earlier stages' totals


class Schedule:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._depth: dict[Value, int] = {}
        for value in program.live:
            self._depth[value] = max(map(self._depth.__getitem__, value.args), default=0) + value.is_reduction
        self._to_keep: dict[Value, int] = {}  # with the first stage that reads it
        loops = [
            loop for domain in sorted(Domain, reverse=True) if domain for loop in self._loops_over(domain)
        ]
        self.loops = sorted(loops, key=lambda loop: (loop.stage, loop.domain))
        last = max([0, *self._depth.values()])
        self.stages = [self._stage(number, number == last) for number in range(last + 1)]

    def _within(self, domain: Domain, roots: Iterable[Value]) -> list[Value]:
        """The roots and what they need, stopping at reductions and at the edge of the domain."""
        needed = set(roots)
        for value in reversed(self.program.values):
            if value in needed and value.domain is domain and not value.is_reduction:
                needed.update(value.args)
        return [value for value in self.program.values if value in needed]

    def _loops_over(self, domain: Domain) -> list[Loop]:
        reductions, kept = defaultdict(list), defaultdict(list)
        for value in self.program.live:
            if value.is_reduction and value.args[0].domain is domain:
                reductions[self._depth[value] - 1].append(value)
            if value.domain is domain and value in self._to_keep:
                kept[self._to_keep[value]].append(value)
        stores = self.program.stores_in(domain)
        stages = {*reductions, *kept}
        if stores:
            stages.add(max([*stages, *map(self._depth.__getitem__, stores.values())]))
        loops = [Loop(s, domain, stores if s == max(stages) else {}, reductions[s], kept[s]) for s in stages]
        for loop in loops:
            roots = [*loop.stores.values(), *(value.args[0] for value in loop.reductions), *loop.kept]
            for value in self._within(domain, roots):
                if value.domain is Domain.TENSOR:
                    loop.invariants.append(value)
                elif value.is_reduction:
                    loop.borrowed.append(value)
                elif value.domain is domain:
                    loop.values.append(value)
                else:
                    loop.borrowed.append(value)
                    self._to_keep[value] = min(loop.stage, self._to_keep.get(value, loop.stage))
        return loops

    def _stage(self, number: int, is_last: bool) -> Stage:
        loops = [loop for loop in self.loops if loop.stage == number]
        hoisted = list(dict.fromkeys(value for loop in loops for value in loop.hoisted))
        counters = self.program.stores_in(Domain.TENSOR) if is_last else {}
        results = self.program.results if is_last else ()
        scalars = self._within(Domain.TENSOR, [*hoisted, *counters.values(), *results])
        return Stage(number, loops, hoisted, counters, results, scalars)

    @cached_property
    def totals(self) -> list[Value]:
        return [value for loop in self.loops for value in loop.totals]

    @cached_property
    def slots(self) -> dict[Value, int]:
        """Each tensor has a float64 for each of these. The slots before them hold the program's results."""
        values = dict.fromkeys([*self.totals, *(value for stage in self.stages for value in stage.hoisted)])
        return {value: slot for slot, value in enumerate(values, len(self.program.results))}

    @cached_property
    def in_scratch(self) -> list[Value]:
        """The values with one number for each matrix, row or column that pass between loops."""
        return [
            v for loop in self.loops for v in (*loop.kept, *loop.reductions) if v.domain is not Domain.TENSOR
        ]
