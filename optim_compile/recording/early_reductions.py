"""Finds reductions of tensors that a step only reads, such as the norms behind a global clip.

Nothing in the step can change what they see, so one launch takes them all before anything else runs.
"""

from collections import Counter, defaultdict

from torch.fx import Node

from .dataflow import Cell, Dataflow, Op
from .strands import Strand, obstacle_of


def _feeding(reduction: Op, touching: dict[Cell, list[Op]]) -> set[Op] | None:
    """The reduction and the ops that exist only to compute its argument."""
    ops, pending = {reduction}, list(reduction.reads)
    while pending:
        cell = pending.pop()
        if not cell.is_written:
            continue
        if cell.placeholder or cell.is_output or cell.is_scalar:
            return None
        for op in set(touching[cell]) - ops:
            ops.add(op)
            pending += *op.reads, *op.writes
    # A node among the arguments is a number that may not be known so early.
    arguments = (value for op in ops if op.call for value in (*op.call.args, *op.call.kwargs.values()))
    return None if any(isinstance(value, Node) for value in arguments) else ops


def find_early_reductions(flow: Dataflow, unaddressable: set[Cell]) -> list[Strand]:
    touching, position = defaultdict(list), {op: index for index, op in enumerate(flow.ops)}
    for op in flow.ops:
        for cell in (*op.reads, *op.writes):
            touching[cell].append(op)
    early = []
    for op in flow.ops:
        if not op.reduces or not (result := op.writes[0]).is_scalar:
            continue
        ops = _feeding(op, touching)
        if ops is None or any(result in other.writes for other in touching[result] if other is not op):
            continue
        member = Strand(sorted(ops, key=position.__getitem__), results=[result])
        if not obstacle_of(member, unaddressable):
            early.append(member)
    # A foreach call runs whole.
    outside = Counter(op.node for op in flow.ops) - Counter(op.node for s in early for op in s.ops)
    for member in early:
        if any(op.node in outside for op in member.ops):
            member.obstacle = "it shares a foreach call with other work"
    return early


def take_out(flow: Dataflow, early: list[Strand]) -> None:
    """To the rest of the step, their results are then as good as inputs."""
    taken = {op for member in early for op in member.ops}
    flow.ops = [op for op in flow.ops if op not in taken]
    for member in early:
        for result in member.results:
            result.is_written, result.is_output = False, True
