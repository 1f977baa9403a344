"""Rules whose state is stored in another dtype than the one that they compute in."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from optim_compile.adapters.distributed import is_dtensor, local, with_shard
from optim_compile.lowerings.ir.rounding import round_stochastically, round_to_level

from .ops import squared_norm
from .options import EMA, MASTER_KEYS, NOISE_COUNTER, StepOptions
from .packed import LEAST_CODED_SIZE, coded_keys, packed, warn_of_undeclared
from .rule import (
    FLOAT16,
    GRAD_SQUARE,
    REAL_DTYPES,
    Buffer,
    Counter,
    Elements,
    Hypers,
    Rule,
    State,
    Storage,
    Update,
    Variant,
)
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


def _stored_as(state_dtype: torch.dtype | None, param_dtype: torch.dtype) -> torch.dtype:
    return at_least_float32(param_dtype) if param_dtype.is_complex or state_dtype is None else state_dtype


def _with_buffers_in(rule: Rule, dtype: torch.dtype | None, keys: tuple[str, ...]) -> Rule:
    """Without a dtype, they are float32 or as wide as their parameter."""
    stored_as = partial(_stored_as, dtype)
    state = (replace(item, dtype=stored_as) if item.key in keys else item for item in rule.state)  # type: ignore[arg-type]
    return replace(rule, state=tuple(state))


def _rounded(x: object, rounding: Callable[..., Tensor], *arguments: Any) -> Any:
    if not isinstance(x, Tensor):  # a list that acts like one
        return handle_torch_function(_rounded, (x,), x, rounding, *arguments)
    rounded = rounding(local(x), *arguments)
    return with_shard(x, rounded) if is_dtensor(x) else rounded


def _noise_counter(values: dict[str, Any]) -> Any:
    count = values[NOISE_COUNTER]
    return count.held if isinstance(count, Scalar) else torch.tensor(count, dtype=torch.float64, device="cpu")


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
    values[NOISE_COUNTER] = values[NOISE_COUNTER] + 1
    counter = _noise_counter(values)
    present = [item for item in buffers if item.key in values]
    for stream, item in enumerate(present):
        if item.dtype_for(state.param_dtype) == torch.bfloat16:
            values[item.key] = _rounded(values[item.key].float(), round_stochastically, counter, stream)
    if rounds_param and state.param_dtype == torch.bfloat16:
        param.copy_(_rounded(param, round_stochastically, counter, len(present)))


def _first_count(seed: int, param: Tensor, position: int) -> int:
    """Far apart for each seed and each parameter. It is hashed before use."""
    return (seed * 0x2545F491 + position * 0x3779B9D1) % (1 << 31)


def _with_noise(rule: Rule, rounds_param: bool, seed: int) -> Rule:
    buffers = tuple(item for item in rule.state if isinstance(item, Buffer) and item.key != EMA)
    counter = Counter(NOISE_COUNTER, dtype=torch.float64, start=partial(_first_count, seed))
    update = partial(_rounding, rule.update, buffers, rounds_param)
    return replace(rule, update=update, state=(*rule.state, counter))


def with_storage(rule: Rule, options: StepOptions) -> Rule:
    """What suits only some parameters is left to `variant_for`."""
    has_codes, keys = options.state_dtype is torch.int8, _buffer_keys(rule)
    if options.state_dtype is not None or options.master_weights:
        rule = _with_buffers_in(rule, None if has_codes else options.state_dtype, keys)
    if options.stochastic_rounding or (keys and options.state_dtype is torch.bfloat16):
        rule = _with_noise(rule, options.stochastic_rounding, options.rounding_seed)
    if has_codes:
        warn_of_undeclared(rule)
    if has_codes or options.master_weights:
        rule = replace(rule, storage=Storage(has_codes, options.master_weights, options.rounding_seed))
    return _in_float32(rule)


def _rounding_to_levels(
    inner: Update, keys: tuple[str, ...], param: Elements, grad: Elements, state: State, h: Hypers
) -> None:
    inner(param, grad, state, h)
    values = state.__dict__
    counter = _noise_counter(values)
    for key in keys:
        values[key] = _rounded(values[key].float(), round_to_level, counter)


def _wide_square(param: Elements, grad: Elements, state: State, h: Hypers) -> Any:
    """Eager would round the norm of a bfloat16 gradient, and the run would not be that of float32."""
    return squared_norm(grad.to(at_least_float32(grad.dtype)))


def _for_packing(coded: tuple[str, ...], master: str | None, rule: Rule) -> Rule:
    assert rule.storage is not None
    name = rule.name
    if coded and all(item.key != NOISE_COUNTER for item in rule.state):
        rule = _with_noise(rule, False, rule.storage.seed)
    if coded:
        rule = replace(rule, update=partial(_rounding_to_levels, rule.update, coded))
    if master and GRAD_SQUARE in rule.totals:
        rule = replace(rule, totals={**rule.totals, GRAD_SQUARE: _wide_square})
    return packed(rule.named(name), coded, master)


def _packed_variant(variant: Variant, storage: Storage, param: Tensor, grad: Tensor | None) -> Variant | None:
    # A sparse gradient updates rows, and those share blocks. Without a gradient, its kind is not known.
    is_dense = variant.rule.sparse == "refuse" if grad is None else not grad.is_sparse
    takes_codes = storage.has_codes and is_dense and param.numel() >= LEAST_CODED_SIZE
    coded = coded_keys(variant) if takes_codes and param.is_floating_point() else ()
    master = MASTER_KEYS.get(param.dtype) if storage.has_master else None
    if not (coded or master):
        return None
    return variant.rule.derived((coded, master), partial(_for_packing, coded, master)).variant_with(
        variant.flags
    )


def _for_narrow_tensors(narrow_keys: tuple[str, ...], rule: Rule) -> Rule:
    return _in_float32(_with_buffers_in(rule, torch.bfloat16, narrow_keys))


def variant_for(
    group_variant: Variant, param: Tensor, grad: Tensor | None, state: dict[str, Any] | None
) -> Variant:
    """The variant for one parameter. It computes in float32 if dtypes are mixed, or are float16."""
    variant, dtype = group_variant.for_parameter(param), param.dtype
    if storage := variant.rule.storage:
        return _packed_variant(variant, storage, param, grad) or variant
    narrow_keys = _bfloat16_keys(variant, state) if state and dtype is torch.float32 else ()
    # Plain SGD is one op, which torch widens by itself.
    is_float16 = dtype in FLOAT16 and bool(variant.buffers or not variant.rule.name)
    if not (narrow_keys or is_float16 or (grad is not None and has_other_dtype(grad, param))):
        return variant
    rule = variant.rule.derived(narrow_keys, partial(_for_narrow_tensors, narrow_keys))
    return rule.variant_with(group_variant.flags).for_parameter(param)


def has_other_dtype(grad: Tensor, param: Tensor) -> bool:
    """Whether they differ as `Tensor.grad_dtype` lets them, and in a way that a step can take."""
    return grad.dtype is not param.dtype and grad.dtype in REAL_DTYPES and param.dtype in REAL_DTYPES


def _bfloat16_keys(variant: Variant, state: dict[str, Any]) -> tuple[str, ...]:
    """The buffers that the user has made bfloat16, unless an option decides their dtype."""
    return tuple(
        [
            item.key
            for item in variant.buffers
            if getattr(state.get(item.key), "dtype", None) is torch.bfloat16 and item.dtype is None
        ]
    )
