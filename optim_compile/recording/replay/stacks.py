"""Vectors that hold one number of each parameter, such as `torch.stack(norms)`.

Steps build these to do the same small sum for all parameters in one op. Here that sum goes back to each
parameter, where it joins that one's kernel. Only an op that mixes the numbers needs the real vector.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..fusion import elementwise
from ..fusion.forms import SPELLINGS
from .batches import Batches
from .lists import Lists
from .values import ListValue, Refusal, Stacked, TensorValue

_NOT_PER_ITEM = {*elementwise.SIZED_FILLS, *elementwise.FROM_NUMBER}
_MIXES = "a torch call is given tensors of several parameters"


def _items_of(items: ListValue) -> list[Any]:
    return [value for stretch in items.stretches for _, value in stretch]


class Stacks:
    def __init__(self, lists: Lists) -> None:
        self.lists, self.loops, self.tensors = lists, lists.loops, lists.heap.tensors
        self.batches = Batches(lists)

    def _stacked(self, items: ListValue) -> Stacked:
        layouts = [self.tensors.layout_of(item) for item in _items_of(items)]
        if len({(x.dtype, x.device) for x in layouts}) > 1 or self.lists.is_empty(items):
            raise Refusal(_MIXES)
        return Stacked(self.loops.scope, items, layouts[0])

    def _build(self, function: Any, items: ListValue, kwargs: dict[str, Any]) -> Any:
        values, call = _items_of(items), self.tensors.call
        if function is torch.tensor and kwargs.get("dtype") and self.lists.script.is_plain(tuple(values)):
            return self._stacked(self.lists.each([items], lambda x: call(function, [x], kwargs)))
        are_matrices = all(isinstance(x, TensorValue) and len(x.cell.layout.shape) == 2 for x in values)
        if function is torch.stack and are_matrices and not kwargs:
            return self.batches.stack(items)
        shape = {torch.stack: (), torch.cat: (1,)}.get(function)
        if kwargs or not all(isinstance(x, TensorValue) and x.cell.layout.shape == shape for x in values):
            raise Refusal(_MIXES)
        if len({x.cell.layout.dtype for x in values}) > 1 and not shape:
            return self.tensors.stack(items)
        return self._stacked(self.lists.each([items], lambda x: call(Tensor.clone, [x])))

    def whole(self, value: Any) -> Any:
        """The real vector. It is a copy, so from then on neither may change."""
        if not isinstance(value, Stacked):
            return value
        if value.vector is None:
            value.vector = self.tensors.stack(self.split(value, ()))
            self.tensors.frozen.update(x.cell.base for x in (value.vector, *_items_of(value.items)))
        return value.vector

    def split(self, stacked: Stacked, shape: tuple[int, ...]) -> Any:
        """Views of its numbers, each in this shape."""

        def view(item: TensorValue) -> TensorValue:
            return self.tensors.call(Tensor.view, [item, shape])

        return self.lists.each([stacked.items], view, tuple)

    def _is_per_item(self, function: Any, operands: Sequence[Any]) -> bool:
        name = SPELLINGS[function].name if function in SPELLINGS else ""
        stacks = [x for x in operands if isinstance(x, Stacked)]
        tensors = [x for x in operands if isinstance(x, TensorValue)]
        if (
            name not in elementwise.NAMES
            or name in _NOT_PER_ITEM
            or len({x.items.outline for x in stacks}) > 1
        ):
            return False
        if name == "where" and len(operands) != 3:
            return False
        # A vector decides the dtype against a 0-d tensor, which one of its items would not.
        dtypes = {x.layout.dtype for x in stacks} - {torch.bool} | {x.cell.layout.dtype for x in tensors}
        is_written = getattr(function, "__name__", "").endswith("_") and isinstance(operands[0], TensorValue)
        return len(dtypes) <= 1 and not is_written and all(x.cell.is_scalar for x in tensors)

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Any torch call. One without such a vector goes straight to the tape."""
        args = list(map(self.batches.alone, args))
        first, operands = args[0] if args else None, [*args, *kwargs.values()]
        if isinstance(first, ListValue) and first.has_blocks and len(args) == 1:
            return self._build(function, first, kwargs)
        stacks = list(dict.fromkeys(x for x in operands if isinstance(x, Stacked)))
        is_unbinding = function in (Tensor.unbind, torch.unbind) and operands[1:] in ([], [0])
        if is_unbinding and (slices := self.batches.unbind(first)):
            return slices
        if not stacks:
            return self.tensors.call(function, args, kwargs)
        if is_unbinding:
            return self.split(stacks[0], ())
        if function is Tensor.split and operands[1:] == [1]:
            return self.split(stacks[0], (1,))
        if "out" in kwargs or not self._is_per_item(function, operands):
            return self.tensors.call(
                function, [*map(self.whole, args)], {k: self.whole(x) for k, x in kwargs.items()}
            )

        def call_for(*items: TensorValue) -> Any:
            def own(value: Any) -> Any:
                return items[stacks.index(value)] if isinstance(value, Stacked) else value

            return self.tensors.call(function, [*map(own, args)], {key: own(x) for key, x in kwargs.items()})

        shapes = {item.cell.layout.shape for stacked in stacks for item in _items_of(stacked.items)}
        lists = [
            x.items
            if len(shapes) == 1 or x is first
            else self.split(x, _items_of(stacks[0].items)[0].cell.layout.shape)
            for x in stacks
        ]
        results = self.lists.each(lists, call_for)
        same = next((x for x in stacks if _items_of(x.items)[0] is _items_of(results)[0]), None)
        return same or self._stacked(results)
