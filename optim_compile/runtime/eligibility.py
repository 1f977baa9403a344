"""Decides whether a kernel can take one row of tensors, and says why not."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from optim_compile.adapters import core
from optim_compile.lowerings.ir import packing
from optim_compile.rules.rule import REAL_DTYPES

from . import memory

ANY_DIMS = range(1 << 16)

LAZY_VIEW = "it, its gradient or its state is a conjugate or negative view"
OVERLAP = "it shares memory with another tensor of the step"
_NO_LAYOUT = "it, its gradient and its state do not share one dense layout"
_NO_MATRICES = "rows and columns are reduced only in real, contiguous matrices that are not empty"
_MISMATCH = "its operands are complex, or differ in shape or device"


class Extent(IntEnum):
    """What a tensor of a row has one number for."""

    ELEMENTS = 0
    COUNTER = 1
    ROWS = 2
    COLUMNS = 3
    ANY_SHAPE = 4  # The caller answers for its shape.
    BLOCKS = 5  # These are the blocks of 8-bit codes, in a contiguous vector.


class Order(IntEnum):
    """How the elements must lie in memory."""

    DENSE = 0  # They have no gaps, in any order of the dimensions.
    CONTIGUOUS = 1
    MATRICES = 2
    CHANNELS_LAST = 3


class Column(NamedTuple):
    """One operand of a kernel. For the row at `index` it is `sources[source][index]`, or `key` of that."""

    extent: Extent
    dtype: torch.dtype  # It is real. A complex tensor is twice as many real elements.
    is_written: bool
    source: int
    key: str | None = None
    is_packed: bool = False  # Only then may it hold integers.


class Signature(NamedTuple):
    """What all rows of a launch have in common. Their shapes may differ, and may change at any step."""

    columns: tuple[Column, ...]
    device: torch.device
    order: Order = Order.DENSE
    dims: range = ANY_DIMS
    takes_real: bool = True
    takes_complex: bool = False

    @property
    def lead(self) -> int:
        """The column with whose shape the others are compared."""
        return next((at for at, column in enumerate(self.columns) if column.extent is Extent.ELEMENTS), 0)


def storage_obstacle(tensor: object) -> str | None:
    if not isinstance(tensor, Tensor):
        return "an operand is missing"
    if tensor.layout is not torch.strided:
        return "its gradient or state is sparse"
    if not core.has_plain_storage(tensor):
        return f"a {type(tensor).__name__} has no plain storage"
    return LAZY_VIEW if tensor.is_conj() or tensor.is_neg() else None


def _lead_obstacle(signature: Signature, lead: Tensor) -> str | None:
    is_taken = signature.takes_complex if lead.is_complex() else signature.takes_real
    if not is_taken or lead.dim() not in signature.dims:
        return _MISMATCH
    if signature.order >= Order.MATRICES:
        has_order = (
            memory.is_channels_last if signature.order is Order.CHANNELS_LAST else Tensor.is_contiguous
        )
        is_matrix = lead.dim() >= 2 and lead.numel() and not lead.is_complex()
        return None if is_matrix and has_order(lead) else _NO_MATRICES
    order = memory.element_order(lead)
    return _NO_LAYOUT if order is None or (order and signature.order is Order.CONTIGUOUS) else None


def _shape_obstacle(extent: Extent, tensor: Tensor, lead: Tensor) -> str | None:
    if extent is Extent.COUNTER:
        return None if tensor.numel() == 1 else _MISMATCH
    if extent is Extent.ELEMENTS:
        if tensor.shape != lead.shape:
            return _MISMATCH
        return None if memory.element_order(tensor) == memory.element_order(lead) else _NO_LAYOUT
    if extent is Extent.ANY_SHAPE:
        return None
    if extent is Extent.BLOCKS:
        is_vector = tensor.shape == (packing.block_count(lead.numel()),) and tensor.is_contiguous()
        return None if is_vector else _MISMATCH
    reduced = lead.dim() - (1 if extent is Extent.ROWS else 2)
    if lead.dim() < 2 or tensor.shape != (*lead.shape[:reduced], 1, *lead.shape[reduced + 1 :]):
        return _MISMATCH
    return None if tensor.is_contiguous() else _NO_LAYOUT


def obstacle(signature: Signature, row: Sequence[Tensor]) -> str | None:
    """None if nothing is in the way. Overlap takes all rows to judge, so it is not looked for here."""
    for tensor in row:
        if reason := storage_obstacle(tensor):
            return reason
    lead = row[signature.lead]
    has_lead = signature.columns[signature.lead].extent is Extent.ELEMENTS
    for column, tensor in zip(signature.columns, row):
        if not (column.extent is Extent.ANY_SHAPE or column.is_packed or column.dtype in REAL_DTYPES):
            holder = "a counter in its state" if column.extent is Extent.COUNTER else "it"
            return f"{holder} has a dtype that kernels do not take"
        is_complex = has_lead and lead.is_complex() and column.extent is not Extent.COUNTER
        if (tensor.dtype.to_real(), tensor.is_complex()) != (column.dtype, is_complex):
            return _MISMATCH
        if tensor.device != signature.device:
            return _MISMATCH
        if reason := _shape_obstacle(column.extent, tensor, lead):
            return reason
        if not memory.fits_storage(tensor):
            return "the storage of an operand was freed"
        if column.is_written and tensor.is_inference() and not torch.is_inference_mode_enabled():
            return "an operand is an inference tensor"
    return _lead_obstacle(signature, lead) if has_lead else None
