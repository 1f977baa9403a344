"""Carries what the options keep through `state_dict` and `load_state_dict`."""

import warnings
from collections.abc import Iterator, Mapping
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_compile.adapters.distributed import is_initialized
from optim_compile.adapters.tracing import is_fake, map_leaves
from optim_compile.rules.group_options import with_own_overrides
from optim_compile.rules.options import EMA, MASTER_KEYS, NOISE_COUNTER, REMAINDER, StepOptions
from optim_compile.rules.packed import without_codes
from optim_compile.rules.precision import at_least_float32
from optim_compile.rules.rule import Buffer, Counter, Group, Rule
from optim_compile.step.averages import averages_in
from optim_compile.step.blank_averages import state_of, states_of
from optim_compile.step.readings import count_of_skips
from optim_compile.step.stepper import Stepper

# A key of the first group with parameters. torch.distributed.checkpoint drops a key at the top, and its
# flattened form restores only the keys that the optimizer's own groups have.
_SKIPS = "skipped_steps"
_NARROWEST = {EMA: torch.float32, NOISE_COUNTER: torch.float64} | dict.fromkeys(
    MASTER_KEYS.values(), torch.float32
)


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


def _with_integer_counters(rule: Rule, state: dict[str, Any]) -> dict[str, Any]:
    keys = (item.key for item in rule.state if isinstance(item, Counter) and item.saved_as_int)
    integers = {key: int(state[key]) for key in keys if key in state}
    return state | integers if integers else state


def _with_wide_remainder(state: dict[str, Any]) -> dict[str, Any]:
    """Neither gloo nor NCCL can send int16, so a checkpoint of that could not be gathered or broadcast."""
    is_narrow = getattr(state.get(REMAINDER), "dtype", None) is torch.int16
    return state | {REMAINDER: state[REMAINDER].int()} if is_narrow and is_initialized() else state


def as_saved(rule: Rule | None, state: dict[str, Any]) -> dict[str, Any]:
    """A parameter's state as a checkpoint holds it."""
    return _with_integer_counters(rule, _with_wide_remainder(without_codes(rule, state))) if rule else state


def complete(optimizer: Any, state_dict: dict[str, Any]) -> None:
    """Finishes what torch's `state_dict` has made."""
    save_skips(optimizer, state_dict)
    for number, _, _ in saved_parameters(optimizer, state_dict):
        state_dict["state"][number] = as_saved(optimizer._stepper.state_rule, state_dict["state"][number])


def _shield_counters(rule: Rule | None, param: Tensor, state: dict[str, Any]) -> None:
    """Torch would round counters to a half-precision parameter's dtype. As numbers they pass whole."""
    for item in rule.state if rule and param.dtype in (torch.float16, torch.bfloat16) else ():
        if isinstance(item, Counter) and item.key != "step" and isinstance(state.get(item.key), Tensor):
            state[item.key] = float(state[item.key])


def _is_cast(key: str, value: object) -> bool:
    """Whether state that has a dtype of its own has been rounded to another."""
    if not (isinstance(value, Tensor) and (dtype := value.dtype.to_real()).is_floating_point):
        return False
    return key == REMAINDER or dtype.itemsize < _NARROWEST[key].itemsize


def refuse_cast_state(
    optimizer: Optimizer, stepper: Stepper, options: StepOptions, before: StepOptions
) -> None:
    """Raises if torch's own `load_state_dict` has rounded state that a new option would go on from."""
    for group in optimizer.param_groups:
        keys = options.changed(stepper.overrides_of(group)).state_keys - before.state_keys
        for param in group["params"] if keys else ():
            state = state_of(optimizer).get(param)
            for key, value in state.items() if isinstance(state, Mapping) else ():
                if key in keys and _is_cast(key, value):
                    raise ValueError(
                        f"the state {key!r} has been cast to {value.dtype}, as torch's `load_state_dict` "
                        "does, and has lost precision. Call `compile` with your options on a new optimizer, "
                        "and then load the checkpoint into that."
                    )


def _convert_narrow_state(rule: Rule, param: Tensor, state: dict[str, Any]) -> None:
    """For state that the options have stored. Kept as it is, it would not suit a step without them."""
    for item in rule.state:
        value = state.get(item.key)
        if (
            isinstance(item, Buffer)
            and item.key != EMA
            and isinstance(value, Tensor)
            and param.is_floating_point()
        ):
            state[item.key] = value.to(param.dtype)


