"""Steps that stack the matrices of several parameters, work on the stack, and hand the results back."""

from typing import Any

from ..fusion.layout import Layout
from .lists import Lists
from .program import Gather, Scatter
from .values import Block, ListValue, Outside, Refusal, Scope, TensorValue

_MIXES = "it stacks tensors of several parameters that are not matrices of one shape"


class Batches:
    def __init__(self, lists: Lists) -> None:
        self.lists, self.loops, self.script = lists, lists.loops, lists.script
        self.tensors = lists.heap.tensors
        self._stacked: dict[int, list[Scope]] = {}  # It has the kinds of the latest stack of each length.
        self._alone: dict[TensorValue, TensorValue] = {}

    def _count(self, kinds: list[Scope]) -> int:
        """The trace then holds only for that many members."""
        if self.loops.scope is not self.script.whole:
            raise Refusal("it singles out one parameter")
        return self.script.fix(self.script.count_of([(kind, 1) for kind in kinds]))

    def _gather(self, items: list[TensorValue], layout: Layout, is_alone: bool) -> TensorValue:
        whole = self.script.whole
        for item in items:
            self.tensors.check_readable(item)
            item.scope.is_pinned = True
        gather = Gather([[(x.scope.number, x.cell) for x in items]], whole.tape.new_cell(layout), is_alone)
        self.tensors.entries.append((whole, gather))
        return TensorValue(whole, gather.result)

    def stack(self, matrices: ListValue) -> TensorValue:
        stretch, *others = matrices.stretches
        kinds, items = [kind for kind, _ in stretch], [item for _, item in stretch]
        layouts = {self.tensors.layout_of(item)._replace(strides=()) for item in items}
        is_own = all(item.scope is kind and kind.group for kind, item in stretch)
        if others or len(layouts) > 1 or len(set(kinds)) < len(kinds) or not is_own:
            raise Refusal(_MIXES)
        (height, width), _, dtype, device = layouts.pop()
        count = self._count(kinds)
        self._stacked[count] = kinds
        return self._gather(
            items, Layout((count, height, width), (height * width, width, 1), dtype, device), False
        )

    def alone(self, value: Any) -> Any:
        """A tensor of a kind with one member can serve outside any loop. There it may only be read."""
        tensor = value.value if isinstance(value, Outside) else None
        if not isinstance(tensor, TensorValue) or self._count([tensor.scope]) != 1:
            return value
        if tensor not in self._alone:
            shared = self._alone[tensor] = self._gather(
                [tensor], self.tensors.layout_of(tensor), is_alone=True
            )
            self.tensors.frozen.add(shared.cell)
            self.tensors.twins[tensor.cell.base].append(shared.cell)
        return self._alone[tensor]

    def _scatter(self, source: TensorValue, kinds: list[Scope], layout: Layout, is_alone: bool) -> Block:
        """The parameters may write to what they get, so each tensor is handed out only once."""
        if self.tensors.existed_before(source.cell) or source.cell.base in self.tensors.frozen:
            raise Refusal("it hands out a tensor that it has not just computed")
        self.tensors.check_readable(source)
        self.tensors.frozen.add(source.cell.base)
        items = {kind: [TensorValue(kind, kind.tape.new_cell(layout))] for kind in kinds}
        for kind, (item,) in items.items():
            kind.is_pinned = True
            self.tensors.twins[item.cell].append(source.cell.base)
        targets = [(kind.number, item.cell) for kind, (item,) in items.items()]
        self.tensors.entries.append((self.script.whole, Scatter(source.cell, targets, is_alone)))
        return Block(dict(items))

    def unbind(self, value: Any) -> Any:
        """Returns None unless the tensor has a matrix for each member of an earlier stack."""
        if not isinstance(value, TensorValue) or self.loops.scope.group or value.scope.group:
            return None
        shape, strides, dtype, device = self.tensors.layout_of(value)
        if len(shape) != 3 or shape[0] not in self._stacked:
            return None
        block = self._scatter(
            value, self._stacked[shape[0]], Layout(shape[1:], strides[1:], dtype, device), False
        )
        return self.lists.new([block], tuple)

    def paired(self, sources: list[Any]) -> list[Any]:
        """A list with one tensor of the step as a whole, beside that of a lone parameter, becomes its own."""
        outlines = [x.outline for x in sources if isinstance(x, ListValue) and x.has_blocks]
        blocks: Any = outlines[0] if outlines else ()
        if len(blocks) != 1 or len(blocks[0] or ()) != 1 or blocks[0][0][1] != 1:
            return sources
        kind = blocks[0][0][0]

        def own(items: Any) -> Any:
            is_plain = type(items) is tuple or (isinstance(items, ListValue) and not items.name)
            parts = self.lists.parts(items) if is_plain else ()
            if len(parts) != 1 or not isinstance(parts[0], TensorValue) or self._count([kind]) != 1:
                return items
            parts[0] = self._scatter(parts[0], [kind], self.tensors.layout_of(parts[0]), is_alone=True)
            return items if isinstance(items, ListValue) else self.lists.new(parts)

        return list(map(own, sources))
