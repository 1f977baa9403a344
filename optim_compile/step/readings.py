"""What the gradient norm means for a step: `grad_norm`, whether to skip, and `skipped_steps`."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_compile.adapters import core
from optim_compile.ranks.agreement import Flag
from optim_compile.rules.options import StepOptions

_FLOAT32_MAX = torch.finfo(torch.float32).max
_NORM_OF_GRAPHS = "_grad_norm_of_graphs"


def dtype_and_device(optimizer: Optimizer, name: str) -> tuple[torch.dtype, torch.device]:
    """Those of the first parameter decide, as for `clip_grad_norm_`."""
    for group in optimizer.param_groups:
        for param in group["params"]:
            norm_dtype = torch.float64 if param.dtype in (torch.float64, torch.complex128) else torch.float32
            return norm_dtype if name == "grad_norm" else torch.int64, param.device
    return torch.float32 if name == "grad_norm" else torch.int64, torch.device("cpu")


def count_of_skips(optimizer: Optimizer, count: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(count, device=dtype_and_device(optimizer, "skipped_steps")[1])


def _norm_of_graphs(optimizer: Optimizer, dtype: torch.dtype, device: torch.device) -> Tensor | None:
    """A replay writes where its capture did. So from a capture on, every step writes that one tensor."""
    kept = vars(optimizer).get(_NORM_OF_GRAPHS)
    if kept is not None and kept.dtype is dtype and kept.device == device:
        return kept
    if not core.is_capturing():
        return None
    with torch.inference_mode(False):
        kept = vars(optimizer)[_NORM_OF_GRAPHS] = torch.empty((), dtype=dtype, device=device)
    return kept


def next_norm(optimizer: Optimizer) -> Tensor:
    """The tensor that is to be written, and then to become `grad_norm`."""
    dtype, device = dtype_and_device(optimizer, "grad_norm")
    kept = _norm_of_graphs(optimizer, dtype, device)
    # `torch.empty` takes half as long again to read its arguments.
    return torch.empty_strided((), (), dtype=dtype, device=device) if kept is None else kept


def record_norm(optimizer: Any, options: StepOptions, norm: float | Tensor, found_inf: Flag) -> Flag:
    """Returns whether to skip the step, as a tensor if the norm is one. `found_inf` is GradScaler's."""
    dtype, device = dtype_and_device(optimizer, "grad_norm")
    if isinstance(norm, Tensor):
        kept = _norm_of_graphs(optimizer, dtype, device)
        optimizer.grad_norm = norm.to(device, dtype) if kept is None else kept.copy_(norm.detach())
    elif device.type == "cpu" and _NORM_OF_GRAPHS not in vars(optimizer):
        optimizer.grad_norm = torch.tensor(norm, dtype=dtype, device=device)
    else:
        # A fill makes no host wait for a card, but it refuses a number that is too large.
        fitting = math.inf if dtype is torch.float32 and norm > _FLOAT32_MAX else norm
        optimizer.grad_norm = next_norm(optimizer).fill_(fitting)
    if not options.skip_nonfinite:
        return found_inf
    if not isinstance(norm, Tensor):
        if skips := bool(found_inf) or not math.isfinite(norm):
            optimizer.skipped_steps = optimizer.skipped_steps + 1
        return int(skips)
    flag = norm * 0  # NaN unless the norm is finite
    if found_inf is not None:
        flag = flag + (found_inf.reshape(()).to(flag.device) if isinstance(found_inf, Tensor) else found_inf)
    flag = flag != 0
    # In place, so that a replayed CUDA graph counts too.
    optimizer.skipped_steps = optimizer.skipped_steps.to(flag.device).add_(flag)
    return flag.float()
