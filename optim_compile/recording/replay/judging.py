"""Judges a trace: whether it is worth its kernels, and what it leaves to torch."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from torch import Tensor

from .. import costs
from ..account import Account, Cause, Route
from ..fusion.fused import obstacle_of
from ..fusion.tape import Op
from .program import Entry, Gather
from .script import Script
from .trace import Attempt
from .values import Scope


def _times(kind: Scope, ops: list[Op], attempt: Attempt) -> tuple[float, float]:
    """In eager, and with each run of fusable ops as one launch."""
    members = attempt.members[kind.number] if kind.group else [()]
    model = kind.inputs[0].cell.layout.size if kind.tape.model else 0
    scale = sum(record[2].numel() for record in members) / model if model else len(members)
    eager = compiled = 0.0
    for is_fused, own in groupby(ops, key=lambda op: bool(kind.group) and obstacle_of(op, kind.tape) is None):
        run = list(own)
        time = sum(
            costs.eager_call(op.effect) * len(members) + costs.eager_traffic(op.effect) * scale for op in run
        )
        eager += time
        if not is_fused:
            compiled += costs.TORCH_RUN + time
            continue
        made = {cell for op in run for cell in op.made}
        read = {cell for op in run for cell in op.read_by_kernel} - made
        later = {cell for op in ops[ops.index(run[-1]) + 1 :] for cell in op.operands}
        written = {cell for op in run for cell in op.written} - made | made & later
        compiled += costs.LAUNCH + costs.traffic(cell.layout for cell in (*read, *written)) * scale
        # A sum is taken in float64. One along an axis also makes the kernel read all its tensors again.
        for op in (op for op in run if op.effect.reduces):
            summed = op.operands[0].layout
            again = [cell.layout for cell in read] + [summed] * (3 if summed.dtype.itemsize == 8 else 1)
            compiled += costs.traffic([summed] + again * (not op.results[0].is_scalar)) * scale
        compiled += costs.ALLOCATION * len(members) * len(made & later)
    return eager, compiled


def _by_scope(entries: Sequence[Entry]) -> dict[Scope, list[Op]]:
    found = defaultdict(list)
    for scope, op in entries:
        if isinstance(op, Op):
            found[scope].append(op)
    return found


def would_win(
    script: Script, as_written: list[Entry], work: list[list[Entry]], attempt: Attempt, instructions: int
) -> bool:
    """It is asked before any kernel is built. `work` has the entries of the step itself and of each probe."""
    saved = costs.LEVEL * sum(_times(*pair, attempt)[0] for pair in _by_scope(as_written).items())
    saved += costs.INSTRUCTION * instructions
    for entries in work:
        saved -= sum(_times(*pair, attempt)[1] for pair in _by_scope(entries).items())
        for gather in (op for _, op in entries if isinstance(op, Gather)):
            terms = sum(
                len(attempt.members[kind]) for own in gather.stretches for kind, _ in own if kind >= 0
            )
            saved -= costs.LAUNCH + costs.ALLOCATION * terms
    for probe in attempt.trace.probes:
        saved -= costs.PROBE + (
            costs.PROBED_MEMBER * len(attempt.members[probe.kind]) if probe.kind >= 0 else 0
        )
    lines, members = sum(map(len, script.whole.lines.values())), sum(map(len, attempt.members))
    return saved > costs.replay_overhead(lines, len(script.kinds), members)


def account_of(attempt: Attempt, script: Script, params: Sequence[Tensor]) -> Account:
    positions, eager, causes = (
        {id(x): at for at, x in enumerate(params)},
        dict[int, Cause](),
        dict[Cause, None](),
    )
    for kind, members in zip(script.kinds, attempt.members):
        plans = attempt.trace.phases.plans_of(kind.number)
        left = [
            (op, Cause(why, op.frames)) for plan in plans for op, why in plan.left_to_torch.items() if why
        ]
        causes.update((cause, None) for op, cause in left if op.written or not all(x.viewed for x in op.made))
        param = kind.inputs[0].cell
        updates = [cause for op, cause in left if any(cell.base is param for cell in op.written)]
        failure = next((Cause(plan.build_failure) for plan in plans if plan.build_failure), None)
        if failure or (updates and param.layout.size and not any(plan.has_kernels for plan in plans)):
            own = (positions[id(record[2])] for record in members if id(record[2]) in positions)
            eager |= dict.fromkeys(own, failure or updates[0])
    return Account(Route.REPLAYED, eager_parameters=eager, torch_ops=tuple(causes))
