"""Sorts a step's parameters into launches and eager leftovers. A plan serves until something changes."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ..eager.slot_updates import update_slots
from ..rule import Rule, Variant
from ..slots import Slot, check, commit, gather, lacks_state
from ..work import Work
from . import memory
from .bucket import Bucket
from .eligibility import OVERLAP, obstacle
from .kernels import backend_for, load_kernel
from .spec import KernelSpec

Report = Callable[[Work, int, str], None]  # told of each parameter that runs eagerly, and why


def scalar_rows(rule: Rule, work: Work, is_new: float) -> list[Any]:
    """A row for each group, in the order of the kernel's scalar inputs."""
    rows: list[Any] = []
    scale = 1.0 if work.grad_scale is None else work.grad_scale
    for group in work.groups:
        rows += rule.scalars_of(group)
        rows += is_new, scale
    for value in rows:
        if not isinstance(value, (float, int, Real)):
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
        param, state, variant = work.params[index], work.states[index], variants[group]
        if work.grads[index] is not None or not param.requires_grad or torch.nn.parameter.is_lazy(param):
            continue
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
    return memory.spans_of(slot.written(), slot.index, is_written=True)


def _grad_spans(work: Work, slots: Sequence[Slot]) -> list[memory.Span]:
    unscales = work.grad_scale is not None
    return [span for slot in slots for span in memory.spans_of([slot.grad], slot.index, unscales)]


class Plan:
    def __init__(self, variants: list[Variant], backend: str | None) -> None:
        self._variants, self._backend = variants, backend

    def _spec(self, slot: Slot) -> KernelSpec:
        param, counters = slot.param, (slot.state[key].dtype for key in slot.variant.counter_keys)
        backend = backend_for(param.device, self._backend)
        assert backend is not None
        return KernelSpec(
            slot.variant, backend, param.device, param.dtype.to_real(), tuple(counters), self._unscales
        )

    def first_step(self, rule: Rule, work: Work, report: Report) -> None:
        """Checks everything, runs what needs no kernel, and only then builds tables and launches."""
        self._group_sizes, self._unscales = work.group_sizes, work.grad_scale is not None
        scalars = scalar_rows(rule, work, 0.0) + scalar_rows(rule, work, 1.0)
        active = gather(work, self._variants)
        obstacles = {slot.index: obstacle(work, slot, self._backend) for slot in active}
        slots = sorted(active + _resting_slots(work, self._variants, self._backend), key=lambda s: s.index)
        written = [span for slot in slots for span in _written_spans(slot)]
        self._overlapping = memory.overlapping_owners(written + _grad_spans(work, active))

        by_spec, eager = defaultdict(list), []
        for slot in slots:
            if slot.index in self._overlapping:
                slot.doubt = slot.doubt or OVERLAP
            reason = slot.doubt or obstacles.get(slot.index)
            if reason is None:
                spec = self._spec(slot)
                if not isinstance(kernel := load_kernel(spec, spec.backend, spec.device), str):
                    by_spec[spec, kernel].append(slot)
                    continue
                reason = kernel
            if slot.index in obstacles:
                report(work, slot.index, reason)
                eager.append(slot)

        self._run_eagerly(work, eager)
        commit(work, active)
        for (spec, _), members in by_spec.items():
            for slot in members:
                self._move_counters(slot, spec.device)
        self.specs = [spec for spec, _ in by_spec]
        self._buckets = [Bucket(spec, kernel, members, work) for (spec, kernel), members in by_spec.items()]
        self._written_memory = memory.WrittenMemory(span for slot in slots for span in _written_spans(slot))
        self._eager = {slot.index: self._eager_signature(work, slot, obstacles[slot.index]) for slot in eager}
        planned = {slot.index for members in by_spec.values() for slot in members} | self._eager.keys()
        self._idle = [index for index in range(len(work.params)) if index not in planned]
        self._launch(work, scalars)

    @staticmethod
    def _move_counters(slot: Slot, device: torch.device) -> None:
        for key in slot.variant.counter_keys:
            if slot.state[key].device != device:
                slot.state[key] = slot.state[key].to(device)

    def _eager_signature(self, work: Work, slot: Slot, reason: str | None) -> tuple[Any, ...]:
        overlapping_grad = _grad_spans(work, [slot]) if slot.index in self._overlapping else None
        return reason, _written_spans(slot), overlapping_grad

    def _still_eager(self, work: Work, slots: list[Slot]) -> bool:
        """Whether these are still where they were, and so still apart from what the kernels touch."""
        for slot in slots:
            signature = self._eager_signature(work, slot, obstacle(work, slot, self._backend))
            if slot.is_new or signature != self._eager[slot.index]:
                return False
            if slot.index in self._overlapping:
                slot.doubt = slot.doubt or OVERLAP
        spans = _grad_spans(work, [slot for slot in slots if slot.index not in self._overlapping])
        return self._written_memory.avoids([s.start for s in spans], [s.end - s.start for s in spans])

    def next_step(self, rule: Rule, variants: list[Variant], work: Work) -> bool:
        """Takes the step, or returns False with nothing written if the plan no longer fits."""
        if variants != self._variants or work.group_sizes != self._group_sizes:
            return False
        if self._unscales != (work.grad_scale is not None) or work.has_gradient(self._idle):
            return False
        if work.unstarted and any(
            id(s) in work.unstarted for s, g in zip(work.states, work.grads) if g is not None
        ):
            return False
        scalars = scalar_rows(rule, work, 0.0)
        for bucket in self._buckets:
            if not bucket.refresh(work, self._written_memory):
                return False
        eager = gather(work, variants, self._eager) if self._eager else []
        if eager and not self._still_eager(work, eager):
            return False
        if self._unscales:  # gradients are written too, so they must not overlap each other
            spans = [span for bucket in self._buckets for span in bucket.grad_spans()]
            if memory.overlapping_owners(spans + _grad_spans(work, eager)):
                return False
        if eager:
            self._run_eagerly(work, eager)
        self._launch(work, scalars)
        return True

    @staticmethod
    def _run_eagerly(work: Work, slots: list[Slot]) -> None:
        if slots and (work.found_inf is None or not work.found_inf):
            with torch.no_grad():
                update_slots(work, slots)

    def _launch(self, work: Work, scalars: list[Any]) -> None:
        found_inf = work.found_inf if isinstance(work.found_inf, Tensor) else None
        for bucket in self._buckets:
            bucket.launch(scalars, found_inf)
