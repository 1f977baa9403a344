"""Where tensors lie in memory, and whether a kernel may go through their addresses."""

from array import array
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from optim_compile.adapters import core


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


def edges_of(tensor: Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    return start, start + byte_extent(tensor)


def spans_of(tensors: Iterable[Tensor], owner: int, is_written: bool) -> list[Span]:
    edges = map(edges_of, filter(has_address, tensors))
    return [Span(start, end, owner, is_written) for start, end in edges if start < end]


def element_order(tensor: Tensor) -> tuple[int, ...] | None:
    """The dimensions from innermost to outermost, or None if the elements have gaps or repeats.

    Tensors of one shape and one order can be walked together as flat arrays.
    """
    return () if tensor.is_contiguous() else order_of(tensor.shape, tensor.stride())


def order_of(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...] | None:
    """As `element_order`. It is empty for a contiguous tensor."""
    if 0 in shape:
        return ()
    order = sorted((dim for dim in range(len(shape)) if shape[dim] != 1), key=strides.__getitem__)
    expected = 1
    for dim in order:
        if strides[dim] != expected:
            return None
        expected *= shape[dim]
    return () if order == sorted(order, reverse=True) else tuple(order)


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


def merged(spans: Iterable[Span]) -> tuple["array[int]", "array[int]"]:
    """The starts and ends of what is written and of what is only read, with no overlap left among them."""
    written, read = array("q"), array("q")
    for end, run in _clusters(spans):
        (written if any(span.is_written for span in run) else read).extend((run[0].start, end))
    return written, read
