"""Compile a PyTorch optimizer step once, into one kernel."""

from .compiling import compile
from .errors import FallbackError, FallbackWarning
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
