"""The kernel path: binds the plan to a step's tensors, takes the totals, and launches."""

from array import array
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from optim_compile.adapters import core
from optim_compile.ranks.agreement import Flag, Part
from optim_compile.rules.scalars import as_python, unusual_places
from optim_compile.runtime.fallbacks import Fallbacks

from . import capture
from .buckets import Bucket
from .collectives import run_together
from .eager.slot_updates import announce, total_of_slots, update_slots
from .plan import EAGER_ELSEWHERE, Layout, Plan
from .slots import Slot, commit, gather
from .totals import is_additive, must_skip, share_of, take_totals
from .whole_step import run_whole_step
from .work import Work

_NONE = frozenset[int]()


def scalar_rows(work: Work, has_new_state: bool) -> Sequence[Any]:
    """A row for each group, in the order of the kernel's scalar inputs; then the same for new state."""
    rows: list[Any] = []
    scale = 1.0 if work.grad_scale is None else work.grad_scale
    for is_new in (0.0, 1.0) if has_new_state else (0.0,):
        for group in work.groups:
            rows += work.scalars_of(group)
            rows += is_new, scale
    if not (places := unusual_places(*map(type, rows))):
        return array("d", rows)
    for place in places:
        rows[place] = _checked_scalar(rows[place])
    return rows


def _checked_scalar(value: object) -> Any:
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise RuntimeError(f"a tensor hyperparameter must have one element, not {value.numel()}")
    elif not isinstance(value := as_python(value), Real):
        raise TypeError(f"a hyperparameter must be a number or a tensor, not {value!r}")
    return value


def _launch(
    buckets: Sequence[Bucket],
    number: int,
    scalars: Sequence[Any],
    found_inf: Tensor | None,
    joins_shards: bool,
) -> None:
    """Runs one kernel of each bucket. Those that reduce over shards share a collective at each stage."""
    staged = []
    for bucket in buckets:
        if not bucket.launch.table.written:
            continue
        if joins_shards and bucket.spec.shards and (sharded := bucket.in_stages(number)):
            staged.append(sharded)
        else:
            bucket.launch.run(scalars, found_inf, number)
    if staged:
        run_together(staged, scalars, found_inf)


class KernelPath:
    def __init__(self, backend: str | None, fallbacks: Fallbacks) -> None:
        self.plan, self._fallbacks = Plan(backend), fallbacks

    def step(self, work: Work) -> Flag:
        """Returns whether the step was skipped."""
        plan, agreement, found_inf = self.plan, work.agreement, work.found_inf
        # Triton's kernels read the flag themselves, on CPU tensors as on a card.
        reads_flag = found_inf is not None and plan.backend != "triton"
        if reads_flag and work.is_decided_alone() and must_skip(found_inf, waits=False):
            return found_inf
        eager_elsewhere = agreement.eager_elsewhere if agreement else _NONE
        unscales = work.grad_scale is not None
        layout = work.variants(), work.group_sizes, unscales, eager_elsewhere, agreement is not None
        if layout != plan.layout:
            plan.follow(Layout(*layout))
        try:
            loose = plan.bind(work)
            if (loose or work.unstarted or plan.eager or plan.has_cpu_bucket) and core.is_capturing():
                capture.check_kernel_path(work, plan.backend, plan.eager)
            if loose or work.unstarted or plan.eager or plan.lineup is None or plan.has_overlap(work, ()):
                return self._place_and_run(work, loose)
            return self._run(work, (), has_new_state=False, waits=False)
        finally:
            for bucket in plan.active:
                bucket.launch.release()

    def _place_and_run(self, work: Work, loose: list[int]) -> Flag:
        """Takes a step in which some parameters need a bucket or state. An error leaves no new state."""
        scalar_rows(work, has_new_state=False)
        for index, state in enumerate(work.states) if work.unstarted else ():
            if id(state) in work.unstarted and work.grads[index] is not None:
                loose.append(index)
        plan, states = self.plan, list(work.states)
        with torch.no_grad():
            slots = gather(work, plan.layout.variants, sorted(set(loose)), checks_storage=True)
            starts_state = any([slot.pending for slot in slots])
            undo = commit(work, slots)
            try:
                eager = plan.place(work, slots)
                if eager and core.is_capturing():
                    capture.check_eager_updates(work, plan.eager)
                self._report(work, eager)
                # A skipped step must not start any state, so only such a step waits for a flag on a device.
                skipped = self._run(work, eager, has_new_state=starts_state, waits=starts_state)
            except BaseException:
                undo()
                work.states = states  # The ranks may start this step again.
                raise
            finally:
                plan.end_first_steps()
        if starts_state and must_skip(skipped):
            undo()
        return skipped

    def _report(self, work: Work, eager: Sequence[Slot]) -> None:
        for slot in eager:
            if (reason := self.plan.eager[slot.index]) not in self._fallbacks.warned:
                self._fallbacks.report(
                    f"{type(work.optimizer).__name__}: {work.describe(slot.index)}", reason
                )

    def _run(self, work: Work, eager: Sequence[Slot], has_new_state: bool, waits: bool) -> Flag:
        """Whatever can refuse the step comes before any launch."""
        agreement, lineup = work.agreement, self.plan.lineup
        assert lineup is not None
        if lineup.is_whole and lineup.joint[0].has_rows():
            return run_whole_step(work, lineup.joint[0], scalar_rows(work, has_new_state))
        found_inf: Flag = work.found_inf
        if agreement is not None:
            scalar_rows(work, has_new_state)  # A bad hyperparameter must be found before the roll call.
            announce(
                work, agreement, eager, [i for i, why in self.plan.eager.items() if why != EAGER_ELSEWHERE]
            )
        if work.rule.totals or agreement is not None:
            found_inf = take_totals(work, lambda name: self._parts(work, name, eager, has_new_state))
        scalars = scalar_rows(work, has_new_state)
        if found_inf is not None and must_skip(found_inf, waits or bool(eager)):
            return found_inf
        if eager:
            update_slots(work, eager)
        flag = found_inf if isinstance(found_inf, Tensor) else None
        for joint in lineup.joint:
            if joint.has_rows():
                joint.run(scalars, flag)
        _launch(lineup.separate, 0, scalars, flag, joins_shards=True)
        return found_inf

    def _parts(self, work: Work, name: str, eager: Sequence[Slot], has_new_state: bool) -> list[Part]:
        number, is_whole = 1 + list(work.rule.totals).index(name), not is_additive(name)
        _launch(self.plan.active, number, scalar_rows(work, has_new_state), None, joins_shards=is_whole)
        parts = []
        for bucket in self.plan.active:
            if bucket.launch.table.written:
                part = bucket.launch.launcher(number).sum_of_results()
                parts.append(
                    part if work.agreement is None else share_of(work, min(bucket.groups), part, is_whole)
                )
        return [*parts, *total_of_slots(work, eager, name)] if eager else parts
