"""Compile a PyTorch optimizer step once, into one kernel."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import FallbackError, FallbackWarning

if TYPE_CHECKING:
    from .compiling import compile
    from .installing import install, uninstall
    from .optimizers import (
        ASGD,
        SGD,
        Adadelta,
        Adagrad,
        Adam,
        Adamax,
        AdamW,
        Lion,
        NAdam,
        RAdam,
        RMSprop,
        Rprop,
    )
    from .optimizers.base import RuleOptimizer
    from .rule import Buffer, Counter, Rule, at_least, where

__all__ = [
    "ASGD",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Buffer",
    "Counter",
    "FallbackError",
    "FallbackWarning",
    "Lion",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "Rule",
    "RuleOptimizer",
    "at_least",
    "compile",
    "install",
    "uninstall",
    "where",
]

_MODULES = {
    "compile": "compiling",
    "RuleOptimizer": "optimizers.base",
    **dict.fromkeys(("install", "uninstall"), "installing"),
    **dict.fromkeys(("Buffer", "Counter", "Rule", "at_least", "where"), "rule"),
}


def __getattr__(name: str) -> Any:
    # On demand, because pytest loads the plugin in every run, and that must not import torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f".{_MODULES.get(name, 'optimizers')}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
