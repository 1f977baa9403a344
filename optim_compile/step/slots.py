"""Pairs a parameter with its gradient and state, and refuses a bad update before anything is written."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from optim_compile.adapters.distributed import local
from optim_compile.rules.new_state import apply_changes, converted_state, initial_state, late_state
from optim_compile.rules.options import NOISE_COUNTER
from optim_compile.rules.precision import has_other_dtype, variant_for
from optim_compile.rules.rule import FLOAT16, Variant
from optim_compile.runtime.checks import refuse_freed
from optim_compile.runtime.eligibility import LAZY_VIEW

from .work import Work


@dataclass(slots=True, eq=False)
class Slot:
    index: int
    group: int
    variant: Variant
    param: Tensor
    grad: Tensor
    state: dict[str, Any]
    is_new: bool
    pending: dict[str, Any] | None = None  # what `state` holds that the optimizer does not yet
    # Why torch may refuse this update. It then runs eagerly, first and alone, and can be undone.
    risk: str | None = None

    def written(self) -> list[Tensor]:
        return [self.param, *(self.state[key] for key in self.variant.state_keys)]


def lacks_state(variant: Variant, state: dict[str, Any] | None) -> bool:
    for key in variant.initial_keys:
        if state and state.get(key) is not None:
            return False
    return bool(variant.initial_keys)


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


def _check_state(work: Work, slot: Slot) -> None:
    for key in slot.variant.counter_keys:
        counter = slot.state.get(key)
        if not isinstance(counter, Tensor) or counter.numel() != 1:
            raise _refuse_state(work, slot, key, "a tensor of one element")
    for item in slot.variant.buffers:
        buffer, wanted = slot.state.get(item.key), item.shape_for(slot.param)
        if not isinstance(buffer, Tensor) or buffer.shape != wanted:
            whose = "the parameter's shape," if item.per == "element" else "shape"
            raise _refuse_state(work, slot, item.key, f"a tensor of {whose} {tuple(wanted)}")
        # Packed bits mean nothing in another dtype.
        if slot.variant.rule.packing and buffer.dtype is not (dtype := item.dtype_for(slot.param.dtype)):
            name = work.describe(slot.index)
            raise RuntimeError(f"state {item.key!r} of {name} is {buffer.dtype}, but must be {dtype}")


def _risk_in_state(slot: Slot) -> str | None:
    dtype, device = slot.param.dtype, slot.param.device
    for item in slot.variant.buffers:
        key, buffer, kept_as = item.key, slot.state[item.key], item.dtype_for(dtype)
        if buffer.dtype is not kept_as or buffer.device != device:
            return f"its state {key!r} is {buffer.dtype} on {buffer.device}, not {kept_as} on {device}"
        if buffer.is_sparse and not slot.grad.is_sparse:
            return f"its state {key!r} is sparse and its gradient is not"
        if is_expanded(buffer):
            return f"its state {key!r} is an expanded view"
        if buffer.is_neg() or buffer.is_conj():
            return LAZY_VIEW
    if not slot.param.is_meta and any([slot.state[key].is_meta for key in slot.variant.counter_keys]):
        return "a counter in its state is on the meta device"
    return None


def risk_of(work: Work, slot: Slot) -> str | None:
    """Raises if the update can never work. Otherwise it returns why it might not, or None."""
    param, grad, dtype = slot.param, slot.grad, slot.param.dtype
    _check_kind(work, slot)
    _check_state(work, slot)
    has_fit_dtype = grad.dtype is dtype or has_other_dtype(grad, param)
    if grad.shape != param.shape or not has_fit_dtype or grad.device != param.device:
        return "its gradient differs from it in shape, dtype or device"
    if not (dtype.is_floating_point or dtype.is_complex) or dtype.itemsize < 2:
        return f"it is {dtype}"
    if is_expanded(param):
        return "it is an expanded view"
    if param.is_neg() or (dtype.is_complex and (param.is_conj() or grad.is_conj())):
        return LAZY_VIEW
    if not torch.is_inference_mode_enabled() and any([local(x).is_inference() for x in slot.written()]):
        return "it or its state is an inference tensor"
    return _risk_in_state(slot)


def is_expanded(tensor: Tensor) -> bool:
    if tensor.layout is not torch.strided or tensor.is_contiguous() or tensor.numel() == 0:
        return False
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride()))


def _slot(work: Work, index: int, group_index: int, variant: Variant, checks_storage: bool) -> Slot:
    param, grad, own = work.params[index], work.grads[index], work.states[index]
    rule, group, state = variant.rule, work.groups[group_index], own or {}
    is_new = bool(variant.initial_keys) and (lacks_state(variant, own) or id(own) in work.unstarted)
    pending = initial_state(rule, group, work.optimizer.defaults, param, grad) if is_new else {}
    if rule.can_adopt_state or param.dtype in FLOAT16 or NOISE_COUNTER in state:  # Codes come with that key.
        if checks_storage:  # State may start from the parameter, or from other state.
            refuse_freed(type(work.optimizer).__name__, (param, *state.values()))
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


def gather(
    work: Work, variants: list[Variant], indices: Iterable[int] | None = None, checks_storage: bool = False
) -> list[Slot]:
    """A slot for each parameter with a gradient. New state waits for `commit`."""
    slots: list[Slot] = []
    started: dict[int, dict[str, Any]] = {}
    groups = work.group_indices()
    for index in range(len(work.params)) if indices is None else indices:
        param, grad, group = work.params[index], work.grads[index], groups[index]
        if grad is None:
            continue
        variant = variant_for(variants[group], param, grad, work.states[index])
        if id(param) in started:  # a parameter that is listed twice starts once
            slot = Slot(index, group, variant, param, grad, started[id(param)], is_new=False)
        elif (slot := _slot(work, index, group, variant, checks_storage)).pending:
            started[id(param)] = slot.state
        slots.append(slot)
    return slots


def _can_hold(old: Tensor | None, new: Tensor | None) -> bool:
    return old is not None and new is not None and (old.dtype is new.dtype or not new.dim())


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
        changes = slot.pending
        if was_unstarted:  # A compiled function already holds these tensors.
            held = {key: state[key].copy_(x) for key, x in changes.items() if _can_hold(state.get(key), x)}
            changes = changes | held
        apply_changes(state, changes)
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
