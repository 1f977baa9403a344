"""The eager path of one optimizer. It checks a step's tensors once, and after that only that they match."""

from collections import Counter
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from optim_compile.adapters import core
from optim_compile.ranks.agreement import Flag
from optim_compile.rules.rule import Variant

from .. import capture
from ..slots import Slot, commit, gather, risk_of
from ..totals import must_skip, take_totals
from ..work import Work
from .batch import Batch, update
from .slot_updates import (
    announce,
    needs_gathering,
    partition,
    settings_of,
    total_of_batches,
    total_of_slots,
    update_slots,
    uses_foreach,
)


class _Selection:
    """Some of a step's parameters, by position."""

    def __init__(self, indices: Sequence[int], state_keys: Sequence[str]) -> None:
        is_run = indices[-1] - indices[0] == len(indices) - 1
        self.pick: Callable[[list[Any]], Sequence[Any]]
        self.pick = itemgetter(slice(indices[0], indices[-1] + 1)) if is_run else itemgetter(*indices)
        self._state_getters = [itemgetter(key) for key in state_keys]

    def written(self, work: Work) -> list[Tensor]:
        """The parameters, then a column of state for each key. Empty if some state is missing."""
        tensors, states = list(self.pick(work.params)), self.pick(work.states)
        try:
            for getter in self._state_getters:
                tensors += map(getter, states)
        except (KeyError, TypeError):
            return []
        return tensors


class _Checked:
    """The batches of a step that passed every check. It holds no tensor."""

    def __init__(self, work: Work, variants: list[Variant], slots: Sequence[Slot]) -> None:
        self._variants, self._group_sizes = variants, work.group_sizes
        self._idle = [index for index, grad in enumerate(work.grads) if grad is None]
        self._parts = []
        for part in partition(slots):
            selection = _Selection([slot.index for slot in part], part[0].variant.state_keys)
            guard = core.metadata_guard([*selection.written(work), *selection.pick(work.grads)])
            self._parts.append((part[0].group, part[0].variant, selection, guard))

    def batches(self, work: Work, variants: list[Variant]) -> list[tuple[int, Batch]] | None:
        if (
            variants != self._variants
            or work.group_sizes != self._group_sizes
            or any(work.grads[index] is not None for index in self._idle)
        ):
            return None
        batches = []
        for group, variant, selection, guard in self._parts:
            written, grads = selection.written(work), selection.pick(work.grads)
            if not written or not guard(*written, *grads):
                return None
            params, *state = [written[at : at + len(grads)] for at in range(0, len(written), len(grads))]
            batches.append((group, Batch(variant, False, params[0].dtype, params, grads, state)))
        return batches


def _check_capturable(work: Work, group: int, param: torch.Tensor) -> None:
    capturable = work.groups[group].get("capturable")
    if capturable and param.device.type not in (devices := core.capturable_devices()):
        raise AssertionError(  # the type that torch.optim raises
            f"capturable=True needs parameters on supported devices {devices}, not on {param.device}"
        )


def _shares_dtensors(work: Work) -> bool:
    """The ranks compare those one by one, which takes slots."""
    return work.agreement is not None and bool(work.agreement.layout.dtensors)


class EagerPath:
    def __init__(self) -> None:
        self._checked: _Checked | None = None
        self._last_active: list[int] = []

    def step(self, work: Work) -> Flag:
        """Returns whether the step was skipped."""
        if core.is_capturing():
            capture.check_eager_path(work)
        if work.is_decided_alone() and must_skip(work.found_inf):
            return work.found_inf
        if not work.optimizer.defaults.get("differentiable"):
            with torch.set_grad_enabled(False):
                return self._step(work)
        # Rules work in place, so autograd has to keep copies.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved):
            return self._step(work)

    def _step(self, work: Work) -> Flag:
        variants = work.variants()
        is_routine = work.grad_scale is None and not work.unstarted and not _shares_dtensors(work)
        batches = self._checked.batches(work, variants) if self._checked and is_routine else None
        if batches is None:
            return self._step_with_checks(work, variants)
        for group, batch in batches:
            _check_capturable(work, group, batch.params[0])
            if work.agreement is not None:
                settings_of(work, group, batch.variant)  # a bad hyperparameter must be found in time
        if must_skip(skipped := take_totals(work, lambda name: total_of_batches(work, batches, name))):
            return skipped
        settings = [settings_of(work, group, batch.variant) for group, batch in batches]
        for (group, batch), (hypers, has_tensors) in zip(batches, settings):
            update(batch, hypers, has_tensors, uses_foreach(work.groups[group], batch.params[0]))
        return skipped

    def _step_with_checks(self, work: Work, variants: list[Variant]) -> Flag:
        self._checked, slots = None, gather(work, variants)
        listings = Counter(id(slot.param) for slot in slots)
        for slot in slots:
            _check_capturable(work, slot.group, slot.param)
            slot.risk = risk_of(work, slot) or (
                "it is listed twice" if listings[id(slot.param)] > 1 else None
            )
        if work.agreement is not None:
            announce(work, work.agreement, slots, [slot.index for slot in slots])
        if must_skip(skipped := take_totals(work, lambda name: total_of_slots(work, slots, name))):
            return skipped
        update_slots(work, slots)
        commit(work, slots)
        # Not worth remembering while the set of gradients keeps changing.
        active, last_active = [slot.index for slot in slots], self._last_active
        self._last_active = active
        stand_alone = (
            s.risk or s.variant.rule.packing or s.grad.layout is not torch.strided or needs_gathering(s)
            for s in slots
        )
        if active == last_active and not _shares_dtensors(work) and not any(stand_alone):
            self._checked = _Checked(work, variants, slots)
        return skipped
