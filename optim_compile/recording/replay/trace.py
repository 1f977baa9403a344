"""A finished trace. It checks that a step takes the traced path, and only then changes anything."""

import copy
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

from torch import Tensor

from optim_compile.runtime.checks import OverlapCheck, checks

from ..account import Account
from ..fusion.running import Batch, Runner
from ..fusion.tape import Cell
from .phases import Phases
from .probes import PlannedProbe, Probe, terms_in_order
from .program import Entry, Gather, Scatter, needed_for
from .source import Source
from .values import Group, Scope

SHARED_MEMORY = "its tensors share memory"
SHARED_OBJECT = "it changes an object that several parameters share"
Failures = dict[int, list[Hashable]]  # For each position, this tells why no kind has taken it.


class Checked(NamedTuple):
    """What the generated function returns."""

    groups: tuple[tuple[list[Tensor], Any], ...]  # Each has its parameters, and their state.
    sorters: tuple[Any, ...]
    finish: Any  # Given the members, it checks the rest, and returns the last numbers and the commit.
    tensors: tuple[Tensor, ...]
    written: tuple[object, ...]
    read: tuple[object, ...]
    insertions: tuple[tuple[dict[Any, Any], ...], ...]


@dataclass
class _Inputs:
    """What a scope's tape starts from. It keeps no object of the traced step alive."""

    cell_count: int
    cells: list[int]
    written: list[int]  # These are places among the inputs.
    read: list[int]

    @classmethod
    def of(cls, scope: Scope, written: set[Cell], read: set[Cell]) -> "_Inputs":
        cells = [tensor.cell for tensor in scope.inputs]
        return cls(
            len(scope.tape.cells),
            [cell.index for cell in cells],
            [at for at, cell in enumerate(cells) if cell in written],
            [
                at
                for at, x in enumerate(scope.inputs)
                if (x.cell in read or x.is_read) and x.cell not in written
            ],
        )

    def columns(self, tensors: Sequence[Any]) -> list[Any]:
        columns: list[Any] = [None] * self.cell_count
        for index, column in zip(self.cells, tensors):
            columns[index] = column
        return columns


class _Kind(NamedTuple):
    inputs: _Inputs
    written: list[int]  # These fields of a member's record hold the objects that it changes.
    read: list[int]
    insertion_order: list[int]


