"""The functions that the interpreter does not look into, because it knows what they do."""

import abc
import contextlib
import enum
import itertools
import math
import operator
import typing
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy
import torch

from optim_compile.adapters import core, dispatching

from ..fusion.forms import NUMBER_TYPES
from . import foreach, prelude
from .frames import Generator, Machine
from .lists import ListIterator
from .methods import call_method
from .values import (
    MISSING,
    Closure,
    DictValue,
    DictView,
    Function,
    GradMode,
    ListValue,
    Loaded,
    Method,
    ObjectValue,
    Outside,
    Position,
    Refusal,
    SetValue,
    TensorValue,
    Var,
    type_of,
    unsupported,
    value_now,
)

Handler = Callable[..., Any]  # It takes the machine, and then the call's own arguments.

_TYPING_ALIAS: type = type(typing.Sequence)
# For a class of one of these, `isinstance` depends on nothing but the type of its argument.
_PLAIN_METACLASSES = (type, abc.ABCMeta, enum.EnumMeta, type(torch.Tensor), type(torch.nn.Parameter))
_WITHOUT_KEYWORDS = {
    *(len, type, isinstance, getattr, hasattr, setattr, callable, id, bool, abs),
    *(iter, next, reversed, list, tuple),
}
_MATHS = [
    function for function in vars(math).values() if callable(function) and not isinstance(function, type)
]
_PURE = [
    *(*_MATHS, round, divmod, str, issubclass, torch.finfo, torch.iinfo, torch.promote_types, torch.Size),
    *(numpy.clip, numpy.prod, numpy.float64, numpy.float32, numpy.mean, numpy.sum, numpy.round, numpy.interp),
]
# These read a setting, which a replay reads again.
_SETTINGS = [
    torch.get_default_dtype,
    torch.cuda.is_available,
    torch.is_inference_mode_enabled,
    core.is_capturing,
]
_SETTINGS += [torch.jit.is_scripting, torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling]
_SETTINGS += [
    torch.distributed.is_available,
    getattr(torch.distributed, "is_initialized", torch.get_default_dtype),
]


def _pure(function: Any, machine: Machine, *args: Any, **kwargs: Any) -> Any:
    """Python's maths takes a tensor of one element for its number."""
    tensors = machine.lists.heap.tensors
    is_maths = function in (float, int) or function in _MATHS
    args = tuple(tensors.value_of(x) if is_maths and isinstance(x, TensorValue) else x for x in args)
    return machine.lists.script.compute(function, *map(machine.operators.plain, args), **kwargs)


def _setting(function: Any, machine: Machine) -> Any:
    return machine.lists.heap.load(function(), "{}()", function)


def _length(machine: Machine, value: Any) -> Any:
    if isinstance(value, (DictValue, DictView)):
        return len(
            machine.dicts.keys(value if isinstance(value, DictValue) else value.mapping, in_order=False)
        )
    if isinstance(value, TensorValue):
        return machine.lists.item(machine.lists.heap.tensors.shape_of(value), 0)
    if isinstance(value, ObjectValue) and type(value.real) in (set, numpy.ndarray):
        return machine.lists.heap.load(len(value.real), "len({})", value)
    return machine.lists.length(value)


def _type(machine: Machine, value: Any) -> type:
    if isinstance(value, Var):
        machine.lists.script.fix_type(value)
    return type_of(value)


def _has_plain_check(classes: Any) -> bool:
    return (
        all(map(_has_plain_check, classes)) if type(classes) is tuple else type(classes) in _PLAIN_METACLASSES
    )


def _is_instance(machine: Machine, value: Any, classes: Any) -> bool:
    if isinstance(classes, ObjectValue) and type(classes.real).__name__ in ("UnionType", "Union"):
        classes = machine.lists.heap.load(classes.real.__args__, "{}.__args__", classes)
    if isinstance(classes, ObjectValue) and classes.type is _TYPING_ALIAS:
        classes = machine.lists.heap.load(classes.real.__origin__, "{}.__origin__", classes)
    if not _has_plain_check(classes):
        raise Refusal("it calls `isinstance` with a class that has a test of its own")
    if isinstance(value, Closure) and classes is Callable:
        return True
    if isinstance(value, ObjectValue) and machine.attributes.get(value, "__class__") is not value.type:
        raise unsupported("calls `isinstance` on", value)
    # An attribute can make any tensor a `Parameter`.
    if isinstance(value, TensorValue) and value.name and classes is not torch.Tensor:
        return machine.lists.heap.load(isinstance(value.real, classes), "isinstance({}, {})", value, classes)
    return issubclass(_type(machine, value), classes)


def _get_attribute(machine: Machine, owner: Any, name: str, default: Any = MISSING) -> Any:
    found = machine.attributes.get(owner, name)
    if found is MISSING and default is MISSING:
        raise Refusal("it raises AttributeError")
    return default if found is MISSING else found


