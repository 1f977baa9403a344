"""Updates checked slots eagerly, and undoes a risky update that torch refuses."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from optim_compile.adapters import core
from optim_compile.adapters.distributed import (
    are_sharded_alike,
    has_empty_shard,
    is_dtensor,
    is_offloaded,
    is_pending_sum,
    local,
    whole,
)
from optim_compile.ranks.agreement import Agreement, Part
from optim_compile.rules.rule import GRAD_SQUARE, Group, Hypers, Variant, is_on_host

from ..slots import Slot, is_expanded
from ..totals import is_additive, share_of
from ..work import Work
from .batch import Batch, total, update, update_alone, update_gathered
from .unpacking import in_portions, unpacked, updating


class Settings(NamedTuple):
    hypers: Hypers
    has_tensors: bool


def settings_of(work: Work, group: int, variant: Variant) -> Settings:
    scalars, has_tensors = work.scalars_of(work.groups[group]), False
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
        dtypes = slot.param.dtype, slot.grad.dtype
        parts[slot.group, slot.variant, mesh, slot.param.device, dtypes, slot.is_new, on_host].append(slot)
    return list(parts.values())


def _batch(slots: Sequence[Slot]) -> Batch:
    state = [[slot.state[key] for slot in slots] for key in slots[0].variant.state_keys]
    params, grads = [slot.param for slot in slots], [slot.grad for slot in slots]
    return Batch(slots[0].variant, slots[0].is_new, params[0].dtype, params, grads, state)


def _viewed(slot: Slot, view: Callable[[Tensor], Tensor]) -> Slot:
    """The slot with `view` applied to its parameter, its gradient and its buffers."""
    state = slot.state | {key: view(slot.state[key]) for key in slot.variant.buffer_keys}
    return replace(slot, param=view(slot.param), grad=view(slot.grad), state=state)


@contextmanager
def _undone_on_error(work: Work, slots: Sequence[Slot]) -> Iterator[Callable[[], None]]:
    """Gives the function that undoes the update."""
    tensors = [tensor for slot in slots for tensor in slot.written()]
    if work.grad_scale is not None:
        tensors += [slot.grad for slot in slots]
    tensors = [tensor for tensor in tensors if not is_expanded(tensor)]  # torch writes to none of those
    saved = [tensor.detach().clone() for tensor in tensors]

    def undo() -> None:
        for tensor, before in zip(tensors, saved):
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                tensor.copy_(before)

    try:
        yield undo
    except (RuntimeError, TypeError) as error:
        undo()
        causes = "; ".join(f"{work.describe(slot.index)}: {slot.risk}" for slot in slots[:3])
        raise type(error)(f"{error}\nThe step changed nothing. Likely cause: {causes}") from error


def _unscale(work: Work, slots: Sequence[Slot]) -> None:
    if work.grad_scale is not None:
        for slot in slots:
            slot.grad.div_(work.grad_scale.to(slot.grad.device).reshape(()))


def needs_gathering(slot: Slot) -> bool:
    return is_dtensor(slot.param) and any(item.per in ("row", "column") for item in slot.variant.buffers)


def _cannot_reduce_shards(slot: Slot) -> bool:
    """DTensor's own reductions fail on some ranks or on all, as `amax` does on an empty shard."""
    return needs_gathering(slot) or is_offloaded(slot.param) or has_empty_shard(slot.param)


def _stands_alone(slot: Slot) -> bool:
    return bool(slot.risk) or slot.grad.is_sparse


def _is_misplaced(slot: Slot) -> bool:
    """Whether an elementwise op on its DTensors would have to communicate."""
    buffers = (slot.state[item.key] for item in slot.variant.buffers if item.per == "element")
    return is_dtensor(slot.param) and (
        is_pending_sum(slot.param) or not all(are_sharded_alike(slot.param, t) for t in (slot.grad, *buffers))
    )


def _corner(tensor: Tensor) -> Tensor:
    return local(tensor)[(slice(1),) * tensor.dim()]


