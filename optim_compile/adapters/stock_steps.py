"""Tells whether the step of a `torch.optim` class is still the one that torch has written.

A patch may be older than this package's import, so no function can be compared with a saved one. Each
is recognised by its code object instead, which `functools.wraps` does not copy.
"""

import inspect
import os
import sys
from collections.abc import Iterator
from itertools import repeat
from operator import is_
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch.optim import Optimizer

_OPTIM_FOLDER = os.path.dirname(Optimizer.__init__.__code__.co_filename)
# Torch wraps its steps and helpers to run hooks, to set the grad mode and to keep Dynamo out.
_WRAPPER_FILES = {
    os.path.join(os.path.dirname(_OPTIM_FOLDER), *name.split("/"))
    for name in ("optim/optimizer.py", "utils/_contextlib.py", "_dynamo/eval_frame.py", "_compile.py")
}
_LIBRARIES = {"torch", *sys.stdlib_module_names}


def _written(value: object) -> FunctionType | None:
    """The function inside torch's own wrappers. None for anything that only poses as a function."""
    while type(value) is staticmethod or (
        type(value) is FunctionType
        and value.__code__.co_filename in _WRAPPER_FILES
        and hasattr(value, "__wrapped__")
    ):
        value = value.__wrapped__
    return value if type(value) is FunctionType else None


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def _is_code(value: object) -> bool:
    """Classes and type aliases can be called too, but they are no part of an update."""
    return (
        callable(value) and not isinstance(value, type) and type(value).__module__ not in ("typing", "types")
    )


def _is_optim_module(value: object) -> bool:
    return isinstance(value, ModuleType) and value.__name__.startswith(f"{torch.optim.__name__}.")


def has_attributes(listed: list[Any]) -> bool:
    """`listed` holds an owner, a name and the value that it should have, and then the next three."""
    found = map(getattr, listed[::3], listed[1::3], repeat(None))
    return all(map(is_, found, listed[2::3]))


class StepCode:
    """The step of `cls` and all that it reaches by name in `torch.optim`, as they are now.

    `stock` is the torch class whose step it should be. Without one, only `step` itself is looked at.
    """

    def __init__(self, cls: type[Optimizer], stock: type[Optimizer] | None) -> None:
        self._cls, self.stock = cls, stock
        self._seen: dict[tuple[object, str], object] = {(cls, "step"): cls.step}
        self.step = inspect.getattr_static(cls, "step")
        self.is_stock = stock is not None and self._is_stock(cls, "step")
        self.helpers = {name for owner, name in self._seen if owner is cls and name != "step"}
        # `has_attributes` takes these, and fails once any of the code has been replaced.
        self.attributes = [item for place, value in self._seen.items() for item in (*place, value)]

    def _is_stock(self, owner: object, name: str) -> bool:
        self._seen[owner, name] = getattr(owner, name)
        function = _written(inspect.getattr_static(owner, name))
        if function is None or function.__code__.co_name != name:
            return False
        if os.path.dirname(function.__code__.co_filename) != _OPTIM_FOLDER:
            package = function.__globals__.get("__name__", "").partition(".")[0]
            if owner is self._cls or package not in _LIBRARIES:
                return False
            del self._seen[owner, name]  # Torch only imports it, as it does `typing.cast`.
            return True
        if owner is self._cls:
            bases = getattr(self.stock, "__mro__", ())
            if not any(function.__qualname__ == f"{base.__name__}.{name}" for base in bases):
                return False
        return all(place in self._seen or self._is_stock(*place) for place in self._callees(function))

    def _callees(self, function: FunctionType) -> Iterator[tuple[object, str]]:
        names, module = list(names_in(function.__code__)), sys.modules[function.__globals__["__name__"]]
        for home in (module, *filter(_is_optim_module, map(vars(module).get, names))):
            yield from ((home, name) for name in names if _is_code(vars(home).get(name)))
        if "." in function.__qualname__:
            methods = (name for name in names if name.startswith("_") and not name.startswith("__"))
            yield from ((self._cls, name) for name in methods if callable(getattr(self.stock, name, None)))
