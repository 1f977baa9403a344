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

from .optimizer import stepper_of
from .weights import state_dict_with, with_inner
from .wrappers import unwrapped


def _has_average(optimizer: Optimizer) -> bool:
    stepper = stepper_of(optimizer)
    return stepper is not None and (stepper.keeps_averages or stepper.takes_averages)


def _averages(optimizer: Optimizer, model: Module) -> dict[Tensor, Tensor]:
    """A parameter that has never been updated has none, and stands for itself."""
    reshard(model)
    owned, optimizers = parameters_of(optimizer), with_inner(optimizer)
    averages = {param: average for each in optimizers for param, average in averages_in(each).items()}
    averages |= {param: start_average(param) for param, average in averages.items() if is_blank(average)}
    if not averages and not any(map(_has_average, optimizers)):
        raise ValueError("this optimizer keeps no average; give it `ema_decay=`")
    for each in optimizers:
        if (stepper := stepper_of(each)) and stepper.team.peers:
            averages |= stepper.team.peers.from_owners(averages, start_average)
    params = set(model.parameters())
    if params.isdisjoint([*owned, *averages]):
        raise ValueError("none of the model's parameters belongs to this optimizer")
    return {param: average for param, average in averages.items() if param in params}


def _show_average(optimizer: Optimizer, is_shown: bool) -> bool:
    """Returns whether it was shown before. A step is refused while it is."""
    was_shown = False
    for stepper in filter(None, map(stepper_of, with_inner(optimizer))):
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
    return state_dict_with(model, _averages(unwrapped(optimizer), model))
