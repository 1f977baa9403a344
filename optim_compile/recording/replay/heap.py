"""The objects that existed before the step. A trace reads them under guards, and only notes its writes."""

import inspect
from collections import OrderedDict, defaultdict
from types import GetSetDescriptorType, MemberDescriptorType, MethodType
from typing import Any

import torch
from torch import Tensor

from ..fusion.forms import NUMBER_TYPES
from .script import Expression
from .tensors import Tensors
from .values import (
    EQUAL_TYPES,
    MISSING,
    SINGLETON_TYPES,
    Block,
    Closure,
    ClosureResult,
    DictValue,
    Group,
    ListValue,
    Loaded,
    Method,
    ObjectValue,
    Refusal,
    Scope,
    Stage,
    TensorValue,
    Var,
    Write,
    is_key,
)

_BOUND = ("__self__", "__func__")
_LONGEST = 1024  # A list or tuple that is not one of parameters is read item by item.

# For each list of parameters, by its id: the positions of those to follow, and how many each stands for.
Samples = dict[int, dict[int, int]]


def _first_samples(params: list[Tensor]) -> dict[int, int]:
    """A guess, which a trial of the trace on all parameters then corrects."""
    kinds: dict[object, list[int]] = defaultdict(list)
    for position, param in enumerate(params):
        kinds[getattr(param, "grad", None) is None, getattr(param, "dtype", None)].append(position)
    return {positions[0]: len(positions) for positions in kinds.values()}


def _has_plain_dict(cls: type) -> bool:
    """Whether its instances have a `__dict__`, and reading that runs none of the user's code."""
    descriptor = next((vars(base)["__dict__"] for base in cls.__mro__ if "__dict__" in vars(base)), None)
    is_plain = isinstance(descriptor, (GetSetDescriptorType, MemberDescriptorType))
    return is_plain and not inspect.isfunction(cls.__getattribute__)


class Heap:
    def __init__(self, tensors: Tensors, samples: Samples, parameter_ids: set[int]) -> None:
        self.tensors, self.loops, self.script = tensors, tensors.loops, tensors.script
        self._samples, self._parameter_ids = samples, parameter_ids
        self.groups: list[Group] = []

    def load(self, real: Any, template: str, *operands: Any) -> Any:
        """`real` is what the expression gives now."""
        return self.value_of(real, self.script.expression(template, *operands, is_load=True))

    def value_of(self, real: Any, expression: Expression) -> Any:
        known = expression.scope.known
        if expression.text not in known:
            known[expression.text] = self._guarded(real, expression)
        return known[expression.text]

    def _guarded(self, real: Any, expression: Expression) -> Any:
        script, (_, scope, stage), kind = self.script, expression, type(real)

        def guard(text: str) -> None:
            script.guard_that(Expression(text, scope, stage))

        if real is MISSING or isinstance(real, SINGLETON_TYPES):
            guard(f"{expression.text} is {script.constant(real)}")
            return real
        name = script.assign(expression)
        is_tensor = isinstance(real, Tensor)
        if not is_tensor:
            guard(f"type({name}) is {script.constant(kind)}")
        if kind in NUMBER_TYPES:
            return Var(scope, name, real, stage, has_known_type=True)
        holds_objects = kind is frozenset and not all(map(is_key, real))
        if (kind in EQUAL_TYPES and not holds_objects) or kind is torch.Size:
            guard(f"{name} == {script.constant(real)}")
            return real
        if kind is tuple and len(real) <= _LONGEST:
            guard(f"len({name}) == {len(real)}")
            return tuple(
                self.value_of(x, Expression(f"{name}[{at}]", scope, stage)) for at, x in enumerate(real)
            )
        if stage is not Stage.LOAD:
            raise Refusal("it picks an object by a number that it has computed for each parameter")
        if kind is MethodType:
            parts = (self.value_of(getattr(real, x), Expression(f"{name}.{x}", scope, stage)) for x in _BOUND)
            return Method(*parts)
        if same := scope.loaded.get(id(real)):
            guard(f"{name} is {same.name}")
            return same
        value: Loaded
        if is_tensor:
            value = self.tensors.add_input(scope, name, real)
        elif kind is list:
            value = ListValue(scope, None, name=name, real=real)
        elif kind in (dict, defaultdict, OrderedDict):
            value = DictValue(scope, {}, name=name, real=real)
        else:
            value = ObjectValue(scope, kind, name=name, real=real)
            if _has_plain_dict(kind):
                value.dict_name = script.assign(Expression(f"{name}.__dict__", scope, stage))
        scope.loaded[id(real)] = value
        return Closure(value) if isinstance(value, ObjectValue) and kind is ClosureResult else value

    def holds_parameters(self, items: ListValue) -> bool:
        return (
            items.scope is self.script.whole and bool(items.real) and id(items.real[0]) in self._parameter_ids
        )

    def parts_of(self, items: ListValue) -> list[Any]:
        """Reads a real list, if that has not been done. One of parameters becomes a block."""
        if items.parts is not None:
            return items.parts
        real = items.real
        if self.holds_parameters(items):
            items.group = self._new_group(items)
            items.parts = [Block({kind: [kind.inputs[0]] for kind in items.group.kinds})]
        elif len(real) <= _LONGEST:
            self.script.guard("len({}) == {}", items, len(real), is_load=True)
            items.parts = [self.load(x, f"{{}}[{at}]", items) for at, x in enumerate(real)]
        else:
            raise Refusal("it goes through a long list that is not one of parameters")
        return items.parts

    def _new_group(self, items: ListValue) -> Group:
        assert items.name is not None
        self.groups.append(group := Group(items.name, items.real))
        samples = self._samples.setdefault(id(items.real), _first_samples(items.real))
        for position, count in sorted(samples.items()):
            kind = Scope(group, self.script.whole, position, count, len(self.script.kinds))
            self.script.kinds.append(kind)
            group.kinds.append(kind)
            param = self.value_of(items.real[position], Expression("params[at]", kind, Stage.LOAD))
            if not isinstance(param, TensorValue):
                raise Refusal("a list of parameters holds something else too")
        return group

    def write(self, target: Loaded, statement: str, *operands: Any) -> None:
        """Call it before any change to a container or an object."""
        self.loops.note_change(target)
        if getattr(target, "has_unknown_reads", False) or getattr(target, "group", None):
            raise Refusal("it changes a container that it has indexed by a parameter or by a changing number")
        if target.name:
            target.scope.writes.append(Write(target, statement, operands))
