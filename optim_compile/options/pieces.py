"""Each option as a small function from a rule to a rule. The result runs on every path, like any rule."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function

from ..adapters.distributed import is_dtensor, local, with_shard
from ..lowerings.rounding import round_stochastically
from ..rule import Buffer, Counter, Elements, Hypers, Rule, State, Update
from ..rule_ops import at_least, squared_norm
from .settings import EMA, NOISE_COUNTER, StepOptions

GRAD_SQUARE = "square_of_grad_norm"


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _grad_square(param: Elements, grad: Elements, state: State, h: Hypers) -> Elements:
    return squared_norm(grad)


def _with_norm(rule: Rule) -> Rule:
    return replace(rule, totals={GRAD_SQUARE: _grad_square, **rule.totals})


def clip_factor(norm: Any, limit: Any, epsilon: float) -> Any:
    return 1 / at_least((norm + epsilon) / limit, 1.0)


def _clipped(inner: Update, epsilon: float, param: Elements, grad: Elements, state: State, h: Hypers) -> Any:
    factor = clip_factor(getattr(h, GRAD_SQUARE) ** 0.5, h.grad_norm_limit, epsilon)
    return inner(param, grad if isinstance(factor, float) and factor == 1 else grad * factor, state, h)


def _with_clipping(rule: Rule) -> Rule:
    return replace(
        rule,
        update=partial(_clipped, rule.update, rule.clip_epsilon),
        totals={name: partial(_clipped, total, rule.clip_epsilon) for name, total in rule.totals.items()},
        shared=(*rule.shared, "grad_norm_limit"),
    )


def _average(param: Elements, state: State, h: Hypers) -> None:
    if (stored := state.param_dtype.to_real()).itemsize == 2:
        param = param.to(stored).to(torch.float32)  # a kernel has not rounded it yet
    getattr(state, EMA).lerp_(param, h.ema_weight)


def start_average(param: Tensor, position: int = 0) -> Tensor:
    return param.detach().to(at_least_float32(param.dtype), copy=True)


def _with_average(rule: Rule) -> Rule:
    average = Buffer(EMA, dtype=at_least_float32, start=start_average)
    return replace(rule, finish=_average, state=(*rule.state, average), shared=(*rule.shared, "ema_weight"))


def _stored_as(state_dtype: torch.dtype | None, param_dtype: torch.dtype) -> torch.dtype:
    return param_dtype if state_dtype is None or param_dtype.is_complex else state_dtype


def _rounded(x: Any, counter: Any, stream: int) -> Any:
    if not isinstance(x, Tensor):  # a list that acts like one
        return handle_torch_function(_rounded, (x,), x, counter, stream)
    rounded = round_stochastically(local(x), counter, stream)
    return with_shard(x, rounded) if is_dtensor(x) else rounded


def _widened(
    inner: Update,
    keys: tuple[str, ...],
    state_dtype: torch.dtype | None,
    rounds_param: bool,
    param: Elements,
    grad: Elements,
    state: State,
    h: Hypers,
) -> Any:
    """Runs `inner` in float32 or wider, and rounds what goes back to bfloat16 stochastically."""
    wide = at_least_float32(state.param_dtype.to_real())
    present = [key for key in keys if hasattr(state, key)]
    for key in present:
        setattr(state, key, getattr(state, key).to(wide))
    wide_param = param.to(wide)
    inner(wide_param, grad.to(wide), state, h)
    if hasattr(state, NOISE_COUNTER):
        counter = getattr(state, NOISE_COUNTER) + 1
        setattr(state, NOISE_COUNTER, counter)
        if isinstance(counter, float):
            counter = torch.tensor(counter, dtype=torch.float64, device="cpu")
        for stream, key in enumerate(present):
            if _stored_as(state_dtype, state.param_dtype) == torch.bfloat16:
                setattr(state, key, _rounded(getattr(state, key).float(), counter, stream))
        if rounds_param and state.param_dtype == torch.bfloat16:
            wide_param = _rounded(wide_param, counter, len(present))
    if wide_param is not param:
        param.copy_(wide_param)


def _first_count(seed: int, param: Tensor, position: int) -> int:
    """Far apart for each seed and each parameter. It is hashed before use."""
    return (seed * 0x2545F491 + position * 0x3779B9D1) % (1 << 31)


def _with_storage(rule: Rule, state_dtype: torch.dtype | None, rounds_param: bool, seed: int) -> Rule:
    stored_as = partial(_stored_as, state_dtype)
    state = [replace(item, dtype=stored_as) if isinstance(item, Buffer) else item for item in rule.state]
    keys = tuple(item.key for item in state if isinstance(item, Buffer))
    if rounds_param or (keys and state_dtype == torch.bfloat16):
        state.append(Counter(NOISE_COUNTER, dtype=torch.float64, start=partial(_first_count, seed)))
    return replace(
        rule, update=partial(_widened, rule.update, keys, state_dtype, rounds_param), state=tuple(state)
    )


@cache
def _composed(rule: Rule, options: StepOptions) -> Rule:
    if options.max_grad_norm is not None:
        rule = _with_clipping(rule)
    if options.needs_norm:
        rule = _with_norm(rule)
    if options.changes_storage:
        rule = _with_storage(rule, options.state_dtype, options.stochastic_rounding, options.rounding_seed)
    return rule if options.ema_decay is None else _with_average(rule)


def composed(rule: Rule, options: StepOptions) -> Rule:
    """The options' numbers arrive at run time, so they select no rule and no kernel."""
    numbers: Any = {
        name: 1.0 for name in ("max_grad_norm", "ema_decay") if getattr(options, name) is not None
    }
    return _composed(rule, replace(options, **numbers))


def shared_scalars(options: StepOptions) -> dict[str, Any]:
    return {"grad_norm_limit": options.max_grad_norm, "ema_weight": 1 - (options.ema_decay or 0)}
