"""Where tensors lie in memory, and whether a kernel may go through their addresses."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import repeat
from operator import add, le
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from optim_compile.adapters import core

_END_OF_MEMORY = (1 << 63) - 1
_MANY = 48  # from here on NumPy is quicker than a search for each
NOWHERE = 1 << 62  # stands for a missing gradient: it overlaps nothing


class Span(NamedTuple):
    start: int
    end: int
    owner: int
    is_written: bool


def byte_extent(tensor: Tensor) -> int:
    """The distance from a tensor's first byte to just past its last."""
    if tensor.is_contiguous() or tensor.numel() == 0:
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (last + 1) * tensor.element_size()


def has_address(tensor: Tensor) -> bool:
    return core.has_plain_storage(tensor) and not tensor.is_meta


def fits_storage(tensor: Tensor) -> bool:
    needed = byte_extent(tensor)
    start = int(tensor.storage_offset()) * tensor.element_size()
    return needed == 0 or start + needed <= tensor.untyped_storage().nbytes()


def spans_of(tensors: Iterable[Tensor], owner: int, is_written: bool) -> list[Span]:
    addressed = ((t.data_ptr(), byte_extent(t)) for t in tensors if has_address(t))
    return [Span(start, start + size, owner, is_written) for start, size in addressed if size]


def element_order(tensor: Tensor) -> tuple[int, ...] | None:
    """The dimensions from innermost to outermost, or None if the elements have gaps or repeats.

    Tensors of one shape and one order can be walked together as flat arrays.
    """
    if tensor.is_contiguous():
        return ()
    shape, strides = tensor.shape, tensor.stride()
    order = sorted((dim for dim in range(len(shape)) if shape[dim] != 1), key=strides.__getitem__)
    expected = 1
    for dim in order:
        if strides[dim] != expected:
            return None
        expected *= shape[dim]
    return tuple(order)


def is_channels_last(tensor: Tensor) -> bool:
    return not tensor.is_contiguous() and tensor.is_contiguous(memory_format=torch.channels_last)


def _clusters(spans: Iterable[Span]) -> list[tuple[int, list[Span]]]:
    """Runs of spans that overlap, each with the address where it ends."""
    clusters: list[tuple[int, list[Span]]] = []
    for span in sorted(spans):
        if clusters and span.start < clusters[-1][0]:
            end, members = clusters[-1]
            members.append(span)
            clusters[-1] = max(end, span.end), members
        else:
            clusters.append((span.end, [span]))
    return clusters


def overlapping_owners(spans: Iterable[Span]) -> set[int]:
    clashes = (run for _, run in _clusters(spans) if len(run) > 1 and any(s.is_written for s in run))
    return {span.owner for run in clashes for span in run}


class WrittenMemory:
    """What a step writes. Gradients move between steps, and are checked against it each time."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self._edges: list[int] = []
        for end, run in _clusters(spans):
            self._edges += run[0].start, end
        # For each position among the edges, how far a range that starts there may reach.
        self._reach = [-1 if index % 2 else edge for index, edge in enumerate([*self._edges, _END_OF_MEMORY])]

    @cached_property
    def _arrays(self) -> tuple[Any, Any]:
        return numpy.array(self._edges, numpy.int64), numpy.array(self._reach)

    def avoids(self, starts: Sequence[int], sizes: Sequence[int]) -> bool:
        if len(starts) >= _MANY:
            (edges, limits), firsts = self._arrays, numpy.asarray(starts)
            return bool((firsts + numpy.asarray(sizes) <= limits[edges.searchsorted(firsts, "right")]).all())
        reach = map(self._reach.__getitem__, map(bisect_right, repeat(self._edges), starts))
        return all(map(le, map(add, starts, sizes), reach))


def range_size(tensor: Tensor) -> int:
    """The size to give `WrittenMemory.avoids`. An empty tensor may lie anywhere."""
    return byte_extent(tensor) or -_END_OF_MEMORY


class OverlapCheck:
    """For tensors of fixed sizes, any of which may move between calls."""

    def __init__(self, inputs: Sequence[Any], is_written: dict[int, bool]) -> None:
        # The positions of the inputs that it compares, with the written ones first.
        self.indices = sorted(is_written, key=is_written.__getitem__, reverse=True)
        self._written_count = sum(is_written.values())
        self._extents = [byte_extent(inputs[index]) for index in self.indices]
        self._last_written: Sequence[int] | None = None
        self._memory: WrittenMemory | None = None

    def passes(self, starts: Sequence[int]) -> bool:
        """`starts` are the addresses of the inputs at `indices`."""
        count = self._written_count
        written = starts[:count]
        if written == self._last_written:  # as usual only the gradients have moved, which saves two sorts
            if self._memory is None:
                ranges = zip(written, self._extents)
                self._memory = WrittenMemory(Span(at, at + size, 0, True) for at, size in ranges)
            return self._memory.avoids(starts[count:], self._extents[count:])
        ends = sorted(map(add, starts, self._extents))
        is_apart = all(map(le, [0, *ends], sorted(starts)))
        if not is_apart:  # what is only read may overlap
            numbered = enumerate(zip(starts, self._extents))
            is_apart = not overlapping_owners(Span(at, at + size, 0, n < count) for n, (at, size) in numbered)
        self._last_written, self._memory = written if is_apart else None, None
        return is_apart
