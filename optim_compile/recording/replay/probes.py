"""Lets a trace branch on a tensor's value, or compute with it.

A *probe* does the work behind that value on copies, ahead of the step. A kernel keeps the copies in
registers, so this costs one more read of the tensors, and a replay can still back out afterwards.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from ..fusion.running import Batch, Runner
from ..fusion.tape import Cell, Op
from .phases import Members, Phases
from .program import Entry, Gather, needed_for, unary_op, without_writes
from .script import Expression, Script
from .values import Block, Refusal, Scope, Stage, Var, value_now

_MOST_PROBES = 8
READS_VALUE = "it reads a tensor's value"


@dataclass(eq=False)
class Probe:
    kind: int  # It is -1 for a value of the step as a whole.
    entries: list[Entry]
    result: Cell
    convert: Callable[[Any], Any]

    def plan(self, backend: str | None, fuses: bool) -> "PlannedProbe":
        kept = [self.result, *(op.result for _, op in self.entries if isinstance(op, Gather))]
        return PlannedProbe(
            self.kind, Phases(self.entries, kept, backend, fuses), self.result.index, self.convert
        )


@dataclass(eq=False)
class PlannedProbe:
    kind: int
    phases: Phases
    result: int
    convert: Callable[[Any], Any]

    def values(self, batch: Batch) -> list[Any]:
        """Call it after its phases have run. There is one wait for the device, however many values."""
        with torch.no_grad():
            return list(map(self.convert, torch.stack(batch.columns[self.result]).flatten().tolist()))


def terms_in_order(members: Members, places: Sequence[tuple[int, int]]) -> list[Any]:
    """The numbers in the loop's order. Each of `places` is a kind, and a place among its members' terms."""
    found = [(record[0], record[-1][at]) for kind, at in places for record in members[kind]]
    return [term for _, term in sorted(found, key=itemgetter(0))]


def _add_up(terms: Sequence[Any], start: Any) -> Any:
    """From Python 3.12 on, `sum` rounds less than such a loop does."""
    for term in terms:
        start = start + term
    return start


class Probes:
    """While tracing, a value that depends on all parameters is at first an estimate from one of each kind.

    If that sends the trace down another path than the true value does, it is traced again with `known`.
    """

    def __init__(self, script: Script, entries: list[Entry], known: Sequence[Any]) -> None:
        self._script, self._entries, self._known = script, entries, iter(known)
        self.made: list[Probe] = []
        self._gathered: dict[int, list[Tensor]] = {}

    def _batch(self, scope: Scope, shared: Batch | None) -> Batch:
        columns: list[Any] = [None] * len(scope.tape.cells)
        for tensor in scope.inputs:
            columns[tensor.cell.index] = [tensor.real]
        late = reversed(self._script.whole.number_values if scope.group else ())
        return Batch(columns, [(*scope.number_values, *late)], [0], shared)

    def _try(self, probe: Probe) -> Any:
        whole, kinds, planned = self._script.whole, self._script.kinds, probe.plan(None, fuses=False)
        shared = self._batch(whole, None)
        for index, column in self._gathered.items():
            shared.columns[index] = column
        batches = [self._batch(kind, shared) for kind in kinds]
        planned.phases.run(shared, batches, [[(kind.position,)] for kind in kinds], Runner())
        for _, op in probe.entries:
            if isinstance(op, Gather):
                self._gathered[op.result.index] = shared.columns[op.result.index]
        return planned.values(shared if probe.kind < 0 else batches[probe.kind])[0]

    def _is_local(self, kind: Scope, scope: Scope, op: object) -> bool:
        """Whether a member's op can run before the others have been sorted into kinds."""
        if scope is not kind or not isinstance(op, Op) or min(op.numbers, default=0) < 0:
            return False
        given = [tensor.cell for tensor in self._script.whole.inputs]
        return all(cell.tape is kind.tape or cell in given for cell in op.operands)

    def _probe(self, scope: Scope, cell: Cell) -> Probe:
        dtype, is_whole = cell.layout.dtype, scope.group is None
        if (
            cell.layout.size != 1
            or dtype.is_complex
            or sum(x.kind == scope.number for x in self.made) >= _MOST_PROBES
        ):
            raise Refusal(READS_VALUE)
        # What has been gathered once serves later probes and the step itself, so all of it is taken now.
        gathers = [op.result for _, op in self._entries if isinstance(op, Gather) and is_whole]
        entries, copies = without_writes(needed_for(self._entries, [cell, *gathers]))
        if not is_whole and not all(self._is_local(scope, *entry) for entry in entries):
            raise Refusal(f"{READS_VALUE} for each parameter, and that depends on all of them")
        result = copies.get(cell, cell)
        if dtype == torch.bool:  # A kernel stores no truth value.
            entries.append((scope, widening := unary_op(Tensor.float, result)))
            result = widening.results[0]
        if gathers:
            self._entries[:] = [entry for entry in self._entries if not isinstance(entry[1], Gather)]
        return Probe(
            scope.number,
            entries,
            result,
            bool if dtype == torch.bool else float if dtype.is_floating_point else int,
        )

    def read(self, scope: Scope, cell: Cell) -> Any:
        self.made.append(probe := self._probe(scope, cell))
        value, number = self._try(probe), len(self.made) - 1
        numbers = f"({''.join(f'{name}, ' for name in scope.numbers)})"
        if scope.group is None:
            return self._late(f"reader.of_whole({number}, {numbers})", value)
        scope.has_probes = True
        name = self._script.assign(
            Expression(f"reader.of_member({number}, at, {numbers}, tensors)", scope, Stage.MATHS)
        )
        scope.lines[Stage.MATHS].append(f"if {name} is None: continue")
        return self._script.result(Expression(name, scope, Stage.MATHS), value)

    def _late(self, text: str, estimate: Any) -> Any:
        whole = self._script.whole
        name = self._script.assign(Expression(text, whole, Stage.LATE))
        return self._script.result(Expression(name, whole, Stage.LATE), next(self._known, estimate))

    def total(self, start: Any, terms: list[tuple[Scope, Any]]) -> Any:
        """What a loop leaves that adds one or more Python numbers for each member."""
        return self._total(_add_up, start, [terms])

    def sum_of(self, start: Any, parts: Sequence[Any]) -> Any:
        """What `sum` gives for the parts of a list of Python numbers."""
        return self._total(sum, start, [part.pairs if isinstance(part, Block) else part for part in parts])

    def _total(self, add_up: Callable[..., Any], start: Any, parts: Sequence[Any]) -> Any:
        """Each part is one number, or a list of kinds with a number for each of their members."""
        fields, operands, estimate = [], [], value_now(start)
        for part in parts:
            if type(part) is list:
                fields.append("*reader.terms({})")
                operands.append([self._place_of(kind, term) for kind, term in part])
                estimate = _add_up([kind.count * value_now(term) for kind, term in part], estimate)
            else:
                fields.append("{}")
                operands.append(part)
                estimate = estimate + value_now(part)
        template = f"reader.note({{}}([{', '.join(fields)}], {{}}))"
        return self._late(self._script.expression(template, add_up, *operands, start).text, estimate)

    def _place_of(self, kind: Scope, term: Any) -> tuple[int, int]:
        term = self._script.fix(term) if isinstance(term, Var) and term.stage is Stage.LATE else term
        kind.terms.append(self._script.expression("{}", term).text)
        return kind.number, len(kind.terms) - 1