def _identity(machine: Machine, value: Any) -> Any:
    if not (isinstance(value, Loaded) and value.name):
        raise unsupported("asks for the identity of", value)
    return machine.lists.heap.load(id(value.real), "id({})", value)


def _source(machine: Machine, value: Any) -> Any:
    """What a list iterator can go through in place of this value, or None."""
    if isinstance(value, ListValue):
        return value
    iterator = machine.iterator(value)
    if not isinstance(iterator, ListIterator) or iterator.at or iterator.visits or iterator.is_spent:
        return None
    if not iterator.lists():  # It has ended.
        return None
    if machine.loops.is_outer(iterator):
        machine.loops.note_change(iterator)
    iterator.is_spent = True
    return iterator.sources


def _zip(machine: Machine, *values: Any, strict: bool = False) -> Any:
    sources = [_source(machine, value) for value in values]
    if any(source is None for source in sources):
        raise Refusal("it zips a generator")
    iterator = machine.lists.iterator(machine.lists.side_by_side(machine.stacks.batches.paired(sources)))
    if strict is not False and len({items.outline for items in iterator.lists()}) > 1:
        raise Refusal("it raises ValueError")
    return iterator


def _enumerate(machine: Machine, iterable: Any, start: Any = 0) -> Any:
    if (source := _source(machine, iterable)) is not None:
        return machine.lists.enumerated(source, start)
    start = machine.lists.script.compute(operator.index, start)
    return machine.call(prelude.numbered, [machine.iterator(iterable), start], {})


def _map(machine: Machine, function: Any, first: Any, /, *others: Any) -> Any:
    if others:
        return machine.call(prelude.mapped, [function, _zip(machine, first, *others)], {})
    return machine.call(prelude.mapped_singly, [function, machine.iterator(first)], {})


def _range(machine: Machine, *args: Any) -> Any:
    if len(args) == 1 and (items := machine.lists.counted(args[0])):
        positions = machine.lists.positions(items)
        positions.type = range
        return positions
    return machine.lists.script.compute(range, *machine.lists.script.fix(args))


def _sequence(kind: type, machine: Machine, iterable: Any = ()) -> Any:
    return machine.lists.new(machine.lists.parts(machine.sequence(iterable)), kind)


def _dict(machine: Machine, source: Any = (), /, **more: Any) -> Any:
    if isinstance(source, DictValue):
        return machine.dicts.new([*machine.dicts.pairs(source), *more.items()])
    rows = machine.lists.flat(machine.sequence(source))
    return machine.dicts.new([*map(machine.lists.flat, rows), *more.items()])


def _default_dict(machine: Machine, factory: Any) -> DictValue:
    if factory is not list:
        raise Refusal("it makes a `defaultdict` of something other than lists")
    return DictValue(machine.loops.scope, {}, makes_lists=True)


def _sum(machine: Machine, iterable: Any, /, start: Any = 0) -> Any:
    items = machine.lists.as_list(machine.sequence(iterable))
    if machine.lists.script.is_plain((*machine.lists.parts(items), start)):
        return _pure(sum, machine, items, start)
    values = (start, *(value for stretch in items.stretches for _, value in stretch))
    if all(type(value_now(x)) in NUMBER_TYPES for x in values) and not machine.loops.loop:
        return machine.lists.heap.tensors.probes.sum_of(start, items.parts or [])
    return machine.call(prelude.total_of, [items, start], {})


def _extreme(function: Any, machine: Machine, *args: Any, **kwargs: Any) -> Any:
    if not kwargs and any(isinstance(x, TensorValue) for x in args[len(args) == 1 :]):
        return machine.call(prelude.extreme_of, [args[0], args[1:], function is max], {})
    return _pure(function, machine, *([machine.sequence(*args)] if len(args) == 1 else args), **kwargs)


def _next(machine: Machine, iterator: Any, default: Any = MISSING) -> Any:
    if not isinstance(iterator, (ListIterator, Generator)):
        raise unsupported("takes the next item of", iterator)
    if (found := machine.call(prelude.first_of, [iterator, default], {})) is MISSING:
        raise Refusal("it raises StopIteration")
    return found


def _sorted(machine: Machine, iterable: Any, /, *, key: Any = None, reverse: bool = False) -> Any:
    """Beside constants, it can order the first positions of parts of one list."""
    items, script = machine.lists.flat(machine.sequence(iterable)), machine.lists.script
    keys = [item if key is None else machine.call(key, [item], {}) for item in items]
    inner = [x.value if isinstance(x, Outside) else None for x in keys]
    firsts: list[Any] = [x.position if isinstance(x, Var) else x for x in inner]
    if firsts and all(isinstance(x, Position) and x.outline == firsts[0].outline for x in firsts):
        if len(firsts[0].outline) != 1 or any(x.repeat for x in firsts):
            raise Refusal("it singles out one parameter")
        script.require_order([kind for kind, _ in firsts[0].outline[0]])
        keys = [x.scope.position for x in firsts]
    keys = list(script.fix(tuple(keys)))
    if not script.is_plain(tuple(keys)):
        raise Refusal("it sorts by more than numbers and text")
    order = sorted(range(len(items)), key=keys.__getitem__, reverse=script.compute(bool, reverse))
    return machine.lists.new([items[at] for at in order])


