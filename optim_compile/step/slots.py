"""Pairs each parameter with its gradient and state, and refuses a bad step before anything is written."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optim_compile.rules.new_state import converted_state, initial_state, late_state
from optim_compile.rules.precision import variant_for
from optim_compile.rules.rule import FLOAT16, Variant

from .work import Work

LAZY_VIEW = "it, its gradient or its state is a conjugate or negative view"


@dataclass(slots=True, eq=False)
class Slot:
    index: int
    group: int
    variant: Variant
    param: Tensor
    grad: Tensor
    state: dict[str, Any]
    is_new: bool
    pending: dict[str, Tensor] | None = None  # what `state` holds that the optimizer does not yet
    # Why only running it can tell whether eager accepts this update.
    doubt: str | None = None

    def written(self) -> list[Tensor]:
        return [self.param, *(self.state[key] for key in self.variant.state_keys)]


def lacks_state(variant: Variant, state: dict[str, Any] | None) -> bool:
    for key in variant.founding_keys:
        if state and state.get(key) is not None:
            return False
    return bool(variant.founding_keys)


def _refuse_state(work: Work, slot: Slot, key: str, wanted: str) -> Exception:
    name, value = work.describe(slot.index), slot.state.get(key)
    if value is None:
        return KeyError(f"the state of {name} has no `{key}`; was it saved with other options?")
    found = f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"is a {type(value).__name__}"
    return RuntimeError(f"state {key!r} of {name} {found}, but must be {wanted}")


def _check_kind(work: Work, slot: Slot) -> None:
    rule, is_sparse = slot.variant.rule, slot.grad.is_sparse
    if is_sparse and rule.sparse == "refuse":
        problem = "does not support sparse gradients"
    elif is_sparse and slot.variant.flags.get("has_weight_decay"):
        problem = "cannot combine weight_decay with sparse gradients"
    elif rule.sparse == "only" and not is_sparse:
        problem = "does not support dense gradients; use Adam"
    elif not rule.takes_complex and slot.param.is_complex():
        problem = "does not support complex parameters"
    else:
        return
    raise RuntimeError(f"{type(work.optimizer).__name__} {problem} ({work.describe(slot.index)})")


def check(work: Work, slot: Slot) -> None:
    """Raises on what can never work, and notes on the slot what might not."""
    param, grad, state = slot.param, slot.grad, slot.state
    shape, dtype, device = param.shape, param.dtype, param.device
    _check_kind(work, slot)
    if grad.shape != shape or grad.dtype is not dtype or grad.device != device:
        slot.doubt = "its gradient differs from it in shape, dtype or device"
    elif not (dtype.is_floating_point or dtype.is_complex) or dtype.itemsize < 2:
        slot.doubt = f"it is {dtype}"
    elif not param.is_contiguous() and is_expanded(param):
        slot.doubt = "it is an expanded view"
    elif param.is_neg() or (dtype.is_complex and (param.is_conj() or grad.is_conj())):
        slot.doubt = LAZY_VIEW
    if slot.pending is not None and len(slot.pending) == len(state):
        return
    for key in slot.variant.counter_keys:
        counter = state.get(key)
        if not isinstance(counter, Tensor) or counter.numel() != 1:
            raise _refuse_state(work, slot, key, "a tensor of one element")
    for item in slot.variant.buffers:
        key, wanted, kept_as = item.key, item.shape_for(param), item.dtype_for(dtype)
        buffer = state.get(key)
        if not isinstance(buffer, Tensor) or buffer.shape != wanted:
            whose = "the parameter's shape," if item.per == "element" else "shape"
            raise _refuse_state(work, slot, key, f"a tensor of {whose} {tuple(wanted)}")
        if buffer.dtype is not kept_as or buffer.device != device:
            slot.doubt = f"its state {key!r} is {buffer.dtype} on {buffer.device}, not {kept_as} on {device}"
        elif buffer.is_sparse:
            if not grad.is_sparse:
                slot.doubt = f"its state {key!r} is sparse and its gradient is not"
        elif not buffer.is_contiguous() and is_expanded(buffer):
            slot.doubt = f"its state {key!r} is an expanded view"
        elif buffer.is_neg() or (dtype.is_complex and buffer.is_conj()):
            slot.doubt = LAZY_VIEW


def is_expanded(tensor: Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.numel() == 0:
        return False
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride()))


def _slot(work: Work, index: int, group_index: int, variant: Variant) -> Slot:
    param, grad, own = work.params[index], work.grads[index], work.states[index]
    rule, group, state = variant.rule, work.groups[group_index], own or {}
    is_new = bool(variant.founding_keys) and (lacks_state(variant, own) or id(own) in work.unstarted)
    pending = initial_state(rule, group, work.optimizer.defaults, param, grad) if is_new else {}
    if rule.can_adopt_state or param.dtype in FLOAT16:
        pending = (
            converted_state(rule, group, param, state)
            | late_state(rule, group, param, index, state)
            | pending
        )
    return Slot(
        index,
        group_index,
        variant,
        param,
        grad,
        state | pending if pending else state,
        is_new,
        pending or None,
    )


def gather(work: Work, variants: list[Variant], indices: Iterable[int] | None = None) -> list[Slot]:
    """A checked slot for each parameter with a gradient. New state waits for `commit`."""
    slots: list[Slot] = []
    started: dict[int, dict[str, Any]] = {}
    groups = work.group_indices()
    for index in range(len(work.params)) if indices is None else indices:
        param, grad, group = work.params[index], work.grads[index], groups[index]
        if grad is None:
            continue
        variant = variant_for(variants[group], param, work.states[index])
        if id(param) in started:  # a parameter that is listed twice starts once
            slot = Slot(index, group, variant, param, grad, started[id(param)], is_new=False)
        elif (slot := _slot(work, index, group, variant)).pending:
            started[id(param)] = slot.state
        check(work, slot)
        slots.append(slot)
    return slots


def commit(work: Work, slots: Iterable[Slot]) -> Callable[[], None]:
    """Hands new state to the optimizer, and returns the way to take it back."""
    journal, homes = [], dict[int, Any]()
    for slot in slots:
        if slot.pending is None:
            slot.state = homes.get(id(slot.param), slot.state)
            continue
        own, owner = work.states[slot.index], work.owners[slot.index]
        state = work.optimizer.state[owner] if own is None else own
        was_unstarted = work.unstarted.pop(id(own), None) is not None
        journal.append((slot.index, own, dict(state), was_unstarted))
        for key, value in slot.pending.items():
            if was_unstarted and state.get(key) is not None:  # a compiled function already holds this tensor
                state[key].copy_(value)
            else:
                state[key] = value
        slot.state = work.states[slot.index] = homes[id(slot.param)] = state

    def undo() -> None:
        for index, own, before, was_unstarted in journal:
            if own is None:
                del work.optimizer.state[work.owners[index]]
            else:
                own.clear()
                own.update(before)
            if was_unstarted:
                work.unstarted[id(own)] = own

    return undo