class Attempt:
    """One step's parameters, sorted into a trace's kinds. Generated code reads values through it."""

    def __init__(self, trace: "Trace", checked: Checked, runner: Runner) -> None:
        self.trace, self.checked, self.runner = trace, checked, runner
        self.shared = Batch(trace.whole.columns([[tensor] for tensor in checked.tensors]), [()], [0])
        self.members: list[list[tuple[Any, ...]]] = [[] for _ in trace.kinds]
        self.numbers: list[list[tuple[Any, ...]]] = [[] for _ in trace.kinds]
        self.strays: list[Failures] = []  # It has an entry for each group.
        self.batches: list[Any] = []
        self.fields: list[Any] = []  # These are the members' records, turned into columns.
        self.late_values: list[Any] = []
        self.commit: Any = None  # It is set if the trace holds for this step.
        self._probed: dict[tuple[int, int], Any] = {}
        self._waiting: dict[int, list[tuple[Any, ...]]] = {}

    def offer(self, offers: list[tuple[int, list[int]]], sources: tuple[Any, ...], failed: Failures) -> None:
        """Each kind takes those of its positions that pass its guards."""
        sorters = self.checked.sorters
        while True:
            for kind, positions in offers:
                sorters[kind](positions, *sources, self.members[kind], self.numbers[kind], failed, self)
            if not self._waiting:
                return
            offers = self._probe_members()

    def of_member(
        self, probe: int, position: int, numbers: tuple[Any, ...], tensors: tuple[Tensor, ...]
    ) -> Any:
        """Returns None at first. The member is offered again when all that wait have been probed together."""
        if (value := self._probed.get((probe, position))) is None:
            self._waiting.setdefault(probe, []).append((position, numbers, tensors))
        return value

    def _probe_members(self) -> list[tuple[int, list[int]]]:
        waiting, self._waiting, jobs, offers = self._waiting, {}, [], []
        for number, members in waiting.items():
            probe, (positions, numbers, tensors) = self.trace.probes[number], map(list, zip(*members))
            columns = self.trace.kinds[probe.kind].inputs.columns(list(zip(*tensors)))
            batch = Batch(columns, numbers, list(range(len(members))), self.shared)
            jobs += [(plan, batch) for plan in probe.phases.plans_of(probe.kind)]
            offers.append((number, probe, positions, batch))
        self.runner.run(jobs)
        for number, probe, positions, batch in offers:
            self._probed.update(((number, at), value) for at, value in zip(positions, probe.values(batch)))
        return [(probe.kind, positions) for _, probe, positions, _ in offers]

    def _set_numbers(self, numbers: tuple[Any, ...]) -> None:
        """A kind reads the numbers of the step as a whole from the end of its rows."""
        self.shared.numbers = [numbers]
        for batch, own in zip(self.batches, self.numbers) if self.trace.has_late_numbers else ():
            if batch:
                batch.numbers = [row + numbers[::-1] for row in own]

    def of_whole(self, number: int, numbers: tuple[Any, ...]) -> Any:
        probe = self.trace.probes[number]
        self._set_numbers(numbers)
        probe.phases.run(self.shared, self.batches, self.members, self.runner)
        self.late_values += probe.values(self.shared)
        return self.late_values[-1]

    def terms(self, places: Sequence[tuple[int, int]]) -> list[Any]:
        return terms_in_order(self.members, places)

    def note(self, total: Any) -> Any:
        """If an estimate of it has misled the trace, then the next round of tracing gets this value."""
        self.late_values.append(total)
        return total

    def finish(self) -> None:
        """Checks what depends on all members together."""
        counts, firsts = [], []
        for kind, members, numbers in zip(self.trace.kinds, self.members, self.numbers):
            self.fields.append(fields := list(zip(*members)))
            self.batches.append(
                Batch(kind.inputs.columns(fields[2:]), numbers, fields[1], self.shared) if members else None
            )
            counts.append(len(members))
            firsts.append(members[0][0] if members else math.inf)
        try:
            found = self.checked.finish(counts, firsts, self)
        except (ArithmeticError, ValueError, TypeError, LookupError, Warning):  # The step would raise too.
            return
        if found is not None:
            self._set_numbers(found[0])
            self.commit = found[1]

    def obstacle(self) -> str | None:
        """Why members that are alike are not independent in this step."""
        trace, checked = self.trace, self.checked
        written, read = (
            [checked.tensors[at] for at in own] for own in (trace.whole.written, trace.whole.read)
        )
        changed, others = list(checked.written), list(checked.read)
        for kind, fields in zip(trace.kinds, self.fields):
            if fields:
                for at in kind.inputs.written:
                    written += fields[2 + at]
                for at in kind.inputs.read:
                    read += fields[2 + at]
                for at in kind.written:
                    changed += fields[at]
                for at in kind.read if trace.changes_objects else ():
                    others += fields[at]
        if changed:
            ids = set(map(id, changed))
            if len(ids) < len(changed) or not ids.isdisjoint(map(id, others)):
                return SHARED_OBJECT
        spans_of = checks().spans_of
        return SHARED_MEMORY if trace.overlap.finds_overlap([spans_of(written)], [spans_of(read)]) else None

    def run(self) -> Any:
        self.trace.phases.run(self.shared, self.batches, self.members, self.runner)
        if any(self.checked.insertions):
            self._insert_keys()
        return self.commit(self.shared, self.batches, self.members)

    def _insert_keys(self) -> None:
        """Parameters join a dictionary in the order of the loops that add them, whatever their kinds."""
        keys = [
            ((loop, record[0]), mapping, record[2])
            for kind, mappings, members in zip(self.trace.kinds, self.checked.insertions, self.members)
            for loop, mapping in zip(kind.insertion_order, mappings)
            for record in members
        ]
        for _, mapping, param in sorted(keys, key=itemgetter(0)):
            mapping[param] = None


