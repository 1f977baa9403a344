"""Plans and runs a step's tensor work. A phase ends where the step needs a result of all parameters."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ..fusion.planning import Plan
from ..fusion.running import Batch, Runner
from ..fusion.tape import Cell, Op
from .program import Entry, Gather, Scatter
from .values import Scope

_LARGE = 1 << 14
# Each kind has a record for each member, with its position first.
Members = Sequence[Sequence[tuple[Any, ...]]]


@dataclass(eq=False)
class _Phase:
    """It gathers, runs the ops of the step as a whole, scatters, and then runs the ops of the kinds."""

    gathers: list[Gather] = field(default_factory=list)
    scatters: list[Scatter] = field(default_factory=list)
    ops: dict[Scope, list[Op]] = field(default_factory=lambda: defaultdict(list))
    read_by_kinds: set[Cell] = field(default_factory=set)


def _split(entries: Sequence[Entry]) -> list[_Phase]:
    phases = [_Phase()]
    for scope, op in entries:
        if isinstance(op, Gather):
            kinds = {kind for stretch in op.stretches for kind, _ in stretch}
            busy = [own.number for own in phases[-1].ops]
            busy += [kind for scatter in phases[-1].scatters for kind, _ in scatter.targets]
            if not kinds.isdisjoint(busy):
                phases.append(_Phase())
            phases[-1].gathers.append(op)
            continue
        if isinstance(op, Scatter):
            phases[-1].scatters.append(op)
            phases[-1].read_by_kinds |= {op.source, op.source.base}
            continue
        if scope.group:
            shared = (cell for cell in op.operands if cell.tape is not scope.tape)
            phases[-1].read_by_kinds.update(own for cell in shared for own in (cell, cell.base))
        elif any(cell.base in phases[-1].read_by_kinds for cell in op.written):
            phases.append(_Phase())
        phases[-1].ops[scope].append(op)
    return phases


def _gathered(gather: Gather, shared: Batch, batches: Sequence[Any], members: Members) -> Tensor:
    tensors: list[Tensor] = []
    for stretch in gather.stretches:
        terms: list[tuple[int, Tensor]] = []
        for kind, cell in stretch:
            if kind < 0:
                terms.append((0, shared.columns[cell.index][0]))
            elif batches[kind]:
                terms += zip(map(itemgetter(0), members[kind]), batches[kind].columns[cell.index])
        tensors += map(itemgetter(1), sorted(terms, key=itemgetter(0)))
    if gather.is_alone:
        return tensors[0]
    layout = gather.result.layout
    with torch.no_grad():
        stacked = torch.stack(tensors).to(layout.dtype)
        if (
            len(layout.shape) == 1 and len(stacked) != layout.size
        ):  # This is an estimate from one member of each kind.
            return stacked.repeat(layout.size)[: layout.size]
        return stacked if layout.shape else stacked.sum()


def _scatter(scatter: Scatter, shared: Batch, batches: Sequence[Any], members: Members) -> None:
    (source,) = shared.columns[scatter.source.index]
    positions = sorted(record[0] for kind, _ in scatter.targets for record in members[kind])
    slices = dict(zip(positions, [source] if scatter.is_alone else source.unbind()))
    for kind, cell in scatter.targets:
        if batches[kind]:
            batches[kind].columns[cell.index] = [slices[record[0]] for record in members[kind]]


def _is_worth_fusing(scope: Scope, ops: list[Op]) -> bool:
    """For the step as a whole, torch does maths on single numbers sooner than a launch would."""
    return scope.group is not None or any(cell.layout.size > _LARGE for op in ops for cell in op.results)


class Phases:
    def __init__(
        self, entries: Sequence[Entry], kept: Collection[Cell], backend: str | None, fuses: bool
    ) -> None:
        """`kept` are the cells that something reads afterwards."""
        self._phases: list[tuple[list[Gather], list[Scatter], Plan | None, list[tuple[int, Plan]]]] = []
        needed = set(kept)
        for phase in reversed(_split(entries)):
            needed |= phase.read_by_kinds
            plans = {
                scope.number: Plan(scope.tape, ops, needed, backend, fuses and _is_worth_fusing(scope, ops))
                for scope, ops in phase.ops.items()
            }
            self._phases.insert(
                0, (phase.gathers, phase.scatters, plans.pop(-1, None), sorted(plans.items()))
            )
            needed.update(cell for ops in phase.ops.values() for op in ops for cell in op.operands)
            needed.update(cell for gather in phase.gathers for cell in gather.operands)

    def plans_of(self, kind: int) -> list[Plan]:
        return [plan for *_, plans in self._phases for number, plan in plans if number == kind]

    def run(self, shared: Batch, batches: Sequence[Any], members: Members, runner: Runner) -> None:
        """A kind without members has None for its batch."""
        for gathers, scatters, shared_plan, plans in self._phases:
            for gather in gathers:
                shared.columns[gather.result.index] = [_gathered(gather, shared, batches, members)]
            if shared_plan:
                runner.run([(shared_plan, shared)])
            for scatter in scatters:
                _scatter(scatter, shared, batches, members)
            if plans:
                runner.run([(plan, batches[kind]) for kind, plan in plans if batches[kind]])
