"""Lists and their iterators. A list that a loop over parameters fills has a value for each kind."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .heap import Heap
from .loops import CARRIED
from .values import (
    DONE,
    Block,
    ListValue,
    ObjectValue,
    Outside,
    Position,
    Refusal,
    Scope,
    Scoped,
    Stage,
    Var,
    unsupported,
    value_now,
)

_MISALIGNED = "it pairs lists whose items belong to different parameters"
_LONGEST_RANGE = 4096


def _copied(part: Any) -> Any:
    return Block({kind: list(own) for kind, own in part.values.items()}) if isinstance(part, Block) else part


def _aligned_block(parts: Sequence[Any]) -> Block | None:
    outlines = {part.outline if isinstance(part, Block) else None for part in parts}
    if len(outlines) > 1:
        raise Refusal(_MISALIGNED)
    return parts[0] if isinstance(parts[0], Block) else None


@dataclass(eq=False)
class Counting:
    """The indices of `enumerate`, over a list that has no block."""

    start: Any


@dataclass(eq=False)
class ListIterator(Scoped):
    """Goes through one list, or through a tuple of them side by side. Those tuples can nest."""

    sources: Any
    at: int = 0
    visits: Iterator[tuple[Scope, int]] | None = None  # These remain of the block that it is in.
    is_spent: bool = False

    def lists(self, sources: Any = None) -> list[ListValue]:
        sources = self.sources if sources is None else sources
        if type(sources) is tuple:
            return [items for source in sources for items in self.lists(source)]
        return [sources] if isinstance(sources, ListValue) else []


class Lists:
    def __init__(self, heap: Heap) -> None:
        self.heap, self.loops, self.script = heap, heap.loops, heap.script

    def new(self, parts: Sequence[Any], kind: Any = list) -> Any:
        """A tuple without blocks is an ordinary one."""
        items = ListValue(self.loops.scope, list(map(_copied, parts)), kind)
        return tuple(parts) if kind is tuple and not items.has_blocks else items

    def is_sequence(self, value: Any) -> bool:
        if isinstance(value, Var):
            return type(value.value) is torch.Size
        return isinstance(value, ListValue) or type(value) in (tuple, range, torch.Size, str)

    def parts(self, value: Any) -> list[Any]:
        if isinstance(value, ListValue):
            self.loops.note_read(value, value)
            return self.heap.parts_of(value)
        if not self.is_sequence(value):
            raise unsupported("iterates over", value)
        if isinstance(value, Var):
            return [self.item(value, at) for at in range(self.script.fix(self.length(value)))]
        if len(value) > _LONGEST_RANGE:
            raise Refusal("its trace is too long")
        return list(value)

    def flat(self, value: Any) -> list[Any]:
        """The values one by one, which a list with blocks cannot give."""
        parts = self.parts(value)
        if any(isinstance(part, Block) for part in parts):
            raise Refusal("it singles out one parameter")
        return parts

    def as_list(self, value: Any) -> ListValue:
        parts = self.parts(value)
        return value if isinstance(value, ListValue) else self.new(parts)

    def length(self, value: Any) -> Any:
        if not isinstance(value, ListValue):
            return len(value) if type(value) is tuple else self.script.compute(len, value)
        if value.name and (value.parts is None or value.group):
            found = self.heap.load(len(value.real), "len({})", value)
            return Var(found.scope, found.name, found.value, found.stage, True, length_of=value)
        parts = self.heap.parts_of(value)
        self.loops.note_read(value, ("length", value))
        outline = [pair for part in parts if isinstance(part, Block) for pair in part.outline]
        if not outline:
            return len(parts)
        found = self.script.count_of(outline, sum(not isinstance(part, Block) for part in parts))
        return Var(found.scope, found.name, found.value, found.stage, True, length_of=self.new(parts))

    def is_empty(self, value: Any) -> bool:
        return not self.script.compute(bool, self.length(value))

    def counted(self, length: Any) -> ListValue | None:
        """The list with blocks whose length this is."""
        items = length.length_of if isinstance(length, Var) else None
        if items and items.name and not self.heap.holds_parameters(items):
            return None
        return items if items and any(isinstance(x, Block) for x in self.heap.parts_of(items)) else None

    def positions(self, items: ListValue, start: Any = 0) -> ListValue:
        """Only in a whole group is a position also a number."""
        outline, parts, is_known = items.outline, list[Any](), True

        def position(scope: Scope, at: int, repeat: int) -> Any:
            found = Position(scope, outline if start == 0 else (), at, repeat)
            if not (scope.group and outline == (tuple((kind, 1) for kind in scope.group.kinds),)):
                return found
            number = Var(scope, "at", scope.position, Stage.LOAD, True, position=found)
            return number if start == 0 else self.script.compute(sum, (number, start))

        for at, part in enumerate(self.parts(items)):
            if isinstance(part, Block):
                parts.append(Block({k: [position(k, at, j) for j in range(n)] for k, n in part.outline}))
                is_known = False
            else:
                parts.append(
                    self.script.compute(sum, (at, start)) if is_known else position(items.scope, at, 0)
                )
        return ListValue(self.loops.scope, parts)

    def _own_place(self, items: ListValue, index: Any) -> tuple[list[Any], int] | None:
        """The list and the place in it that hold this member's item, if `index` is that member's position."""
        position = index.position if isinstance(index, Var) else index
        if not isinstance(position, Position):
            return None
        if items.name and index is not position and not self.heap.holds_parameters(items):
            return None
        parts = self.heap.parts_of(items)
        if position.outline != items.outline:
            if index is position:
                raise Refusal(_MISALIGNED)
            return None
        self.loops.note_read(items, ("length", items))
        part = parts[position.part]
        return (
            (part.values[position.scope], position.repeat)
            if isinstance(part, Block)
            else (parts, position.part)
        )

    def item(self, value: Any, index: Any) -> Any:
        if not isinstance(value, ListValue):
            if type(value) is tuple and not (isinstance(index, Var) and self.script.is_plain(value)):
                return value[self._constant(index)]
            found = self.script.compute(operator.getitem, value, index, template="{}[{}]")
            if type(value) is tuple and isinstance(found, Var):  # Another item may be no number at all.
                self.script.fix_type(found)
            return found
        if place := self._own_place(value, index):
            return place[0][place[1]]
        if value.name and (value.parts is None or value.group) and isinstance(index, (Var, int)):
            value.has_unknown_reads |= isinstance(index, Var)
            at = value_now(index)
            return self.heap.load(
                value.real[at], "{}[{}]" if isinstance(index, Var) else f"{{}}[{at:d}]", value, index
            )
        parts = self.parts(value)
        if not value.has_blocks:
            if isinstance(index, Var) and self.script.is_plain(tuple(parts)):
                return self.item(tuple(parts), index)
            found = parts[index := self._constant(index)]
            return self.new(found, value.type) if type(index) is slice else found
        if type(index) is slice and index == slice(None):
            return self.new(parts, value.type)
        if type(index) is not int or index:
            raise Refusal("it singles out one parameter")
        if not isinstance(first := parts[0], Block):
            return first
        self.script.require_order(list(first.values))
        return self.loops.from_outside(next(iter(first.values.values()))[0])

    def _constant(self, index: Any) -> Any:
        index = self.script.fix(index)
        if isinstance(index, (Scoped, Outside)):
            raise unsupported("indexes a list by", index)
        return index

    def set_item(self, items: ListValue, index: Any, value: Any) -> None:
        if items.type is not list:
            raise Refusal("it assigns to an item of a tuple")
        if not items.name and (place := self._own_place(items, index)):
            if self.loops.loop and self.loops.is_outer(items):
                if place[0] is items.parts:
                    self.loops.note_change(items)
                self.loops.loop.changed.add(items)
            self.loops.effects += 1
            place[0][place[1]] = value
            return
        index, parts = self._constant(index), self.flat(items)
        if type(index) is not int:
            raise Refusal("it assigns to a slice of a list")
        self.heap.write(items, "{}[{}] = {}", index, value)
        parts[index] = value

    def append(self, items: ListValue, value: Any) -> None:
        if items.name:
            self.heap.parts_of(items)
            self.heap.write(items, "{}.append({})", value)
        self.loops.append(items, value)

    def extend(self, items: ListValue, more: Any) -> None:
        for part in list(self.parts(more)):
            if isinstance(part, Block) and (items.name or self.loops.loop):
                raise Refusal("it keeps a list of all parameters")
            self.append(items, _copied(part))

    def repeated(self, value: Any, times: Any) -> Any:
        parts, kind = self.flat(value), value.type if isinstance(value, ListValue) else tuple
        if len(parts) == 1 and (model := self.counted(times)):
            return self.each([model], lambda _: parts[0], kind)
        if (times := operator.index(self._constant(times))) * len(parts) > _LONGEST_RANGE:
            raise Refusal("its trace is too long")
        return self.new(parts * times, kind)

    def each(self, lists: Sequence[Any], function: Callable[..., Any], kind: Any = list) -> Any:
        """Maps a function of our own over lists that are equally long."""
        results = []
        for parts in zip(*map(self.parts, lists), strict=True):
            if (block := _aligned_block(parts)) is None:
                results.append(function(*parts))
                continue
            results.append(Block({}))
            for scope in block.values:
                with self.loops.inside(scope):
                    results[-1].values[scope] = list(map(function, *(part.values[scope] for part in parts)))
        return self.new(results, kind)

    def transposed(self, rows: ListValue) -> tuple[Any, ...]:
        """What `zip(*rows)` gives."""
        widths: set[int] = set()
        self.each([rows], lambda row: widths.add(len(self.flat(row))))
        if len(widths) > 1 or self.is_empty(rows):
            raise Refusal(_MISALIGNED)
        return tuple(
            self.each([rows], lambda row, at=at: self.flat(row)[at], tuple) for at in range(widths.pop())
        )

    def side_by_side(self, sources: Sequence[Any]) -> tuple[Any, ...]:
        """A real list, or one of numbers, that is as long as a group is read at each member's position."""
        lists = [x for x in sources if isinstance(x, ListValue)]
        for items in filter(self.heap.holds_parameters, lists):
            self.heap.parts_of(items)
        lead = next((x for x in lists if x.group), None)

        def matched(items: Any) -> Any:
            if lead is None or items is lead or not isinstance(items, ListValue):
                return items
            if not (items.name or self.script.is_plain(tuple(self.parts(items)))):
                return items
            length = self.length(items)
            if not self.script.compute(operator.eq, length, self.length(lead)):
                raise Refusal(_MISALIGNED)
            items.has_unknown_reads = bool(items.name)
            return self.each([self.positions(lead)], lambda at: self.item(items, at))

        return tuple(map(matched, sources))

    def iterator(self, sources: Any) -> ListIterator:
        found = ListIterator(self.loops.scope, sources)
        for items in found.lists():
            self.heap.parts_of(items)
        return found

    def enumerated(self, sources: Any, start: Any) -> ListIterator:
        start, lists = self.script.compute(operator.index, start), self.iterator(sources).lists()
        if not (lists and lists[0].has_blocks):
            return self.iterator((Counting(start), sources))
        positions, outline = self.positions(lists[0], start), lists[0].outline
        positions.is_current = lambda: lists[0].outline == outline
        return self.iterator((positions, sources))

    def backwards(self, value: Any) -> ListIterator:
        parts = list(self.flat(value))
        copy = self.new(parts[::-1])
        if isinstance(value, ListValue):
            copy.is_current = lambda: all(map(operator.is_, parts, self.parts(value)))
        return self.iterator(copy)

    def _values_at(self, sources: Any, at: int, visit: tuple[Scope, int] | None) -> Any:
        if type(sources) is tuple:
            return tuple(self._values_at(source, at, visit) for source in sources)
        if isinstance(sources, Counting):
            if visit:
                raise Refusal(_MISALIGNED)
            return self.script.compute(sum, (at, sources.start))
        part = sources.parts[at]
        self.loops.note_read(sources, ("length", sources) if visit else sources)
        return part.values[visit[0]][visit[1]] if visit else part

    def advance(self, iterator: ListIterator, place: object, drivers: list[Any]) -> Any:
        """Gives the next value. Inside a block, that starts the iteration of a kind."""
        loops = self.loops
        if iterator.is_spent or (iterator.visits is None and loops.is_outer(iterator)):
            raise Refusal(CARRIED)
        if iterator.visits is not None:
            loops.end_iteration(place)
        while True:
            if iterator.visits is not None:
                if visit := next(iterator.visits, None):
                    loops.scope = visit[0]
                    return self._values_at(iterator.sources, iterator.at, visit)
                iterator.visits, iterator.at = None, iterator.at + 1
                loops.finish()
            lists = iterator.lists()
            for items in lists:
                loops.note_read(items, ("length", items))
                if items.is_current and not items.is_current():
                    raise Refusal("it changes a list while it goes through it")
            if not lists or any(iterator.at >= len(items.parts or ()) for items in lists):
                iterator.sources = ()
                return DONE
            if (block := _aligned_block([(items.parts or [])[iterator.at] for items in lists])) is None:
                iterator.at += 1
                return self._values_at(iterator.sources, iterator.at - 1, None)
            loops.start(list(block.values), place, drivers)
            iterator.visits = iter([(kind, j) for kind, count in block.outline for j in range(count)])

    def array_item(self, array: ObjectValue, index: Any) -> Any:
        """A schedule is often a NumPy array."""
        at = index.value if isinstance(index, Var) else self._constant(index)
        # An array that borrows its memory may be a view of a tensor that the step writes.
        if type(at) is not int or array.real.ndim != 1 or not array.real.flags.owndata:
            raise unsupported("indexes", array)
        self.script.guard("{}.flags.owndata", array)
        return self.heap.load(array.real[at], "{}[{}]", array, index)
