"""Sorts a step's parameters into launches and eager leftovers. A plan serves until something changes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, cast

import torch
from torch import Tensor

from optim_compile.adapters import core
from optim_compile.adapters.distributed import groups_of, is_dtensor, local
from optim_compile.rules.precision import variant_for
from optim_compile.rules.rule import Variant
from optim_compile.rules.scalars import as_python
from optim_compile.runtime import memory
from optim_compile.runtime.addresses import refuse_freed_in
from optim_compile.runtime.kernels import backend_for

from .bucket import Bucket
from .collectives import Sharded, run_together
from .eager.slot_updates import announce, total_of_slots, update_slots
from .eligibility import OVERLAP, dense_part, obstacle
from .sharded import ShardedBucket
from .slots import Slot, check, commit, gather, lacks_state
from .sparse import SparseBucket
from .spec import KernelSpec, RuleKernels, load_kernels
from .totals import Part, is_additive, share_of, take_totals
from .work import Work

Report = Callable[[Work, int, str], None]  # told of each parameter that runs eagerly, and why
_PLAIN_NUMBERS = frozenset((float, int))
_EAGER_ELSEWHERE = "another rank cannot update its shard in a kernel, and the update needs all shards"


def scalar_rows(work: Work, has_new_state: bool) -> list[Any]:
    """A row for each group, in the order of the kernel's scalar inputs; then the same for new state."""
    rows: list[Any] = []
    scale = 1.0 if work.grad_scale is None else work.grad_scale
    for is_new in (0.0, 1.0) if has_new_state else (0.0,):
        for group in work.groups:
            rows += work.rule.scalars_of(group, work.shared)
            rows += is_new, scale
    if not _PLAIN_NUMBERS.issuperset(map(type, rows)):
        rows = list(map(as_python, rows))
        for value in rows:
            if not isinstance(value, Real):
                _check_tensor_scalar(value)
    return rows


def _check_tensor_scalar(value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"a hyperparameter must be a number or a tensor, not {value!r}")
    if value.numel() != 1:
        raise RuntimeError(f"a tensor hyperparameter must have one element, not {value.numel()}")


def _resting_slots(work: Work, variants: list[Variant], backend: str | None) -> list[Slot]:
    """Parameters without a gradient this time that may have one next time, so that the plan outlasts it."""
    slots = []
    for index, group in enumerate(work.group_indices()):
        param, state = work.params[index], work.states[index]
        if work.grads[index] is not None or not param.requires_grad or torch.nn.parameter.is_lazy(param):
            continue
        variant = variant_for(variants[group], param, state)
        if lacks_state(variant, state) or id(state) in work.unstarted:
            continue
        slot = Slot(index, group, variant, param, param.detach(), state or {}, is_new=False)
        try:
            check(work, slot)
            if obstacle(work, slot, backend) is None:
                slots.append(slot)
        except (KeyError, RuntimeError):
            pass  # eager does not look at it either, until it has a gradient
    return slots


def _written_spans(slot: Slot) -> list[memory.Span]:
    return memory.spans_of(map(local, slot.written()), slot.index, is_written=True)


def _grad_spans(work: Work, slots: Sequence[Slot]) -> list[memory.Span]:
    unscales = work.grad_scale is not None
    return [span for slot in slots for span in memory.spans_of([dense_part(slot.grad)], slot.index, unscales)]


def _eager_elsewhere(work: Work) -> frozenset[int]:
    return frozenset() if work.agreement is None else work.agreement.eager_elsewhere


def _bucket_class(spec: KernelSpec) -> type[Bucket | SparseBucket]:
    return SparseBucket if spec.is_sparse else Bucket if spec.shards is None else ShardedBucket


