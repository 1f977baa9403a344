"""The for-loop and foreach ways to apply a rule to checked slots."""

from collections import defaultdict
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..rule import Hypers, is_on_host
from ..slots import Slot
from .tensor_list import LoopList, TensorList


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _update_tensors(slot: Slot, param: Any, grad: Any, buffers: dict[str, Any], hypers: Hypers) -> None:
    counters, has_tensor_scalars = {}, hypers.has_tensors
    for key in slot.variant.counter_keys:
        counter = slot.state[key]
        if is_on_host(counter):  # scalar maths on numbers is quicker, and in float64
            counters[key] = counter.item()
        else:
            counters[key], has_tensor_scalars = counter, True
    if has_tensor_scalars:
        param, grad = LoopList([param]), LoopList([grad])
        buffers = {key: LoopList([buffer]) for key, buffer in buffers.items()}
    state = SimpleNamespace(is_new=slot.is_new, **counters, **buffers)
    values = state.__dict__
    slot.variant.apply(param, grad, state, hypers)
    for key, buffer in buffers.items():
        if values[key] is not buffer:
            buffer.copy_(values[key])
    for key in slot.variant.counter_keys:
        counter, value = slot.state[key], values[key]
        if not isinstance(value, Tensor):
            counter.fill_(value)
        elif value is not counter:
            counter.copy_(value)


def _update_copies(slot: Slot, entries: Any, grad: Tensor, hypers: Hypers) -> None:
    """Updates plain copies of some entries and writes them back."""
    keys = slot.variant.buffer_keys
    originals = [slot.param, *(slot.state[key] for key in keys)]
    copies = [tensor[entries].resolve_conj() for tensor in originals]
    param, *buffers = map(_real, copies)
    _update_tensors(slot, param, _real(grad.resolve_conj()), dict(zip(keys, buffers)), hypers)
    for original, copy in zip(originals, copies):
        original[entries] = copy


def update_one(slot: Slot, hypers: Hypers) -> None:
    param, grad, state = slot.param, slot.grad, slot.state
    buffers = {key: state[key] for key in slot.variant.buffer_keys}
    if grad.is_sparse:
        if slot.variant.rule.sparse == "entries":
            grad = grad.coalesce()
            return _update_copies(slot, tuple(grad.indices()), grad.values(), hypers)
    elif param.is_complex():
        if any(tensor.is_conj() for tensor in (grad, *slot.written())):
            return _update_copies(slot, ..., grad, hypers)
        param, grad, buffers = _real(param), _real(grad), {key: _real(b) for key, b in buffers.items()}
    _update_tensors(slot, param, grad, buffers, hypers)


def _update_list(slots: Sequence[Slot], counters: Sequence[Any], hypers: Hypers) -> None:
    variant, is_complex = slots[0].variant, slots[0].param.is_complex()

    def listed(tensors: list[Tensor]) -> TensorList:
        return TensorList(list(map(_real, tensors)) if is_complex else tensors)

    stored = {key: listed([slot.state[key] for slot in slots]) for key in variant.state_keys}
    state = SimpleNamespace(is_new=slots[0].is_new, **stored)
    state.__dict__.update((key, n) for key, n in zip(variant.counter_keys, counters) if n is not None)
    variant.apply(
        listed([slot.param for slot in slots]), listed([slot.grad for slot in slots]), state, hypers
    )
    for key, tensors in stored.items():
        value = getattr(state, key)
        if isinstance(value, (int, float)):
            value = torch.full((), value, dtype=torch.float64, device=tensors.tensors[0].device)
        if value is not tensors:
            tensors.copy_(value)


def update_lists(slots: Sequence[Slot], hypers: Hypers) -> None:
    """Parameters whose counters are equal share a list, so the scalar maths is done once for all."""
    if len({id(slot.param) for slot in slots}) < len(slots):
        singles, slots = list(slots), ()
    else:
        singles = []
    lists = defaultdict(list)
    for slot in slots:
        param = slot.param
        if slot.grad.is_sparse:
            singles.append(slot)
            continue
        key: list[Any] = [param.device, param.dtype, slot.is_new]
        for name in slot.variant.counter_keys:
            counter = slot.state[name]
            key.append(counter.item() if is_on_host(counter) else None)
        lists[tuple(key)].append(slot)
    for (_, _, _, *counters), members in lists.items():
        _update_list(members, counters, hypers)
    for slot in singles:
        update_one(slot, hypers)
