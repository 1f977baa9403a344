"""An eager step: chooses a path for each group, and undoes a doubtful update that torch refuses."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import groupby
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ..adapters import core
from ..rule import Group, Rule, is_on_host
from ..slots import Slot, commit, gather, is_expanded
from ..work import Work
from .paths import update_lists, update_one


def _scalar(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value + 0.0  # also refuses what is not a number
    return value.item() if is_on_host(value) else value.reshape(())


def _uses_lists(group: Group, slots: Sequence[Slot]) -> bool:
    if torch.is_grad_enabled():
        return False
    if group.get("foreach") is not None:
        return bool(group["foreach"])
    return not slots[0].param.is_cpu and all(s.param.device.type in core.foreach_devices() for s in slots)


def _update_group(group: Group, slots: Sequence[Slot], scalars: list[Any], in_order: bool) -> None:
    hypers = slots[0].variant.hypers(scalars)
    hypers.has_tensors = any(isinstance(value, Tensor) for value in scalars)
    if not in_order and _uses_lists(group, slots):
        return update_lists(slots, hypers)
    # Rules work in place, so autograd has to keep copies.
    keep_copies = torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda saved: saved)
    with keep_copies if torch.is_grad_enabled() else nullcontext():
        for slot in slots:
            update_one(slot, hypers)


@contextmanager
def _undone_on_error(work: Work, slots: Sequence[Slot]) -> Iterator[None]:
    tensors = [tensor for slot in slots for tensor in slot.written()]
    if work.grad_scale is not None:
        tensors += [slot.grad for slot in slots]
    tensors = [tensor for tensor in tensors if not is_expanded(tensor)]  # torch writes to none of those
    saved = [tensor.detach().clone() for tensor in tensors]
    try:
        yield
    except (RuntimeError, TypeError) as error:
        for tensor, before in zip(tensors, saved):
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(before)
        causes = "; ".join(f"{work.describe(slot.index)}: {slot.doubt}" for slot in slots[:3])
        raise type(error)(f"{error}\nThe step changed nothing. Likely cause: {causes}") from error


def update_slots(work: Work, slots: Sequence[Slot]) -> None:
    rule = slots[0].variant.rule
    scalars = [[_scalar(value) for value in rule.scalars_of(group)] for group in work.groups]

    def update(some: Sequence[Slot], in_order: bool) -> None:
        if work.grad_scale is not None:
            for slot in some:
                slot.grad.div_(work.grad_scale.to(slot.grad.device).reshape(()))
        for group, members in groupby(some, attrgetter("group")):
            _update_group(work.groups[group], list(members), scalars[group], in_order)

    doubtful = [slot for slot in slots if slot.doubt]
    if doubtful:
        with _undone_on_error(work, doubtful):
            update(doubtful, in_order=True)
        slots = [slot for slot in slots if not slot.doubt]
    update(slots, in_order=False)


def _check_capturable(work: Work, slots: Sequence[Slot]) -> None:
    capturable = [group.get("capturable", True) for group in work.groups]
    if core.is_capturing() and not all(capturable):
        raise RuntimeError("capturing step() in a CUDA graph needs capturable=True or fused=True")
    if not any(group.get("capturable") for group in work.groups):
        return
    devices = core.capturable_devices()
    for slot in slots:
        if work.groups[slot.group].get("capturable") and slot.param.device.type not in devices:
            raise AssertionError(  # the type that torch.optim raises
                f"capturable=True needs parameters on supported devices {devices}, "
                f"but {work.describe(slot.index)} is on {slot.param.device}"
            )


def eager_step(rule: Rule, work: Work) -> None:
    if work.found_inf is not None and work.found_inf:
        return
    with torch.set_grad_enabled(bool(work.optimizer.defaults.get("differentiable"))):
        slots = gather(work, [rule.variant_of(group) for group in work.groups])
        if slots:
            _check_capturable(work, slots)
            update_slots(work, slots)
            commit(work, slots)
