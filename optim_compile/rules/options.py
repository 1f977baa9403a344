"""The options that `compile` and our constructors take."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, TypedDict

import torch
from torch.distributed import ProcessGroup

from .scalars import as_python

# Keys that the options add to each parameter's state.
EMA = "param_ema"
NOISE_COUNTER = "rounding_counter"
REMAINDER = "param_remainder"
MASTER_KEYS = {torch.bfloat16: REMAINDER, torch.float16: "param_float32"}

# A group may override these.
GROUP_OPTIONS = "state_dtype", "master_weights", "stochastic_rounding", "ema_decay"

# It stands for a process group in a pickle, which cannot hold one. A step refuses it.
_LEFT_BEHIND = "left behind by pickle"


class OptionKeywords(TypedDict, total=False):
    max_grad_norm: float | None
    skip_nonfinite: bool
    ema_decay: float | None
    state_dtype: torch.dtype | None
    stochastic_rounding: bool
    rounding_seed: int
    process_group: ProcessGroup | None
    master_weights: bool


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def is_decay(value: Any) -> bool:
    return (type(value) is float or _is_number(value)) and bool(0 <= value <= 1)


@dataclass(frozen=True)
class StepOptions:
    max_grad_norm: float | None = None
    skip_nonfinite: bool = False
    ema_decay: float | None = None
    state_dtype: torch.dtype | None = None
    stochastic_rounding: bool = False
    rounding_seed: int = 0
    process_group: ProcessGroup | str | None = None
    master_weights: bool = False

    def __post_init__(self) -> None:
        limit, decay, group = self.max_grad_norm, self.ema_decay, self.process_group
        for name, is_valid, wanted in (
            ("max_grad_norm", limit is None or (_is_number(limit) and limit > 0), "None or a number above 0"),
            ("ema_decay", decay is None or is_decay(decay), "None or from 0 to 1"),
            (
                "state_dtype",
                self.state_dtype in (None, torch.int8, torch.bfloat16, torch.float32),
                _STATE_DTYPES,
            ),
            ("master_weights", isinstance(self.master_weights, bool), "True or False"),
            ("skip_nonfinite", isinstance(self.skip_nonfinite, bool), "True or False"),
            ("stochastic_rounding", isinstance(self.stochastic_rounding, bool), "True or False"),
            ("rounding_seed", type(self.rounding_seed) is int, "an integer"),
            ("process_group", isinstance(group, ProcessGroup | None) or group == _LEFT_BEHIND, _GROUPS),
        ):
            if not is_valid:
                raise ValueError(f"{name} must be {wanted}, not {getattr(self, name)!r}")

    def __reduce__(self) -> tuple[type, tuple[object]]:
        """A pickle holds a plain dictionary, so that it names no class of ours."""
        return dict, (vars(self) | ({} if self.process_group is None else {"process_group": _LEFT_BEHIND}),)

    def __deepcopy__(self, memo: object) -> "StepOptions":
        """Unlike a pickle, a copy shares the process group."""
        return self

    @staticmethod
    def of(saved: "StepOptions | Mapping[str, Any]") -> "StepOptions":
        """From what a copy or a pickle holds."""
        return saved if isinstance(saved, StepOptions) else NO_OPTIONS.changed(saved)

    def changed(self, keywords: Mapping[str, Any]) -> "StepOptions":
        if not keywords:
            return self
        known = [field.name for field in fields(self)]
        if unknown := keywords.keys() - known:
            raise TypeError(
                f"unexpected keyword argument {min(unknown)!r}; the options are {', '.join(known)}"
            )
        options = replace(self, **{name: as_python(value) for name, value in keywords.items()})
        return NO_OPTIONS if options == NO_OPTIONS else options

    @property
    def needs_norm(self) -> bool:
        return self.max_grad_norm is not None or self.skip_nonfinite

    @property
    def spans_parameters(self) -> bool:
        """Whether an option needs the parameters that other ranks step."""
        return self.needs_norm or self.ema_decay is not None

    @property
    def readings(self) -> tuple[str, ...]:
        """The attributes that a step sets on its optimizer."""
        return ("grad_norm",) * self.needs_norm + ("skipped_steps",) * self.skip_nonfinite

    @property
    def state_keys(self) -> set[str]:
        """What they may add to a parameter's state."""
        is_kept = {EMA: self.ema_decay is not None, NOISE_COUNTER: self.changes_storage}
        is_kept |= dict.fromkeys(MASTER_KEYS.values(), self.master_weights)
        return {key for key in is_kept if is_kept[key]}

    @property
    def changes_storage(self) -> bool:
        return self.state_dtype is not None or self.stochastic_rounding or self.master_weights

    @property
    def on_storage(self) -> "StepOptions":
        """Only the options that say how weights and state are stored."""
        return NO_OPTIONS.changed({name: getattr(self, name) for name in _STORAGE_OPTIONS})


_STORAGE_OPTIONS = "state_dtype", "master_weights", "stochastic_rounding", "rounding_seed"
_STATE_DTYPES = "None, torch.int8, torch.bfloat16 or torch.float32"
_GROUPS = "None or a ProcessGroup that includes this rank, such as a mesh's `get_group()`"
NO_OPTIONS = StepOptions()
