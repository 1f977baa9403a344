"""Runs a small function over lists of tensors, eagerly or as one kernel."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from optim_compile.adapters import core
from optim_compile.lowerings.ir.program import Input, Kind, Program
from optim_compile.polyfills.mode import PolyfillMode

from . import memory
from .backend import Kernel
from .checks import OverlapCheck, refuse_freed
from .eligibility import OVERLAP, Column, Extent, Signature, obstacle
from .fallbacks import Fallbacks
from .kernels import backend_for, load_kernel, no_backend
from .launch import Launch
from .pointer_table import Sources

Columns = Sequence[Sequence[Tensor]]
Function = Callable[..., Any]
_SHAPES_KEPT = 64  # Muon calls each function once for each shape of matrix.


class Lists(Protocol):
    def apply(self, function: Function, columns: Columns, scalars: Sequence[object] = ()) -> Tensor:
        """Calls `function(*row, *scalars)` for each row: a tensor from each column, all of one shape.

        The function is written like a rule. It changes tensors in place, and returns None or a tuple of
        reductions over a whole tensor. Those come back in float64, as results[reduction, row].
        A scalar is a number, a 0-d tensor, or a list with a number for each row.
        """


def _scalars_of(row: int, scalars: Sequence[float | Tensor]) -> list[Any]:
    return [value[row] if isinstance(value, list) else value for value in scalars]


class EagerLists:
    def apply(self, function: Function, columns: Columns, scalars: Sequence[Any] = ()) -> Tensor:
        results = [function(*row, *_scalars_of(at, scalars)) or () for at, row in enumerate(zip(*columns))]
        if not results or not results[0]:
            return torch.empty(0, len(results), dtype=torch.float64)
        return torch.stack([torch.stack(column).double() for column in zip(*results)])


class _Source(NamedTuple):
    function: Function
    dtypes: tuple[torch.dtype, ...]
    scalar_count: int

    @property
    def title(self) -> str:
        return self.function.__name__

    @property
    def cache_key(self) -> tuple[object, ...]:
        return self.function.__module__, self.function.__qualname__, self.dtypes, self.scalar_count

    @core.never_traced
    def lower(self) -> Program:
        from optim_compile.lowerings.ir.tracing import lower_update

        def update(tensors: list[Tensor]) -> list[Tensor]:
            with PolyfillMode():
                return [*tensors, *(self.function(*tensors) or ())]

        *_, last = names = list(inspect.signature(self.function).parameters)
        named = chain(names, repeat(last))
        inputs = [Input(next(named), Kind.ELEMENTS, dtype) for dtype in self.dtypes]
        return lower_update(
            update, inputs + [Input(next(named), Kind.SCALAR) for _ in range(self.scalar_count)]
        )


def signature_of(row: Sequence[Tensor], stores: Container[int] = ()) -> Signature:
    """For tensors of one shape, each from a list of its own."""
    columns = (Column(Extent.ELEMENTS, x.dtype.to_real(), at in stores, at) for at, x in enumerate(row))
    return Signature(tuple(columns), row[0].device)


def row_obstacle(row: Sequence[Tensor], backend: str | None) -> str | None:
    if backend_for(row[0].device, backend) is None:
        return no_backend(row[0].device)
    return obstacle(signature_of(row, range(len(row))), row)


class _Call:
    """The launches of one function on lists of one length. It serves while they take all their rows."""

    def __init__(
        self, function: Function, columns: Columns, scalars: Sequence[float | Tensor], backend: str | None
    ) -> None:
        self.has_own_scalars = any(isinstance(value, list) for value in scalars)
        self.eager: dict[int, str] = {}  # These rows run eagerly, each for its reason.
        by_kernel: dict[Kernel, list[int]] = defaultdict(list)
        for index, row in enumerate(zip(*columns, strict=True)):
            source, device = _Source(function, tuple(x.dtype for x in row), len(scalars)), row[0].device
            kernel = row_obstacle(row, backend) or load_kernel(
                source, str(backend_for(device, backend)), device
            )
            if isinstance(kernel, str):
                self.eager[index] = kernel
            else:
                by_kernel[kernel].append(index)
        self.launches, self._overlap = [], OverlapCheck()
        for kernel, rows in by_kernel.items():
            signature = signature_of([column[rows[0]] for column in columns], kernel.manifest["stores"])
            self.launches.append(Launch([kernel], signature, shapes_kept=_SHAPES_KEPT))
            self.launches[-1].set_rows(rows, rows if self.has_own_scalars else [0] * len(rows))

    def bind(self, sources: Sources) -> dict[int, str]:
        return {row: reason for launch in self.launches for row, reason in launch.bind(sources).items()}

    def has_overlap(self, columns: Columns) -> bool:
        written = [launch.table.written_spans for launch in self.launches]
        if self.eager:  # What an eager row writes is not known, and it runs out of turn.
            tensors = (column[row] for row in self.eager for column in columns)
            written.append(memory.merged(memory.spans_of(tensors, 0, is_written=True))[0])
        return self._overlap.finds_overlap(written, [launch.table.read_spans for launch in self.launches])


class KernelLists:
    def __init__(self, name: str, backend: str | None, fallbacks: Fallbacks) -> None:
        self._name, self._backend, self._fallbacks = name, backend, fallbacks
        self._calls: dict[tuple[object, ...], _Call] = {}

    def apply(self, function: Function, columns: Columns, scalars: Sequence[Any] = ()) -> Tensor:
        sources, count = list(map(list, columns)), len(columns[0])
        if not count:
            return EagerLists().apply(function, columns, scalars)
        kinds = [isinstance(value, list) for value in scalars]
        key = function, count, len(columns), columns[0][0].dtype, columns[0][0].device, *kinds
        call = self._calls.get(key)
        try:
            if call is None or call.eager or call.bind(sources):
                refuse_freed(self._name, chain(*columns))
                call = self._calls[key] = _Call(function, columns, scalars, self._backend)
                call.eager |= call.bind(sources)
            eager = dict.fromkeys(range(count), OVERLAP) if call.has_overlap(columns) else call.eager
            for reason in eager.values():
                self._fallbacks.report(f"{self._name}: a tensor of the step", reason)
            if len(eager) == count:
                return EagerLists().apply(function, columns, scalars)
            return _run(call, function, columns, scalars)
        finally:
            for launch in call.launches if call else ():
                launch.release()


def _run(call: _Call, function: Function, columns: Columns, scalars: Sequence[float | Tensor]) -> Tensor:
    count, parts = len(columns[0]), list[tuple[Sequence[int], Tensor]]()
    eager = [
        (
            [row],
            EagerLists().apply(function, [[column[row]] for column in columns], _scalars_of(row, scalars)),
        )
        for row in call.eager
    ]
    if call.has_own_scalars:
        scalars = [value for row in range(count) for value in _scalars_of(row, scalars)]
    for launch in call.launches:
        launch.run(scalars)
        parts.append((launch.table.indices, launch.launcher().slots[: launch.kernels[0].manifest["results"]]))
    first = parts[0][1]
    if len(parts) == 1 and not eager:
        return first.clone() if len(first) else first
    if not len(first):
        return first.new_empty(0, count)
    by_row = {
        row: own for rows, part in parts + eager for row, own in zip(rows, part.to(first.device).unbind(1))
    }
    return torch.stack([by_row[row] for row in range(count)], 1)


def _increment(tensor: Tensor) -> None:
    tensor.add_(1)


_PROVEN: set[tuple[str | None, torch.device]] = set()


def require_kernels(name: str, backend: str | None, params: Sequence[Tensor]) -> None:
    """Raises `FallbackError` unless a kernel can be built for the device of each parameter."""
    for key in {(backend, param.device) for param in params} - _PROVEN:
        lists = KernelLists(name, backend, Fallbacks(strict=True))
        lists.apply(_increment, [[torch.zeros(1, dtype=torch.float32, device=key[1])]])
        _PROVEN.add(key)
