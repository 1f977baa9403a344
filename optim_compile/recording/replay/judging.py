"""Judges a trace: whether it is worth its kernels, and what it leaves to torch."""

from collections.abc import Sequence

from torch import Tensor

from .. import costs
from ..account import Account, Cause, Route
from ..fusion.fused import obstacle_of
from .program import Program
from .script import Script
from .trace import Sorting, Trace


def would_win(script: Script, program: Program, sorting: Sorting) -> bool:
    """It is asked before any kernel is built, so it takes each run of fusable ops for one launch."""
    saved, launches = 0.0, 0
    for phase in program.phases:
        saved -= costs.EAGER_OP * sum(
            len(sorting.members[x.number]) for g in phase.gathers for s in g.stretches for x, _ in s
        )
        for kind, ops in phase.ops.items():
            members = sorting.members[kind.number] if kind.group else ()
            fusable = [op for op in ops if members and obstacle_of(op, kind.tape) is None]
            if not fusable:
                continue
            runs = sum(op in fusable and (at == 0 or ops[at - 1] not in fusable) for at, op in enumerate(ops))
            made = {cell for op in fusable for cell in op.made}
            written = {cell for op in fusable for cell in op.written} - made
            read = {cell for op in fusable for cell in op.operands} - made
            in_eager = sum(costs.eager_time(op.effect) - costs.EAGER_OP for op in fusable)
            moved = in_eager - costs.traffic(cell.layout for cell in (*read, *written)) * (1 + (runs - 1) / 2)
            sizes = sum(record[2].numel() for record in members) / max(kind.inputs[0].cell.layout.size, 1)
            saved += costs.EAGER_OP * (len(fusable) - runs + 1) * len(members) + max(moved, 0) * sizes
            launches += runs
    lines = sum(map(len, script.whole.lines.values()))
    return saved > costs.replay_overhead(lines, len(script.kinds), sum(map(len, sorting.members)), launches)


def account_of(trace: Trace, script: Script, sorting: Sorting, params: Sequence[Tensor]) -> Account:
    positions, eager, causes = {id(param): at for at, param in enumerate(params)}, {}, dict[Cause, None]()
    for kind, members in zip(script.kinds, sorting.members):
        plans = [plan for phase in trace.phases for number, plan in phase.plans if number == kind.number]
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
