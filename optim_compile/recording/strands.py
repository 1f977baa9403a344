"""Cuts a step into strands, the ops of one parameter each, and finds those that a kernel can run."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from optim_compile.lowerings.ir.program import Domain
from optim_compile.runtime.memory import element_order

from .dataflow import Cell, Dataflow, Op
from .elementwise import name_of

_FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


@dataclass(eq=False)
class Strand:
    """Ops that share written tensors. No op outside it touches those, so it may run last."""

    ops: list[Op]
    obstacle: str | None = None
    # 0-d tensors that other, eager ops leave for it.
    borrowed: list[Cell] = field(default_factory=list)
    results: list[Cell] = field(default_factory=list)  # 0-d tensors that it leaves for others

    @cached_property
    def cells(self) -> list[Cell]:
        return list(dict.fromkeys(cell for op in self.ops for cell in (*op.reads, *op.writes)))

    @cached_property
    def has_elements(self) -> bool:
        return not all(cell.is_scalar for cell in self.cells)

    @cached_property
    def operands(self) -> list[Cell]:
        """The cells that exist in memory; the others stay in registers."""
        lasting = (cell for cell in self.cells if cell.placeholder or cell.is_output or cell in self.results)
        return [cell for cell in lasting if cell not in self.borrowed]

    @property
    def touches_memory(self) -> bool:
        """False for scalar maths, even if that stacks its scalars."""
        return any(not cell.is_scalar for cell in self.operands)

    @property
    def has_effect(self) -> bool:
        return any(cell.is_written for cell in self.operands)

    def is_counter(self, cell: Cell) -> bool:
        return cell.is_scalar and self.has_elements

    @cached_property
    def largest(self) -> Tensor:
        return max((cell.example for cell in self.cells), key=lambda tensor: (tensor.dim(), tensor.numel()))

    @cached_property
    def _domains(self) -> dict[tuple[int, ...], Domain]:
        """Where two domains have one shape, they hold the same numbers, and the wider serves for both."""
        shape = tuple(self.largest.shape)
        if len(shape) < 2 or not self.largest.numel():
            return {shape: Domain.ELEMENT}
        *stack, height, width = shape
        lengths = {(1, 1): Domain.MATRIX, (height, 1): Domain.ROW, (1, width): Domain.COLUMN}
        return {(*stack, *last): domain for last, domain in lengths.items()} | {shape: Domain.ELEMENT}

    def domain_of(self, cell: Cell) -> Domain | None:
        return Domain.TENSOR if self.is_counter(cell) else self._domains.get(tuple(cell.example.shape))


def _is_broadcast(op: Op, cell: Cell) -> bool:
    return op.call is not None and cell.is_scalar and not op.writes[0].is_scalar


def _connect(ops: list[Op]) -> list[Strand]:
    leaders: dict[Op | Cell, Op | Cell] = {}

    def leader(item: Op | Cell) -> Op | Cell:
        while (above := leaders.get(item, item)) is not item:
            leaders[item], item = leaders.get(above, above), above
        return item

    readers: dict[Cell, list[Op]] = defaultdict(list)
    for op in ops:
        for cell in (*op.reads, *op.writes):
            if cell.is_written and _is_broadcast(op, cell):
                readers[cell].append(op)
            elif cell.is_written:
                leaders[leader(op)] = leader(cell)

    # Scalar maths that serves one parameter alone, such as its step counter's, joins that parameter.
    served: dict[Op | Cell, set[Op | Cell]] = defaultdict(set)
    for cell, reading in readers.items():
        served[leader(cell)].update(map(leader, reading))
    apart = {leader(op) for op in ops if op.call is None or any(map(_stays_apart, (*op.reads, *op.writes)))}
    for scalars, users in served.items():
        if len(users) == 1 and scalars not in apart:
            leaders[scalars] = users.pop()

    grouped = defaultdict(list)
    for op in ops:
        grouped[leader(op)].append(op)
    return [Strand(members) for members in grouped.values()]


def _stays_apart(cell: Cell) -> bool:
    return not cell.is_scalar or cell.example.dtype not in (*_FLOATS, torch.bool)


def _is_static(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and all(type(n) is int for n in (*tensor.shape, *tensor.stride()))


def obstacle_of(strand: Strand, unaddressable: set[Cell]) -> str | None:
    for op in strand.ops:
        if op.call is None:
            return f"`{name_of(op.node).removesuffix(' (unknown)_').removesuffix('_')}` is not elementwise"
    own = [cell for cell in strand.cells if cell not in strand.borrowed]
    if not all(_is_static(cell.example) for cell in own) or unaddressable.intersection(strand.cells):
        return "a tensor is sparse, changes shape or has no plain storage"
    if any(cell.example.grad_fn is not None for cell in strand.cells):
        return "autograd records the step"
    if any(c.example.dtype not in _FLOATS + (torch.bool,) * (c not in strand.operands) for c in own) or any(
        cell.example.is_complex() for cell in strand.borrowed
    ):
        return "a tensor is complex or holds integers"
    stored = [cell.example for cell in strand.operands if not strand.is_counter(cell)]
    domains = set(map(strand.domain_of, own))
    if None in domains or Domain.MATRIX in map(strand.domain_of, strand.operands):
        return "tensors of different shapes are broadcast"
    uses_axes = domains - {Domain.TENSOR, Domain.ELEMENT} or any(
        op.reduces and not op.writes[0].is_scalar for op in strand.ops
    )
    if uses_axes and not (strand.largest.numel() and all(map(Tensor.is_contiguous, stored))):
        return "rows and columns are reduced only in contiguous matrices that are not empty"
    if len({cell.example.device for cell in own}) > 1:
        return "its tensors are on different devices"
    if len(orders := set(map(element_order, stored))) > 1 or None in orders:
        return "its tensors do not share one dense layout"
    return None if stored or not strand.has_effect else "only a counter outlives it"


def find_strands(flow: Dataflow, unaddressable: set[Cell]) -> list[Strand]:
    """Each with its obstacle, if it has to run eagerly."""
    strands = _connect(flow.ops)
    position = {op: index for index, op in enumerate(flow.ops)}
    last_write = {cell: op for op in flow.ops for cell in op.writes}
    home = {op: strand for strand in strands for op in strand.ops}
    lenders = set()
    for strand in strands:
        stale = False
        for op in strand.ops:
            for cell in op.reads:
                writer = last_write.get(cell)
                if cell.is_scalar and strand.has_elements and (writer is None or home[writer] is not strand):
                    strand.borrowed.append(cell)
                    if writer is not None:
                        lenders.add(home[writer])
                        stale = stale or position[writer] > position[op]
        strand.obstacle = obstacle_of(strand, unaddressable)
        if stale and not strand.obstacle:
            strand.obstacle = "a scalar tensor changes after it is used"
    for lender in lenders:
        lender.obstacle = lender.obstacle or "its result serves other tensors"
    return strands


def spread_obstacles(strands: list[Strand]) -> None:
    """A foreach call runs whole, so one eager strand takes along those that share a call with it."""
    pending, by_node = [strand for strand in strands if strand.obstacle], defaultdict(list)
    for strand in strands:
        for op in strand.ops:
            by_node[op.node].append(strand)
    while pending:
        eager = pending.pop()
        for other in (other for op in eager.ops for other in by_node.pop(op.node, ()) if not other.obstacle):
            other.obstacle = eager.obstacle
            pending.append(other)
