"""Exports weights that an optimizer keeps beside the model's."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from optim_compile.adapters.distributed import reshard
from optim_compile.rules.options import MASTER_KEYS
from optim_compile.rules.packed import master_of
from optim_compile.step.blank_averages import states_of

from .optimizer import stepper_of
from .wrapper_stepper import WrapperStepper
from .wrappers import unwrapped


def with_inner(optimizer: Optimizer) -> list[Optimizer]:
    """What a wrapper keeps may be in the state of its inner optimizers, which come first."""
    stepper = stepper_of(optimizer)
    inners = stepper.inners if isinstance(stepper, WrapperStepper) else ()
    return [*(each for inner in inners for each in with_inner(inner)), optimizer]


def state_dict_with(model: Module, replacements: Mapping[Tensor, Tensor]) -> dict[str, Any]:
    """A copy of `model.state_dict()`, with other values for some of its parameters."""
    state_dict = model.state_dict(keep_vars=True)
    copies: dict[Tensor, Tensor] = {}  # Tied weights stay tied.
    for name, value in state_dict.items():
        if isinstance(value, Tensor):
            if value not in copies:
                copies[value] = replacements.get(value, value).detach().clone()
            state_dict[name] = copies[value]
    return state_dict


def _widened(param: Tensor) -> Tensor | None:
    return param.detach().float() if param.dtype in MASTER_KEYS else None


@torch.no_grad()
def master_state_dict(optimizer: Optimizer, model: Module) -> dict[str, Any]:
    """A copy of `model.state_dict()` with float32 master weights for its half-precision parameters."""
    reshard(model)
    optimizers, states = with_inner(unwrapped(optimizer)), dict[Tensor, Any]()
    for each in optimizers:  # A wrapper's own state may come before the one that has the rest of a weight.
        for param, state in states_of(each):
            if MASTER_KEYS.get(param.dtype) not in states.get(param, ()):
                states[param] = state or {}
    masters = {
        param: master_of(param, state) for param, state in states.items() if param.dtype in MASTER_KEYS
    }
    for stepper in filter(None, map(stepper_of, optimizers)):
        if stepper.team.peers:
            masters |= stepper.team.peers.from_owners(masters, _widened)
            states |= dict.fromkeys(stepper.team.peers.parameters())
    params = set(model.parameters())
    if params.isdisjoint(states):
        raise ValueError("none of the model's parameters belongs to this optimizer")
    others = {param: wide for param in params.difference(masters) if (wide := _widened(param)) is not None}
    return state_dict_with(model, masters | others)
