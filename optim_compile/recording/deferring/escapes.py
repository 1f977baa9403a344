"""Tells which calls could see a tensor's memory without passing through a function mode."""

import builtins
import math
import operator
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from functools import cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from optim_compile.adapters import dispatching

from ..fusion.forms import LITERAL_TYPES, Unrecordable

_GETTER_NAMES = "grad data shape dtype device layout ndim requires_grad is_sparse is_cuda is_cpu is_leaf T mT"
_METHOD_NAMES = """
    size dim ndimension numel nelement stride element_size is_complex is_floating_point is_contiguous __len__
    detach view view_as t transpose permute squeeze unsqueeze expand expand_as
"""
# These neither read nor write elements, so they need not wait for any op.
NEED_NO_VALUES = frozenset(
    {getattr(Tensor, name).__get__ for name in _GETTER_NAMES.split()}
    | {getattr(Tensor, name) for name in _METHOD_NAMES.split()}
    | {torch.is_complex, torch.is_floating_point, torch.numel, dispatching.grad_mode_switch}
)
# After one of these, code that torch knows nothing of can reach the memory at any time.
GIVE_ADDRESSES = frozenset(
    {Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.__dlpack__}
    | {getattr(Tensor, "const_data_ptr", Tensor.data_ptr), vars(Tensor)["__cuda_array_interface__"].__get__}
)

# An argument of one of these types can neither hold a tensor nor run code.
_INERT_TYPES = LITERAL_TYPES | {complex, torch.Generator}
_HARMLESS_OWNERS = frozenset(
    {dict, defaultdict, OrderedDict, list, tuple, set, deque, str, float, int, torch.Size, random.Random}
)
_HARMLESS_MODULES = (builtins, math, operator.add.__self__)  # type: ignore[attr-defined]
_HARMLESS = {torch.is_grad_enabled, dispatching.grad_mode_switch, object.__new__, *dispatching.OVERRIDE_TESTS}


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """It raises if one of the values might lead to other tensors."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
        elif type(value) is slice:
            found += tensors_in((value.start, value.stop, value.step))
        elif type(value) not in _INERT_TYPES:
            raise Unrecordable(f"a torch call is given a {type(value).__name__}")
    return found


@cache
def _unseen_methods() -> frozenset[str]:
    """Torch does not promise to show these to a mode. `stride` is among them, but reads no element."""
    ignored = {getattr(function, "__name__", "") for function in torch.overrides.get_ignored_functions()}
    return frozenset(ignored - {"stride"} | {"set_"})


def touches_only_its_arguments(function: Any) -> bool:
    """For a function that a mode has been shown."""
    name = getattr(function, "__name__", "")
    if name in ("backward", "numpy", "__array__", "__set__") or function in GIVE_ADDRESSES:
        return name == "__set__"
    return getattr(Tensor, name, None) is function or dispatching.is_native_op(function)


def is_harmless(function: Any) -> bool:
    """Whether a built-in function leaves tensors alone, or will be shown to a mode."""
    owner = getattr(function, "__self__", None)
    if type(owner) in _HARMLESS_OWNERS:
        return True
    if isinstance(owner, Tensor):
        return function.__name__ not in _unseen_methods() and dispatching.shows_calls_to_modes()
    if (type(owner) is ModuleType and owner in _HARMLESS_MODULES) or function in _HARMLESS:
        return True
    return dispatching.is_native_op(function) and dispatching.shows_calls_to_modes()
