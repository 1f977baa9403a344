"""The elementwise calls that a kernel can take over, each reduced to one out-of-place spelling."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

# Functions of the `torch` namespace that take a 0-d tensor wherever they take a number.
_PLAIN = """
    add sub mul div neg abs sqrt rsqrt reciprocal square pow exp expm1 log log1p log2 sin cos tanh erf sigmoid
    relu sign floor ceil trunc atan2 copysign addcmul addcdiv lerp clamp clamp_min clamp_max maximum minimum
    where masked_fill eq ne lt le gt ge isnan isinf isfinite logical_and logical_or logical_xor logical_not
    bitwise_and bitwise_or bitwise_xor bitwise_not nan_to_num
"""
FUNCTIONS: dict[str, Callable[..., Any]] = {name: getattr(torch, name) for name in _PLAIN.split()}
FUNCTIONS["same"] = lambda value: value  # This is a copy, a cast or a fill. The result's dtype does the rest.
FUNCTIONS["mul_by_reciprocal"] = lambda reciprocal, number: reciprocal * number

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_SYNONYMS = {
    **{"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub"},
    **{"negative": "neg", "absolute": "abs", "clip": "clamp", "sgn": "sign", "arctan2": "atan2"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "invert": "bitwise_not"},
    **{"ipow": "pow", "iand": "bitwise_and", "ior": "bitwise_or", "ixor": "bitwise_xor"},
}
_REFLECTED = {"rsub": "sub", "rpow": "pow"}
_COPIES = {"clone", "contiguous", "to", "type", "type_as", "float", "double", "half", "bfloat16", "bool"}
_FILLS = {"zero": 0, "zeros_like": 0, "ones_like": 1, "empty_like": 0}
_FROM_SECOND = ("copy", "fill", "full_like")
# These give a tensor's shape in their arguments.
SIZED_FILLS = {"zeros": 0, "ones": 1, "new_zeros": 0, "new_ones": 1}
FROM_NUMBER = ("tensor", "as_tensor", "scalar_tensor", "new_tensor", "full", "new_full")

NAMES = frozenset(
    {*_PLAIN.split(), *_SYNONYMS, *_REFLECTED, "rdiv", *_COPIES, *_FILLS, *_FROM_SECOND, *SIZED_FILLS}
).union(FROM_NUMBER)
# A call can name its operands by these keywords, which are in the order of their positions.
_OPERAND_KEYWORDS = (
    *("self", "input", "other", "src", "exponent", "end", "weight", "tensor1", "tensor2", "fill_value"),
)


class Call(NamedTuple):
    name: str
    args: tuple[object, ...]
    kwargs: dict[str, Any]

    @property
    def leaves(self) -> tuple[object, ...]:
        return (*self.args, *self.kwargs.values())


def canonical(
    name: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    is_method: bool,
    is_number: Callable[[Any], bool],
) -> Call | None:
    """The value that a valid call returns or writes, as a call of one of `FUNCTIONS`."""
    name, kwargs = _SYNONYMS.get(name, name), {key: value for key, value in kwargs.items() if key != "out"}
    if name == "where" and kwargs:
        return None
    args = (*args, *(kwargs.pop(key) for key in _OPERAND_KEYWORDS if key in kwargs))
    if name in _COPIES:
        return Call("same", args[:1], {})
    if name in FROM_NUMBER:
        return Call("same", args[-1:], {}) if args and is_number(args[-1]) else None
    if name in _FROM_SECOND:
        return Call("same", args[1:2] or (kwargs["value"],), {})
    if name in _FILLS or name in SIZED_FILLS:
        return Call("same", ((_FILLS | SIZED_FILLS)[name],), {})
    if name in _REFLECTED:
        return Call(_REFLECTED[name], args[::-1], {}) if len(args) == 2 and not kwargs else None
    if name == "rdiv":
        return Call("mul_by_reciprocal", args, {})
    if name in ("max", "min") and len(args) == 2 and isinstance(args[1], type(args[0])) and not kwargs:
        name += "imum"
    if name == "where" and len(args) != 3:
        return None
    if name == "where" and is_method:
        args = (args[1], args[0], args[2])
    # Old code gives the scale before the operands.
    if (name in ("add", "sub") and len(args) == 3) or (name in ("addcmul", "addcdiv") and len(args) == 4):
        args, kwargs = (args[0], *args[2:]), {"value" if name.startswith("addc") else "alpha": args[1]}
    if name not in FUNCTIONS or kwargs.pop("rounding_mode", None) is not None:
        return None
    return Call(name, args, kwargs)
