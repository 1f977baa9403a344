"""Updates checked slots eagerly, and undoes a doubtful update that torch refuses."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from ..adapters import core
from ..adapters.distributed import is_dtensor
from ..rule import Group, Hypers, Variant, is_on_host
from ..slots import Slot, is_expanded
from ..work import Work
from .batch import Batch, total, update, update_alone, update_gathered


class Settings(NamedTuple):
    hypers: Hypers
    has_tensors: bool


def settings_of(work: Work, group: int, variant: Variant) -> Settings:
    scalars, has_tensors = work.rule.scalars_of(work.groups[group], work.shared), False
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
        mesh = getattr(slot.param, "device_mesh", None)  # a foreach op takes DTensors of one mesh only
        parts[
            slot.group, slot.variant, mesh, slot.param.device, slot.param.dtype, slot.is_new, on_host
        ].append(slot)
    return list(parts.values())


def _batch(slots: Sequence[Slot]) -> Batch:
    state = [[slot.state[key] for slot in slots] for key in slots[0].variant.state_keys]
    params, grads = [slot.param for slot in slots], [slot.grad for slot in slots]
    return Batch(slots[0].variant, slots[0].is_new, params[0].dtype, params, grads, state)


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


def needs_gathering(slot: Slot) -> bool:
    return is_dtensor(slot.param) and any(item.per != "element" for item in slot.variant.buffers)


def _stands_alone(slot: Slot) -> bool:
    return bool(slot.doubt) or slot.grad.is_sparse


def total_of_batches(work: Work, batches: Iterable[tuple[int, Batch]], name: str) -> Iterator[float | Tensor]:
    for group, batch in batches:
        hypers, foreach = (
            settings_of(work, group, batch.variant).hypers,
            uses_foreach(work.groups[group], batch.params[0]),
        )
        yield total(batch, name, hypers, work.grad_scale, foreach)


def total_of_slots(work: Work, slots: Sequence[Slot], name: str) -> Iterator[float | Tensor]:
    parts = [[slot] for slot in slots if _stands_alone(slot)]
    parts += partition([slot for slot in slots if not _stands_alone(slot)])
    return total_of_batches(work, ((part[0].group, _batch(part)) for part in parts), name)


def update_slots(work: Work, slots: Sequence[Slot]) -> None:
    settings = {key: settings_of(work, *key) for key in {(slot.group, slot.variant) for slot in slots}}
    if doubtful := [slot for slot in slots if slot.doubt]:
        with _undone_on_error(work, doubtful):
            _unscale(work, doubtful)
            for slot in doubtful:
                update_alone(_batch([slot]), *settings[slot.group, slot.variant])
        slots = [slot for slot in slots if not slot.doubt]
    _unscale(work, slots)
    together = []
    for slot in slots:
        if slot.grad.is_sparse:
            update_alone(_batch([slot]), *settings[slot.group, slot.variant])
        elif needs_gathering(slot):
            update_gathered(_batch([slot]), *settings[slot.group, slot.variant])
        else:
            together.append(slot)
    for part in partition(together):
        group, foreach = part[0].group, uses_foreach(work.groups[part[0].group], part[0].param)
        update(_batch(part), *settings[group, part[0].variant], foreach)
