"""The torch calls that a kernel can take over, each reduced to one out-of-place spelling."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from optim_compile.adapters import dynamo

# Functions of the `torch` namespace that take a 0-d tensor wherever they take a number.
_PLAIN = """
    add sub mul div neg abs sqrt rsqrt reciprocal square pow exp expm1 log log1p log2 sin cos tanh erf sigmoid
    relu sign floor ceil trunc atan2 copysign addcmul addcdiv lerp clamp clamp_min clamp_max maximum minimum
    where masked_fill eq ne lt le gt ge isnan isinf isfinite logical_and logical_or logical_xor logical_not
    bitwise_and bitwise_or bitwise_xor bitwise_not nan_to_num
"""
FUNCTIONS: dict[str, Callable[..., Any]] = {name: getattr(torch, name) for name in _PLAIN.split()}
FUNCTIONS["same"] = lambda value: value  # a copy, a cast or a fill: the result's dtype does the rest

_SYNONYMS = {
    **{"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul", "subtract": "sub"},
    **{"negative": "neg", "absolute": "abs", "clip": "clamp", "sgn": "sign", "arctan2": "atan2"},
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "invert": "bitwise_not"},
}
_COPIES = {"clone", "contiguous", "to", "type", "type_as", "float", "double", "half", "bfloat16", "bool"}
_FILLS = {
    "zeros_like": 0,
    "ones_like": 1,
    "empty_like": 0,
    "zeros": 0,
    "ones": 1,
    "new_zeros": 0,
    "new_ones": 1,
}


class Call(NamedTuple):
    name: str
    args: tuple[object, ...]
    kwargs: dict[str, Any]


def name_of(node: torch.fx.Node) -> str:
    """As a tensor method would be called, with an underscore at the end if it works in place."""
    target: Any = node.target
    if node.op == "call_method":
        return target
    name = getattr(target, "__name__", "?")
    if getattr(operator, name, None) is target:
        name = name.rstrip("_")
        is_in_place = name in ("setitem", "delitem") or (
            name[0] == "i" and hasattr(operator, f"__{name[1:]}__")
        )
        return f"{name.removeprefix('i')}_" if is_in_place else name
    if dynamo.makes_tensor_from_data(target):
        return "scalar_tensor"
    # Anything else might merely share a name with one of torch's functions.
    namespaces = (torch, torch.linalg, torch.Tensor)
    is_torchs = name == "_get_data_attr" or any(getattr(space, name, None) is target for space in namespaces)
    return (
        name if is_torchs or getattr(target, "__module__", "") == "torch._C._linalg" else f"{name} (unknown)_"
    )


def canonical(name: str, args: tuple[object, ...], kwargs: dict[str, Any], is_method: bool) -> Call | None:
    """The value that the call returns or writes, as a call of one of `FUNCTIONS`."""
    name = name.removesuffix("_")
    name, kwargs = _SYNONYMS.get(name, name), {key: value for key, value in kwargs.items() if key != "out"}
    if name in _COPIES and args:
        return Call("same", args[:1], {})
    if name == "scalar_tensor":
        is_number = len(args) == 1 and isinstance(args[0], (int, float, torch.fx.Node))
        return Call("same", args, {}) if is_number and not kwargs.get("requires_grad") else None
    if name in ("copy", "fill", "full_like") and len(args) + ("fill_value" in kwargs) >= 2:
        return Call("same", args[1:2] or (kwargs["fill_value"],), {})
    if name in _FILLS or name == "zero":
        return None if kwargs.get("requires_grad") else Call("same", (_FILLS.get(name, 0),), {})
    if name in ("max", "min") and len(args) == 2 and isinstance(args[1], type(args[0])) and not kwargs:
        name += "imum"
    if name == "where" and len(args) != 3:
        return None
    if name == "where" and is_method:
        args = (args[1], args[0], args[2])
    if name in ("add", "sub") and len(args) > 2:
        return None  # the deprecated order, with the scale first
    if name in ("addcmul", "addcdiv") and len(args) > 3:
        return None
    if name not in FUNCTIONS or name == "same" or kwargs.get("rounding_mode") is not None:
        return None
    return Call(name, args, kwargs)
