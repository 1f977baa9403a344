"""The one table of configs: each optimizer with each of its options."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.optim import Optimizer

from optim_compile import optimizers
from optim_compile.optimizers.base import RuleOptimizer
from optim_compile.rules.options import OptionKeywords
from optim_compile.rules.packed import LEAST_CODED_SIZE

from .problem import ToyProblem

Arguments = dict[str, Any]  # These are keywords for a constructor.

_PROBLEMS = {
    # Torch never reads `al` back. Its older entries are what is left after cancellation.
    "LBFGS": ToyProblem(gradients="closure", scratch_keys=("al",)),
    "Muon": ToyProblem(shapes=((5, 3), (12, 20), (20, 12))),
    "SparseAdam": ToyProblem(gradients="sparse"),
}
# With more iterations, the launches depend on the data, and rounding grows past any tolerance.
_FIXED = {"LBFGS": {"max_iter": 1}}


@dataclass(frozen=True)
class AsTensor:
    """A hyperparameter that each optimizer gets as a tensor of its own."""

    value: float
    shape: tuple[int, ...] = ()


def _realized(value: object, device: str, dtype: torch.dtype) -> object:
    if isinstance(value, tuple):
        return tuple(_realized(item, device, dtype) for item in value)
    if isinstance(value, AsTensor):
        # A float64 run gets the same number, but must not do its scalar maths in float32.
        tensor = torch.full(value.shape, value.value, dtype=torch.float32, device=device)
        return tensor.double() if dtype == torch.float64 else tensor
    return value


def _label(key: str, value: object) -> str:
    first = value[0] if isinstance(value, tuple) else value
    if isinstance(first, AsTensor):
        return f"tensor_{key}"
    if isinstance(value, torch.dtype):
        return f"{key}_{value}".replace("dtype_torch.", "")
    return value if isinstance(value, str) else key


@dataclass(frozen=True)
class Config:
    cls: type[Optimizer]
    options: Arguments = field(default_factory=dict)
    fixed: Arguments = field(default_factory=dict)  # These are no part of the name.

    @property
    def name(self) -> str:
        """The class and the options that are set, without values, so that a new value keeps its table row."""
        return "-".join([self.cls.__name__.lower(), *(_label(k, v) for k, v in self.options.items())])

    @property
    def stock(self) -> type[Optimizer] | None:
        """The `torch.optim` class that must give the same results."""
        is_known = self.cls.__module__.partition(".")[0] in ("optim_compile", "torch")
        has_options = self.options.keys() & OptionKeywords.__annotations__.keys()
        return getattr(torch.optim, self.cls.__name__, None) if is_known and not has_options else None

    @property
    def problem(self) -> ToyProblem:
        problem = _PROBLEMS.get(self.stock.__name__ if self.stock else "", ToyProblem())
        arguments = self.fixed | self.options
        if arguments.get("state_dtype") is torch.int8:  # Only a large tensor gets such state.
            problem = replace(problem, shapes=(*problem.shapes[:-1], (LEAST_CODED_SIZE // 61 + 1, 61)))
        return replace(problem, dtype=torch.bfloat16) if arguments.get("master_weights") else problem

    def arguments(self, device: str = "cpu", dtype: torch.dtype = torch.float32) -> Arguments:
        return {key: _realized(value, device, dtype) for key, value in (self.fixed | self.options).items()}

    def is_supported(self) -> bool:
        """False for an option that the stock class does not have yet in this version of torch."""
        try:
            return self.stock is None or bool(replace(self, cls=self.stock).construct_once())
        except (TypeError, ValueError):
            return False

    def construct_once(self) -> Optimizer:
        return self.cls([torch.nn.Parameter(torch.zeros(2, 2))], **self.arguments())


_DECAY: Arguments = {"weight_decay": 0.1}
_STRONG_DECAY: Arguments = {"weight_decay": 0.9}
_DECOUPLED: Arguments = {"decoupled_weight_decay": True}
_MAXIMIZE: Arguments = {"maximize": True}
_CAPTURABLE: Arguments = {"capturable": True}
_AMSGRAD: Arguments = {"amsgrad": True}
_CENTERED: Arguments = {"centered": True}
_MOMENTUM: Arguments = {"momentum": 0.9}
_MOMENTUM_DECAY: Arguments = {"momentum_decay": 6e-3}
_BETAS: Arguments = {"betas": (0.8, 0.9)}
_EPS: Arguments = {"eps": 1e-3}
_CLIP: Arguments = {"max_grad_norm": 1.0}
_INT8: Arguments = {"state_dtype": torch.int8}
_MASTER: Arguments = {"master_weights": True}
_TENSOR_LR: Arguments = {"lr": AsTensor(1e-3)}
_TENSOR_BETAS: Arguments = {"betas": (AsTensor(0.9), AsTensor(0.99))}
_SHAPED_BETAS: Arguments = {"betas": (AsTensor(0.9, (1, 1, 1)), AsTensor(0.99, (1, 1)))}

_ADAM = [
    {"lr": 0.01},
    _BETAS,
    _EPS,
    _TENSOR_BETAS,
    _DECAY | _AMSGRAD,
    _DECAY | _AMSGRAD | _CAPTURABLE,
    _TENSOR_LR | _AMSGRAD | _CAPTURABLE,
    _TENSOR_LR | _TENSOR_BETAS | _CAPTURABLE,
    _TENSOR_LR | _SHAPED_BETAS | _AMSGRAD | _CAPTURABLE,
]

# `configs_for` adds the common options to these.
_OPTIONS: dict[str, list[Arguments]] = {
    "Adadelta": [
        {"lr": 0.01},
        _EPS,
        {"rho": 0.95} | _STRONG_DECAY,
        _DECAY | _CAPTURABLE,
        _TENSOR_LR | _CAPTURABLE,
    ],
    "Adafactor": [{"lr": 0.01} | _DECAY, {"beta2_decay": -1.0}, {"d": 1.5}, {"eps": (0.5, 0.4)}],
    "Adagrad": [
        {"lr": 0.1},
        _EPS,
        {"initial_accumulator_value": 0.1} | _DECAY,
        {"lr": 0.1, "lr_decay": 0.5} | _DECAY,
    ],
    "Adam": [*_ADAM, _DECAY | _DECOUPLED],
    "AdamW": [
        *_ADAM,
        _CLIP,
        {"ema_decay": 0.9},
        _CLIP | {"skip_nonfinite": True, "ema_decay": 0.9},
        _INT8,
        _MASTER,
        _INT8 | _MASTER | _CLIP | {"ema_decay": 0.9},
    ],
    "Adamax": [
        {"lr": 0.1},
        _BETAS,
        _EPS,
        _TENSOR_BETAS,
        _MAXIMIZE | _CAPTURABLE,
        _STRONG_DECAY | _CAPTURABLE,
        _STRONG_DECAY | _MAXIMIZE | _CAPTURABLE,
        _TENSOR_LR | _STRONG_DECAY | _CAPTURABLE,
    ],
    "ASGD": [
        {"lr": 0.02},
        {"lambd": 0.1},
        {"t0": 100},
        {"alpha": 0.5, "lambd": 0.1, "t0": 2},
        _MAXIMIZE | _CAPTURABLE,
        _DECAY | _CAPTURABLE,
        _DECAY | _MAXIMIZE | _CAPTURABLE,
        _TENSOR_LR | _DECAY | _MAXIMIZE | _CAPTURABLE,
    ],
    "Lamb": [
        _BETAS,
        {"max_grad_norm": None},
        {"bias_correction": False, "grad_averaging": False},
        {"weight_decay": 0, "always_adapt": True, "trust_clip": True},
        {"caution": True},
        {"decoupled_decay": True},
        {"decoupled_decay": True, "corrected_weight_decay": True},
        _INT8 | _MASTER,
    ],
    "LBFGS": [
        {"lr": 0.01},
        {"tolerance_grad": 1e-6},
        {"line_search_fn": "strong_wolfe"},
        _MAXIMIZE,
        {"line_search_fn": "strong_wolfe"} | _MAXIMIZE,
    ],
    "Lion": [_BETAS, _TENSOR_LR | _TENSOR_BETAS | _DECAY, _INT8],
    "Muon": [
        {"lr": 0.01},
        {"weight_decay": 0.2},
        {"momentum": 0.8},
        {"ns_steps": 6},
        {"ns_coefficients": (3.4, -4.7, 2.0)},
        {"adjust_lr_fn": "match_rms_adamw"},
        {"adjust_lr_fn": "spectral_unclamped"},
    ],
    "NAdam": [
        {"lr": 1e-3},
        _BETAS,
        _EPS,
        _TENSOR_BETAS,
        _MOMENTUM_DECAY,
        _DECAY | _MOMENTUM_DECAY,
        _DECAY | _MOMENTUM_DECAY | _DECOUPLED,
        _STRONG_DECAY | _MOMENTUM_DECAY | _CAPTURABLE,
        _STRONG_DECAY | _MOMENTUM_DECAY | _DECOUPLED | _CAPTURABLE,
        _TENSOR_LR | _STRONG_DECAY | _MOMENTUM_DECAY | _DECOUPLED | _CAPTURABLE,
    ],
    "RAdam": [
        {"lr": 2e-3},
        _BETAS,
        {"eps": 1e-6},
        _TENSOR_BETAS,
        _DECAY | _DECOUPLED,
        _DECAY | _CAPTURABLE,
        _DECAY | _DECOUPLED | _CAPTURABLE,
        _TENSOR_LR | _DECAY | _DECOUPLED | _CAPTURABLE,
    ],
    "RMSprop": [
        {"lr": 1e-3},
        {"alpha": 0.9},
        _EPS,
        _MOMENTUM,
        _DECAY | _CENTERED,
        _DECAY | _CENTERED | {"momentum": 0.1},
        _DECAY | _CENTERED | {"momentum": 0.1} | _MAXIMIZE,
        _DECAY | _MAXIMIZE | _CAPTURABLE,
        _TENSOR_LR | _CAPTURABLE,
    ],
    "Rprop": [{"lr": 2e-4}, {"etas": (0.5, 1.5)}, {"step_sizes": (2e-6, 100)}, _TENSOR_LR | _CAPTURABLE],
    "SGD": [
        {"lr": 0.01},
        {"weight_decay": 0.5},
        _MOMENTUM,
        _MOMENTUM | {"dampening": 0.5},
        _MOMENTUM | _DECAY,
        _MOMENTUM | {"nesterov": True} | _DECAY,
    ],
    "SparseAdam": [{"lr": 0.01}, _BETAS],
}

_COMMON: tuple[Arguments, ...] = ({}, _DECAY, _MAXIMIZE, _DECAY | _MAXIMIZE, _CAPTURABLE)


def configs_for(
    cls: type[Optimizer], specific: Sequence[Arguments] = (), fixed: Arguments | None = None
) -> list[Config]:
    """Each common option that the class takes, and `specific`, which wins where two share a name."""
    takes = inspect.signature(cls.__init__).parameters.keys()
    # No signature tells whether a stranger's class takes a tensor.
    tensor_lr = [_TENSOR_LR] if issubclass(cls, RuleOptimizer) or Config(cls).stock else []
    common = [options for options in (*_COMMON, *tensor_lr) if options.keys() <= takes]
    configs = [Config(cls, options, fixed or {}) for options in (*common, *specific)]
    return list({config.name: config for config in configs}.values())


CONFIGS = [
    config
    for name, options in _OPTIONS.items()
    for config in configs_for(getattr(optimizers, name), options, _FIXED.get(name))
]
