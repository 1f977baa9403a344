"""What the code of an optimizer's methods shows about how it steps, without running them."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from types import CodeType, FunctionType
from typing import Any

from optim_compile.adapters.stock_steps import names_in

_ERRORS = {"NotImplementedError", "RuntimeError"}


def _names(method: FunctionType) -> set[str]:
    code = getattr(inspect.unwrap(method), "__code__", None)
    return set() if code is None else {*names_in(code), *code.co_freevars}


def is_stub(step: Callable[..., Any]) -> bool:
    """Whether it can do nothing but return or raise. The class then updates its weights elsewhere."""
    return (
        type(step) is FunctionType and type(inspect.unwrap(step)) is FunctionType and _names(step) <= _ERRORS
    )


def methods_naming(classes: Iterable[type], *names: str) -> set[str]:
    """The names of those methods whose code mentions all of `names`, as attributes or as globals."""
    return {
        name
        for cls in classes
        for name, value in vars(cls).items()
        if type(value) is FunctionType and _names(value).issuperset(names)
    }


def _own_classes(cls: type) -> list[type]:
    return [
        base for base in cls.__mro__ if not base.__module__.startswith(("torch.optim.", "optim_compile."))
    ]


@cache
def stepping_methods(cls: type) -> set[str]:
    """Those that may call the `step` of some optimizer. Torch's methods and ours do not count."""
    return methods_naming(_own_classes(cls), "step")


def _strings(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, CodeType | tuple | frozenset):
        for part in constant.co_consts if isinstance(constant, CodeType) else constant:
            yield from _strings(part)


@cache
def strings_in_methods(cls: type) -> frozenset[str]:
    """The keys that it may look up in its groups. Its constructor only makes those, and does not count."""
    methods = (x for base in _own_classes(cls) for name, x in vars(base).items() if name != "__init__")
    functions = (inspect.unwrap(method) for method in methods if type(method) is FunctionType)
    return frozenset(text for each in functions for text in _strings(getattr(each, "__code__", None)))
