"""The options that `compile` and our constructors take."""

from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Any, TypedDict

import torch
from torch.distributed import ProcessGroup

from .scalars import as_python

# Keys that the options add to each parameter's state.
EMA = "param_ema"
NOISE_COUNTER = "rounding_counter"


class OptionKeywords(TypedDict, total=False):
    max_grad_norm: float | None
    skip_nonfinite: bool
    ema_decay: float | None
    state_dtype: torch.dtype | None
    stochastic_rounding: bool
    rounding_seed: int
    process_group: ProcessGroup | None


@dataclass(frozen=True)
class LeftBehind:
    """Stands for a process group in a pickle, which cannot hold one. A step refuses it."""


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


@dataclass(frozen=True)
class StepOptions:
    max_grad_norm: float | None = None
    skip_nonfinite: bool = False
    ema_decay: float | None = None
    state_dtype: torch.dtype | None = None
    stochastic_rounding: bool = False
    rounding_seed: int = 0
    process_group: ProcessGroup | LeftBehind | None = None

    def __post_init__(self) -> None:
        limit, decay = self.max_grad_norm, self.ema_decay
        for name, is_valid, wanted in (
            ("max_grad_norm", limit is None or (_is_number(limit) and limit > 0), "None or a number above 0"),
            ("ema_decay", decay is None or (_is_number(decay) and 0 <= decay <= 1), "None or from 0 to 1"),
            ("state_dtype", self.state_dtype in (None, torch.bfloat16, torch.float32), _STATE_DTYPES),
            ("skip_nonfinite", isinstance(self.skip_nonfinite, bool), "True or False"),
            ("stochastic_rounding", isinstance(self.stochastic_rounding, bool), "True or False"),
            ("rounding_seed", type(self.rounding_seed) is int, "an integer"),
            ("process_group", isinstance(self.process_group, ProcessGroup | LeftBehind | None), _GROUPS),
        ):
            if not is_valid:
                raise ValueError(f"{name} must be {wanted}, not {getattr(self, name)!r}")

    def __getstate__(self) -> dict[str, object]:
        return vars(self) if self.process_group is None else vars(self) | {"process_group": LeftBehind()}

    def __deepcopy__(self, memo: object) -> "StepOptions":
        """Unlike a pickle, a copy shares the process group."""
        return self

    def changed(self, keywords: OptionKeywords) -> "StepOptions":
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
        return {key for key in is_kept if is_kept[key]}

    @property
    def changes_storage(self) -> bool:
        return self.state_dtype is not None or self.stochastic_rounding


_STATE_DTYPES = "None, torch.bfloat16 or torch.float32"
_GROUPS = "None or a ProcessGroup that includes this rank, such as a mesh's `get_group()`"
NO_OPTIONS = StepOptions()
