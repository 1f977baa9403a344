"""Decides which launch takes each parameter, and which parameters run eagerly.

A parameter joins a bucket when it first has a gradient, and stays while the bucket's table accepts it.
Python looks only at the others, so a change costs in proportion to the parameters that it concerns.
"""

from collections.abc import Collection
from typing import NamedTuple

from torch import Tensor

from optim_compile.adapters.distributed import local
from optim_compile.rules.rule import Variant
from optim_compile.runtime import memory
from optim_compile.runtime.checks import OverlapCheck, refuse_freed
from optim_compile.runtime.eligibility import OVERLAP

from .buckets import Bucket, ShardedBucket
from .lineup import Lineup
from .obstacles import dense_part, spec_for
from .slots import Slot, gather, risk_of
from .sparse import SparseBucket
from .spec import KernelSpec, load_kernels
from .work import Work

EAGER_ELSEWHERE = "another rank cannot update its shard in a kernel, and the update needs all shards"


class Layout(NamedTuple):
    """What a plan assumes, apart from what the buckets' tables check."""

    variants: list[Variant]  # There is one for each group.
    group_sizes: list[int]
    unscales: bool
    eager_elsewhere: frozenset[int]
    has_ranks: bool  # Other ranks take part in the step.


def _spans_of(work: Work, slots: Collection[Slot]) -> list[memory.Span]:
    spans = []
    for slot in slots:
        written = (slot.param, *map(slot.state.get, slot.variant.state_keys))  # The state may be unchecked.
        spans += memory.spans_of(
            (local(x) for x in written if isinstance(x, Tensor)), slot.index, is_written=True
        )
        spans += memory.spans_of([dense_part(slot.grad)], slot.index, is_written=work.grad_scale is not None)
    return spans


def _overlapping(work: Work, slots: Collection[Slot]) -> set[int]:
    return memory.overlapping_owners(_spans_of(work, slots)) if slots else set()


