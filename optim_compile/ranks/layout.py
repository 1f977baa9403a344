"""Which ranks share an optimizer's step, and how many of them hold a copy of each element."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from optim_compile.adapters.distributed import mesh_of, shard_count

from .transport import all_reduce

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class Axis(NamedTuple):
    """A mesh or a process group. A sum over one axis after the other reaches every rank."""

    ranks: frozenset[int]
    groups: list[ProcessGroup]
    repeats: int  # how many of its ranks the earlier axes have already summed over


def _overlap(ranks: frozenset[int], axes: Sequence[Axis]) -> int:
    return math.prod(len(ranks & axis.ranks) for axis in axes)


def _groups_spanning(mesh: "DeviceMesh") -> list[ProcessGroup]:
    groups = [mesh.get_group(dim) for dim in range(mesh.ndim) if mesh.size(dim) > 1]
    world = dist.group.WORLD
    if world is None or len(groups) == 1 or mesh.size() < world.size():
        return groups
    # One collective over all ranks does the work of one for each dimension.
    return [world] if dist.get_backend_config(world) == dist.get_backend_config(groups[0]) else groups


def sum_over(axes: Sequence[Axis], tensor: Tensor) -> None:
    """Sums in place, and counts each rank once."""
    for axis in axes:
        all_reduce(tensor, axis.groups)
        if axis.repeats > 1:
            tensor.div_(axis.repeats)


class Layout:
    """It follows from the parameters' placements and from `splits`, so all ranks arrive at the same one.

    The ranks of a mesh list the same DTensors. The ranks of a group in `splits` hold different parameters,
    except for the DTensors whose mesh they share. Every other rank holds copies.
    """

    def __init__(self, params: Sequence[Tensor], splits: Sequence[ProcessGroup]) -> None:
        meshes = {index: mesh for index, param in enumerate(params) if (mesh := mesh_of(param)) is not None}
        self._shards = {index: shard_count(params[index]) for index in meshes}
        self.dtensors = list(meshes)
        self.sharded = frozenset(index for index, count in self._shards.items() if count > 1)
        self.plain = [index for index in range(len(params)) if index not in meshes]

        self.meshes: list[Axis] = []
        ranks_of = {mesh: frozenset(mesh.mesh.flatten().tolist()) for mesh in dict.fromkeys(meshes.values())}
        for mesh, ranks in sorted(ranks_of.items(), key=lambda item: -len(item[1])):
            if (repeats := _overlap(ranks, self.meshes)) < len(ranks):
                self.meshes.append(Axis(ranks, _groups_spanning(mesh), repeats))
        # The number of ranks that a sum over the meshes reaches.
        self.size = math.prod(len(axis.ranks) // axis.repeats for axis in self.meshes)

        self.splits: list[Axis] = []
        split_ranks = [frozenset(dist.get_process_group_ranks(group)) for group in splits]
        for group, ranks in zip(splits, split_ranks):
            if (repeats := _overlap(ranks, self.meshes + self.splits)) < len(ranks):
                self.splits.append(Axis(ranks, [group], repeats))

        def holders(own: frozenset[int]) -> int:
            """Where a split cuts through the meshes, it leaves fewer ranks with the same tensor."""
            cuts = (_overlap(ranks, self.meshes) // len(ranks & own) for ranks in split_ranks)
            return self.size // max(cuts, default=1)

        self._holders = {index: holders(ranks_of[mesh]) for index, mesh in meshes.items()}
        self.plain_copies = holders(frozenset([dist.get_rank()]))

    def copies(self, index: int, is_whole: bool = False) -> int:
        """How many ranks of the meshes get the same number from this rank's shard, or from all shards."""
        if index not in self._holders:
            return self.plain_copies
        return self._holders[index] // (1 if is_whole else self._shards[index])
