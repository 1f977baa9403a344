"""Carries what the options keep through `state_dict` and `load_state_dict`."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..wrappers import unwrapped
from .pieces import at_least_float32
from .readings import count_of_skips
from .settings import EMA, NOISE_COUNTER

# In the first group, since torch.distributed.checkpoint drops a key at the top.
_SKIPS = "skipped_steps"


def save_skips(optimizer: Any, state_dict: dict[str, Any]) -> None:
    optimizer = unwrapped(optimizer)  # Lightning's wrapper inherits `state_dict`, but not the options
    if optimizer._step_options.skip_nonfinite:
        state_dict["param_groups"][0][_SKIPS] = int(optimizer.skipped_steps)


def load_skips(optimizer: Any, groups: list[dict[str, Any]]) -> None:
    if optimizer._step_options.skip_nonfinite:
        optimizer.skipped_steps = count_of_skips(optimizer, groups[0].pop(_SKIPS, 0))


def saved_parameters(optimizer: Any, state_dict: dict[str, Any]) -> Iterator[tuple[Any, Tensor]]:
    """The key and the parameter of each entry of a checkpoint's state."""
    for saved, group in zip(state_dict["param_groups"], optimizer.param_groups):
        for number, param in zip(saved["params"], group["params"]):
            if isinstance(state_dict["state"].get(number), dict):
                yield number, param


class Loading:
    """Torch casts all state to its parameter's dtype. What has a dtype of its own goes around that."""

    def __init__(self) -> None:
        self._kept: list[tuple[Tensor, str, Tensor, torch.dtype]] = []

    def before(self, optimizer: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
        states = dict(state_dict["state"])
        for number, param in saved_parameters(optimizer, state_dict):
            dtypes = {EMA: at_least_float32(param.dtype), NOISE_COUNTER: torch.float64}
            states[number] = state = dict(states[number])
            for key, dtype in (dtypes | optimizer._buffer_dtypes(param)).items():
                if isinstance(state.get(key), Tensor):
                    self._kept.append((param, key, state.pop(key), dtype))
        return {**state_dict, "state": states}

    def after(self, optimizer: Any) -> None:
        for param, key, value, dtype in self._kept:
            optimizer.state[param][key] = value.to("cpu" if key == NOISE_COUNTER else param.device, dtype)
        load_skips(optimizer, optimizer.param_groups)
        options = optimizer._step_options
        has_average = any(key == EMA for _, key, _, _ in self._kept)
        if has_average and options.ema_decay is None:
            message = "the checkpoint holds an average of the weights, which only `ema_decay=` will update"
        elif not has_average and options.ema_decay is not None and any(optimizer.state.values()):
            message = (
                "the checkpoint holds no average of the weights, so it starts from them at the next step"
            )
        else:
            return
        warnings.warn(message, stacklevel=4)
