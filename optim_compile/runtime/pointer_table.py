"""The host's side of a kernel's pointer table. Binding it checks every tensor and writes its address."""

from array import array
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from optim_compile.adapters import native_checks
from optim_compile.lowerings.ir.table import ABSENT, FIRST_ADDRESS, NUMEL, SCALAR_ROW, Shape

from . import memory
from .checks import checks
from .eligibility import Order, Signature, obstacle

Sources = list[list[Any]]  # Each column of a signature names the list that its tensors come from.

_UNKNOWN = "torch has marked an operand in a way that kernels do not know"
_NOTHING: list[Any] = []
_MEASURE = 4  # The words that hold a row's number of elements, height, width and channels.
_COMPLEX_OF = {dtype.to_real(): dtype for dtype in (torch.complex128, torch.complex64, torch.complex32)}


def _address(words: "array[int]", offset: int = 0) -> int:
    return words.buffer_info()[0] + 8 * offset


def _zeros(count: int) -> "array[int]":
    return array("q", [0]) * count


@lru_cache(maxsize=256)
def _described(signature: Signature) -> tuple[list[int], "array[int]", Signature]:
    """The fixed fields of the C++ check's `Table`, and the objects into which they point."""
    columns = array("q")
    for extent, dtype, is_written, source, key, _ in signature.columns:
        codes = [native_checks.dtype_code(kind) if kind else -1 for kind in (dtype, _COMPLEX_OF.get(dtype))]
        columns.extend((extent, source, id(key) if key else 0, *codes, dtype.itemsize, is_written))
    _, device, order, dims, takes_real, takes_complex = signature
    index = -1 if device.type == "cpu" else device.index
    fields = [native_checks.plain_keys(device), index, dims[0], dims[-1], order, takes_real, takes_complex]
    return [*fields, len(signature.columns), signature.lead, _address(columns)], columns, signature


