"""Compile a PyTorch optimizer step once, into one kernel."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import FallbackError, FallbackWarning

if TYPE_CHECKING:
    from .compiling import compile
    from .optimizers import ASGD, SGD, Adadelta, Adagrad, Adam, Adamax, AdamW, NAdam, RAdam, RMSprop, Rprop

__all__ = [
    "ASGD",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "FallbackError",
    "FallbackWarning",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "compile",
]

_MODULES = {"compile": "compiling"}


def __getattr__(name: str) -> Any:
    # On demand, because pytest loads the plugin in every run, and that must not import torch.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(import_module(f".{_MODULES.get(name, 'optimizers')}", __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