class Plan:
    def __init__(self, backend: str | None) -> None:
        self.backend, self.layout = backend, Layout([], [], False, frozenset(), False)
        self.buckets: dict[KernelSpec, Bucket] = {}
        self.active: list[Bucket] = []  # These have members, and come in an order that no history changes.
        self.has_cpu_bucket = False
        self.lineup: Lineup | None = None  # It is None from a change of those until the next `place`.
        self.eager: dict[int, str] = {}  # These ran eagerly in the latest step, each for its reason.
        self._homes: dict[int, Bucket] = {}  # It holds the bucket of each parameter that has one.
        self._unplaced: set[int] = set()
        self._overlap = OverlapCheck()

    def follow(self, layout: Layout) -> None:
        """Keeps the parameters of the leading groups whose flags and sizes have not changed."""
        old, kept = self.layout, 0
        if (layout.unscales, layout.eager_elsewhere) == (old.unscales, old.eager_elsewhere):
            for variant, old_variant, *sizes in zip(
                layout.variants, old.variants, layout.group_sizes, old.group_sizes
            ):
                kept += min(sizes) if variant is old_variant else 0
                if variant is not old_variant or sizes[0] != sizes[1]:
                    break
        for index in [index for index in self._homes if index >= kept]:
            self._evict(index)
        self._unplaced = {index for index in self._unplaced if index < kept}
        self._unplaced.update(range(kept, sum(layout.group_sizes)))
        self.layout, self.eager, self.lineup = layout, {}, None
        for bucket in self.buckets.values():  # That of shards also counts the parameters outside it.
            bucket.rebuild_table()
        self._list_active()

    def bind(self, work: Work) -> list[int]:
        """Binds each bucket, and returns the parameters with a gradient that none has taken."""
        grads = work.grads
        loose = [index for index in self._unplaced if grads[index] is not None] if self._unplaced else []
        for bucket in self.active:
            loose += bucket.bind(work)
        return loose

    def has_overlap(self, work: Work, eager: Collection[Slot]) -> bool:
        """Whether a launch shares memory with another, with itself, or with an eager update."""
        written, read = [], []
        for bucket in self.active:
            written.append(bucket.launch.table.written_spans)
            read.append(bucket.launch.table.read_spans)
        if eager:
            eager_written, eager_read = memory.merged(_spans_of(work, eager))
            written.append(eager_written)
            read.append(eager_read)
        return self._overlap.finds_overlap(written, read)

    def place(self, work: Work, loose: list[Slot]) -> list[Slot]:
        """Gives each slot a bucket if it can, and binds all buckets. Returns the slots that run eagerly."""
        slots, eager = {slot.index: slot for slot in loose}, dict[int, str]()
        # Those that ran eagerly last time are examined at once, and probably still overlap if they did.
        examined = {index for index in slots if index in self.eager}
        overlapping = _overlapping(work, [slots[index] for index in examined if self.eager[index] is OVERLAP])
        unplaced = self._guess(work, loose)
        while True:
            for index in unplaced:
                examined.add(index)
                if reason := self._examine(work, slots[index], index in overlapping):
                    eager[index] = reason
            rejected = self._rejected(work, [slots[index] for index in eager]) or self._line_up(
                work, bool(eager)
            )
            if not rejected:
                break
            for slot in gather(work, self.layout.variants, sorted(rejected.keys() - slots.keys())):
                slots[slot.index] = slot
            for index in rejected:
                self._evict(index)
            eager |= {index: reason for index, reason in rejected.items() if index in examined}
            overlapping.update(index for index, reason in rejected.items() if reason is OVERLAP)
            unplaced = sorted(rejected.keys() - examined)
        eager_slots = [slots[index] for index in sorted(eager)]
        for index in _overlapping(work, eager_slots):
            eager[index] = slots[index].risk = slots[index].risk or OVERLAP
        self.eager = eager
        return eager_slots

    def end_first_steps(self) -> None:
        self._list_active()
        for bucket in self.active:
            bucket.end_first_steps()

    def _guess(self, work: Work, slots: list[Slot]) -> list[int]:
        """Puts slots where their kind went before, unchecked, and returns the others.

        If a bucket is the wrong one, its table says so.
        """
        usual, others = dict[object, Bucket | None](), []
        for slot in slots:
            self._evict(slot.index)
            if (kind := self._kind_of(slot)) not in usual:
                if kind not in slot.variant.rule.kernels and slot.index not in self.eager:
                    self._examine(work, slot, overlaps=False)  # This teaches it the kind.
                    self._evict(slot.index)
                usual[kind] = self._bucket_for(slot.variant.rule.kernels.get(kind))
            if (bucket := usual[kind]) and slot.index not in self.eager:
                self._join(work, slot, bucket, counters_to_move=slot.pending or ())
            else:
                others.append(slot.index)
        return others

    def _examine(self, work: Work, slot: Slot, overlaps: bool) -> str | None:
        """Raises if it can never be updated. Returns why it runs eagerly, or else gives it a bucket."""
        refuse_freed(type(work.optimizer).__name__, (slot.param, slot.grad, *slot.state.values()))
        slot.risk = risk_of(work, slot) or (OVERLAP if overlaps else None)
        if isinstance(spec := spec_for(work, slot, self.backend), str):
            return spec
        if slot.index in self.layout.eager_elsewhere:
            return EAGER_ELSEWHERE
        bucket = self._bucket_for(spec)
        assert bucket is not None
        if type(bucket) is Bucket:
            slot.variant.rule.kernels[self._kind_of(slot)] = spec
        self._join(work, slot, bucket, counters_to_move=slot.state)
        return None

    def _rejected(self, work: Work, eager: list[Slot]) -> dict[int, str]:
        """Binds each bucket, and returns the members that have to leave theirs."""
        self._list_active()
        rejected = {index: reason for bucket in self.active for index, reason in bucket.bind(work).items()}
        if rejected or not self.has_overlap(work, eager):
            return rejected
        spans = [span for bucket in self.active for span in bucket.spans()] + _spans_of(work, eager)
        return dict.fromkeys(memory.overlapping_owners(spans).intersection(self._homes), OVERLAP)

    def _line_up(self, work: Work, has_eager: bool) -> dict[int, str]:
        """Builds what the active buckets need. Returns the members of those for which that fails."""
        is_alone = not (has_eager or self.layout.has_ranks)
        if self.lineup is not None and self.lineup.is_alone == is_alone:
            return {}
        lineup = Lineup(self.active, work.rule, is_alone)
        self.lineup = None if lineup.failures else lineup
        return {index: reason for bucket, reason in lineup.failures.items() for index in bucket.groups}

    def _kind_of(self, slot: Slot) -> tuple[object, ...]:
        """Parameters of one kind usually take the same kernels, so the rule remembers those of the last."""
        param, dtypes = slot.param, (slot.param.dtype, slot.grad.dtype)
        return slot.variant, type(param), dtypes, param.device, self.backend, self.layout.unscales

    def _bucket_for(self, spec: KernelSpec | None) -> Bucket | None:
        if spec is None:
            return None
        if spec not in self.buckets and not isinstance(kernels := load_kernels(spec), str):
            kind = SparseBucket if spec.is_sparse else Bucket if spec.shards is None else ShardedBucket
            self.buckets[spec] = kind(spec, kernels)
        return self.buckets.get(spec)

    def _join(self, work: Work, slot: Slot, bucket: Bucket, counters_to_move: Collection[str]) -> None:
        for key in slot.variant.counter_keys:
            if key in counters_to_move and slot.state[key].device != bucket.spec.device:
                slot.state[key] = slot.state[key].to(bucket.spec.device)
        bucket.add(slot, len(work.groups))
        self._homes[slot.index] = bucket
        self._unplaced.discard(slot.index)

    def _evict(self, index: int) -> None:
        if bucket := self._homes.pop(index, None):
            bucket.remove(index)
            bucket.launch.release()
            self._unplaced.add(index)

    def _list_active(self) -> None:
        active = [bucket for bucket in self.buckets.values() if bucket.groups]
        if len(active) > 1:  # Their totals are added in this order.
            active.sort(key=lambda bucket: bucket.spec.sort_key)
        if active != self.active:
            self.active, self.lineup = active, None
            self.has_cpu_bucket = any(bucket.spec.device.type == "cpu" for bucket in active)
