"""Digests of the code that shapes a kernel, for the cache key."""

import hashlib
import sys
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from .. import lowerings, polyfills

# The key holds the versions of these, so their code need not be read.
_VERSIONED = {"torch", "optim_compile", *sys.stdlib_module_names} - {"__main__"}


@cache
def package_digest() -> str:
    digest = hashlib.sha256(f"{torch.__version__} {sys.version}".encode())
    for folder in (Path(__file__).parents[1], *map(Path, (*lowerings.__path__, *polyfills.__path__))):
        for path in sorted(folder.rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _names_in(code: CodeType) -> set[str]:
    inner = (const for const in code.co_consts if isinstance(const, CodeType))
    return set(code.co_names).union(*map(_names_in, inner))


def _parts(thing: Any, names: set[str], seen: dict[Any, Any]) -> Iterator[str]:
    """`names` are the attributes that the calling code may read from `thing`."""
    if isinstance(thing, (str, bytes, int, float, complex, type(None))):
        yield repr(thing)
        return
    visit = id(thing), frozenset(names)
    if visit in seen:
        yield f"visit {seen[visit][0]}"
        return
    seen[visit] = len(seen), thing
    inside: list[Any]
    if isinstance(thing, CodeType):
        inside = [thing.co_code, thing.co_names, thing.co_consts]
    elif isinstance(thing, FunctionType):
        names = _names_in(thing.__code__)
        inside = [thing.__code__, thing.__defaults__, thing.__kwdefaults__]
        inside += [cell.cell_contents for cell in thing.__closure__ or ()]
        if str(thing.__globals__.get("__name__")).partition(".")[0] not in _VERSIONED:
            inside.append(
                {name: thing.__globals__[name] for name in sorted(names & thing.__globals__.keys())}
            )
    elif isinstance(thing, partial):
        inside = [thing.func, thing.args, thing.keywords]
    elif isinstance(thing, MethodType):
        names = _names_in(thing.__func__.__code__)
        inside = [thing.__func__, thing.__self__]
    elif isinstance(thing, (list, tuple)):
        inside = list(thing)
    elif isinstance(thing, (set, frozenset)):
        inside = sorted(map(repr, thing))
    elif isinstance(thing, dict):
        inside = list(thing.items())
    elif isinstance(thing, ModuleType) and thing.__name__.partition(".")[0] in _VERSIONED:
        inside = [thing.__name__]
    elif hasattr(thing, "__dict__"):
        inside = [(name, getattr(thing, name)) for name in sorted(names & set(dir(thing)))]
        inside += [getattr(thing, "__qualname__", None), getattr(thing, "__wrapped__", None)]
        if isinstance(call := vars(type(thing)).get("__call__"), FunctionType):
            inside.append(MethodType(call, thing))
    else:
        inside = [repr(thing)]
    yield f"{type(thing).__name__}:{len(inside)}"
    for item in inside:
        yield from _parts(item, names, seen)


def function_digest(function: Any) -> str:
    """Changes when the function changes, or a helper or constant that it refers to."""
    return hashlib.sha256("\n".join(_parts(function, set(), {})).encode()).hexdigest()
