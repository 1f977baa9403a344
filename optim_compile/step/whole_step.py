"""Runs a step that is one joint launch. Its kernels also write the readings and advance the clocks."""

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor

from optim_compile.ranks.agreement import Flag
from optim_compile.rules.rule import GRAD_SQUARE
from optim_compile.runtime.checks import checks
from optim_compile.runtime.launch import JointLaunch
from optim_compile.runtime.triton_launcher import NUMBER_DTYPES, tagged_address

from .readings import next_norm
from .work import Work


def _is_writable(number: object, dtypes: Container[torch.dtype], device: torch.device) -> bool:
    return (
        type(number) is Tensor
        and number.dtype in dtypes
        and number.device == device
        and number.numel() == 1
        and not (number.is_neg() or number.requires_grad)
        and checks().spans_of([number]) is not None
    )


def _clocks(work: Work, device: torch.device) -> list[Tensor]:
    """Those of all groups, or none if the host has to advance any."""
    clocks = [group[str(work.rule.clock)] for group in work.groups]
    are_writable = all([_is_writable(clock, NUMBER_DTYPES, device) for clock in clocks])
    return clocks if are_writable and len(set(map(Tensor.data_ptr, clocks))) == len(clocks) else []


def _count_of_skips(optimizer: Any, device: torch.device) -> Tensor:
    if not _is_writable(optimizer.skipped_steps, (torch.int64,), device):
        with torch.inference_mode(False):
            optimizer.skipped_steps = torch.as_tensor(optimizer.skipped_steps).to(
                device, torch.int64, copy=True
            )
    return optimizer.skipped_steps


def run_whole_step(work: Work, joint: JointLaunch, scalars: Sequence[Any]) -> Flag:
    """Returns whether the step was skipped."""
    rule, device = work.rule, joint.device
    if not (rule.totals or rule.clock):
        joint.run(scalars, work.found_inf)
        return work.found_inf
    optimizer: Any = work.optimizer
    counters = _clocks(work, device) if rule.clock else []
    clocks, norm_at, skips_at = len(counters), 0, 0
    if has_norm := GRAD_SQUARE in rule.totals:
        norm = written_norm = next_norm(optimizer)
        if norm.device != device:
            written_norm = torch.empty_like(norm, device=device)
        norm_at = tagged_address(written_norm)
        if work.options.skip_nonfinite:
            counters.append(_count_of_skips(optimizer, device))
            skips_at = tagged_address(counters[-1])
    if counters:
        checks().bump_versions(counters)
    joint.run(scalars, work.found_inf, (norm_at, skips_at, clocks))
    work.has_advanced_clocks = bool(clocks)
    if has_norm:
        optimizer.grad_norm = norm if norm is written_norm else norm.copy_(written_norm)
    return joint.launcher.skipped if skips_at else work.found_inf