def _grad_mode(mode: bool | None, machine: Machine) -> GradMode:
    return GradMode(machine.loops.scope, mode)


def _set_grad_mode(machine: Machine, mode: bool) -> GradMode:
    if type(mode) is not bool:
        raise unsupported("sets the grad mode to", mode)
    manager, machine.loops.grad_mode = GradMode(machine.loops.scope, mode, machine.loops.grad_mode), mode
    return manager


def _as_method(name: str, machine: Machine, input: Any) -> Any:
    if not isinstance(input, TensorValue):
        raise unsupported(f"calls `{name}` on", input)
    return call_method(machine, input, name, [], {})


def _absolute(machine: Machine, value: Any) -> Any:
    return _as_method("abs", machine, value) if isinstance(value, TensorValue) else _pure(abs, machine, value)


def _is_callable(machine: Machine, value: Any) -> bool:
    return isinstance(value, (Function, Method, Closure)) or any(
        "__call__" in vars(x) for x in type_of(value).__mro__
    )


def _is_capturing() -> bool:
    """A trace keeps the function that it is given, and this one looks the answer up each time."""
    return core.is_capturing()


def _check_capture(machine: Machine, optimizer: Any) -> None:
    """Torch's check does nothing unless a CUDA graph is being captured."""
    if _setting(_is_capturing, machine):
        raise Refusal("a CUDA graph is being captured")


def _interpreted(function: Any) -> Handler:
    return lambda machine, *args: machine.call(function, list(args), {})


HANDLERS: dict[Any, Handler] = {
    **{function: partial(_pure, function) for function in (*_PURE, float, int)},
    **{function: partial(_setting, function) for function in (*_SETTINGS, *dispatching.SETTINGS)},
    **{
        getattr(torch, x): partial(_as_method, x)
        for x in ("is_complex", "is_floating_point", "numel", "detach")
    },
    **dict.fromkeys(dispatching.CAPTURE_CHECKS, _check_capture),
    len: _length,
    set: lambda machine: SetValue(frozenset()),
    type: _type,
    isinstance: _is_instance,
    getattr: _get_attribute,
    hasattr: lambda machine, owner, name: machine.attributes.get(owner, name) is not MISSING,
    setattr: lambda machine, *args: machine.attributes.set(*args),
    callable: _is_callable,
    id: _identity,
    bool: lambda machine, value=False: machine.operators.truth(value),
    abs: _absolute,
    pow: lambda machine, base, exp: machine.operators.binary("**", base, exp),
    operator.index: partial(_pure, operator.index),
    min: partial(_extreme, min),
    max: partial(_extreme, max),
    sum: _sum,
    any: _interpreted(prelude.any_of),
    all: _interpreted(prelude.all_of),
    filter: _interpreted(prelude.filtered),
    map: _map,
    itertools.chain: lambda machine, *sources: machine.call(prelude.chained, [sources], {}),
    iter: lambda machine, value: machine.iterator(value),
    next: _next,
    zip: _zip,
    enumerate: _enumerate,
    reversed: lambda machine, value: machine.lists.backwards(value),
    sorted: _sorted,
    range: _range,
    slice: lambda machine, *args: slice(*args),
    list: partial(_sequence, list),
    tuple: partial(_sequence, tuple),
    dict: _dict,
    defaultdict: _default_dict,
    prelude.keys_of: lambda machine, mapping: tuple(machine.dicts.keys(mapping)),
    torch.device: lambda machine, *args: _pure(torch.device, machine, *machine.lists.script.fix(args)),
    torch.is_tensor: lambda machine, value: _is_instance(machine, value, torch.Tensor),
    torch.is_grad_enabled: lambda machine: machine.loops.grad_mode,
    torch.no_grad: partial(_grad_mode, False),
    torch.enable_grad: partial(_grad_mode, True),
    contextlib.nullcontext: partial(_grad_mode, None),
    torch.set_grad_enabled: _set_grad_mode,
    dispatching.group_by_device_and_dtype: lambda machine, *args, **kwargs: (
        foreach.grouped_by_device_and_dtype(machine.lists, *args, **kwargs)
    ),
}


def handler_of(function: Any, has_keywords: bool) -> Handler | None:
    if has_keywords and function in _WITHOUT_KEYWORDS:
        raise Refusal("it raises TypeError")
    # One that takes only objects comes from `frompyfunc`, and runs the user's code.
    if isinstance(function, numpy.ufunc) and not all("O" in types for types in function.types):
        return partial(_pure, function)
    return HANDLERS.get(function)
