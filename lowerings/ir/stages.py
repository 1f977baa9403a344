"""Cuts a program at its reductions into stages, and each stage into a loop for each domain.

A later stage computes again what it needs of the elements, which costs less than writing temporaries.
So a value is stored in the last loop of its domain, unless later loops can do with reading it back.
"""

from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field
from functools import cached_property

from .program import Domain, Program, Value


def _loads(values: Iterable[Value]) -> set[int]:
    return {int(value.literal) for value in values if value.op == "load"}


def _is_computed_in(domain: Domain, value: Value) -> bool:
    """A loop over rows or columns is short. It repeats the maths of its matrices, which saves them a loop."""
    return value.domain is domain or (value.domain is Domain.MATRIX and domain in (Domain.ROW, Domain.COLUMN))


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
    reloaded: dict[Value, int] = field(default_factory=dict)  # from where an earlier loop stored them
    invariants: list[Value] = field(default_factory=list)  # the same for the whole tensor

    @property
    def name(self) -> str:
        return f"{self.domain.name.lower()}_loop_{self.stage}"

    @property
    def operands(self) -> list[int]:
        """The inputs that it reads or writes."""
        return sorted({*self.reads, *self.stores})

    @property
    def reads(self) -> list[int]:
        return sorted({*_loads(self.values), *self.reloaded.values()})

    @property
    def roots(self) -> list[Value]:
        return [*self.stores.values(), *(value.args[0] for value in self.reductions), *self.kept]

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

    def _within(self, domain: Domain, roots: Iterable[Value], stored: Container[Value] = ()) -> list[Value]:
        """The roots and what they need, stopping at reductions, stored values and the edge of the domain."""
        needed = set(roots)
        for value in reversed(self.program.values):
            if (
                value in needed
                and _is_computed_in(domain, value)
                and not (value.is_reduction or value in stored)
            ):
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
        loops = [Loop(stage, domain, {}, reductions[stage], kept[stage]) for stage in sorted(stages)]
        stored: dict[Value, int] = {}
        for number, loop in enumerate(loops, 1):
            loop.stores = self._storable(loop, loops[number:], stores, stored)
            self._fill(loop, stored)
            stores = {position: value for position, value in stores.items() if position not in loop.stores}
            stored |= {value: position for position, value in loop.stores.items()}
        return loops

    def _storable(
        self, loop: Loop, later: list[Loop], stores: dict[int, Value], stored: dict[Value, int]
    ) -> dict[int, Value]:
        """Those that are known, are stored without rounding, and replace what no later loop needs."""
        if not later:
            return stores
        inputs = self.program.inputs
        early = {
            position: value
            for position, value in stores.items()
            if self._depth[value] <= loop.stage
            and (value.dtype, value.domain) == (inputs[position].dtype, loop.domain)
        }
        while True:
            roots = [
                *(root for other in later for root in other.roots),
                *(stores[p] for p in stores.keys() - early),
            ]
            known = {*stored, *early.values()}
            needed = _loads(v for v in self._within(loop.domain, roots, known) if v not in known)
            if needed.isdisjoint(early):
                return early
            early = {position: value for position, value in early.items() if position not in needed}

    def _fill(self, loop: Loop, stored: dict[Value, int]) -> None:
        for value in self._within(loop.domain, loop.roots, stored):
            if value in stored:
                loop.reloaded[value] = stored[value]
            elif value.domain is Domain.TENSOR:
                loop.invariants.append(value)
            elif value.is_reduction:
                loop.borrowed.append(value)
            elif _is_computed_in(loop.domain, value):
                loop.values.append(value)
            else:
                loop.borrowed.append(value)
                self._to_keep[value] = min(loop.stage, self._to_keep.get(value, loop.stage))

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
