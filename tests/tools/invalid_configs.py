"""The constructor arguments that each optimizer refuses, with torch's own errors."""

import inspect
from dataclasses import dataclass

from optim_compile import optimizers
from optim_compile.tools.harness.configs import CONFIGS, AsTensor, Config


@dataclass(frozen=True)
class Invalid:
    config: Config
    error: type[Exception]
    message: str


_CLASSES = list(dict.fromkeys(config.cls for config in CONFIGS))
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
_INVALID_FOR_ALL = [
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
        for cls in _CLASSES
        if cls not in (optimizers.Adafactor, optimizers.Muon)
        for options, error, message in _INVALID_FOR_ALL
        if options.keys() <= inspect.signature(cls.__init__).parameters.keys()
    ),
    *(
        Invalid(Config(cls, {"betas": betas}), ValueError, "betas must be either both floats or both Tensors")
        for cls in (optimizers.Adam, optimizers.AdamW)
        for betas in ((0.9, AsTensor(0.99)), (AsTensor(0.9), 0.99))
    ),
    *(
        Invalid(Config(optimizers.Adafactor, {key: value}), ValueError, message)
        for key, value, message in (
            ("lr", -0.5, "Learning rate should be >= 0 but is: -0.5"),
            ("beta2_decay", 0.5, "beta2_decay should be <= 0 but is: 0.5"),
            ("eps", (-0.5, 0), "epsilon1 should be >= 0 but is: -0.5"),
            ("eps", (None, -0.5), "epsilon2 should be >= 0 but is: -0.5"),
            ("d", 0.5, "Clipping threshold d should be >= 1 but is: 0.5"),
            ("weight_decay", -0.5, "weight_decay should be >= 0 but is: -0.5"),
        )
    ),
    Invalid(Config(optimizers.RMSprop, {"alpha": -0.5}), ValueError, "Invalid alpha value: -0.5"),
]
