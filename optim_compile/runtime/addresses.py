"""Finds the addresses that a kernel goes through, and refuses tensors whose storage is gone.

An address alone proves nothing. That of a freed view is its offset, which can be any number, and a
storage that has shrunk can start where it did before.
"""

from array import array
from collections.abc import Iterable
from functools import cache

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_compile.adapters import core, tensor_walk
from optim_compile.adapters.distributed import local
from optim_compile.errors import KernelUnavailable

from . import cpp_backend
from .memory import fits_storage, has_address


def _walk_in_python(tensors: list[Tensor]) -> bytes | None:
    return array("q", map(Tensor.data_ptr, tensors)).tobytes() if all(map(fits_storage, tensors)) else None


@cache
def _walk() -> tensor_walk.Walk:
    try:
        return tensor_walk.load(cpp_backend.build_library(tensor_walk.SOURCE))
    except (KernelUnavailable, OSError, AttributeError):  # Triton's kernels need no C++ compiler.
        return _walk_in_python


def addresses_of(tensors: Iterable[Tensor]) -> "array[int] | None":
    """None if a tensor reaches past the end of its storage. All must be known to have plain storage."""
    words = _walk()(list(tensors))
    return None if words is None else array("q", words)


def freed_error(name: str) -> RuntimeError:
    return RuntimeError(f"{name}: the storage of a parameter, a gradient or state was freed or has shrunk")


def refuse_freed(name: str, values: Iterable[object]) -> None:
    """Checks the tensors among `values`, of whatever kind, before anything reads them."""
    plain = []
    for value in values:
        if core.is_ordinary_tensor(value):
            plain.append(value)
        elif isinstance(value, Tensor):
            parts = core.sparse_parts(value) if value.layout is torch.sparse_coo else (local(value),)
            plain += filter(has_address, parts)
    # The quick test also passes a tensor of implicit zeros, which needs no memory.
    if addresses_of(plain) is None and addresses_of(filter(has_address, plain)) is None:
        raise freed_error(name)


def refuse_freed_in(optimizer: Optimizer, gradients: bool = True, only_key: str | None = None) -> None:
    """For a step that reads or writes some tensors before any launch has seen them all.

    With `gradients` it checks the parameters that have one, and otherwise all parameters. Of their state
    it checks all, or `only_key`.
    """
    params = [param for group in optimizer.param_groups for param in group["params"]]
    if gradients:
        params = [param for param in params if param.grad is not None]
    values: list[object] = [*params, *(param.grad for param in params if gradients)]
    for own in filter(None, map(optimizer.state.get, params)):
        for value in own.values() if only_key is None else [own.get(only_key)]:
            values += value if isinstance(value, list) else (value,)
    refuse_freed(type(optimizer).__name__, values)
