"""The checks that every step makes on every tensor. They run in C++ if there is a compiler, and else here.

An address alone proves nothing. That of a freed view is its offset, which can be any number, and a
storage that has shrunk can start where it did before.
"""

from array import array
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cache, partial
from importlib import import_module
from operator import attrgetter, is_
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_compile.adapters import core, native_checks, native_source
from optim_compile.adapters.distributed import local
from optim_compile.adapters.stock_steps import has_attributes
from optim_compile.errors import KernelUnavailable

from . import cpp_backend, memory
from .backend import COMPILE_RANGE, profiled

_grad_of = attrgetter("grad")


def _spans_of(tensors: list[Tensor]) -> bytes | None:
    if not all(map(memory.fits_storage, tensors)):
        return None
    return array("q", [edge for tensor in tensors for edge in memory.edges_of(tensor)]).tobytes()


def _layouts(*items: object) -> Hashable:
    def describe(x: object) -> object:
        if not isinstance(x, Tensor) or not memory.has_address(x):
            return type(x)
        bits = x.is_conj(), x.is_neg(), x.is_inference()
        return type(x), x.dtype, x.device, x.shape, x.stride(), bits, memory.fits_storage(x)

    return tuple(map(describe, items))


def look_up(params: list[Tensor], state: Mapping[Tensor, Any]) -> tuple[list[Any], list[Any]]:
    """The gradient and the state of each parameter, or None."""
    # A tensor's hash is Python code, so look-ups are skipped when the orders agree, as they usually do.
    is_in_order = len(state) == len(params) and all(map(is_, state, params))
    return list(map(_grad_of, params)), list(state.values() if is_in_order else map(state.get, params))


def _overlaps(notes: object, written: list[Any], read: list[Any]) -> bool:
    spans = []
    for buffers, is_written in ((written, True), (read, False)):
        edges = memoryview(b"".join(buffers)).cast("q")
        spans += [
            memory.Span(*pair, 0, is_written) for pair in zip(edges[::2], edges[1::2]) if pair[0] < pair[1]
        ]
    return bool(memory.overlapping_owners(spans))


class Checks(NamedTuple):
    """`bump_versions` and `spans_of` take only tensors that are known to have plain storage."""

    bind: Callable[..., bool] | None = None  # Without it, a `PointerTable` binds its rows itself.
    bump_versions: Callable[[list[Tensor]], None] = core.bump_versions
    # It returns None if a tensor reaches past the end of its storage.
    spans_of: Callable[[list[Tensor]], bytes | None] = _spans_of
    look_up: Callable[[list[Tensor], Any], tuple[list[Any], list[Any]]] = look_up
    overlaps: Callable[[Any, list[Any], list[Any]], bool | int] = _overlaps
    has_attributes: Callable[[list[Any]], bool] = has_attributes
    sort_indices: Callable[[int, int, int, int], bool] | None = None  # Without it, torch sorts them.
    layouts: Callable[..., Hashable] = (
        _layouts  # Its results are equal only for tensors that are laid out alike.
    )


def _load() -> Checks:
    # If this library is not in the cache, the kernels are not either, and tracing them needs a slow import.
    import_tracer = partial(import_module, "optim_compile.lowerings.ir.tracing")
    try:
        return Checks(*native_checks.load(cpp_backend.build_library(native_source.SOURCE, import_tracer)))
    except (KernelUnavailable, OSError, AttributeError):  # Triton's kernels need no C++ compiler.
        return Checks()


@cache
def checks() -> Checks:
    return profiled(COMPILE_RANGE, _load)


class OverlapCheck:
    """Remembers the order of what a step writes, so that it sorts again only what has moved."""

    def __init__(self) -> None:
        self._notes = array("q", [0])

    def finds_overlap(self, written: list[Any], read: list[Any]) -> bool:
        """Whether a written span meets any other. The lists hold buffers of starts and ends."""
        answer = checks().overlaps(self._notes, written, read)
        if type(answer) is bool:
            return answer
        self._notes = array("q", [0]) * answer
        return self.finds_overlap(written, read)


def freed_error(name: str) -> RuntimeError:
    return RuntimeError(f"{name}: the storage of a parameter, a gradient or state was freed or has shrunk")


def refuse_freed(name: str, values: Iterable[object]) -> None:
    """Checks the tensors among `values`, of whatever kind, before anything reads them."""
    plain, spans_of = [], checks().spans_of
    for value in values:
        if core.is_ordinary_tensor(value):
            plain.append(value)
        elif isinstance(value, Tensor):
            parts = core.sparse_parts(value) if value.layout is torch.sparse_coo else (local(value),)
            plain += filter(memory.has_address, parts)
    # The quick test also passes a tensor of implicit zeros, which needs no memory.
    if spans_of(plain) is None and spans_of(list(filter(memory.has_address, plain))) is None:
        raise freed_error(name)


def refuse_freed_in(optimizer: Optimizer, gradients: bool = True) -> None:
    """For a step that reads or writes some tensors before any launch has seen them all.

    With `gradients` it checks the parameters that have one, and otherwise all parameters.
    """
    params = [param for group in optimizer.param_groups for param in group["params"]]
    if gradients:
        params = [param for param in params if param.grad is not None]
    values: list[object] = [*params, *(param.grad for param in params if gradients)]
    for own in filter(None, map(optimizer.state.get, params)):
        for value in own.values():
            values += value if isinstance(value, list) else (value,)
    refuse_freed(type(optimizer).__name__, values)