class PointerTable:
    """It trusts no object's identity and remembers no verdict: each `bind` checks every row anew.

    A row whose first operand is None is absent, and the kernel leaves it alone.
    """

    def __init__(self, signature: Signature, measures_rows: bool = True) -> None:
        """Unless it `measures_rows`, the caller gives their sizes to `set_sizes`, and none is absent."""
        self.signature, self._measures_rows = signature, measures_rows
        self._bind_natively = checks().bind
        self._description = self._bind_natively and _described(signature)
        self._written_count = sum([column.is_written for column in signature.columns])
        self._types: list[type] = [torch.nn.Parameter, Tensor]  # These have been found to have plain storage.
        self.measures = array("q")  # They are kept by index, so that they outlast a change of the rows.
        self.is_resized = False  # `bind` sets this, and whoever uses the shapes clears it.
        self.written: list[Tensor] = _NOTHING

    def set_rows(self, indices: Iterable[int], scalar_rows: Iterable[int]) -> None:
        """`indices` are the rows' places in the sources, in ascending order."""
        self.indices = array("q", indices)
        rows, columns = len(self.indices), len(self.signature.columns)
        self.words = _zeros(rows * (FIRST_ADDRESS + columns))
        self.set_scalar_rows(scalar_rows)
        self.written_spans = _zeros(2 * rows * self._written_count)
        self.read_spans = _zeros(2 * rows * (columns - self._written_count))
        if rows:
            self.measures += array("q", [0, 1, 1, 1]) * (
                self.indices[-1] + 1 - len(self.measures) // _MEASURE
            )
        if self._description:
            buffers = map(_address, (self.indices, self.written_spans, self.read_spans))
            places = _address(self.words, NUMEL * rows), _address(self.words, FIRST_ADDRESS * rows), *buffers
            measures = _address(self.measures) if self._measures_rows else 0
            self._header = array("q", [*self._description[0], rows, *places, measures])
            self._header_address = _address(self._header)

    def _fill(self, column: int, values: Iterable[int]) -> None:
        rows = len(self.indices)
        memoryview(self.words)[column * rows : (column + 1) * rows] = array("q", values)

    def set_scalar_rows(self, scalar_rows: Iterable[int]) -> None:
        self._fill(SCALAR_ROW, scalar_rows)

    def set_sizes(self, shapes: Sequence[Shape]) -> None:
        self._fill(NUMEL, map(Shape.size, shapes))

    def shapes(self, with_axes: bool) -> list[Shape]:
        """As each row was last seen. One that has never been present is empty."""
        fields = [self.measures[field::_MEASURE] for field in range(_MEASURE)]
        if not with_axes:
            return list(map(_flat_shape, map(fields[0].__getitem__, self.indices)))
        return list(map(_matrix_shape, *(map(field.__getitem__, self.indices) for field in fields)))

    def spans(self) -> list[memory.Span]:
        """Of the rows that are present, each owned by its index."""
        found = []
        for edges, is_written in ((self.written_spans, True), (self.read_spans, False)):
            owners = (index for index in self.indices for _ in range(len(edges) // len(self.indices) // 2))
            found += [memory.Span(*span, is_written) for span in zip(edges[::2], edges[1::2], owners)]
        return [span for span in found if span.start < span.end]

    def _operands(self, sources: Sources, index: int) -> list[Any]:
        items = ((sources[column.source][index], column.key) for column in self.signature.columns)
        return [
            item if key is None else item.get(key) if isinstance(item, dict) else None for item, key in items
        ]

    def bind(self, sources: Sources) -> dict[int, str]:
        """Returns the reason for each row that the kernel cannot take. Those count as absent."""
        written: list[Tensor] = []
        rejected: list[int] = []
        self.written, self._sources = written, sources
        if self._bind_natively is None:
            return self._bind_in_python(sources)
        is_inferring = torch.is_inference_mode_enabled()
        if self._bind_natively(self._header_address, sources, self._types, is_inferring, written, rejected):
            self.is_resized = True
        return self._explain(sources, rejected) if rejected else {}

    def release(self) -> None:
        """Lets go of the tensors, which it holds from `bind` on so that their addresses stay good."""
        self.written = self._sources = _NOTHING

    def _explain(self, sources: Sources, rejected: list[int]) -> dict[int, str]:
        reasons, known = {}, len(self._types)
        for index in rejected:
            row = self._operands(sources, index)
            reasons[index] = obstacle(self.signature, row) or _UNKNOWN
            if reasons[index] is _UNKNOWN:
                self._types += set(map(type, row)).difference(self._types)
        return reasons if len(self._types) == known else self.bind(sources)

    def _bind_in_python(self, sources: Sources) -> dict[int, str]:
        signature, rows, reasons = self.signature, len(self.indices), {}
        edges: dict[bool, list[int]] = {True: [], False: []}
        for row, index in enumerate(self.indices):
            operands = self._operands(sources, index)
            if operands[0] is not None and (reason := obstacle(signature, operands)):
                reasons[index] = reason
            is_present = operands[0] is not None and index not in reasons
            for at, (column, tensor) in enumerate(zip(signature.columns, operands), FIRST_ADDRESS):
                edges[column.is_written] += memory.edges_of(tensor) if is_present else (0, 0)
                self.words[at * rows + row] = edges[column.is_written][-2]
                if is_present and column.is_written:
                    self.written.append(tensor)
            if self._measures_rows:
                size = self._measure(index, operands[signature.lead]) if is_present else ABSENT
                self.words[NUMEL * rows + row] = size
        self.written_spans[:], self.read_spans[:] = array("q", edges[True]), array("q", edges[False])
        return reasons

    def _measure(self, index: int, lead: Tensor) -> int:
        measure = array("q", [lead.numel() * (1 + lead.is_complex()), 1, 1, 1])
        if self.signature.order >= Order.MATRICES:
            measure[1:] = array("q", [*lead.shape[-2:], 1 if lead.is_contiguous() else lead.shape[1]])
        place = slice(_MEASURE * index, _MEASURE * (index + 1))
        self.is_resized |= self.measures[place] != measure
        self.measures[place] = measure
        return measure[0]


_flat_shape = lru_cache(maxsize=1024)(Shape)


@lru_cache(maxsize=1024)
def _matrix_shape(numel: int, height: int, width: int, channels: int) -> Shape:
    return Shape(numel // (height * width), height, width, channels=channels)
