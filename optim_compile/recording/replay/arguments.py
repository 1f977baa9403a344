"""Gives the arguments of a call to a function's parameters, as Python does."""

import inspect
from typing import Any

from .dicts import Dicts
from .values import Function, Refusal

_MISMATCH = "it raises TypeError"


def bound_arguments(
    function: Function, args: list[Any], kwargs: dict[str, Any], dicts: Dicts
) -> dict[str, Any]:
    code, unused = function.code, dict(kwargs)
    end = code.co_argcount + code.co_kwonlyargcount
    positional, named = code.co_varnames[: code.co_argcount], code.co_varnames[code.co_posonlyargcount : end]
    starred = iter(code.co_varnames[end:])  # `*args` comes first, and then `**kwargs`.
    defaults = dict(zip(reversed(positional), reversed(function.defaults))) | function.keyword_defaults

    bound, surplus = dict(zip(positional, args)), tuple(args[len(positional) :])
    for name in filter(kwargs.__contains__, named):
        if name in bound:
            raise Refusal(_MISMATCH)
        bound[name] = unused.pop(name)
    bound = defaults | bound
    if not all(name in bound for name in code.co_varnames[:end]):
        raise Refusal(_MISMATCH)
    bound = {name: bound[name] for name in code.co_varnames[:end]}

    if code.co_flags & inspect.CO_VARARGS:
        bound[next(starred)] = surplus
    elif surplus:
        raise Refusal(_MISMATCH)
    if code.co_flags & inspect.CO_VARKEYWORDS:
        bound[next(starred)] = dicts.new(unused.items())
    elif unused:
        raise Refusal(_MISMATCH)
    return bound
