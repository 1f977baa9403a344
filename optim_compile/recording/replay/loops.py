"""Runs a loop over parameters once for each kind, and proves that its iterations are independent.

Whatever an iteration writes outside its own scope is held back. If no iteration reads what any iteration
writes, then the order and the number of iterations cannot matter, and one can stand for all of its kind.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from .script import Script
from .values import (
    MISSING,
    Block,
    ListValue,
    Method,
    Outside,
    Refusal,
    Scope,
    Scoped,
    Super,
    TensorValue,
    Variable,
)

CARRIED = "one iteration of its loop over parameters depends on another"
Terms = list[tuple[Scope, Any]]  # Each is a number or a 0-d tensor.


@dataclass(eq=False)
class Leftover:
    """What a variable holds after a loop that set it. It is MISSING if that depends on the last parameter."""

    value: Any
    writers: list[Scope]


@dataclass(eq=False)
class Loop:
    kinds: list[Scope]
    place: Any  # Each iteration must end here, where the first began.
    iterators: list[Any]  # These drive it, from the outermost.
    effects_before: int
    grad_mode: bool
    current: dict[Variable, Any] = field(default_factory=dict)
    written: dict[Variable, list[tuple[Scope, Any]]] = field(default_factory=lambda: defaultdict(list))
    read: Counter[object] = field(default_factory=Counter)
    changed: set[object] = field(default_factory=set)
    totals: dict[Variable | TensorValue, Terms] = field(default_factory=lambda: defaultdict(list))


class Loops:
    def __init__(self, script: Script, grad_mode: bool) -> None:
        self.script, self.scope, self.grad_mode = script, script.whole, grad_mode
        self.loop: Loop | None = None
        self.effects = self.count = 0
        self.add_total: Callable[[Variable | TensorValue, Terms], None]

    def is_outer(self, thing: Scoped) -> bool:
        return thing.scope is not self.scope

    def is_shared(self, value: Any) -> bool:
        if type(value) is tuple:
            return all(map(self.is_shared, value))
        if type(value) is slice:
            return self.is_shared((value.start, value.stop, value.step))
        if isinstance(value, (Method, Super)):
            return self.is_shared(value.receiver)
        return not isinstance(value, Scoped) or value.scope is self.script.whole

    def from_outside(self, value: Any) -> Any:
        if self.is_shared(value):
            return value
        return tuple(map(self.from_outside, value)) if type(value) is tuple else Outside(value)

    def read(self, variable: Variable) -> Any:
        if self.loop and variable in self.loop.current:
            return self.loop.current[variable]
        self.note_read(variable, variable)
        value = variable.value
        if not isinstance(value, Leftover):
            return value
        if value.value is MISSING:
            raise Refusal("it uses what the last iteration of a loop over parameters left in a variable")
        self.script.require_members(value.writers)
        return value.value

    def write(self, variable: Variable, value: Any) -> None:
        if self.loop and self.is_outer(variable):
            self.loop.current[variable] = value
        else:
            variable.value = value

    def note_read(self, owner: Scoped, key: object) -> None:
        if self.loop and self.is_outer(owner):
            self.loop.read[key] += 1

    def note_change(self, thing: Scoped) -> None:
        """Only a member's own objects may change in its iteration."""
        if self.is_outer(thing):
            raise Refusal("its loop over parameters changes something that all iterations share")
        self.effects += 1

    def append(self, target: ListValue, value: Any) -> None:
        assert target.parts is not None
        if not (self.loop and self.is_outer(target) and target.name is None):
            self.note_change(target)
            return target.parts.append(value)
        self.effects += 1
        self.loop.changed |= {target, ("length", target)}
        last = target.parts[-1] if target.parts else None
        if not (isinstance(last, Block) and last.filled_by is self.loop):
            target.parts.append(last := Block({}, self.loop))
        last.values.setdefault(self.scope, []).append(value)

    @contextmanager
    def inside(self, kind: Scope) -> Iterator[None]:
        """For work of our own that is known to treat each member alone."""
        self._refuse_nesting()
        self.scope = kind
        try:
            yield
        finally:
            self.scope = self.script.whole

    def _refuse_nesting(self) -> None:
        if self.scope is not self.script.whole:
            raise Refusal("it loops over all parameters for each parameter")

    def start(self, kinds: list[Scope], place: object, iterators: list[Any]) -> None:
        self._refuse_nesting()
        self.loop, self.count = Loop(kinds, place, iterators, self.effects, self.grad_mode), self.count + 1

    def end_iteration(self, place: object) -> None:
        loop = self.loop
        if loop is None or place != loop.place or self.grad_mode != loop.grad_mode:
            raise Refusal(CARRIED)
        for variable, value in loop.current.items():
            loop.written[variable].append((self.scope, value))
        loop.current, self.scope = {}, self.script.whole

    def finish(self) -> None:
        loop, self.loop, self.scope = self.loop, None, self.script.whole
        assert loop is not None
        if any(loop.read[thing] for thing in loop.changed):
            raise Refusal(CARRIED)
        for variable, writes in loop.written.items():
            first = writes[0][1]
            agree = self.is_shared(first) and all(value is first for _, value in writes)
            if agree and first is variable.value:
                continue
            if loop.read[variable] or variable in loop.totals:
                raise Refusal(CARRIED)
            variable.value = Leftover(first if agree else MISSING, [kind for kind, _ in writes])
        for total, terms in loop.totals.items():
            if loop.read[total if isinstance(total, Variable) else total.cell.base]:
                raise Refusal(CARRIED)
            self.add_total(total, terms)

    def leave_early(self) -> None:
        """The first member of this kind ends the loop. That is a search, if no iteration had an effect."""
        loop = self.loop
        assert loop is not None
        if self.effects != loop.effects_before or loop.totals:
            raise Refusal("it leaves a loop over parameters half-way")
        self.script.require_order(loop.kinds)
        self.finish()
        for variable, value in loop.current.items():
            if loop.read[variable] and variable in loop.written:
                raise Refusal(CARRIED)
            variable.value = self.from_outside(value)
