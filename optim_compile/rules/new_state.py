"""Creates a parameter's state, and brings existing state in line with a rule that has changed."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from optim_compile.adapters.distributed import local

from .options import REMAINDER
from .packed import decoded, encoded, is_coded, scale_key
from .rule import Buffer, Counter, Group, Rule

_FLOAT16_UNDERFLOW = 2.0**-25


def make_counter(counter: Counter, value: float | Tensor, param: Tensor, group: Group) -> Tensor:
    """With the dtype and device that `torch.optim` expects to find in a checkpoint."""
    fused = group.get("fused")
    wide = torch.get_default_dtype() == torch.float64 and not (fused and counter.key == "step")
    device = param.device if fused or counter.on_device or group.get("capturable") else "cpu"
    dtype = counter.dtype or (torch.float64 if wide else torch.float32)
    return torch.full((), float(value), dtype=dtype, device=device)


def _make_buffer(buffer: Buffer, value: float | Tensor, like: Tensor) -> Tensor:
    number, dtype = float(value), buffer.dtype_for(like.dtype)
    if buffer.per != "element":
        return like.new_full(buffer.shape_for(like), number, dtype=dtype)
    if number == 0:
        return torch.zeros_like(like, dtype=dtype)
    return torch.full_like(like, complex(number, number) if like.is_complex() else number, dtype=dtype)


def initial_state(
    rule: Rule, group: Group, defaults: Group, param: Tensor, grad: Tensor | None = None
) -> dict[str, Any]:
    """Without what `late_state` adds."""
    like = grad if grad is not None and grad.is_sparse and rule.sparse == "whole" else param
    state = {}
    for item in rule.state:
        if item.start is not None:
            continue
        value = item.initial(group, defaults) if callable(item.initial) else item.initial
        if isinstance(item, Counter):
            state[item.key] = make_counter(item, value, param, group)
        elif item.per == "block" or not (item.when is None or rule.flag(group, item.when, param)):
            continue
        elif rule.packing and item.key in rule.packing.coded:
            values = torch.full_like(param, float(value), dtype=torch.float32) if value else None
            state |= encoded(item.key, values, param, item.dtype_for(param.dtype))
        else:
            state[item.key] = _make_buffer(item, value, like)
    return state


def late_state(
    rule: Rule, group: Group, param: Tensor, position: int, state: dict[str, Any]
) -> dict[str, Any]:
    """What is missing from `state` and can start at any step."""
    added = {}
    for item in rule.state:
        if item.start is not None and state.get(item.key) is None:
            value = item.start(param, position)
            added[item.key] = make_counter(item, value, param, group) if isinstance(item, Counter) else value
    return added


def converted_state(rule: Rule, group: Group, param: Tensor, state: dict[str, Any]) -> dict[str, Any]:
    """What `state` holds in another form than the rule keeps it in. None stands for a key that must go."""
    converted: dict[str, Any] = {}
    for item in rule.state:
        value = state.get(item.key)
        if isinstance(item, Counter):
            if item.saved_as_int and isinstance(value, (int, float)):
                converted[item.key] = make_counter(item, value, param, group)
        elif isinstance(value, Tensor) and value.dtype != item.dtype_for(param.dtype):
            converted |= _converted_buffer(rule, item, param, state)
    return converted


def _converted_buffer(rule: Rule, item: Buffer, param: Tensor, state: dict[str, Any]) -> dict[str, Any]:
    key, dtype, value = item.key, item.dtype_for(param.dtype), state[item.key]
    if rule.packing and key in rule.packing.coded:
        # State that does not fit its parameter stays as it is, for the step to refuse.
        if local(value).shape != local(param).shape or not value.is_floating_point():
            return {}
        wide = convert_buffer(replace(item, dtype=None), state, torch.float32)
        return encoded(key, wide.to_dense() if wide.is_sparse else wide, param, dtype)
    if key == REMAINDER and value.dtype is torch.int32:  # A checkpoint holds it so.
        return {key: value.to(dtype)}
    if is_coded(state, key):
        return {key: decoded(state, key).to(dtype), scale_key(key): None}
    if item.has_own_dtype(param) and dtype.to_real().is_floating_point:
        return {key: convert_buffer(item, state, param.dtype)}
    return {}


def apply_changes(state: dict[str, Any], changes: dict[str, Any]) -> None:
    for key, value in changes.items():
        if value is None:
            state.pop(key, None)
        else:
            state[key] = value


def convert_buffer(buffer: Buffer, state: dict[str, Any], param_dtype: torch.dtype) -> Tensor:
    value: Tensor = state[buffer.key]
    converted = value.to(buffer.dtype_for(param_dtype))
    first = state.get(buffer.square_of or "")
    if value.dtype != torch.float16 or not isinstance(first, Tensor) or first.shape != value.shape:
        return converted
    # A second moment that has underflowed would give a huge step. This is a safe one of the values that
    # float16 rounds to zero, and is zero only where the first moment is.
    lost = first.to(converted.dtype).square().clamp_max_(_FLOAT16_UNDERFLOW)
    return torch.where(converted == 0, lost, converted)
