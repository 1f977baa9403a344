"""Using the average that `ema_decay` keeps."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from optim_compile.adapters.distributed import reshard
from optim_compile.rules.transforms import start_average
from optim_compile.step.averages import averages_in, parameters_of
from optim_compile.step.blank_averages import is_blank

from .optimizer import options_of, stepper_of
from .wrapper_stepper import WrapperStepper
from .wrappers import unwrapped


def _with_inner(optimizer: Optimizer) -> list[Optimizer]:
    """A wrapper's averages may be in the state of its inner optimizers, which come first."""
    stepper = stepper_of(optimizer)
    inners = stepper.inners if isinstance(stepper, WrapperStepper) else ()
    return [*(each for inner in inners for each in _with_inner(inner)), optimizer]


def _averages(optimizer: Optimizer, model: Module) -> dict[Tensor, Tensor]:
    """A parameter that has never been updated has none, and stands for itself."""
    reshard(model)
    owned, optimizers = parameters_of(optimizer), _with_inner(optimizer)
    averages = {param: average for each in optimizers for param, average in averages_in(each).items()}
    averages |= {param: start_average(param) for param, average in averages.items() if is_blank(average)}
    if not averages and all(options_of(each).ema_decay is None for each in optimizers):
        raise ValueError("this optimizer keeps no average; give it `ema_decay=`")
    for each in optimizers:
        if (stepper := stepper_of(each)) and stepper.team.peers:
            averages |= stepper.team.peers.all_averages(averages)
    params = set(model.parameters())
    if params.isdisjoint([*owned, *averages]):
        raise ValueError("none of the model's parameters belongs to this optimizer")
    return {param: average for param, average in averages.items() if param in params}


def _show_average(optimizer: Optimizer, is_shown: bool) -> bool:
    """Returns whether it was shown before. A step is refused while it is."""
    was_shown = False
    for stepper in filter(None, map(stepper_of, _with_inner(optimizer))):
        was_shown, stepper.shows_average = stepper.shows_average, is_shown
    return was_shown


@contextmanager
def ema_weights(optimizer: Optimizer, model: Module) -> Iterator[None]:
    """Gives the model its averaged weights for the length of the block.

    Buffers are not averaged. They may change inside the block, and are put back with the weights.
    """
    optimizer = unwrapped(optimizer)
    averages = _averages(optimizer, model)
    with torch.no_grad():
        saved = [(tensor, tensor.clone()) for tensor in (*averages, *model.buffers())]
    was_swapped = _show_average(optimizer, True)
    try:
        with torch.no_grad():
            for param, average in averages.items():
                param.copy_(average)
        yield
    finally:
        _show_average(optimizer, was_swapped)
        reshard(model)
        with torch.no_grad():
            for tensor, before in saved:
                tensor.copy_(before)


def ema_state_dict(optimizer: Optimizer, model: Module) -> dict[str, Any]:
    """A copy of `model.state_dict()` with the averaged weights, in the dtype that they are kept in."""
    averages, state_dict = _averages(unwrapped(optimizer), model), model.state_dict(keep_vars=True)
    copies: dict[Tensor, Tensor] = {}  # tied weights stay tied
    for name, value in state_dict.items():
        if isinstance(value, Tensor):
            if value not in copies:
                copies[value] = averages.get(value, value).detach().clone()
            state_dict[name] = copies[value]
    return state_dict
