"""Python's operators, on whatever the interpreter holds."""

import operator
from typing import Any

import numpy
import torch
from torch import Tensor

from .dicts import Dicts
from .stacks import Stacks
from .values import (
    MISSING,
    SINGLETON_TYPES,
    Closure,
    DictValue,
    DictView,
    Function,
    ListValue,
    Loaded,
    Method,
    ObjectValue,
    Outside,
    Position,
    Refusal,
    SetValue,
    Stacked,
    TensorValue,
    Var,
    type_of,
    unsupported,
    value_now,
)

_NAMES = {
    **{"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow"},
    **{"@": "matmul", "&": "and", "|": "or", "^": "xor", "<<": "lshift", ">>": "rshift"},
    **{"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"},
}
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_TENSORS = (TensorValue, Stacked)
_UNARY = {"-": "neg", "+": "pos", "~": "invert"}
# Torch's operators are these methods under another name.
_METHODS = {
    **{name: name for name in ("add", "sub", "mul", "pow", "matmul", "neg", *_MIRRORED)},
    **{f"i{name}": f"{name}_" for name in ("add", "sub", "mul", "pow")},
    **{"truediv": "div", "itruediv": "div_", "radd": "add", "rmul": "mul"},
}


def _tensor_method(name: str) -> Any:
    return getattr(Tensor, _METHODS.get(name, f"__{name}__"), None)


def _is_everything(index: Any) -> bool:
    return index is ... or (type(index) is slice and index == slice(None))


