"""Runs kernels on shards stage by stage, and combines each tensor's totals across ranks in between."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed
from torch import Tensor

from .backend import Launcher
from .cache import Manifest

_OPERATIONS = {"sum": "SUM", "max": "MAX"}


class Sharded(NamedTuple):
    launcher: Launcher
    manifest: Manifest
    groups: tuple[Any, ...]  # the process groups that hold the other shards
    positions: Tensor  # of its rows among the optimizer's parameters


def _combine(launches: Sequence[Sharded], stage: int, parameter_count: int) -> None:
    """Totals travel by their parameter's position, since ranks need not have planned the same rows."""
    shares = defaultdict(list)
    for launch in launches:
        for op in _OPERATIONS:
            if slots := [slot for at, slot, kind in launch.manifest["totals"] if (at, kind) == (stage, op)]:
                shares[launch.groups, op].append((launch, slots))
    # In an order that every rank agrees on.
    for (groups, op), members in sorted(
        shares.items(), key=lambda x: ([g.group_name for g in x[0][0]], x[0][1])
    ):
        totals = members[0][0].launcher.slots.new_zeros(
            max(len(slots) for _, slots in members), parameter_count
        )
        for launch, slots in members:
            for row, slot in zip(totals, slots):
                row[launch.positions] = launch.launcher.slots[slot]
        for group in groups:
            torch.distributed.all_reduce(totals, getattr(torch.distributed.ReduceOp, _OPERATIONS[op]), group)
        for launch, slots in members:
            for row, slot in zip(totals, slots):
                launch.launcher.slots[slot] = row[launch.positions]


def run_together(
    launches: Sequence[Sharded], scalars: Sequence[Any], found_inf: Tensor | None, parameter_count: int
) -> None:
    for stage in range(max(launch.manifest["stages"] for launch in launches)):
        for launch in launches:
            if stage < launch.manifest["stages"]:
                launch.launcher(scalars, found_inf, stage)
        _combine(launches, stage, parameter_count)
