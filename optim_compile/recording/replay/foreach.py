"""Torch's functions on lists of tensors, as one call for each item."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ..fusion.foreach import Unrolled
from .batches import Batches
from .lists import Lists
from .values import Block, DictValue, ListValue, Refusal, TensorValue


def foreach(batches: Batches, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    lists, tensors = batches.lists, batches.tensors
    call = Unrolled(
        function, args, kwargs, lambda x: isinstance(x, (ListValue, tuple)), tensors.layout_if_tensor
    )
    if lists.is_empty(call.lists[0]):
        raise Refusal("it calls a foreach op on empty lists")
    results = lists.each(
        lists.side_by_side(batches.paired(call.lists)),
        lambda *items: tensors.call(*call.call_for(items)),
        tuple,
    )
    return call.lists[0] if call.is_in_place else results


def grouped_by_device_and_dtype(lists: Lists, columns: Any, with_indices: bool = False) -> DictValue:
    """The order of torch's own result is arbitrary."""
    columns = [lists.as_list(column) for column in lists.flat(columns)]
    full = [column for column in columns if column.parts]
    if not with_indices or not full or full[0] is not columns[0] or lists.is_empty(columns[0]):
        raise Refusal("it groups tensors in a form that is not known here")
    rows: dict[Any, list[Any]] = defaultdict(list)

    def key_of(row: tuple[Any, ...]) -> Any:
        keys = {
            (x.cell.layout.device, x.cell.layout.dtype) if isinstance(x, TensorValue) else None
            for x in row[1:]
        }
        if len(keys) > 1 or None in keys:
            raise Refusal("it groups tensors that differ within a parameter")
        return keys.pop()

    for part in lists.parts(lists.each([lists.positions(full[0]), *full], lambda *row: row)):
        if not isinstance(part, Block):
            rows[key_of(part)].append(part)
            continue
        for kind, own in part.values.items():
            for row in own:
                parts = rows[key_of(row)]
                if not (parts and isinstance(parts[-1], Block) and parts[-1].filled_by is part):
                    parts.append(Block({}, part))
                parts[-1].values.setdefault(kind, []).append(row)

    def column(parts: list[Any], at: int) -> Any:
        return lists.each([lists.new(parts)], lambda row: row[at])

    found = {}
    for key, parts in rows.items():
        if lists.is_empty(lists.new(parts)):
            raise Refusal("it groups tensors in a form that is not known here")
        own = [column(parts, 1 + full.index(x)) if x in full else lists.new([]) for x in columns]
        found[key] = lists.new(own), column(parts, 0)
    return DictValue(lists.loops.scope, found)
