"""Pairs each parameter with its gradient and state, and refuses a bad step before anything is written."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .rule import Counter, Group, Rule, Variant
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
    # Why only running it can tell whether eager accepts this update.
    doubt: str | None = None

    def written(self) -> list[Tensor]:
        return [self.param, *(self.state[key] for key in self.variant.state_keys)]


def make_counter(counter: Counter, value: float | Tensor, param: Tensor, group: Group) -> Tensor:
    """With the dtype and device that `torch.optim` expects to find in a checkpoint."""
    fused = group.get("fused")
    wide = torch.get_default_dtype() == torch.float64 and not (fused and counter.key == "step")
    device = param.device if fused or counter.on_device or group.get("capturable") else "cpu"
    return torch.full((), float(value), dtype=torch.float64 if wide else torch.float32, device=device)


def _make_buffer(value: float | Tensor, like: Tensor) -> Tensor:
    number = float(value)
    if number == 0:
        return torch.zeros_like(like)
    return torch.full_like(like, complex(number, number) if like.is_complex() else number)


def initial_state(
    rule: Rule, group: Group, defaults: Group, param: Tensor, grad: Tensor | None = None
) -> dict[str, Any]:
    like = grad if grad is not None and grad.is_sparse and rule.sparse == "whole" else param
    state = {}
    for item in rule.state:
        value = item.initial(group, defaults) if callable(item.initial) else item.initial
        if isinstance(item, Counter):
            state[item.key] = make_counter(item, value, param, group)
        elif item.when is None or rule.flag(group, item.when):
            state[item.key] = _make_buffer(value, like)
    return state


def lacks_state(variant: Variant, state: dict[str, Any] | None) -> bool:
    for key in variant.state_keys:
        if state and state.get(key) is not None:
            return False
    return bool(variant.state_keys)


def _refuse_state(work: Work, slot: Slot, key: str, wanted: str) -> Exception:
    name, value = work.describe(slot.index), slot.state.get(key)
    if value is None:
        return KeyError(f"the state of {name} has no `{key}`; was it saved with other options?")
    found = f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"is a {type(value).__name__}"
    return RuntimeError(f"state {key!r} of {name} {found}, but must be {wanted}")


def _check_sparse(work: Work, slot: Slot) -> None:
    name = type(work.optimizer).__name__
    if slot.variant.rule.sparse == "refuse":
        raise RuntimeError(f"{name} does not support sparse gradients ({work.describe(slot.index)})")
    if slot.variant.flags.get("has_weight_decay"):
        raise RuntimeError(f"{name} cannot combine weight_decay with sparse gradients")


def check(work: Work, slot: Slot) -> None:
    """Raises on what can never work, and notes on the slot what might not."""
    param, grad, state = slot.param, slot.grad, slot.state
    shape, dtype, device = param.shape, param.dtype, param.device
    if grad.is_sparse:
        _check_sparse(work, slot)
    if grad.shape != shape or grad.dtype is not dtype or grad.device != device:
        slot.doubt = "its gradient differs from it in shape, dtype or device"
    elif not (dtype.is_floating_point or dtype.is_complex) or dtype.itemsize < 2:
        slot.doubt = f"it is {dtype}"
    elif not param.is_contiguous() and is_expanded(param):
        slot.doubt = "it is an expanded view"
    elif param.is_neg() or (dtype.is_complex and (param.is_conj() or grad.is_conj())):
        slot.doubt = LAZY_VIEW
    if slot.is_new:
        return
    for key in slot.variant.counter_keys:
        counter = state.get(key)
        if not isinstance(counter, Tensor) or counter.numel() != 1:
            raise _refuse_state(work, slot, key, "a tensor of one element")
    for key in slot.variant.buffer_keys:
        buffer = state.get(key)
        if not isinstance(buffer, Tensor) or buffer.shape != shape:
            raise _refuse_state(work, slot, key, f"a tensor of the parameter's shape, {tuple(shape)}")
        if buffer.dtype is not dtype or buffer.device != device:
            slot.doubt = f"its state {key!r} is {buffer.dtype} on {buffer.device}, not {dtype} on {device}"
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


def gather(work: Work, variants: list[Variant], indices: Iterable[int] | None = None) -> list[Slot]:
    """A checked slot for each parameter with a gradient. New state waits for `commit`."""
    slots = []
    groups, created = work.group_indices(), {}
    for index in range(len(work.params)) if indices is None else indices:
        grad = work.grads[index]
        if grad is None:
            continue
        group, param, state = groups[index], work.params[index], work.states[index]
        variant, is_new = variants[group], False
        if variant.state_keys and (lacks_state(variant, state) or id(state) in work.unstarted):
            is_new = id(param) not in created  # a parameter that is listed twice starts once
            if is_new:
                created[id(param)] = initial_state(
                    variant.rule, work.groups[group], work.optimizer.defaults, param, grad
                )
            state = created[id(param)]
        slot = Slot(index, group, variant, param, grad, state or {}, is_new)
        check(work, slot)
        slots.append(slot)
    return slots


def commit(work: Work, slots: Iterable[Slot]) -> None:
    """Hands new state to the optimizer, once nothing can refuse the step."""
    for slot in slots:
        if not slot.is_new:
            continue
        state = work.states[slot.index]
        if work.unstarted.pop(id(state), None) is None:
            state = work.states[slot.index] = work.optimizer.state[work.owners[slot.index]]
        for key, value in slot.state.items():
            if state.get(key) is None:
                state[key] = value
            else:  # a compiled function already holds this tensor
                state[key].copy_(value)
        slot.state = state
