"""What an optimizer carries besides its state, and how a graph finds it again."""

from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ..eager.engine import EagerEngine
from ..rule import Rule
from .engine import Engine, Options

_optimizers: "WeakValueDictionary[int, Any]" = WeakValueDictionary()
_numbers = count()


def new_handle(optimizer: object) -> Tensor:
    """A tensor, because a graph with a number baked in would serve one optimizer only."""
    number = next(_numbers)
    _optimizers[number] = optimizer
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


class Runtime:
    def __init__(self, optimizer: object, rule: Rule, options: Options) -> None:
        self.engine = Engine(rule, options)
        self.eager = EagerEngine(rule)
        self.unstarted: dict[int, Any] = {}  # see `Work.unstarted`
        self.handle = new_handle(optimizer)

    def __reduce__(self) -> tuple[Any, ...]:
        """Each copy of an optimizer makes its own."""
        return type(None), ()


def optimizer_of(handle: Tensor) -> Any:
    return _optimizers[int(handle)]
