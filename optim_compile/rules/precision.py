"""Rules whose state is stored in another dtype than the one that they compute in."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from optim_compile.adapters.distributed import is_dtensor, local, with_shard
from optim_compile.lowerings.ir.rounding import round_stochastically

from .options import EMA, NOISE_COUNTER
from .rule import FLOAT16, GRAD_SQUARE, Buffer, Counter, Elements, Hypers, Rule, State, Update, Variant
from .scalars import Scalar


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _buffer_keys(rule: Rule) -> tuple[str, ...]:
    return tuple(item.key for item in rule.state if isinstance(item, Buffer) and item.key != EMA)


def _widened(
    inner: Update,
    keys: tuple[str, ...],
    is_total: bool,
    param: Elements,
    grad: Elements,
    state: State,
    h: Hypers,
) -> Any:
    wide, values = at_least_float32(state.param_dtype.to_real()), state.__dict__
    for key in keys:
        if key in values:
            values[key] = values[key].to(wide)
    wide_param = param.to(wide)
    result = inner(wide_param, grad.to(wide), state, h)
    if wide_param is not param and not is_total:
        param.copy_(wide_param)
    return result


def _in_float32(rule: Rule) -> Rule:
    """The rule gets copies in float32 of what is narrower. The gradient norm is safe without them."""
    keys = _buffer_keys(rule)
    totals = {
        name: total if name == GRAD_SQUARE else partial(_widened, total, keys, True)
        for name, total in rule.totals.items()
    }
    return replace(rule, update=partial(_widened, rule.update, keys, False), totals=totals)


def _stored_as(state_dtype: torch.dtype, param_dtype: torch.dtype) -> torch.dtype:
    return at_least_float32(param_dtype) if param_dtype.is_complex else state_dtype


def _with_buffers_in(rule: Rule, dtype: torch.dtype, keys: tuple[str, ...]) -> Rule:
    stored_as = partial(_stored_as, dtype)
    state = (replace(item, dtype=stored_as) if item.key in keys else item for item in rule.state)  # type: ignore[arg-type]
    return replace(rule, state=tuple(state))


def _rounded(x: object, counter: Any, stream: int) -> Any:
    if not isinstance(x, Tensor):  # a list that acts like one
        return handle_torch_function(_rounded, (x,), x, counter, stream)
    rounded = round_stochastically(local(x), counter, stream)
    return with_shard(x, rounded) if is_dtensor(x) else rounded


def _rounding(
    inner: Update,
    buffers: tuple[Buffer, ...],
    rounds_param: bool,
    param: Elements,
    grad: Elements,
    state: State,
    h: Hypers,
) -> None:
    """Rounds stochastically what is about to go back to bfloat16."""
    inner(param, grad, state, h)
    values = state.__dict__
    count = values[NOISE_COUNTER] = values[NOISE_COUNTER] + 1
    counter = (
        count.held if isinstance(count, Scalar) else torch.tensor(count, dtype=torch.float64, device="cpu")
    )
    present = [item for item in buffers if item.key in values]
    for stream, item in enumerate(present):
        if item.dtype_for(state.param_dtype) == torch.bfloat16:
            values[item.key] = _rounded(values[item.key].float(), counter, stream)
    if rounds_param and state.param_dtype == torch.bfloat16:
        param.copy_(_rounded(param, counter, len(present)))


def _first_count(seed: int, param: Tensor, position: int) -> int:
    """Far apart for each seed and each parameter. It is hashed before use."""
    return (seed * 0x2545F491 + position * 0x3779B9D1) % (1 << 31)


def with_storage(rule: Rule, state_dtype: torch.dtype | None, rounds_param: bool, seed: int) -> Rule:
    if state_dtype is not None:
        rule = _with_buffers_in(rule, state_dtype, _buffer_keys(rule))
    buffers = tuple(item for item in rule.state if isinstance(item, Buffer))
    if rounds_param or (buffers and state_dtype == torch.bfloat16):
        counter = Counter(NOISE_COUNTER, dtype=torch.float64, start=partial(_first_count, seed))
        update = partial(_rounding, rule.update, buffers, rounds_param)
        rule = replace(rule, update=update, state=(*rule.state, counter))
    return _in_float32(rule)


def _for_narrow_tensors(narrow_keys: tuple[str, ...], rule: Rule) -> Rule:
    return _in_float32(_with_buffers_in(rule, torch.bfloat16, narrow_keys))


def variant_for(group_variant: Variant, param: Tensor, state: dict[str, Any] | None) -> Variant:
    """The variant for one parameter, which computes in float32 if it is float16 or has bfloat16 moments."""
    variant = group_variant.for_parameter(param)
    narrow_keys: tuple[str, ...] = ()
    if param.dtype in FLOAT16:
        if variant.rule.name and not variant.buffers:
            return variant  # plain SGD is one op, which torch widens by itself
    elif param.dtype is not torch.float32 or not state or not (narrow_keys := _bfloat16_keys(variant, state)):
        return variant
    rule = variant.rule.derived(narrow_keys, partial(_for_narrow_tensors, narrow_keys))
    return rule.variant_with(group_variant.flags).for_parameter(param)


def _bfloat16_keys(variant: Variant, state: dict[str, Any]) -> tuple[str, ...]:
    """The buffers that the user has made bfloat16, unless an option decides their dtype."""
    return tuple(
        [
            item.key
            for item in variant.buffers
            if getattr(state.get(item.key), "dtype", None) is torch.bfloat16 and item.dtype is None
        ]
    )
