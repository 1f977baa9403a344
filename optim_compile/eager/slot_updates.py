"""Updates checked slots eagerly, and undoes a doubtful update that torch refuses."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from ..adapters import core
from ..rule import Group, Hypers, Variant, is_on_host
from ..slots import Slot, is_expanded
from ..work import Work
from .batch import Batch, update, update_alone


class Settings(NamedTuple):
    hypers: Hypers
    has_tensors: bool


def settings_of(group: Group, variant: Variant) -> Settings:
    scalars, has_tensors = variant.rule.scalars_of(group), False
    for index, value in enumerate(scalars):
        if not isinstance(value, Tensor):
            scalars[index] = value + 0.0  # also refuses what is not a number
        elif is_on_host(value):
            scalars[index] = value.item()
        else:
            scalars[index], has_tensors = value.reshape(()), True
    return Settings(variant.hypers(scalars), has_tensors)


def uses_foreach(group: Group, param: Tensor) -> bool:
    if torch.is_grad_enabled():
        return False
    if group.get("foreach") is not None:
        return bool(group["foreach"])
    return not param.is_cpu and param.device.type in core.foreach_devices()


def partition(slots: Sequence[Slot]) -> list[list[Slot]]:
    parts = defaultdict(list)
    for slot in slots:
        on_host = tuple(is_on_host(slot.state[key]) for key in slot.variant.counter_keys)
        parts[slot.group, slot.param.device, slot.param.dtype, slot.is_new, on_host].append(slot)
    return list(parts.values())


def _batch(slots: Sequence[Slot]) -> Batch:
    state = [[slot.state[key] for slot in slots] for key in slots[0].variant.state_keys]
    return Batch(slots[0].variant, slots[0].is_new, [s.param for s in slots], [s.grad for s in slots], state)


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


def _unscale(work: Work, slots: Sequence[Slot]) -> None:
    if work.grad_scale is not None:
        for slot in slots:
            slot.grad.div_(work.grad_scale.to(slot.grad.device).reshape(()))


def update_slots(work: Work, slots: Sequence[Slot]) -> None:
    variants = {slot.group: slot.variant for slot in slots}
    settings = {group: settings_of(work.groups[group], variant) for group, variant in variants.items()}
    if doubtful := [slot for slot in slots if slot.doubt]:
        with _undone_on_error(work, doubtful):
            _unscale(work, doubtful)
            for slot in doubtful:
                update_alone(_batch([slot]), *settings[slot.group])
        slots = [slot for slot in slots if not slot.doubt]
    _unscale(work, slots)
    for slot in slots:
        if slot.grad.is_sparse:
            update_alone(_batch([slot]), *settings[slot.group])
    for part in partition([slot for slot in slots if not slot.grad.is_sparse]):
        group = part[0].group
        update(_batch(part), *settings[group], uses_foreach(work.groups[group], part[0].param))
