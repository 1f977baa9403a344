"""The one table of configs: each optimizer with each of its options, and the inputs that it refuses."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from .. import optimizers


@dataclass(frozen=True)
class AsTensor:
    """A hyperparameter that each optimizer gets as a tensor of its own."""

    value: float
    shape: tuple[int, ...] = ()


def _realized(value: Any, device: str) -> Any:
    if isinstance(value, tuple):
        return tuple(_realized(item, device) for item in value)
    if isinstance(value, AsTensor):
        return torch.full(value.shape, value.value, dtype=torch.float32, device=device)
    return value


def _label(key: str, value: Any) -> str:
    first = value[0] if isinstance(value, tuple) else value
    if isinstance(first, AsTensor):
        return f"tensor_{key}"
    return value if isinstance(value, str) else key


@dataclass(frozen=True)
class Config:
    cls: type[Optimizer]
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """The class and the options that are set, without their values, so that it stays put."""
        return "-".join([self.cls.__name__.lower(), *(_label(k, v) for k, v in self.options.items())])

    @property
    def stock(self) -> type[Optimizer] | None:
        """The `torch.optim` class that must give the same results."""
        is_known = self.cls.__module__.startswith(("optim_compile.", "torch.optim."))
        return getattr(torch.optim, self.cls.__name__, None) if is_known else None

    def arguments(self, device: str = "cpu") -> dict[str, Any]:
        return {key: _realized(value, device) for key, value in self.options.items()}


@dataclass(frozen=True)
class Invalid:
    config: Config
    error: type[Exception]
    message: str


_DECAY: dict[str, Any] = {"weight_decay": 0.1}
_STRONG_DECAY: dict[str, Any] = {"weight_decay": 0.9}
_DECOUPLED: dict[str, Any] = {"decoupled_weight_decay": True}
_MAXIMIZE: dict[str, Any] = {"maximize": True}
_CAPTURABLE: dict[str, Any] = {"capturable": True}
_AMSGRAD: dict[str, Any] = {"amsgrad": True}
_CENTERED: dict[str, Any] = {"centered": True}
_MOMENTUM: dict[str, Any] = {"momentum": 0.9}
_MOMENTUM_DECAY: dict[str, Any] = {"momentum_decay": 6e-3}
_BETAS: dict[str, Any] = {"betas": (0.8, 0.9)}
_EPS: dict[str, Any] = {"eps": 1e-3}
_TENSOR_LR: dict[str, Any] = {"lr": AsTensor(1e-3)}
_TENSOR_BETAS: dict[str, Any] = {"betas": (AsTensor(0.9), AsTensor(0.99))}
_SHAPED_BETAS: dict[str, Any] = {"betas": (AsTensor(0.9, (1, 1, 1)), AsTensor(0.99, (1, 1)))}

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

# Besides the common ones, which `configs_for` adds.
_OPTIONS: dict[str, list[dict[str, Any]]] = {
    "Adadelta": [
        {"lr": 0.01},
        _EPS,
        {"rho": 0.95} | _STRONG_DECAY,
        _DECAY | _CAPTURABLE,
        _TENSOR_LR | _CAPTURABLE,
    ],
    "Adagrad": [
        {"lr": 0.1},
        _EPS,
        {"initial_accumulator_value": 0.1} | _DECAY,
        {"lr": 0.1, "lr_decay": 0.5} | _DECAY,
    ],
    "Adam": [*_ADAM, _DECAY | _DECOUPLED],
    "AdamW": _ADAM,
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
}


def configs_for(cls: type[Optimizer], specific: list[dict[str, Any]] | None = None) -> list[Config]:
    """The defaults, each common option that the class takes, and `specific`, which wins on a shared name."""
    takes = inspect.signature(cls.__init__).parameters.keys()
    common: tuple[dict[str, Any], ...] = ({}, _TENSOR_LR, _DECAY, _MAXIMIZE, _DECAY | _MAXIMIZE, _CAPTURABLE)
    configs = [
        Config(cls, options) for options in (*(o for o in common if o.keys() <= takes), *(specific or ()))
    ]
    return list({config.name: config for config in configs}.values())


CONFIGS = [
    config for name, options in _OPTIONS.items() for config in configs_for(getattr(optimizers, name), options)
]

_NEGATIVE = {
    "lr": "Invalid learning rate",
    "eps": "Invalid epsilon value",
    **{
        key: f"Invalid {key} value"
        for key in (
            "weight_decay",
            "momentum",
            "momentum_decay",
            "lr_decay",
            "initial_accumulator_value",
            "rho",
        )
    },
}
_INVALID_FOR_ALL: list[tuple[dict[str, Any], type[Exception], str]] = [
    *(({key: -0.5}, ValueError, f"{message}: -0.5") for key, message in _NEGATIVE.items()),
    ({"lr": AsTensor(1e-3, (2,))}, ValueError, "Tensor lr must be 1-element"),
    ({"betas": (1.0, 0.0)}, ValueError, "Invalid beta parameter at index 0: 1.0"),
    ({"betas": (0.0, 1.0)}, ValueError, "Invalid beta parameter at index 1: 1.0"),
    ({"rho": 1.1}, ValueError, "Invalid rho value: 1.1"),
    ({"etas": (1.0, 0.5)}, ValueError, "Invalid eta values: 1.0, 0.5"),
    ({"nesterov": True}, ValueError, "Nesterov momentum requires a momentum and zero dampening"),
    ({"nesterov": True, "momentum": 0.9, "dampening": 0.1}, ValueError, "Nesterov momentum requires"),
    ({"fused": True, "differentiable": True}, RuntimeError, "`fused` does not support `differentiable`"),
    ({"fused": True, "foreach": True}, RuntimeError, "`fused` and `foreach` cannot be `True` together"),
]

INVALID = [
    *(
        Invalid(Config(cls, options), error, message)
        for cls in dict.fromkeys(config.cls for config in CONFIGS)
        for options, error, message in _INVALID_FOR_ALL
        if options.keys() <= inspect.signature(cls.__init__).parameters.keys()
    ),
    *(
        Invalid(Config(cls, {"betas": betas}), ValueError, "betas must be either both floats or both Tensors")
        for cls in (optimizers.Adam, optimizers.AdamW)
        for betas in ((0.9, AsTensor(0.99)), (AsTensor(0.9), 0.99))
    ),
    Invalid(Config(optimizers.RMSprop, {"alpha": -0.5}), ValueError, "Invalid alpha value: -0.5"),
]
