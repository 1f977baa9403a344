"""Runs a small function over lists of tensors, eagerly or as one kernel."""

import inspect
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from optim_compile.adapters import core
from optim_compile.lowerings.ir.program import Input, Kind, Program
from optim_compile.polyfills.mode import PolyfillMode
from optim_compile.step.eligibility import OVERLAP, row_obstacle
from optim_compile.step.kernel_path import Fallbacks, Options

from . import memory
from .addresses import addresses_of, freed_error, refuse_freed
from .backend import Kernel
from .kernels import backend_for, load_kernel
from .pointer_table import PointerTable

Columns = Sequence[Sequence[Tensor]]
Function = Callable[..., Any]
_CALLS_KEPT = 64  # for each function and number of rows


class Lists(Protocol):
    def apply(self, function: Function, columns: Columns, scalars: Sequence[Any] = ()) -> Tensor:
        """Calls `function(*row, *scalars)` for each row: a tensor from each column, all of one shape.

        The function is written like a rule. It changes tensors in place, and returns None or a tuple of
        reductions over a whole tensor. Those come back in float64, as results[reduction, row].
        A scalar is a number, a 0-d tensor, or a list with a number for each row.
        """


def _scalars_of(row: int, scalars: Sequence[Any]) -> list[Any]:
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
    def cache_key(self) -> tuple[Any, ...]:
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


class _Launch:
    def __init__(self, kernel: Kernel, columns: Columns, rows: list[int], has_own_scalars: bool) -> None:
        self.rows, self.result_count, count = rows, kernel.manifest["results"], len(columns[0])
        self.operands = [column * count + row for column in range(len(columns)) for row in rows]
        self.written = [column * count + row for column in kernel.manifest["stores"] for row in rows]
        shapes = [kernel.shape_of(columns[0][row]) for row in rows]
        self.table = PointerTable(shapes, rows if has_own_scalars else [0] * len(rows), len(columns))
        self.launcher = kernel.bind(self.table.words, shapes)


class _Call:
    """The launches for one function on tensors of given metadata. It holds no tensor."""

    def __init__(
        self, function: Function, columns: Columns, scalars: Sequence[Any], chosen_backend: str | None
    ) -> None:
        tensors, by_kernel = list(chain(*columns)), defaultdict(list)
        self.has_own_scalars = any(isinstance(value, list) for value in scalars)
        self.eager: dict[int, str] = {}  # rows, each with its reason
        for index, row in enumerate(zip(*columns, strict=True)):
            kernel: Kernel | str | None = row_obstacle(row, chosen_backend)
            if kernel is None:
                source, device = _Source(function, tuple(t.dtype for t in row), len(scalars)), row[0].device
                kernel = load_kernel(source, str(backend_for(device, chosen_backend)), device)
            if reason := kernel if isinstance(kernel, str) else kernel.obstacle(row[0]):
                self.eager[index] = reason
            else:
                by_kernel[kernel].append(index)
        self.launches = [_Launch(k, columns, rows, self.has_own_scalars) for k, rows in by_kernel.items()]  # type: ignore[arg-type]
        # What an eager row writes is not known, and it runs out of turn.
        written = {index for launch in self.launches for index in launch.written}
        placed = (
            index for index, tensor in enumerate(tensors) if memory.has_address(tensor) and tensor.numel()
        )
        is_written = {index: index in written or index % len(columns[0]) in self.eager for index in placed}
        self.overlap, self.guard = memory.OverlapCheck(tensors, is_written), core.metadata_guard(tensors)
        # Each launch's operands, by their place among the addresses. An empty one takes a null at the end.
        places = {index: place for place, index in enumerate(self.overlap.indices)}
        self.places = [[places.get(index, -1) for index in launch.operands] for launch in self.launches]


class KernelLists:
    def __init__(self, name: str, options: Options) -> None:
        self._backend, self.fallbacks, self._name = options.backend, Fallbacks(options.strict), name
        self._calls: dict[tuple[Any, ...], deque[_Call]] = defaultdict(lambda: deque(maxlen=_CALLS_KEPT))

    def apply(self, function: Function, columns: Columns, scalars: Sequence[Any] = ()) -> Tensor:
        count, tensors = len(columns[0]), list(chain(*columns))
        if not count:
            return EagerLists().apply(function, columns, scalars)
        calls = self._calls[function, count, tuple([isinstance(value, list) for value in scalars])]
        for call in calls:
            if call.guard(*tensors):
                break
        else:
            refuse_freed(self._name, tensors)
            calls.appendleft(call := _Call(function, columns, scalars, self._backend))
        if (starts := addresses_of(map(tensors.__getitem__, call.overlap.indices))) is None:
            raise freed_error(self._name)
        eager = call.eager if call.overlap.passes(starts) else dict.fromkeys(range(count), OVERLAP)
        for reason in eager.values():
            self.fallbacks.report(f"{self._name}: a tensor of the step", reason)
        if len(eager) == count:
            return EagerLists().apply(function, columns, scalars)

        parts = []
        for row in eager:
            one_row = [[column[row]] for column in columns]
            parts.append(([row], EagerLists().apply(function, one_row, _scalars_of(row, scalars))))
        starts.append(0)
        if call.has_own_scalars:
            scalars = [value for row in range(count) for value in _scalars_of(row, scalars)]
        for launch, places in zip(call.launches, call.places):
            launch.table.point_at(map(starts.__getitem__, places))
            core.bump_versions(list(map(tensors.__getitem__, launch.written)))
            launch.launcher(scalars, None)
            parts.append((launch.rows, launch.launcher.slots[: launch.result_count]))
        first = parts[0][1]
        if len(parts) == 1:
            return first.clone() if len(first) else first
        if not len(first):
            return first.new_empty(0, count)
        by_row = {row: own for rows, part in parts for row, own in zip(rows, part.to(first.device).unbind(1))}
        return torch.stack([by_row[row] for row in range(count)], 1)
