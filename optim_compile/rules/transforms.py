"""Each option as a small function from a rule to a rule. The result runs on every path, like any rule."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .ops import at_least, squared_norm, where
from .options import EMA, NO_OPTIONS, StepOptions
from .precision import at_least_float32, with_storage
from .rule import GRAD_SQUARE, Buffer, Elements, Hypers, Rule, State, Update

EMA_WEIGHT = "ema_weight"


def _grad_square(param: Elements, grad: Elements, state: State, h: Hypers) -> Elements:
    return squared_norm(grad if grad.dtype is param.dtype else grad.to(at_least_float32(param.dtype)))


def _with_norm(rule: Rule) -> Rule:
    return replace(rule, totals={GRAD_SQUARE: _grad_square, **rule.totals})


def clip_factor(norm: Any, limit: Any, epsilon: float) -> Any:
    """Without a limit it is 1, even if the norm is not finite."""
    return where(limit < math.inf, 1 / at_least((norm + epsilon) / limit, 1.0), 1.0)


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
    average = Buffer(EMA, dtype=at_least_float32, start=start_average, in_8_bits=False)
    return replace(rule, finish=_average, state=(*rule.state, average), shared=(*rule.shared, EMA_WEIGHT))


def _composed(options: StepOptions, rule: Rule) -> Rule:
    if options.max_grad_norm is not None:
        rule = _with_clipping(rule)
    if options.needs_norm:
        rule = _with_norm(rule)
    if options.changes_storage:
        rule = with_storage(rule, options)
    return rule if options.ema_decay is None else _with_average(rule)


def composed(rule: Rule, options: StepOptions) -> Rule:
    """The options' numbers arrive at run time, so they select no rule and no kernel."""
    if options is NO_OPTIONS:
        return rule
    numbers: Any = {
        name: 1.0 for name in ("max_grad_norm", "ema_decay") if getattr(options, name) is not None
    }
    options = replace(options, process_group=None, **numbers)
    return rule if options == NO_OPTIONS else rule.derived(options, partial(_composed, options))


def shared_scalars(max_grad_norm: float | None, ema_decay: float | None) -> dict[str, Any]:
    values = {
        "grad_norm_limit": max_grad_norm,
        EMA_WEIGHT: None if ema_decay is None else 1 - float(ema_decay),
    }
    return {name: value for name, value in values.items() if value is not None}
