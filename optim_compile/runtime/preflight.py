"""Lets a step without a rule fail before it writes, so that the other ranks can be told in time."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from .engine import Options
from .lists import Columns, Function, KernelLists, Lists


def _increment(tensor: Tensor) -> None:
    tensor.add_(1)


def require_kernels(optimizer: Optimizer, options: Options | None) -> None:
    """Under `strict`, raises unless this rank can build a kernel for each of its devices."""
    if options is not None and options.strict:
        lists = KernelLists(type(optimizer).__name__, options)
        for device in {param.device for group in optimizer.param_groups for param in group["params"]}:
            lists.apply(_increment, [[torch.zeros(1, dtype=torch.float32, device=device)]])


class _FirstWrite(Exception):
    pass


class _StoppingLists:
    def apply(self, function: Function, columns: Columns, scalars: Sequence[object] = ()) -> NoReturn:
        raise _FirstWrite


def run_checks(step: Callable[[Lists], object]) -> None:
    """Runs a procedure's step up to its first write. A procedure checks everything before that."""
    with suppress(_FirstWrite):
        step(_StoppingLists())
