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


class Runtime:
    def __init__(self, optimizer: object, rule: Rule, options: Options) -> None:
        self.engine = Engine(rule, options)
        self.eager = EagerEngine(rule)
        self.unstarted: dict[int, Any] = {}  # see `Work.unstarted`
        number = next(_numbers)
        _optimizers[number] = optimizer
        # A tensor, because a graph with a number baked in would serve one optimizer only.
        with torch.inference_mode(False):
            self.handle = torch.tensor(number, device="cpu")

    def __reduce__(self) -> tuple[Any, ...]:
        """Each copy of an optimizer makes its own."""
        return type(None), ()


def optimizer_of(handle: Tensor) -> Any:
    return _optimizers[int(handle)]
