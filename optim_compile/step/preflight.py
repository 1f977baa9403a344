"""Lets a step without a rule fail before it writes, so that the other ranks can be told in time."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_compile.runtime.lists import Columns, Function, KernelLists, Lists

from .eligibility import row_obstacle
from .kernel_path import Fallbacks, Options


def _increment(tensor: Tensor) -> None:
    tensor.add_(1)


def require_kernels(optimizer: Optimizer, options: Options | None) -> None:
    """Under `strict`, raises unless this rank can build a kernel for each of its devices."""
    if options is not None and options.strict:
        lists = KernelLists(type(optimizer).__name__, options)
        for device in {param.device for group in optimizer.param_groups for param in group["params"]}:
            lists.apply(_increment, [[torch.zeros(1, dtype=torch.float32, device=device)]])


def require_layouts(optimizer: Optimizer, options: Options | None) -> None:
    """Under `strict`, raises unless a kernel can walk each parameter with its gradient and state."""
    if options is not None and options.strict:
        for param in (param for group in optimizer.param_groups for param in group["params"]):
            if param.grad is None:
                continue
            state = optimizer.state.get(param, {}).values()
            buffers = (value for value in state if isinstance(value, Tensor) and value.shape == param.shape)
            if reason := row_obstacle([param, param.grad, *buffers], options.backend):
                Fallbacks(strict=True).report(f"{type(optimizer).__name__}: a tensor of the step", reason)


class _FirstWrite(Exception):
    pass


class _StoppingLists:
    def apply(self, function: Function, columns: Columns, scalars: Sequence[object] = ()) -> NoReturn:
        raise _FirstWrite


def run_checks(step: Callable[[Lists], object]) -> None:
    """Runs a procedure's step up to its first write. A procedure checks everything before that."""
    with suppress(_FirstWrite):
        step(_StoppingLists())
