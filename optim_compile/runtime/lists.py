"""Runs a small function over lists of tensors, eagerly or as one kernel."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from .engine import Options

Columns = Sequence[Sequence[Tensor]]


class Lists(Protocol):
    def apply(self, function: Callable[..., Any], columns: Columns, scalars: Sequence[Any] = ()) -> Tensor:
        """Calls `function(*row, *scalars)` for each row: a tensor from each column, all of one shape.

        The function is written like a rule. It changes tensors in place, and returns None or a tuple of
        reductions over a whole tensor. Those come back in float64, as results[reduction, row].
        A scalar is a number, a 0-d tensor, or a list with a number for each row.
        """


class EagerLists:
    def apply(self, function: Callable[..., Any], columns: Columns, scalars: Sequence[Any] = ()) -> Tensor:
        results = []
        for index, row in enumerate(zip(*columns)):
            own = (value[index] if isinstance(value, list) else value for value in scalars)
            results.append(function(*row, *own) or ())
        if not results or not results[0]:
            return torch.empty(0, len(results), dtype=torch.float64)
        return torch.stack([torch.stack(column).double() for column in zip(*results)])


class KernelLists(EagerLists):
    def __init__(self, name: str, options: Options) -> None:
        self._name, self._options = name, options
