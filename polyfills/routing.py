"""Decides which calls need a polyfill: those in which torch would read the value of a run-time scalar."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from torch import SymFloat, SymInt, Tensor

from . import foreach_ops, tensor_ops

NAMES = frozenset({*tensor_ops.BY_NAME, *foreach_ops.BY_NAME})

_SYMBOLIC = (SymFloat, SymInt)
_RUN_TIME = (Tensor, *_SYMBOLIC)
_NUMBERS = (*_RUN_TIME, int, float, complex)
# The keywords of every foreach op, in the order of their positions.
_FOREACH_KEYWORDS = (
    *("self", "tensor1", "tensors1", "tensor2", "other", "exponent"),
    *("scalar", "scalars", "weight", "weights", "value", "alpha"),
)
_signature = cache(inspect.signature)

# Gives the tensor, number or list that an argument stands for.
Reader = Callable[[Any], Any]


class Route(NamedTuple):
    polyfill: Callable[..., Any]
    args: Sequence[object]
    kwargs: dict[str, Any]
    # The values that eager takes as numbers, and so refuses if they have dimensions.
    scalars: Sequence[object]


def _route_single(name: str, args: Sequence[object], kwargs: dict[str, Any], read: Reader) -> Route | None:
    polyfill, op = tensor_ops.BY_NAME[name], tensor_ops.BY_NAME[name].__name__.rstrip("_")
    keyword = "value" if op.startswith("addc") else "alpha"
    parameters = _signature(polyfill).parameters
    if keyword in parameters and not kwargs and len(args) == len(parameters):
        args, kwargs = (args[0], *args[2:]), {keyword: args[1]}  # the deprecated `x.add_(alpha, other)`
    try:
        given = {key: read(x) for key, x in _signature(polyfill).bind(*args, **kwargs).arguments.items()}
    except TypeError:
        return None

    if keyword in given:
        scalars = [given[keyword]]
        needed = isinstance(scalars[0], _RUN_TIME) or isinstance(given.get("other"), SymFloat)
    elif op in ("mul", "div"):
        # Torch keeps a float symbolic in these, unless the tensor is complex.
        input, scalars = given["input"], [given["other"]]
        needed = isinstance(scalars[0], SymFloat) and isinstance(input, Tensor) and input.is_complex()
    elif op == "pow":
        scalars = [x for x in given.values() if not isinstance(x, Tensor)]
        needed = len(scalars) == 1 and isinstance(scalars[0], _SYMBOLIC)
    else:
        # These have an overload for tensors, and torch already keeps a symbolic size symbolic in them.
        scalars = [given[key] for key in ("weight", "min", "max") if given.get(key) is not None]
        tensors = sum(isinstance(x, Tensor) for x in scalars)
        needed = 0 < tensors < len(scalars) or any(isinstance(x, SymFloat) for x in scalars)
    return Route(polyfill, args, kwargs, scalars) if needed else None


def _route_foreach(name: str, args: Sequence[object], kwargs: dict[str, Any], read: Reader) -> Route | None:
    if not all(key in _FOREACH_KEYWORDS for key in kwargs):
        return None
    args = [*args, *(kwargs[key] for key in _FOREACH_KEYWORDS if key in kwargs)]
    op = name.removeprefix("_foreach_").rstrip("_")
    if len(args) != {"addcmul": 4, "addcdiv": 4, "lerp": 3}.get(op, 2) + ("alpha" in kwargs):
        return None
    first, last = read(args[0]), read(args[-1])
    if name == "_foreach_pow" and isinstance(first, _RUN_TIME):
        return Route(foreach_ops.scalar_to_tensors, args, {}, [first])
    if not isinstance(first, (list, tuple)) or not first:
        return None

    is_list = isinstance(last, (list, tuple))
    scalars = list(last) if is_list else [last]
    if "alpha" in kwargs:
        if is_list or op not in ("add", "sub") or not isinstance(read(args[1]), (list, tuple, Tensor)):
            return None
    elif all(isinstance(x, Tensor) for x in scalars):
        has_tensor_overload = not op.startswith("addc") if is_list else op in ("mul", "div")
        if has_tensor_overload:
            return None
    # Torch's own trace of lerp is not exact at a weight of 1, so constants take the polyfill too.
    needed = op == "lerp" or any(isinstance(x, _RUN_TIME) for x in scalars)
    return Route(foreach_ops.BY_NAME[name], args, {}, scalars) if needed else None


def route(name: str, args: Sequence[Any], kwargs: dict[str, Any], read: Reader = lambda x: x) -> Route | None:
    """The call to make in place of torch's function or method `name`, or None if torch's will do."""
    if name not in NAMES:
        return None
    found = (_route_foreach if name in foreach_ops.BY_NAME else _route_single)(name, args, kwargs, read)
    return found if found and all(isinstance(x, _NUMBERS) for x in found.scalars) else None
