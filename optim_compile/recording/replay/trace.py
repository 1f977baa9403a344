"""A finished trace. It checks that a step takes the traced path, and only then changes anything."""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optim_compile.runtime.checks import OverlapCheck, checks

from ..account import Account
from ..fusion.planning import Plan
from ..fusion.running import Batch, Runner
from ..fusion.tape import Cell
from .program import Gather, Program
from .source import KindSource, Source
from .values import Group, Scope

SHARED_MEMORY = "its tensors share memory"
SHARED_OBJECT = "it changes an object that several parameters share"


class Checked(NamedTuple):
    """What the generated function returns."""

    groups: tuple[tuple[list[Tensor], Any], ...]  # Each has its parameters, and their state.
    sorters: tuple[Any, ...]
    check_counts: Any
    commit: Any
    tensors: tuple[Tensor, ...]
    numbers: tuple[Any, ...]
    written: tuple[object, ...]
    read: tuple[object, ...]
    insertions: tuple[tuple[dict[Any, Any], ...], ...]


class Sorting(NamedTuple):
    checked: Checked
    members: list[list[tuple[Any, ...]]]  # Each kind has a record for each of its members.
    numbers: list[list[tuple[Any, ...]]]
    # For each group, this tells of the parameters that no kind takes why not.
    strays: list[dict[int, list[Hashable]]]

    @property
    def is_complete(self) -> bool:
        if any(self.strays):
            return False
        firsts = [own[0][0] if own else math.inf for own in self.members]
        try:
            return bool(self.checked.check_counts(list(map(len, self.members)), firsts))
        except Exception:  # The step would raise, so it takes another path.
            return False


@dataclass
class _Inputs:
    """What a scope's tape starts from. It keeps no object of the traced step alive."""

    cell_count: int
    cells: list[int]
    written: list[int]  # These are places among the inputs.
    read: list[int]

    @classmethod
    def of(cls, scope: Scope, program: Program) -> "_Inputs":
        ops = [op for phase in program.phases for own in phase.ops.values() for op in own]
        written = {cell.base for op in ops for cell in op.written}
        read = {cell.base for op in ops for cell in op.operands}
        read |= {cell.base for phase in program.phases for x in phase.gathers for cell in x.cells}
        cells = [tensor.cell for tensor in scope.inputs]
        is_read = [cell in read or tensor.is_read for cell, tensor in zip(cells, scope.inputs)]
        return cls(
            len(scope.tape.cells),
            [cell.index for cell in cells],
            [at for at, cell in enumerate(cells) if cell in written],
            [at for at, cell in enumerate(cells) if is_read[at] and cell not in written],
        )

    def columns(self, tensors: Any, written: list[Tensor], read: list[Tensor]) -> list[Any]:
        columns: list[Any] = [None] * self.cell_count
        for index, column in zip(self.cells, tensors):
            columns[index] = column
        for at in self.written:
            written += tensors[at]
        for at in self.read:
            read += tensors[at]
        return columns


class _Kind(NamedTuple):
    inputs: _Inputs
    written: list[int]  # These are fields of a member's record.
    read: list[int]
    insertion_order: list[int]


class PlannedPhase(NamedTuple):
    gathers: list[tuple[list[list[tuple[int, Cell]]], Cell]]  # The step as a whole is kind -1.
    shared: Plan | None
    plans: list[tuple[int, Plan]]