class Operators:
    def __init__(self, stacks: Stacks, dicts: Dicts) -> None:
        lists = self.lists = stacks.lists
        self.stacks, self.dicts, self.heap = stacks, dicts, lists.heap
        self.script, self.tensors = lists.script, lists.heap.tensors

    def truth(self, value: Any) -> bool:
        if isinstance(value, TensorValue):
            return self.truth(self.tensors.value_of(value))
        if isinstance(value, ListValue) or type(value) is tuple:
            return not self.lists.is_empty(value)
        if isinstance(value, DictValue):
            return bool(self.dicts.keys(value, in_order=False))
        if isinstance(value, SetValue):
            return bool(value.items)
        if isinstance(value, (Function, Method, Closure)):
            return True
        if isinstance(value, SINGLETON_TYPES) and callable(value) and not hasattr(type(value), "__len__"):
            return True
        if isinstance(value, ObjectValue):
            if type(value.real) is set:
                return self.heap.load(bool(value.real), "bool({})", value)
            if not any(hasattr(value.type, name) for name in ("__bool__", "__len__")):
                return True
        return self.script.compute(bool, value)

    def is_same(self, a: Any, b: Any) -> bool:
        if any(isinstance(x, Closure) for x in (a, b)) and a is not None and b is not None:
            raise Refusal("it does more with its closure than call it")
        if any(isinstance(x, SINGLETON_TYPES) for x in (a, b)):
            return a is b
        if isinstance(a, Loaded) and isinstance(b, Loaded):
            if a is b or not (a.name and b.name):
                return a is b
            return self.heap.load(a.real is b.real, "({} is {})", a, b)
        if any(isinstance(x, (Outside, Position)) for x in (a, b)):
            raise Refusal("it singles out one parameter")
        if isinstance(a, (Loaded, Stacked)) or isinstance(b, (Loaded, Stacked)):
            return a is b
        raise unsupported("asks for the identity of", a)

    def unary(self, symbol: str, value: Any) -> Any:
        if isinstance(value, _TENSORS):
            return self.stacks.call(_tensor_method(_UNARY[symbol]), [value], {})
        return self.script.compute(getattr(operator, _UNARY[symbol]), value, template=f"{symbol}{{}}")

    def binary(self, symbol: str, left: Any, right: Any) -> Any:
        """`symbol` may be that of a comparison, or of an assignment such as `+=`."""
        is_in_place = symbol not in _NAMES
        symbol = symbol.removesuffix("=") if is_in_place else symbol
        name = _NAMES[symbol]
        if isinstance(left, _TENSORS) or isinstance(right, _TENSORS):
            return self._on_tensors(name, left, right, is_in_place)
        if symbol in "+*" and any(isinstance(x, ListValue) or type(x) is tuple for x in (left, right)):
            return self._on_lists(symbol, left, right, is_in_place)
        has_object = isinstance(left, (ObjectValue, Outside)) or isinstance(right, (ObjectValue, Outside))
        if symbol in ("==", "!=") and (left is None or right is None) and not has_object:
            return (left is right) == (symbol == "==")
        left, right = self.plain(left), self.plain(right)
        return self.script.compute(
            getattr(operator, f"__{name}__"), left, right, template=f"{{}} {symbol} {{}}"
        )

    def plain(self, value: Any) -> Any:
        """Reads a real list, so that maths can be done on its items."""
        if isinstance(value, ListValue):
            return self.lists.new([self.plain(item) for item in self.lists.flat(value)])
        return tuple(map(self.plain, value)) if type(value) is tuple else value

    def _on_tensors(self, name: str, left: Any, right: Any, is_in_place: bool) -> Any:
        if any(isinstance(x, (tuple, ListValue, str)) or x is None for x in (left, right)):
            raise Refusal("it applies an operator to a tensor and something that is no number")
        if not isinstance(left, _TENSORS):
            if isinstance(left, Var):
                self.script.fix_type(left)
            if type_of(left).__module__ == numpy.__name__ and name in _MIRRORED:
                raise unsupported("compares a tensor with", left)
            name, left, right = _MIRRORED.get(name, f"r{name}"), right, left
        elif is_in_place and _tensor_method(f"i{name}"):
            name = f"i{name}"
        return self.stacks.call(_tensor_method(name), [left, right], {})

    def _on_lists(self, symbol: str, left: Any, right: Any, is_in_place: bool) -> Any:
        lists = self.lists
        if any(isinstance(x, ListValue) and x.type is range for x in (left, right)) and not (
            is_in_place and type_of(left) is list
        ):
            raise Refusal("it adds or repeats a range")
        if is_in_place and type_of(left) is list:
            if symbol == "*":
                raise unsupported("repeats in place", left)
            lists.extend(left, right)
            return left
        if symbol == "*":
            return lists.repeated(*((left, right) if lists.is_sequence(left) else (right, left)))
        if type_of(left) is not type_of(right):
            return self.script.compute(operator.add, left, right)
        return lists.new(lists.parts(left) + lists.parts(right), type_of(left))

    def contains(self, container: Any, value: Any) -> bool:
        if isinstance(container, DictView) and container.part == "keys":
            container = container.mapping
        if isinstance(container, SetValue):
            container = container.items
        if isinstance(container, DictValue):
            return self.dicts.get(container, value) is not MISSING
        if isinstance(container, ObjectValue) and type(container.real) is set:
            is_input = isinstance(value, TensorValue) and value.name
            if is_input or isinstance(value, Var) or self.script.is_plain(value := self.script.fix(value)):
                real = value.real if is_input else value_now(value)
                return self.heap.load(real in container.real, "({} in {})", value, container)
        is_list = isinstance(container, ListValue) or type(container) is tuple
        if container == frozenset() or (is_list and not self.lists.parts(container)):
            return False
        container, value = self.plain(container), self.plain(value)
        return self.script.compute(operator.contains, container, value)

    def item(self, container: Any, key: Any) -> Any:
        if isinstance(container, DictValue):
            return self.dicts.item(container, key)
        if isinstance(container, Stacked) and isinstance(getattr(key, "position", key), Position):
            item = self.lists.item(container.items, key)
            return self.tensors.call(Tensor.view, [item, ()])
        if isinstance(container, _TENSORS):
            return self.stacks.call(Tensor.__getitem__, [container, key], {})
        if isinstance(container, ObjectValue) and type(container.real) is numpy.ndarray:
            return self.lists.array_item(container, key)
        if isinstance(container, ObjectValue) and container.type.__module__ == "typing":
            # A function that the step defines has annotations. Nothing may use them.
            return Outside(container)
        if not self.lists.is_sequence(container):
            raise unsupported("indexes", container)
        return self.lists.item(container, key)

    def set_item(self, container: Any, key: Any, value: Any) -> None:
        """MISSING deletes the item."""
        if isinstance(container, DictValue):
            if value is MISSING and self.dicts.get(container, key) is MISSING:
                raise Refusal("it raises KeyError")
            self.dicts.set(container, key, value)
        elif isinstance(container, ListValue) and value is not MISSING:
            self.lists.set_item(container, key, value)
        elif isinstance(container, TensorValue) and value is not MISSING:
            is_whole = _is_everything(key) and isinstance(value, TensorValue) and container.cell.layout.shape
            if is_whole and value.cell.layout.shape == container.cell.layout.shape:
                self.tensors.call(Tensor.copy_, [container, value])
            else:
                self.tensors.call(torch.Tensor.__setitem__, [container, key, value])
        else:
            raise unsupported("changes an item of", container)
