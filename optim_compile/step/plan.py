"""The kernel path: which launch takes each parameter, and which parameters run eagerly.

A parameter joins a bucket when it first has a gradient, and stays while the bucket's table accepts it.
Python looks only at the others, so a change costs in proportion to the parameters that it concerns.
"""

from collections.abc import Collection, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from optim_compile.adapters import core
from optim_compile.adapters.distributed import local
from optim_compile.ranks.agreement import Flag, Part
from optim_compile.rules.rule import PLAIN_NUMBERS
from optim_compile.rules.scalars import as_python
from optim_compile.runtime import memory
from optim_compile.runtime.backend import Kernel
from optim_compile.runtime.checks import OverlapCheck, refuse_freed
from optim_compile.runtime.eligibility import OVERLAP
from optim_compile.runtime.fallbacks import Fallbacks

from .buckets import Bucket, ShardedBucket
from .collectives import run_together
from .eager.slot_updates import announce, total_of_slots, update_slots
from .obstacles import dense_part, kernels_for
from .slots import Slot, commit, gather, risk_of
from .sparse import SparseBucket
from .spec import KernelSpec
from .totals import is_additive, must_skip, share_of, take_totals
from .work import Work

_EAGER_ELSEWHERE = "another rank cannot update its shard in a kernel, and the update needs all shards"


def scalar_rows(work: Work, has_new_state: bool) -> list[Any]:
    """A row for each group, in the order of the kernel's scalar inputs; then the same for new state."""
    rows: list[Any] = []
    scale = 1.0 if work.grad_scale is None else work.grad_scale
    for is_new in (0.0, 1.0) if has_new_state else (0.0,):
        for group in work.groups:
            rows += work.rule.scalars_of(group, work.shared)
            rows += is_new, scale
    return rows if PLAIN_NUMBERS.issuperset(map(type, rows)) else list(map(_checked_scalar, rows))


def _checked_scalar(value: Any) -> Any:
    if isinstance(value, Tensor) and value.numel() != 1:
        raise RuntimeError(f"a tensor hyperparameter must have one element, not {value.numel()}")
    if not isinstance(value := as_python(value), (Tensor, Real)):
        raise TypeError(f"a hyperparameter must be a number or a tensor, not {value!r}")
    return value


def _spans_of(work: Work, slots: Collection[Slot]) -> list[memory.Span]:
    spans = []
    for slot in slots:
        spans += memory.spans_of(map(local, slot.written()), slot.index, is_written=True)
        spans += memory.spans_of([dense_part(slot.grad)], slot.index, is_written=work.grad_scale is not None)
    return spans


def _kind_of(slot: Slot) -> tuple[object, ...]:
    """Parameters of one kind usually share a bucket."""
    return slot.variant, type(slot.param), slot.param.dtype, slot.param.device


