"""Tells which calls could see a tensor's memory without passing through a function mode."""

import builtins
import math
import operator
import random
from collections import OrderedDict, defaultdict, deque
from functools import cache
from typing import Any

import torch
from torch import Tensor

from optim_compile.adapters import dispatching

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
GIVE_ADDRESSES = frozenset({Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.__dlpack__})

_HARMLESS_OWNERS = {dict, defaultdict, OrderedDict, list, tuple, set, deque, str, float, int, torch.Size}
_HARMLESS_MODULES = (builtins, math, operator.add.__self__)  # type: ignore[attr-defined]
_HARMLESS = {torch.is_grad_enabled, dispatching.grad_mode_switch, object.__new__, *dispatching.OVERRIDE_TESTS}


@cache
def _unseen_methods() -> frozenset[str]:
    return frozenset({getattr(x, "__name__", "") for x in torch.overrides.get_ignored_functions()} | {"set_"})


def touches_only_its_arguments(function: Any) -> bool:
    """For a function that a mode has been shown."""
    name = getattr(function, "__name__", "")
    if name in ("backward", "numpy", "__array__", "__set__") or function in GIVE_ADDRESSES:
        return name == "__set__"
    return getattr(Tensor, name, None) is function or dispatching.is_native_op(function)


def is_harmless(function: Any) -> bool:
    """Whether a built-in function leaves tensors alone, or will be shown to a mode."""
    owner = getattr(function, "__self__", None)
    if type(owner) in _HARMLESS_OWNERS or type(owner) is random.Random:
        return True
    if isinstance(owner, Tensor):
        return function.__name__ not in _unseen_methods() or function.__name__ == "stride"
    return (
        any(owner is x for x in _HARMLESS_MODULES)
        or function in _HARMLESS
        or dispatching.is_native_op(function)
    )
