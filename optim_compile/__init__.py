"""Compile a PyTorch optimizer step once, into one kernel."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from . import migration
from .errors import FallbackError, FallbackWarning

if TYPE_CHECKING:
    from .frontend.ema import ema_state_dict, ema_weights
    from .frontend.in_backward.handle import step_in_backward
    from .frontend.installing import install, uninstall
    from .frontend.optimizer import set_options
    from .frontend.weights import master_state_dict
    from .optimizers import (
        ASGD,
        LBFGS,
        SGD,
        Adadelta,
        Adafactor,
        Adagrad,
        Adam,
        Adamax,
        AdamW,
        Lamb,
        Lion,
        Muon,
        NAdam,
        RAdam,
        RMSprop,
        Rprop,
        SparseAdam,
    )
    from .optimizers.base import RuleOptimizer
    from .optimizers.compiling import compile, restore_compiled
    from .rules.ops import at_least, at_most, mean_square, squared_norm, where
    from .rules.rule import Buffer, Counter, Rule
    from .tools.explaining.run import explain

__all__ = [
    "ASGD",
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adafactor",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Buffer",
    "Counter",
    "FallbackError",
    "FallbackWarning",
    "Lamb",
    "Lion",
    "Muon",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "Rule",
    "RuleOptimizer",
    "SparseAdam",
    "at_least",
    "at_most",
    "compile",
    "ema_state_dict",
    "ema_weights",
    "explain",
    "install",
    "master_state_dict",
    "mean_square",
    "restore_compiled",
    "set_options",
    "squared_norm",
    "step_in_backward",
    "uninstall",
    "where",
]

_MODULES = {
    **dict.fromkeys(("compile", "restore_compiled"), "optimizers.compiling"),
    "RuleOptimizer": "optimizers.base",
    **dict.fromkeys(("install", "uninstall"), "frontend.installing"),
    "explain": "tools.explaining.run",
    "set_options": "frontend.optimizer",
    "master_state_dict": "frontend.weights",
    "step_in_backward": "frontend.in_backward.handle",
    **dict.fromkeys(("ema_state_dict", "ema_weights"), "frontend.ema"),
    **dict.fromkeys(("Buffer", "Counter", "Rule"), "rules.rule"),
    **dict.fromkeys(("at_least", "at_most", "mean_square", "squared_norm", "where"), "rules.ops"),
}

migration.register()


def __getattr__(name: str) -> Any:
    # On demand, because pytest loads the plugin in every run, and that must not import torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f".{_MODULES.get(name, 'optimizers')}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
