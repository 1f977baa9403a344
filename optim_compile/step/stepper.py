"""How a graph finds its optimizer again."""

from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

_optimizers: "WeakValueDictionary[int, Any]" = WeakValueDictionary()
_numbers = count()


def new_handle(optimizer: object) -> Tensor:
    """A tensor, because a graph with a number baked in would serve one optimizer only."""
    number = next(_numbers)
    _optimizers[number] = optimizer
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


class Runtime:
    """What an optimizer carries besides its state."""

    def __init__(self, optimizer: object) -> None:
        self.handle = new_handle(optimizer)

    def __reduce__(self) -> tuple[Any, ...]:
        """Some classes save all their attributes, but each copy makes its own runtime."""
        return type(None), ()


def optimizer_of(handle: Tensor) -> Any:
    return _optimizers[int(handle)]
