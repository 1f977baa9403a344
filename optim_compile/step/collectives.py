"""Runs kernels on shards stage by stage, and combines each tensor's totals across ranks in between."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed import ProcessGroup

from optim_compile.ranks.transport import all_reduce
from optim_compile.runtime.cache import Manifest
from optim_compile.runtime.launch import Launch


class Division(NamedTuple):
    """The parameters that one set of process groups divides."""

    first: int  # the position of the first of them, which gives an order that all ranks share
    size: int
    groups: tuple[ProcessGroup, ...]


class Sharded(NamedTuple):
    """One kernel of a launch on shards."""

    launch: Launch
    number: int
    division: Division
    positions: Tensor  # of its rows within the division

    @property
    def manifest(self) -> Manifest:
        return self.launch.kernels[self.number].manifest

    @property
    def slots(self) -> Tensor:
        return self.launch.launcher(self.number).slots


def _combine(kernels: Sequence[Sharded], stage: int) -> None:
    """Totals travel by their parameter's position, since ranks need not have planned the same rows."""
    shares = defaultdict(list)
    for kernel in kernels:
        for op in ("sum", "max"):
            if slots := [slot for at, slot, kind in kernel.manifest["totals"] if (at, kind) == (stage, op)]:
                shares[kernel.division, op, kernel.positions.device.type].append((kernel, slots))
    for (division, op, _), members in sorted(shares.items(), key=lambda share: share[0]):
        totals = members[0][0].slots.new_zeros(max(len(slots) for _, slots in members), division.size)
        for kernel, slots in members:
            for row, slot in zip(totals, slots):
                row[kernel.positions] = kernel.slots[slot]
        all_reduce(totals, division.groups, op)
        for kernel, slots in members:
            for row, slot in zip(totals, slots):
                kernel.slots[slot] = row[kernel.positions]


def run_together(kernels: Sequence[Sharded], scalars: Sequence[Any], found_inf: Tensor | None) -> None:
    for stage in range(max(kernel.manifest["stages"] for kernel in kernels)):
        for kernel in kernels:
            if stage < kernel.manifest["stages"]:
                kernel.launch.run(scalars, found_inf, kernel.number, stage)
        _combine(kernels, stage)
