"""The methods of tensors, lists, dictionaries and constants."""

import math
from typing import Any

import torch
from torch import Tensor

from .frames import Machine
from .values import (
    MISSING,
    DictValue,
    DictView,
    GradMode,
    ListValue,
    Outside,
    Refusal,
    Stacked,
    TensorValue,
    type_of,
    unsupported,
    value_now,
)

_READS = ("numpy", "tolist", "data_ptr", "untyped_storage", "storage", "__array__")


def _size(machine: Machine, tensor: TensorValue, dim: Any = None) -> Any:
    shape = machine.lists.heap.tensors.shape_of(tensor)
    return shape if dim is None else machine.lists.item(shape, dim)


def _of_tensor(
    machine: Machine, tensor: TensorValue, name: str, args: list[Any], kwargs: dict[str, Any]
) -> Any:
    tensors, script = machine.lists.heap.tensors, machine.lists.script
    layout = tensors.layout_of(tensor)
    if name == "size":
        return _size(machine, tensor, *args, **kwargs)
    if name in ("stride", "is_contiguous"):
        tensor.scope.is_pinned = True
        example = layout._replace(device=torch.device("meta")).empty()
        return script.compute(getattr(example, name), *script.fix(tuple(args)), **kwargs)
    if name in _READS:
        raise Refusal(f"it reads a tensor's memory with `{name}`")
    if not args and not kwargs:
        if name in ("dim", "ndimension", "numel", "nelement"):
            return script.compute(len if "dim" in name else math.prod, tensors.shape_of(tensor))
        if name in ("is_complex", "is_floating_point", "element_size"):
            return getattr(layout.dtype, "itemsize" if name == "element_size" else name)
        if name == "detach":
            return tensors.renamed(tensor, ".detach()")
        if name == "item":
            return tensors.value_of(tensor)
    return machine.stacks.call(getattr(Tensor, name), [tensor, *args], kwargs)


def _of_list(machine: Machine, items: ListValue, name: str, *args: Any) -> Any:
    lists = machine.lists
    if name == "append":
        return lists.append(items, *args)
    if name == "extend":
        return lists.extend(items, machine.sequence(*args))
    if name == "copy":
        return lists.new(lists.parts(items), *args)
    raise unsupported(f"calls `{name}` of", items)


def _of_dict(machine: Machine, mapping: DictValue, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    dicts = machine.dicts
    if name == "update":
        for key, value in [*(dicts.pairs(*args) if args else ()), *kwargs.items()]:
            dicts.set(mapping, key, value)
        return None
    if name in ("get", "setdefault", "pop") and not kwargs and len(args) in (1, 2):
        found, default = dicts.get(mapping, args[0]), args[1] if len(args) == 2 else None
        if name == "pop" and (found is not MISSING or len(args) == 1):
            machine.operators.set_item(mapping, args[0], MISSING)
        elif name == "setdefault" and found is MISSING:
            dicts.set(mapping, args[0], default)
        return default if found is MISSING else found
    if args or kwargs:
        raise unsupported(f"calls `{name}` of", mapping)
    if name in ("keys", "values", "items"):
        return DictView(machine.loops.scope, mapping, name)
    if name == "copy" and type_of(mapping) is dict:
        return dicts.new(dicts.pairs(mapping))
    if name != "clear":
        raise unsupported(f"calls `{name}` of", mapping)
    for key in dicts.keys(mapping):
        dicts.set(mapping, key, MISSING)


def _of_grad_mode(machine: Machine, manager: GradMode, name: str) -> None:
    loops = machine.loops
    if loops.is_outer(manager):
        loops.note_change(manager)
    if name == "__enter__" and manager.before is None:
        manager.before = loops.grad_mode
    if manager.mode is not None:
        loops.grad_mode = manager.mode if name == "__enter__" else bool(manager.before)
    if name == "__exit__":
        manager.before = None


def call_method(machine: Machine, receiver: Any, name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    if isinstance(receiver, TensorValue):
        return _of_tensor(machine, receiver, name, args, kwargs)
    if isinstance(receiver, Outside):
        return machine.lists.script.fix(_of_tensor(machine, receiver.value, name, args, kwargs))
    if isinstance(receiver, Stacked):
        return machine.stacks.call(getattr(Tensor, name), [receiver, *args], kwargs)
    if isinstance(receiver, DictValue):
        return _of_dict(machine, receiver, name, args, kwargs)
    if isinstance(receiver, ListValue):
        return _of_list(machine, receiver, name, *args, **kwargs)
    if isinstance(receiver, GradMode):
        return _of_grad_mode(machine, receiver, name)
    cls = type(value_now(receiver))
    if cls not in (str, tuple, torch.Size, float, int) and name != "item":
        raise unsupported(f"calls `{name}` of", receiver)
    return machine.lists.script.compute(
        getattr(cls, name), receiver, *map(machine.operators.plain, args), **kwargs
    )