class Plan:
    def __init__(self, backend: str | None, fallbacks: Fallbacks) -> None:
        self._backend, self._fallbacks = backend, fallbacks
        self._layout: tuple[Any, ...] = ([], [], False, None)
        self._buckets: dict[KernelSpec, Bucket] = {}
        self._active: list[Bucket] = []  # These have members, and come in an order that no history changes.
        self._homes: dict[int, Bucket] = {}  # It holds the bucket of each parameter that has one.
        self._unplaced: set[int] = set()
        self._usual: dict[tuple[object, ...], Bucket] = {}
        self._overlap = OverlapCheck()
        self.eager: dict[int, str] = {}  # These ran eagerly in the latest step, each for its reason.

    @property
    def kernels_used(self) -> Collection[KernelSpec]:
        return self._buckets.keys()

    def step(self, work: Work) -> Flag:
        """Returns whether the step was skipped."""
        agreement, found_inf = work.agreement, work.found_inf
        if found_inf is not None and work.is_decided_alone() and must_skip(found_inf, waits=False):
            return found_inf
        eager_elsewhere = agreement.eager_elsewhere or None if agreement else None
        layout = work.variants(), work.group_sizes, work.grad_scale is not None, eager_elsewhere
        if layout != self._layout:
            self._follow(layout)
        try:
            grads = work.grads
            loose = [index for index in self._unplaced if grads[index] is not None] if self._unplaced else []
            for bucket in self._active:
                loose += bucket.bind(work)
            if loose or work.unstarted or self.eager or self._has_overlap(work, ()):
                return self._place_and_run(work, loose)
            return self._run(work, (), has_new_state=False, waits=False)
        finally:
            for bucket in self._active:
                bucket.launch.release()

    def _follow(self, layout: tuple[Any, ...]) -> None:
        """Keeps the parameters of the leading groups whose flags and sizes have not changed."""
        (variants, sizes, *rest), (old_variants, old_sizes, *old_rest) = layout, self._layout
        kept = 0
        for variant, old_variant, size, old_size in zip(variants, old_variants, sizes, old_sizes):
            if variant is not old_variant or rest != old_rest:
                break
            kept += min(size, old_size)
            if size != old_size:
                break
        if rest != old_rest:
            self._usual.clear()
        for index in [index for index in self._homes if index >= kept]:
            self._evict(index)
        self._unplaced = {index for index in self._unplaced if index < kept}.union(range(kept, sum(sizes)))
        self._layout, self.eager = layout, {}
        self._list_active()

    def _evict(self, index: int) -> None:
        if bucket := self._homes.pop(index, None):
            bucket.remove(index)
            bucket.launch.release()
            self._unplaced.add(index)

    def _join(self, work: Work, slot: Slot, bucket: Bucket) -> None:
        bucket.add(slot, len(work.groups))
        self._homes[slot.index] = bucket
        self._unplaced.discard(slot.index)

    def _list_active(self) -> None:
        self._active = [bucket for bucket in self._buckets.values() if bucket.groups]
        if len(self._active) > 1:  # Their totals are added in this order.
            self._active.sort(key=lambda bucket: bucket.spec.sort_key)

    def _has_overlap(self, work: Work, eager: Collection[Slot]) -> bool:
        """Whether a launch shares memory with another, with itself, or with an eager update."""
        written, read = [], []
        for bucket in self._active:
            written.append(bucket.launch.table.written_spans)
            read.append(bucket.launch.table.read_spans)
        if eager:
            eager_written, eager_read = memory.merged(_spans_of(work, eager))
            written.append(eager_written)
            read.append(eager_read)
        return self._overlap.finds_overlap(written, read)

    def _place_and_run(self, work: Work, loose: list[int]) -> Flag:
        """Takes a step in which some parameters need a bucket or state. An error leaves no new state."""
        scalar_rows(work, has_new_state=False)
        if work.unstarted:
            pairs = enumerate(zip(work.states, work.grads))
            loose += (
                index for index, (state, grad) in pairs if grad is not None and id(state) in work.unstarted
            )
        indices, states = sorted(set(loose)), list(work.states)
        for index in indices:
            self._evict(index)
        with torch.no_grad():
            slots = gather(work, self._layout[0], indices, checks_storage=True)
            starts_state = any([slot.pending for slot in slots])
            if starts_state and core.is_capturing():
                raise RuntimeError(
                    "take one step before capturing a CUDA graph, or each replay would start anew"
                )
            undo = commit(work, slots)
            try:
                eager = self._place(work, {slot.index: slot for slot in slots})
                # A skipped step must not start any state, so only such a step waits for a flag on a device.
                skipped = self._run(work, eager, has_new_state=starts_state, waits=starts_state)
            except BaseException:
                undo()
                work.states = states  # The ranks may start this step again.
                raise
            finally:
                self._list_active()
                for bucket in self._active:
                    bucket.end_first_steps()
        if starts_state and must_skip(skipped):
            undo()
        return skipped

    def _place(self, work: Work, slots: dict[int, Slot]) -> list[Slot]:
        """Gives each slot a bucket if it can, and binds all buckets. Returns the slots that run eagerly."""
        before, eager, examined = self.eager, dict[int, str](), set[int]()

        def examine(index: int) -> None:
            examined.add(index)
            if reason := self._examine(work, slots[index], index in overlapping):
                eager[index] = reason

        # Those that shared memory in the last step probably still do.
        suspects = [slot for index, slot in slots.items() if index in before]
        for slot in suspects:
            slot.risk = self._checked_risk(work, slot)
        overlapping = memory.overlapping_owners(_spans_of(work, suspects))
        for index, slot in slots.items():
            if index not in before and (bucket := self._usual.get(_kind_of(slot))):
                self._move_counters(slot, slot.pending or (), bucket.spec.device)
                self._join(work, slot, bucket)  # If this is the wrong one, its table will say so.
            else:
                examine(index)
        while True:
            self._list_active()
            rejected = {
                index: reason for bucket in self._active for index, reason in bucket.bind(work).items()
            }
            if not rejected and self._has_overlap(work, list(map(slots.__getitem__, eager))):
                spans = [span for bucket in self._active for span in bucket.spans()]
                overlapping |= memory.overlapping_owners(spans + _spans_of(work, [slots[i] for i in eager]))
                rejected = dict.fromkeys(overlapping.intersection(self._homes), OVERLAP)
            if not rejected:
                break
            for slot in gather(work, self._layout[0], sorted(rejected.keys() - slots.keys())):
                slots[slot.index] = slot
            for index, reason in rejected.items():
                self._evict(index)
                if index in examined:
                    eager[index] = reason
                else:
                    examine(index)
        eager_slots = [slots[index] for index in sorted(eager)]
        for index in memory.overlapping_owners(_spans_of(work, eager_slots)) if eager else ():
            eager[index] = slots[index].risk = slots[index].risk or OVERLAP
        self.eager = eager
        for index in sorted(eager):
            if eager[index] not in self._fallbacks.warned:
                self._fallbacks.report(
                    f"{type(work.optimizer).__name__}: {work.describe(index)}", eager[index]
                )
        return eager_slots

    @staticmethod
    def _checked_risk(work: Work, slot: Slot) -> str | None:
        refuse_freed(type(work.optimizer).__name__, (slot.param, slot.grad, *slot.state.values()))
        return risk_of(work, slot)

    def _examine(self, work: Work, slot: Slot, overlaps: bool) -> str | None:
        """Raises if it can never be updated. Returns why it runs eagerly, or else gives it a bucket."""
        slot.risk = self._checked_risk(work, slot) or (OVERLAP if overlaps else None)
        found = kernels_for(work, slot, self._backend)
        if isinstance(found, str):
            return found
        if slot.index in (self._layout[3] or ()):
            return _EAGER_ELSEWHERE
        spec, kernels = found
        if spec not in self._buckets:
            self._buckets[spec] = _new_bucket(spec, kernels)
        bucket = self._buckets[spec]
        if type(bucket) is Bucket:
            self._usual[_kind_of(slot)] = bucket
        self._move_counters(slot, slot.state, spec.device)
        self._join(work, slot, bucket)
        return None

    @staticmethod
    def _move_counters(slot: Slot, keys: Collection[str], device: torch.device) -> None:
        for key in slot.variant.counter_keys:
            if key in keys and slot.state[key].device != device:
                slot.state[key] = slot.state[key].to(device)

    def _run(self, work: Work, eager: Sequence[Slot], has_new_state: bool, waits: bool) -> Flag:
        """Whatever can refuse the step comes before any launch."""
        agreement = work.agreement
        found_inf: Flag = work.found_inf
        if agreement is not None:
            scalar_rows(work, has_new_state)  # A bad hyperparameter must be found before the roll call.
            announce(work, agreement, eager, [i for i, why in self.eager.items() if why != _EAGER_ELSEWHERE])
        if work.rule.totals or agreement is not None:
            found_inf = take_totals(work, lambda name: self._parts(work, name, eager, has_new_state))
        scalars = scalar_rows(work, has_new_state)
        if found_inf is not None and must_skip(found_inf, waits or bool(eager)):
            return found_inf
        if eager:
            update_slots(work, eager)
        self._launch(0, scalars, found_inf if isinstance(found_inf, Tensor) else None, joins_shards=True)
        return found_inf

    def _launch(self, number: int, scalars: list[Any], found_inf: Tensor | None, joins_shards: bool) -> None:
        """Runs one kernel of each bucket. Those that reduce over shards share a collective at each stage."""
        staged = []
        for bucket in self._active:
            if not bucket.launch.table.written:
                continue
            if joins_shards and bucket.spec.shards and (sharded := bucket.in_stages(number)):
                staged.append(sharded)
            else:
                bucket.launch.run(scalars, found_inf, number)
        if staged:
            run_together(staged, scalars, found_inf)

    def _parts(self, work: Work, name: str, eager: Sequence[Slot], has_new_state: bool) -> list[Part]:
        number, is_whole = 1 + list(work.rule.totals).index(name), not is_additive(name)
        self._launch(number, scalar_rows(work, has_new_state), None, joins_shards=is_whole)
        parts = []
        for bucket in self._active:
            if bucket.launch.table.written:
                part = bucket.launch.launcher(number).sum_of_results()
                parts.append(
                    part if work.agreement is None else share_of(work, min(bucket.groups), part, is_whole)
                )
        return [*parts, *total_of_slots(work, eager, name)] if eager else parts


def _new_bucket(spec: KernelSpec, kernels: Sequence[Kernel]) -> Bucket:
    return (SparseBucket if spec.is_sparse else Bucket if spec.shards is None else ShardedBucket)(
        spec, kernels
    )
