"""The parameters of a step that share one launch."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from optim_compile.adapters.distributed import groups_of, is_dtensor, shard_of, sharding_of
from optim_compile.runtime.backend import Kernel
from optim_compile.runtime.launch import Launch
from optim_compile.runtime.memory import Span

from .collectives import Division, Sharded
from .slots import Slot
from .spec import KernelSpec
from .work import Work


class Bucket:
    """Its members are positions among the step's parameters. It knows nothing else about them."""

    def __init__(self, spec: KernelSpec, kernels: Sequence[Kernel]) -> None:
        self.spec, self.launch = spec, self._new_launch(spec, kernels)
        self.groups: dict[int, int] = {}  # It holds the group of each member.
        self._new: dict[int, int] = {}  # These read the scalars for new state, during their first step.
        self._indices: list[int] = []  # It is empty whenever the table has yet to follow the members.

    def _new_launch(self, spec: KernelSpec, kernels: Sequence[Kernel]) -> Launch:
        return Launch(kernels, spec.signature(kernels))

    def add(self, slot: Slot, group_count: int) -> None:
        self.groups[slot.index], self._indices = slot.group, []
        if slot.is_new:
            self._new[slot.index] = group_count + slot.group

    def remove(self, index: int) -> None:
        del self.groups[index]
        self._new.pop(index, None)
        self._indices = []

    def rebuild_table(self) -> None:
        """At the next `bind`."""
        self._indices = []

    def _scalar_rows(self, indices: Sequence[int]) -> list[int]:
        return list(map((self.groups | self._new).__getitem__, indices))

    def bind(self, work: Work) -> dict[int, str]:
        """Returns the members that the kernel cannot take as they are now, each with the reason."""
        if not self._indices:
            self._indices = sorted(self.groups)
            self.launch.set_rows(self._indices, self._scalar_rows(self._indices))
        return self.launch.bind([work.grads, work.params, work.states])

    def spans(self) -> list[Span]:
        return self.launch.table.spans()

    def in_stages(self, number: int) -> Sharded | None:
        """One of its kernels, if that has to hear from other ranks between its stages."""
        return None

    def end_first_steps(self) -> None:
        if self._new:
            self._new = {}
            if self._indices:
                self.launch.table.set_scalar_rows(self._scalar_rows(self._indices))


class GatheredBucket(Bucket):
    """Its kernel runs on parts of the members' tensors. Those are gathered in a list for each column."""

    def spans(self) -> list[Span]:
        return [span._replace(owner=self._indices[span.owner]) for span in super().spans()]

    def _bind_columns(self, columns: list[list[Any]]) -> dict[int, str]:
        rejected = self.launch.bind(columns)
        return rejected and {self._indices[row]: reason for row, reason in rejected.items()}


def _shards(column: list[Any], shardings: list[object]) -> list[Any]:
    """A tensor that is no longer sharded as it was becomes False, which the table rejects."""
    try:
        if list(map(sharding_of, column)) == shardings:
            return list(map(shard_of, column))
    except AttributeError:
        pass
    return [
        None
        if tensor is None
        else is_dtensor(tensor) and sharding_of(tensor) == sharding and shard_of(tensor)
        for tensor, sharding in zip(column, shardings)
    ]


class ShardedBucket(GatheredBucket):
    """Its members are DTensors, and its kernel runs on their local shards."""

    def _new_launch(self, spec: KernelSpec, kernels: Sequence[Kernel]) -> Launch:
        first_buffer = 2 + len(spec.variant.counter_keys)
        buffers = enumerate(spec.variant.buffers, first_buffer)
        self._sharded_columns = [0, 1, *(column for column, item in buffers if item.per != "block")]
        self._shardings: dict[int, list[object]] = {}
        self._whole_sizes: dict[int, int] = {}
        return Launch(kernels, spec.signature(kernels, is_gathered=True))

    def add(self, slot: Slot, group_count: int) -> None:
        super().add(slot, group_count)
        row = [slot.grad, *slot.written()]
        self._shardings[slot.index] = [sharding_of(row[column]) for column in self._sharded_columns]
        self._whole_sizes[slot.index] = slot.param.numel() * (1 + slot.param.is_complex())
        self._process_groups = groups_of(slot.param)

    def _columns(self, work: Work) -> list[list[Any]]:
        sources: list[list[Any]] = [work.grads, work.params, work.states]
        grads, params, states = (list(map(source.__getitem__, self._indices)) for source in sources)
        keys = self.spec.variant.state_keys
        return [grads, params, *([state and state.get(key) for state in states] for key in keys)]

    def _set_rows(self, work: Work) -> None:
        self._indices = indices = sorted(self.groups)
        self.launch.set_rows(
            range(len(indices)), self._scalar_rows(indices), [self._whole_sizes[i] for i in indices]
        )
        self._expected = list(map(list, zip(*map(self._shardings.__getitem__, indices))))
        # Totals are sent by a position among the tensors that these groups divide, which their ranks share.
        alike = [index for index, param in enumerate(work.params) if groups_of(param) == self._process_groups]
        positions = {index: position for position, index in enumerate(alike)}
        self._positions = torch.tensor([positions[index] for index in indices], device=self.spec.device)
        self._division = Division(alike[0], len(alike), self._process_groups)

    def bind(self, work: Work) -> dict[int, str]:
        if not self._indices:
            self._set_rows(work)
        columns = self._columns(work)
        is_present, wrappers = [grad is not None for grad in columns[0]], list[Tensor]()
        for column, shardings in zip(self._sharded_columns, self._expected):
            if column:
                wrappers += compress(columns[column], is_present)
            columns[column] = _shards(columns[column], shardings)
        if not (rejected := self._bind_columns(columns)):
            self.launch.table.written += wrappers  # Autograd looks at their version counters.
        return rejected

    def in_stages(self, number: int) -> Sharded | None:
        if not (self._process_groups and self.launch.kernels[number].manifest["totals"]):
            return None
        return Sharded(self.launch, number, self._division, self._positions)