def adopt_state(optimizer: Any, group: Group, param: Tensor) -> None:
    """Converts state that was put in place as a checkpoint holds it, and not by `load_state_dict`."""
    stepper, state = optimizer._stepper, state_of(optimizer).get(param)
    if not (isinstance(state, dict) and (rule := stepper.state_rule)):
        return
    own = stepper.take_uncast_state(group, param, state)
    if not state.keys().isdisjoint((NOISE_COUNTER, *MASTER_KEYS.values())):
        _convert_narrow_state(rule, param, state)
    state.update(own)
    for key in MASTER_KEYS.values():
        if _is_cast(key, state.get(key)):
            del state[key]
    stepper.conform_parameter(optimizer, group, param)


def saved_parameters(
    optimizer: Optimizer, state_dict: dict[str, Any]
) -> Iterator[tuple[object, Group, Tensor]]:
    """The key, the optimizer's group and the parameter of each entry of a checkpoint's state."""
    for saved, group in zip(state_dict["param_groups"], optimizer.param_groups):
        for number, param in zip(saved["params"], group["params"]):
            if isinstance(state_dict["state"].get(number), dict):
                yield number, group, param


class Loading:
    """Torch casts all state to its parameter's dtype. What has a dtype of its own goes around that."""

    def __init__(self) -> None:
        self._kept: dict[Tensor, dict[str, Any]] = {}

    def before(self, optimizer: Any, state_dict: dict[str, Any]) -> dict[str, Any]:
        states, rule = dict(state_dict["state"]), optimizer._stepper.state_rule
        for number, group, param in saved_parameters(optimizer, state_dict):
            states[number] = state = dict(without_codes(rule, states[number]) if rule else states[number])
            own_keys = (EMA, NOISE_COUNTER, *(MASTER_KEYS.values() if rule else ()))
            # The flattened form of torch.distributed.checkpoint has an empty dict for a key that it lacks.
            found = {key: state.pop(key) for key in own_keys if key in state}
            found = {key: value for key, value in found.items() if isinstance(value, Tensor)}
            self._kept[param] = found | optimizer._stepper.take_uncast_state(group, param, state)
            if rule and found.keys() - {EMA}:
                _convert_narrow_state(rule, param, state)
            _shield_counters(rule, param, state)
        groups = list(state_dict["param_groups"])
        for index, (saved, own) in enumerate(zip(groups, optimizer.param_groups)):
            if not own["params"]:  # That form also strips an empty group of its hyperparameters.
                groups[index] = own | saved
            groups[index] = with_own_overrides(groups[index], own, optimizer._stepper.own_keys())
        return {**state_dict, "state": states, "param_groups": groups}

    def _put_back(self, state: dict[str, Any], param: Tensor) -> None:
        for key, value in self._kept.pop(param).items():
            if key == EMA:
                state[key] = value.to(param.device, at_least_float32(param.dtype))
            elif key in MASTER_KEYS.values() and _is_cast(key, value):
                continue  # Torch has had this checkpoint, and has moved the weights since.
            elif key != NOISE_COUNTER:
                state[key] = map_leaves(methodcaller("to", param.device), value, Tensor)
            elif value.isfinite():  # torch's float16 may have overflowed it; then it starts again
                state[key] = value.to("cpu", torch.float64)

    def after(self, optimizer: Any) -> None:
        stepper = optimizer._stepper
        had_master = [param for param, kept in self._kept.items() if _has_master(kept)]
        for group in optimizer.param_groups:
            for param in filter(self._kept.get, group["params"]):
                self._put_back(optimizer.state[param], param)
                stepper.conform_parameter(optimizer, group, param)
        messages = [_average_warning(optimizer)]
        if not all(_has_master(optimizer.state[param]) for param in had_master):
            messages.append("the checkpoint holds master weights, which only `master_weights=True` will keep")
        stepper.reserve_state(optimizer)
        load_skips(optimizer, optimizer.param_groups)
        for message in filter(None, messages):
            warnings.warn(message, stacklevel=4)


def _has_master(state: Mapping[str, Any]) -> bool:
    return any(key in state and not _is_cast(key, state[key]) for key in MASTER_KEYS.values())


def _average_warning(optimizer: Any) -> str | None:
    stepper, averages, states = optimizer._stepper, averages_in(optimizer), dict(states_of(optimizer))
    kept, others = list[Tensor](), list[Tensor]()
    for group in optimizer.param_groups:
        if stepper.averages(group):
            kept += group["params"]
        elif stepper.decay_of(group) is None:
            others += group["params"]
    if not averages.keys().isdisjoint(others):
        return "the checkpoint holds an average of the weights, which only `ema_decay=` will update"
    if averages.keys().isdisjoint(kept) and any(map(states.get, kept)):
        return "the checkpoint holds no average of the weights, so it starts from them at the next step"
    return None