class Plan:
    """Buckets last from step to step. Parameters that run eagerly are checked anew each time."""

    def __init__(self, variants: list[Variant], backend: str | None) -> None:
        self._variants, self._backend = variants, backend
        self._kernels: dict[KernelSpec, RuleKernels | str] = {}

    def _spec(self, slot: Slot) -> KernelSpec:
        param, counters = slot.param, tuple(slot.state[key].dtype for key in slot.variant.counter_keys)
        backend = backend_for(param.device, self._backend)
        assert backend is not None
        dtype = param.dtype if slot.variant.rule.tells_complex_from_real else param.dtype.to_real()
        shards = tuple(group.group_name for group in groups_of(param)) if is_dtensor(param) else None
        return KernelSpec(
            slot.variant, backend, param.device, dtype, counters, self._unscales, slot.grad.is_sparse, shards
        )

    def _placement(self, slot: Slot, found: str | None) -> KernelSpec | str:
        """The slot's kernels, or why it runs eagerly. `found` is its obstacle."""
        if slot.index in self._overlapping:
            slot.doubt = slot.doubt or OVERLAP
        if reason := slot.doubt or found:
            return reason
        spec = self._spec(slot)
        reason = self._kernel_obstacle(spec, slot)
        if reason and memory.is_channels_last(slot.param):
            reason = self._kernel_obstacle(spec := spec._replace(is_channels_last=True), slot)
        return reason or (_EAGER_ELSEWHERE if slot.index in self._eager_elsewhere else spec)

    def _kernel_obstacle(self, spec: KernelSpec, slot: Slot) -> str | None:
        if spec not in self._kernels:
            self._kernels[spec] = load_kernels(spec)
        kernels = self._kernels[spec]
        return kernels if isinstance(kernels, str) else kernels.obstacle(slot.param)

    def first_step(self, work: Work, report: Report) -> bool:
        """Checks everything, and only then builds tables and steps. False if the plan is not to be kept."""
        self._group_sizes, self._unscales = work.group_sizes, work.grad_scale is not None
        self._eager_elsewhere = _eager_elsewhere(work)
        scalar_rows(work, has_new_state=False)
        refuse_freed_in(work.optimizer)  # New state may start from tensors that are checked only later.
        active = gather(work, self._variants)
        obstacles = {slot.index: obstacle(work, slot, self._backend) for slot in active}
        slots = sorted(active + _resting_slots(work, self._variants, self._backend), key=lambda s: s.index)
        written = [span for slot in slots for span in _written_spans(slot)]
        self._overlapping = memory.overlapping_owners(written + _grad_spans(work, active))
        self.placements = {slot.index: self._placement(slot, obstacles.get(slot.index)) for slot in slots}
        for slot in active:
            if isinstance(reason := self.placements[slot.index], str):
                report(work, slot.index, reason)

        if (starts_state := any(slot.pending for slot in active)) and core.is_capturing():
            raise RuntimeError("take one step before capturing a CUDA graph, or each replay would start anew")
        states, undo = list(work.states), commit(work, active)
        try:
            eager = self._build_buckets(work, slots)
            # A skipped step must not start any state, so only such a step waits for a flag on a device.
            if self._run(work, eager, has_new_state=True, waits=starts_state) or not starts_state:
                return True
        except Exception:
            undo()
            work.states = states  # the ranks may start this step again
            raise
        undo()
        return False

    @property
    def specs(self) -> set[KernelSpec]:
        return {spec for spec in self.placements.values() if isinstance(spec, KernelSpec)}

    def _build_buckets(self, work: Work, slots: list[Slot]) -> list[Slot]:
        """Returns the slots that are left to run eagerly."""
        by_spec, eager = defaultdict(list), []
        for slot in slots:
            spec = self.placements[slot.index]
            if isinstance(spec, KernelSpec):
                self._move_counters(slot, spec.device)
                by_spec[spec].append(slot)
            elif work.grads[slot.index] is not None:
                eager.append(slot)
        self._buckets: list[Bucket | SparseBucket] = [
            _bucket_class(spec)(spec, self._kernels_of(spec), members, work)
            for spec, members in by_spec.items()
        ]
        self._first_members = [members[0].index for members in by_spec.values()]
        self._sharded = [bucket for bucket in self._buckets if isinstance(bucket, ShardedBucket)]
        self._written_memory = memory.WrittenMemory(span for slot in slots for span in _written_spans(slot))
        self._eager = {slot.index: self._addresses(work, slot) for slot in eager}
        planned = {slot.index for members in by_spec.values() for slot in members} | self._eager.keys()
        self._idle = [index for index in range(len(work.params)) if index not in planned]
        return eager

    def _kernels_of(self, spec: KernelSpec) -> RuleKernels:
        return cast(RuleKernels, self._kernels[spec])

    @staticmethod
    def _move_counters(slot: Slot, device: torch.device) -> None:
        for key in slot.variant.counter_keys:
            if slot.state[key].device != device:
                slot.state[key] = slot.state[key].to(device)

    def _addresses(self, work: Work, slot: Slot) -> tuple[Any, ...]:
        return _written_spans(slot), _grad_spans(work, [slot]) if slot.index in self._overlapping else None

    def _are_as_planned(self, work: Work, eager: list[Slot]) -> bool:
        """Whether these are still where they were, and so still apart from what the buckets touch."""
        for slot in eager:
            placement = self._placement(slot, obstacle(work, slot, self._backend))
            if slot.pending or placement != self.placements[slot.index]:
                return False
            if self._addresses(work, slot) != self._eager[slot.index]:
                return False
        spans = _grad_spans(work, [slot for slot in eager if slot.index not in self._overlapping])
        return self._written_memory.avoids([s.start for s in spans], [s.end - s.start for s in spans])

    def next_step(self, variants: list[Variant], work: Work) -> bool:
        """Takes the step, or returns False with nothing written if the plan no longer fits."""
        if variants != self._variants or work.group_sizes != self._group_sizes:
            return False
        if self._unscales != (work.grad_scale is not None) or work.has_gradient(self._idle):
            return False
        if (self._eager_elsewhere or work.agreement) and self._eager_elsewhere != _eager_elsewhere(work):
            return False
        if work.unstarted and any(
            id(s) in work.unstarted for s, g in zip(work.states, work.grads) if g is not None
        ):
            return False
        for bucket in self._buckets:
            if not bucket.refresh(work, self._written_memory):
                return False
        eager = gather(work, variants, self._eager) if self._eager else []
        if eager and not self._are_as_planned(work, eager):
            return False
        if self._unscales:  # gradients are written too, so they must not overlap each other
            spans = [span for bucket in self._buckets for span in bucket.grad_spans()]
            if memory.overlapping_owners(spans + _grad_spans(work, eager)):
                return False
        self._run(work, eager, has_new_state=False, waits=False)
        return True

    def _run(self, work: Work, eager: list[Slot], has_new_state: bool, waits: bool) -> bool:
        """False if the step is known to be skipped. Whatever can refuse it comes before any launch."""
        if work.agreement is not None:
            scalar_rows(work, has_new_state)  # a bad hyperparameter must be found before the roll call
            by_own_need = [slot.index for slot in eager if self.placements[slot.index] != _EAGER_ELSEWHERE]
            announce(work, work.agreement, eager, by_own_need)
        if work.rule.totals or work.agreement is not None:
            take_totals(work, lambda name: self._parts(work, name, eager, has_new_state))
        scalars = scalar_rows(work, has_new_state)
        if work.found_inf is not None and work.must_skip(waits or bool(eager)):
            for bucket in self._buckets:
                bucket.release()
            return False
        if eager:
            with torch.no_grad():
                update_slots(work, eager)
        found_inf = work.found_inf if isinstance(work.found_inf, Tensor) else None
        staged = self._run_across_ranks(None, scalars, found_inf) if self._sharded else {}
        for bucket in self._buckets:
            if isinstance(bucket, ShardedBucket):
                bucket.launch(scalars, found_inf, has_run=bucket in staged)
            else:
                bucket.launch(scalars, found_inf)
        return True

    def _run_across_ranks(
        self, total: str | None, scalars: list[Any], found_inf: Tensor | None
    ) -> dict[Any, Sharded]:
        """Runs the kernels that reduce over shards, with one collective for each stage of them all."""
        staged = {bucket: launch for bucket in self._sharded if (launch := bucket.in_stages(total))}
        if staged:
            run_together(list(staged.values()), scalars, found_inf)
        return staged

    def _parts(self, work: Work, name: str, eager: list[Slot], has_new_state: bool) -> list[Part]:
        scalars = scalar_rows(work, has_new_state)
        is_whole = not is_additive(name)
        staged = self._run_across_ranks(name, scalars, None) if self._sharded and is_whole else {}
        parts = [
            staged[bucket].launcher.sum_of_results() if bucket in staged else bucket.total(name, scalars)
            for bucket in self._buckets
        ]
        if work.agreement is not None:
            parts = [share_of(work, index, part, is_whole) for index, part in zip(self._first_members, parts)]
        if eager:
            with torch.no_grad():
                parts += total_of_slots(work, eager, name)
        return parts
