"""Carries what the options keep through `state_dict` and `load_state_dict`."""

import warnings
from collections.abc import Iterator
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_compile.adapters.tracing import is_fake, map_leaves
from optim_compile.rules.options import EMA, NOISE_COUNTER, StepOptions
from optim_compile.rules.precision import at_least_float32
from optim_compile.rules.rule import Counter, Rule
from optim_compile.step.averages import averages_in
from optim_compile.step.blank_averages import states_of
from optim_compile.step.readings import count_of_skips

# A key of the first group with parameters. torch.distributed.checkpoint drops a key at the top, and its
# flattened form restores only the keys that the optimizer's own groups have.
_SKIPS = "skipped_steps"
_NARROWEST = {EMA: torch.float32, NOISE_COUNTER: torch.float64}


def put_skips(groups: list[dict[str, Any]], count: int) -> None:
    take_skips(groups)
    next((group for group in groups if group["params"]), groups[0])[_SKIPS] = count


def take_skips(groups: list[dict[str, Any]]) -> int:
    return max((int(group.pop(_SKIPS, 0)) for group in groups), default=0)


def save_skips(optimizer: Any, state_dict: dict[str, Any]) -> None:
    if optimizer._stepper.options.skip_nonfinite:
        count = 0 if is_fake(optimizer.skipped_steps) else int(optimizer.skipped_steps)
        for groups in (optimizer.param_groups, state_dict["param_groups"]):
            put_skips(groups, count)


def load_skips(optimizer: Any, groups: list[dict[str, Any]]) -> None:
    if optimizer._stepper.options.skip_nonfinite:
        count = take_skips(groups)
        put_skips(groups, count)
        optimizer.skipped_steps = count_of_skips(optimizer, count)


def with_integer_counters(rule: Rule | None, state: dict[str, Any]) -> dict[str, Any]:
    keys = (
        (item.key for item in rule.state if isinstance(item, Counter) and item.saved_as_int) if rule else ()
    )
    integers = {key: int(state[key]) for key in keys if key in state}
    return state | integers if integers else state


def complete(optimizer: Any, state_dict: dict[str, Any]) -> None:
    """Finishes what torch's `state_dict` has made."""
    save_skips(optimizer, state_dict)
    for number, _ in saved_parameters(optimizer, state_dict):
        state_dict["state"][number] = with_integer_counters(
            optimizer._stepper.state_rule, state_dict["state"][number]
        )


def _shield_counters(rule: Rule | None, param: Tensor, state: dict[str, Any]) -> None:
    """Torch would round counters to a half-precision parameter's dtype. As numbers they pass whole."""
    for item in rule.state if rule and param.dtype in (torch.float16, torch.bfloat16) else ():
        if isinstance(item, Counter) and item.key != "step" and isinstance(state.get(item.key), Tensor):
            state[item.key] = float(state[item.key])


def refuse_cast_state(optimizer: Optimizer, options: StepOptions, before: StepOptions) -> None:
    """Raises if torch's own `load_state_dict` has rounded state that a new option would go on from."""
    narrowest = {key: _NARROWEST[key] for key in options.state_keys - before.state_keys}
    for _, state in states_of(optimizer) if narrowest else ():
        for key, dtype in narrowest.items():
            value = (state or {}).get(key)
            if isinstance(value, Tensor) and value.dtype.to_real().itemsize < dtype.itemsize:
                raise ValueError(
                    f"the state {key!r} has been cast to {value.dtype}, as torch's `load_state_dict` "
                    "does, and has lost precision. Call `compile` with your options on a new optimizer, "
                    "and then load the checkpoint into that."
                )


def saved_parameters(optimizer: Optimizer, state_dict: dict[str, Any]) -> Iterator[tuple[object, Tensor]]:
    """The key and the parameter of each entry of a checkpoint's state."""
    for saved, group in zip(state_dict["param_groups"], optimizer.param_groups):
        for number, param in zip(saved["params"], group["params"]):
            if isinstance(state_dict["state"].get(number), dict):
                yield number, param


class Loading:
    """Torch casts all state to its parameter's dtype. What has a dtype of its own goes around that."""

    def __init__(self) -> None:
        self._kept: dict[Tensor, dict[str, Any]] = {}

    def before(self, optimizer: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
        states = dict(state_dict["state"])
        for number, param in saved_parameters(optimizer, state_dict):
            states[number] = state = dict(states[number])
            # The flattened form of torch.distributed.checkpoint has an empty dict for a key that it lacks.
            found = {key: state.pop(key) for key in (EMA, NOISE_COUNTER) if key in state}
            found = {key: value for key, value in found.items() if isinstance(value, Tensor)}
            self._kept[param] = found | optimizer._stepper.take_uncast_state(param, state)
            _shield_counters(optimizer._stepper.state_rule, param, state)
        # It also strips an empty group of its hyperparameters.
        groups = list(state_dict["param_groups"])
        for index, (saved, own) in enumerate(zip(groups, optimizer.param_groups)):
            if not own["params"]:
                groups[index] = own | saved
        return {**state_dict, "state": states, "param_groups": groups}

    def after(self, optimizer: Any) -> None:
        for param, kept in self._kept.items():
            for key, value in kept.items():
                if key == EMA:
                    optimizer.state[param][key] = value.to(param.device, at_least_float32(param.dtype))
                elif key != NOISE_COUNTER:
                    optimizer.state[param][key] = map_leaves(methodcaller("to", param.device), value, Tensor)
                elif value.isfinite():  # torch's float16 may have overflowed it; then it starts again
                    optimizer.state[param][key] = value.to("cpu", torch.float64)
        has_state = any(state for _, state in states_of(optimizer))
        stepper, has_average = optimizer._stepper, bool(averages_in(optimizer))
        stepper.reserve_state(optimizer)
        load_skips(optimizer, optimizer.param_groups)
        if has_average and stepper.options.ema_decay is None and not stepper.keeps_averages:
            message = "the checkpoint holds an average of the weights, which only `ema_decay=` will update"
        elif not has_average and stepper.keeps_averages and has_state:
            message = (
                "the checkpoint holds no average of the weights, so it starts from them at the next step"
            )
        else:
            return
        warnings.warn(message, stacklevel=4)