def announce(work: Work, agreement: Agreement, slots: Sequence[Slot], eager: Collection[int]) -> None:
    """Prepares the roll call for the slots that run eagerly, and raises now what their update would raise.

    `eager` are those of them that this rank could not run in a kernel even if the others could.
    """
    misplaced = [slot.index for slot in slots if _is_misplaced(slot)]
    agreement.declare(misplaced, eager)
    # The totals are not known yet, and a rule may divide by them.
    settings = _settings_by_kind(
        replace(work, shared=work.shared | dict.fromkeys(work.rule.totals, 1.0)), slots
    )
    for slot in slots:
        if slot.risk and slot.index not in misplaced and local(slot.param).numel():
            # Only local tensors, so that the trial issues no collective. A shard's rows and columns do
            # not fit those of its state, but one element does.
            trial = _viewed(unpacked(slot), _corner if needs_gathering(slot) else local)
            with torch.no_grad(), _undone_on_error(work, [trial]) as undo:
                update_alone(_batch([trial]), *settings[slot.group, slot.variant])
                undo()


def _settings_by_kind(work: Work, slots: Sequence[Slot]) -> dict[tuple[int, Variant], Settings]:
    return {key: settings_of(work, *key) for key in {(slot.group, slot.variant) for slot in slots}}


def total_of_batches(work: Work, batches: Iterable[tuple[int, Batch]], name: str) -> Iterator[float | Tensor]:
    for group, batch in batches:
        hypers, foreach = (
            settings_of(work, group, batch.variant).hypers,
            uses_foreach(work.groups[group], batch.params[0]),
        )
        yield total(batch, name, hypers, work.grad_scale, foreach)


def _total_of(work: Work, slots: Sequence[Slot], name: str) -> Iterator[Part]:
    parts = [[slot] for slot in slots if _stands_alone(slot)]
    parts += partition([slot for slot in slots if not _stands_alone(slot)])
    portions = (portion for part in parts for portion in in_portions(part))
    batches = ((part[0].group, _batch([_readable(slot, name) for slot in part])) for part in portions)
    return total_of_batches(work, batches, name)


def _readable(slot: Slot, name: str) -> Slot:
    """The gradient norm reads nothing that is packed."""
    return slot if name == GRAD_SQUARE else unpacked(slot)


def total_of_slots(work: Work, slots: Sequence[Slot], name: str) -> Iterator[Part]:
    """This rank's shares of the total."""
    agreement = work.agreement
    if agreement is None or not agreement.layout.dtensors:
        yield from _total_of(work, slots, name)
        return
    by_copies, is_whole = defaultdict(list), not is_additive(name)
    for slot in slots:
        if slot.index in (agreement.in_turn if is_whole else agreement.misplaced):
            plain = unpacked(slot)  # No collective can send a remainder.
            batch = _batch([_viewed(plain, whole) if _cannot_reduce_shards(slot) else plain])
            hypers = settings_of(work, slot.group, slot.variant).hypers
            yield share_of(
                work, slot.index, total(batch, name, hypers, work.grad_scale, False), is_whole=True
            )
        else:
            by_copies[agreement.layout.copies(slot.index, is_whole)].append(_viewed(slot, local))
    for members in by_copies.values():
        yield from (
            share_of(work, members[0].index, part, is_whole) for part in _total_of(work, members, name)
        )


def _update_with(update: Callable[..., None], slots: Sequence[Slot], *arguments: object) -> None:
    if slots[0].variant.rule.packing is None:
        return update(_batch(slots), *arguments)
    for portion in in_portions(slots):
        with updating(portion) as copies:
            update(_batch(copies), *arguments)


def update_slots(work: Work, slots: Sequence[Slot]) -> None:
    settings = _settings_by_kind(work, slots)
    if work.agreement is not None and (in_turn := work.agreement.in_turn):
        # These issue collectives, so nothing that may differ by rank decides their order or their batches.
        for slot in (slot for slot in slots if slot.index in in_turn):
            _unscale(work, [slot])
            update_one = update_gathered if _cannot_reduce_shards(slot) else update_alone
            _update_with(update_one, [slot], *settings[slot.group, slot.variant])
        slots = [slot for slot in slots if slot.index not in in_turn]
    if risky := [slot for slot in slots if slot.risk]:
        with _undone_on_error(work, risky):
            _unscale(work, risky)
            for slot in risky:
                _update_with(update_alone, [slot], *settings[slot.group, slot.variant])
        slots = [slot for slot in slots if not slot.risk]
    _unscale(work, slots)
    together = []
    for slot in slots:
        if slot.grad.is_sparse:
            _update_with(update_alone, [slot], *settings[slot.group, slot.variant])
        elif needs_gathering(slot):
            _update_with(update_gathered, [slot], *settings[slot.group, slot.variant])
        else:
            together.append(slot)
    for part in partition(together):
        group, foreach = part[0].group, uses_foreach(work.groups[part[0].group], part[0].param)
        _update_with(update, part, *settings[group, part[0].variant], foreach)
