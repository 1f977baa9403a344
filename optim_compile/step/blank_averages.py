"""Averages that have their place in the state, but no value yet.

`torch.distributed.checkpoint` loads only into state that exists, and makes it with a dummy step. The
weights at that step are usually about to be replaced, so the average must not start from them. A blank
average is all negative zeros: that mark needs no key of its own, and survives saving and resharding.
"""

from collections.abc import Callable, Iterable, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_compile.adapters.distributed import local
from optim_compile.adapters.tracing import is_fake
from optim_compile.rules.options import EMA
from optim_compile.rules.precision import at_least_float32
from optim_compile.rules.rule import is_on_host
from optim_compile.runtime.memory import fits_storage, has_address

States = Iterable[tuple[Tensor, Any]]  # parameters, each with its state or None


def state_of(optimizer: Optimizer) -> MutableMapping[Any, Any]:
    """An optimizer without a rule may have no `state`, or something else under that name."""
    state = getattr(optimizer, "state", None)
    return state if isinstance(state, MutableMapping) else {}


def states_of(optimizer: Optimizer) -> States:
    """A state that is not a dictionary counts as none."""
    state = state_of(optimizer)
    for group in optimizer.param_groups:
        for param in group["params"]:
            entry = state.get(param)
            yield param, entry if type(entry) is dict or isinstance(entry, MutableMapping) else None


def _values(tensor: Tensor) -> Tensor:
    values = local(tensor).detach()
    return torch.view_as_real(values) if values.is_complex() else values


def _is_all_zero(tensor: Tensor) -> bool:
    tensor = local(tensor)
    return not (tensor.is_meta or is_fake(tensor) or tensor.any())


def is_blank(average: Tensor) -> bool:
    return _is_all_zero(average) and bool(_values(average).signbit().all())


def _make_blank(average: Tensor) -> Tensor:
    _values(average).fill_(-0.0)
    return average


def reserve_averages(optimizer: Optimizer, is_averaged: Callable[[dict[str, Any]], bool]) -> None:
    """For parameters that have state already, since those get no dummy step."""
    averaged = {param for group in filter(is_averaged, optimizer.param_groups) for param in group["params"]}
    for param, state in states_of(optimizer):
        if state and param.requires_grad and param in averaged and EMA not in state:
            state[EMA] = _make_blank(torch.empty_like(param, dtype=at_least_float32(param.dtype)))


def has_blanks(optimizer: Optimizer) -> bool:
    averages = (state[EMA] for _, state in states_of(optimizer) if state and EMA in state)
    return any(map(is_blank, averages))


def _is_zero(lr: object) -> bool:
    return (not isinstance(lr, Tensor) or is_on_host(lr)) and bool(lr == 0)


def is_dummy_step(optimizer: Optimizer) -> bool:
    """One that would start the averages, at a learning rate of zero and with gradients of zero."""
    for group in optimizer.param_groups:
        if (type(lr := group.get("lr", 0)) is float and lr) or not _is_zero(lr):
            return False
    states = list(states_of(optimizer))
    if any(state and EMA in state for _, state in states):
        return False
    grads = [param.grad for param, _ in states if param.grad is not None]
    return bool(grads) and all(map(_is_all_zero, grads))


@torch.no_grad()
def start_blanks(states: States) -> bool:
    """Starts blank averages from the weights. Returns False if freed storage kept it from looking at all."""
    pairs = [(local(state[EMA]), local(param)) for param, state in states if state and EMA in state]
    whole = [pair for pair in pairs if all(fits_storage(x) for x in pair if has_address(x))]
    for average, param in whole:  # The step refuses freed storage, or leaves it alone.
        if is_blank(average):
            average.copy_(param)
    return len(whole) == len(pairs)


def make_all_blank(optimizer: Optimizer) -> None:
    for _, state in states_of(optimizer):
        if state and EMA in state:
            _make_blank(state[EMA])