class Trace:
    def __init__(self, source: Source, groups: list[Group], program: Program) -> None:
        self._function, whole = source.function, source.commit.scope
        self._groups = [[kind.number for kind in group.kinds] for group in groups]
        self._shared = _Inputs.of(whole, program)
        self._kinds = [self._kind(own, program) for own in source.kinds]
        # Each parameter is first offered to the kind that took it last.
        self._hints: list[list[int]] = [[own.commit.scope.position] for own in source.kinds]
        self._sizes = [-1] * len(groups)
        self._overlap, self._look_up, self._spans_of = OverlapCheck(), checks().look_up, checks().spans_of
        self._changes_objects = bool(whole.writes) or any(kind.written for kind in self._kinds)
        self.phases: list[PlannedPhase] = []
        self.account, self.is_reused = Account(), False

    @staticmethod
    def _kind(source: KindSource, program: Program) -> _Kind:
        scope = source.commit.scope
        order = [loop for loop, _ in scope.insertions]
        return _Kind(_Inputs.of(scope, program), source.written, source.read, order)

    def plan(self, source: Source, program: Program, backend: str | None) -> None:
        """Builds the kernels, which is worth doing only for a trace that fits all parameters."""
        commits = (source.commit, *(kind.commit for kind in source.kinds))
        kept = {cell for commit in commits for cell in commit.cells}
        for commit in commits:
            scope = commit.scope
            scope.tape.model = None if scope.is_pinned or not scope.group else scope.inputs[0].cell
        for phase in reversed(program.phases):
            kept |= phase.read_by_kinds
            plans = {
                x.number: Plan(x.tape, ops, kept, backend, bool(x.group)) for x, ops in phase.ops.items()
            }
            gathers = [(_numbered(gather), gather.result) for gather in phase.gathers]
            self.phases.insert(0, PlannedPhase(gathers, plans.pop(-1, None), sorted(plans.items())))
            kept = kept | {cell for ops in phase.ops.values() for op in ops for cell in op.operands}
            kept |= {cell for gather in phase.gathers for cell in gather.cells}

    def sort(self, optimizer: object, args: object, kwargs: object) -> Sorting | None:
        """Sorts the parameters into kinds. Returns None if the step as a whole takes another path."""
        try:
            found = self._function(optimizer, args, kwargs)
            if found is None:
                return None
            looked_up = [self._look_up(*group) for group in found[0]]
        except Exception:  # The step would raise too, or finds other objects than the trace did.
            return None
        checked, hints = Checked(*found), self._hints
        members, numbers, strays = list[Any](), list[Any](), []
        for at, (kinds, (params, _), (grads, states)) in enumerate(
            zip(self._groups, checked.groups, looked_up)
        ):
            failed: dict[int, list[Hashable]] = defaultdict(list)
            for kind in kinds:
                members.append([])
                numbers.append([])
                if len(params) == self._sizes[at] or (hints[kind] and hints[kind][-1] < len(params)):
                    checked.sorters[kind](
                        hints[kind], params, grads, states, members[kind], numbers[kind], failed
                    )
            if failed or len(params) != self._sizes[at]:
                taken = {record[0] for kind in kinds for record in members[kind]}
                rest, failed = [x for x in range(len(params)) if x not in taken], defaultdict(list)
                for kind in kinds:
                    known = len(members[kind])
                    checked.sorters[kind](rest, params, grads, states, members[kind], numbers[kind], failed)
                    for record in members[kind][known:]:
                        failed.pop(record[0], None)
                    members[kind].sort(key=itemgetter(0))
                    hints[kind], rest = [record[0] for record in members[kind]], list(failed)
                self._sizes[at] = -1 if failed else len(params)
            strays.append(failed)
        return Sorting(checked, members, numbers, strays)

    def prepare(self, sorting: Sorting) -> tuple[Batch, list[Any]] | str:
        """Returns the batches, or else why members that are alike are not independent in this step."""
        checked, written, read = sorting.checked, list[Tensor](), list[Tensor]()
        columns = self._shared.columns([[tensor] for tensor in checked.tensors], written, read)
        shared, batches = Batch(columns, [checked.numbers], [0]), list[Any]()
        changed, others = list(checked.written), list(checked.read)
        for kind, members, numbers in zip(self._kinds, sorting.members, sorting.numbers):
            if not members:
                batches.append(None)
                continue
            fields = list(zip(*members))
            batches.append(Batch(kind.inputs.columns(fields[2:], written, read), numbers, fields[1], shared))
            if self._changes_objects:
                for at in kind.written:
                    changed += fields[at]
                for at in kind.read:
                    others += fields[at]
        if changed:
            ids = set(map(id, changed))
            if len(ids) < len(changed) or not ids.isdisjoint(map(id, others)):
                return SHARED_OBJECT
        if self._overlap.finds_overlap([self._spans_of(written)], [self._spans_of(read)]):
            return SHARED_MEMORY
        return shared, batches

    def run(self, sorting: Sorting, shared: Batch, batches: list[Any], runner: Runner) -> Any:
        for gathers, shared_plan, plans in self.phases:
            for stretches, result in gathers:
                shared.columns[result.index] = [_gathered(stretches, result, sorting, [*batches, shared])]
            if shared_plan:
                runner.run([(shared_plan, shared)])
            runner.run([(plan, batches[kind]) for kind, plan in plans if batches[kind]])
        if any(sorting.checked.insertions):
            self._insert_keys(sorting)
        return sorting.checked.commit(shared, batches, sorting.members)

    def _insert_keys(self, sorting: Sorting) -> None:
        """Parameters join a dictionary in the order of the loops that add them, whatever their kinds."""
        keys = [
            ((loop, record[0]), mapping, record[2])
            for kind, mappings, members in zip(self._kinds, sorting.checked.insertions, sorting.members)
            for loop, mapping in zip(kind.insertion_order, mappings)
            for record in members
        ]
        for _, mapping, param in sorted(keys, key=itemgetter(0)):
            mapping[param] = None


def _numbered(gather: Gather) -> list[list[tuple[int, Cell]]]:
    return [[(scope.number, cell) for scope, cell in stretch] for stretch in gather.stretches]


def _gathered(
    stretches: list[list[tuple[int, Cell]]], result: Cell, sorting: Sorting, batches: list[Any]
) -> Tensor:
    tensors: list[Tensor] = []
    for stretch in stretches:
        terms = [
            (record[0], tensor)
            for kind, cell in stretch
            if batches[kind]
            for record, tensor in zip(
                sorting.members[kind] if kind >= 0 else [(0,)], batches[kind].columns[cell.index]
            )
        ]
        tensors += map(itemgetter(1), sorted(terms, key=itemgetter(0)))
    with torch.no_grad():
        stacked = torch.stack(tensors).to(result.layout.dtype)
        return stacked.sum() if result.is_scalar else stacked
