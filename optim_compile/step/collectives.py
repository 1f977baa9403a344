"""Runs kernels on shards stage by stage, and combines each tensor's totals across ranks in between."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed import ProcessGroup

from optim_compile.ranks.transport import all_reduce
from optim_compile.runtime.backend import Launcher
from optim_compile.runtime.cache import Manifest


class Division(NamedTuple):
    """The parameters that one set of process groups divides."""

    first: int  # the position of the first of them, which gives an order that all ranks share
    size: int
    groups: tuple[ProcessGroup, ...]


class Sharded(NamedTuple):
    launcher: Launcher
    manifest: Manifest
    division: Division
    positions: Tensor  # of its rows within the division


def _combine(launches: Sequence[Sharded], stage: int) -> None:
    """Totals travel by their parameter's position, since ranks need not have planned the same rows."""
    shares = defaultdict(list)
    for launch in launches:
        for op in ("sum", "max"):
            if slots := [slot for at, slot, kind in launch.manifest["totals"] if (at, kind) == (stage, op)]:
                shares[launch.division, op, launch.positions.device.type].append((launch, slots))
    for (division, op, _), members in sorted(shares.items(), key=lambda share: share[0]):
        totals = members[0][0].launcher.slots.new_zeros(
            max(len(slots) for _, slots in members), division.size
        )
        for launch, slots in members:
            for row, slot in zip(totals, slots):
                row[launch.positions] = launch.launcher.slots[slot]
        all_reduce(totals, division.groups, op)
        for launch, slots in members:
            for row, slot in zip(totals, slots):
                launch.launcher.slots[slot] = row[launch.positions]


def run_together(launches: Sequence[Sharded], scalars: Sequence[Any], found_inf: Tensor | None) -> None:
    for stage in range(max(launch.manifest["stages"] for launch in launches)):
        for launch in launches:
            if stage < launch.manifest["stages"]:
                launch.launcher(scalars, found_inf, stage)
        _combine(launches, stage)
