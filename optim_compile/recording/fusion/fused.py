"""A run of ops that one kernel can take: which ops fit together, and which of their tensors are in memory."""

from collections.abc import Container
from functools import lru_cache

import torch

from optim_compile.lowerings.ir.program import Domain
from optim_compile.rules.rule import REAL_DTYPES

from .layout import Layout
from .tape import Cell, Op, Tape

_LONGEST = 160  # A longer kernel would take too long to build.


@lru_cache(maxsize=4096)
def _domain_in(frame: Layout, layout: Layout) -> Domain | None:
    """Where two domains have one shape, they hold the same numbers, and the wider serves for both."""
    if layout.size == 1 and (len(layout.shape) < 2 or frame.size == 1):
        return Domain.ELEMENT if frame.size == 1 else Domain.TENSOR
    if layout.device != frame.device:
        return None
    if layout.is_like(frame):
        return Domain.ELEMENT
    if len(frame.shape) < 2 or frame.order != () or layout.order != () or not frame.size:
        return None
    *stack, height, width = frame.shape
    lengths: dict[tuple[int, ...], Domain]
    lengths = {(1, 1): Domain.MATRIX, (height, 1): Domain.ROW, (1, width): Domain.COLUMN}
    return lengths.get(layout.shape[-2:]) if list(layout.shape[:-2]) == stack else None


def is_shared(cell: Cell, tape: Tape) -> bool:
    return cell.tape is not tape


def _own_cells(op: Op, tape: Tape) -> list[Cell]:
    return [cell for cell in (op.results[0], *op.read_by_kernel) if not is_shared(cell, tape)]


def frame_of(op: Op, tape: Tape) -> Layout:
    """The layout over whose elements the op loops."""
    return max(
        (cell.layout for cell in _own_cells(op, tape)), key=lambda x: (x.size != 1, len(x.shape), x.size)
    )


def obstacle_of(op: Op, tape: Tape) -> str | None:
    """Why no kernel can take the op, whatever surrounds it."""
    if op.effect.call is None:
        if any(cell.layout.dtype not in (*REAL_DTYPES, torch.bool) for cell in op.results):
            return "a tensor is complex or holds integers"
        return f"`{op.effect.name}` is not elementwise"
    frame = frame_of(op, tape)
    for cell in (op.results[0], *op.read_by_kernel):
        layout = cell.layout
        if layout.dtype.is_complex or (layout.shape and layout.dtype not in (*REAL_DTYPES, torch.bool)):
            return "a tensor is complex or holds integers"
        if is_shared(cell, tape):
            if layout.size != 1:
                return "a tensor is shared by all parameters"
        elif layout.shape and layout.device != frame.device:
            return "its tensors are on different devices"
        elif _domain_in(frame, layout) is None:
            if layout.shape == frame.shape:
                return "its tensors do not share one dense layout"
            return "tensors of different shapes are broadcast"
    if op.effect.is_quicker_in_torch:
        return f"`{op.effect.name}` is quicker in torch than in a C++ kernel"
    if op.effect.reduces and op.operands[0].tape is not tape:
        return "a tensor is shared by all parameters"
    if op.effect.reduces and (frame.size < 2 or (op.results[0].layout.shape and frame.order != ())):
        return "a kernel reduces only dense tensors of several elements, and rows only in contiguous ones"
    return None


class Fused:
    def __init__(self, tape: Tape) -> None:
        self.tape, self.ops = tape, list[Op]()
        self.frame: Layout | None = None

    def _frame_with(self, op: Op) -> Layout:
        return self.frame if self.frame and self.frame.size != 1 else frame_of(op, self.tape)

    def takes(self, op: Op) -> bool:
        frame, own = self._frame_with(op), frame_of(op, self.tape)
        if len(self.ops) >= _LONGEST or (
            op.effect.reduces and op.results[0].is_scalar and not own.is_like(frame)
        ):
            return False
        if self.frame and own.size == self.frame.size == 1 and own.device != self.frame.device:
            return False
        return all(_domain_in(frame, cell.layout) is not None for cell in _own_cells(op, self.tape))

    def add(self, op: Op) -> None:
        self.frame = self._frame_with(op)
        self.ops.append(op)

    def domain_of(self, cell: Cell) -> Domain:
        assert self.frame is not None
        domain = None if is_shared(cell, self.tape) else _domain_in(self.frame, cell.layout)
        return Domain.TENSOR if domain is None else domain

    def _can_address(self, cell: Cell) -> bool:
        assert self.frame is not None
        is_plain = cell.layout.dtype in REAL_DTYPES and cell.layout.device == self.frame.device
        return is_plain and not is_shared(cell, self.tape) and self.domain_of(cell) is not Domain.MATRIX

    def find_operands(self, needed_elsewhere: Container[Cell]) -> list[Op]:
        """Sorts its cells. Returns the ops that would need one in memory which a kernel cannot address."""
        self.made = {cell for op in self.ops for cell in op.made}
        self.changed = {op.results[0] for op in self.ops}
        cells = dict.fromkeys(cell for op in self.ops for cell in (*op.read_by_kernel, op.results[0]))
        lasting = [cell for cell in cells if cell not in self.made or cell in needed_elsewhere]
        self.operands = [cell for cell in lasting if self._can_address(cell)]
        others = [cell for cell in lasting if cell not in self.operands]
        # One value that it only reads can come in as a number.
        self.borrowed = [
            cell
            for cell in others
            if cell not in self.changed and (cell.is_scalar or is_shared(cell, self.tape))
        ]
        if misfits := set(others).difference(self.borrowed):
            stores = [op for op in self.ops if op.results[0] in misfits]
            return stores or [op for op in self.ops if misfits.intersection(op.read_by_kernel)]
        has_elements = Domain.ELEMENT in map(self.domain_of, self.operands)
        return self.ops if self.has_effect and not has_elements else []

    @property
    def has_effect(self) -> bool:
        return not self.changed.isdisjoint(self.operands)

    @property
    def uses_axes(self) -> bool:
        """Whether it tells rows from columns."""
        domains = {self.domain_of(cell) for op in self.ops for cell in _own_cells(op, self.tape)}
        reduces_axis = any(op.effect.reduces and not op.results[0].is_scalar for op in self.ops)
        return reduces_axis or bool(domains - {Domain.TENSOR, Domain.ELEMENT})