def live_entries(source: Source, entries: list[Entry]) -> tuple[list[Entry], set[Cell]]:
    """The work that the step's result depends on, and the cells that its commit stores."""
    stored = {cell for commit in source.commits for cell in commit.cells}
    inputs = (tensor.cell for commit in source.commits for tensor in commit.scope.inputs)
    # A write to one of these also changes a tensor of the step as a whole.
    twins = [cell for _, op in entries if isinstance(op, Scatter) for cell in op.made]
    twins += [cell for _, op in entries if isinstance(op, Gather) and op.is_alone for cell in op.operands]
    return needed_for(entries, [*stored, *inputs, *twins]), stored


class Trace:
    phases: Phases

    def __init__(
        self, source: Source, groups: list[Group], entries: list[Entry], probes: list[Probe]
    ) -> None:
        self._function, scopes = source.function, [commit.scope for commit in source.commits]
        for scope in scopes[1:]:
            scope.tape.model = None if scope.is_pinned else scope.inputs[0].cell
        ops = [op for own in (entries, *(probe.entries for probe in probes)) for _, op in own]
        written, read = (
            {x.base for op in ops for x in op.written},
            {x.base for op in ops for x in op.operands},
        )
        read.update(probe.result.base for probe in probes)
        self.whole = _Inputs.of(scopes[0], written, read)
        self.kinds = [
            _Kind(
                _Inputs.of(scope, written, read),
                own.written,
                own.read,
                [loop for loop, _ in scope.insertions],
            )
            for scope, own in zip(scopes[1:], source.kinds)
        ]
        self.groups = [[kind.number for kind in group.kinds] for group in groups]
        self.probes: list[PlannedProbe] = [probe.plan(None, fuses=False) for probe in probes]
        self.has_late_numbers = any(min(getattr(op, "numbers", ()), default=0) < 0 for op in ops)
        self.changes_objects = any(scope.writes for scope in scopes)
        self.overlap, self.account, self.is_reused = OverlapCheck(), Account(), False
        # Each parameter is first offered to the kind that took it last.
        self._hints = [[scope.position] for scope in scopes[1:]]
        self._sizes, self._look_up = [-1] * len(groups), checks().look_up

    @property
    def constants(self) -> Iterable[object]:
        return self._function.__globals__.values()

    def copy(self) -> "Trace":
        """For another optimizer. The two share only what no step changes."""
        twin = copy.copy(self)
        twin.overlap, twin.is_reused = OverlapCheck(), False
        twin._hints, twin._sizes = [[] for _ in self._hints], [-1] * len(self._sizes)
        return twin

    def attempt(self, optimizer: object, args: object, kwargs: object, runner: Runner) -> Attempt | None:
        """Returns None if the step as a whole takes another path."""
        try:
            if (found := self._function(optimizer, args, kwargs)) is None:
                return None
            looked_up = [self._look_up(*group) for group in found[0]]
        except Exception:  # The step would raise too, or finds other objects than the trace did.
            return None
        attempt = Attempt(self, Checked(*found), runner)
        for at, ((params, _), (grads, states)) in enumerate(zip(found[0], looked_up)):
            attempt.strays.append(self._sort(attempt, at, (params, grads, states)))
        if not any(attempt.strays):
            attempt.finish()
        return attempt

    def _sort(self, attempt: Attempt, group: int, sources: tuple[Any, ...]) -> Failures:
        kinds, hints, members, size = self.groups[group], self._hints, attempt.members, len(sources[0])
        failed: Failures = defaultdict(list)
        attempt.offer(
            [(kind, hints[kind]) for kind in kinds if hints[kind] and hints[kind][-1] < size], sources, failed
        )
        if not failed and size == self._sizes[group]:
            return failed
        taken = {record[0] for kind in kinds for record in members[kind]}
        rest, failed = [at for at in range(size) if at not in taken], defaultdict(list)
        for kind in kinds:
            known = len(members[kind])
            attempt.offer([(kind, rest)], sources, failed)
            for record in members[kind][known:]:
                failed.pop(record[0], None)
            members[kind].sort(key=itemgetter(0))
            hints[kind], rest = [record[0] for record in members[kind]], sorted(failed)
        self._sizes[group] = -1 if failed else size
        return failed
