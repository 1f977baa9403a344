"""The parameters of one launch that are DTensors. Kernels work on the local shards."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from optim_compile.adapters.distributed import groups_of, is_dtensor, local, shard_of, sharding_of
from optim_compile.lowerings.ir.table import Shape
from optim_compile.runtime.backend import Kernel

from .bucket import Bucket, Members
from .collectives import Division, Sharded
from .slots import Slot
from .spec import KernelSpec, RuleKernels
from .work import Work


class ShardedMembers(Members):
    def __init__(self, spec: KernelSpec, slots: Sequence[Slot], work: Work) -> None:
        self._rows, self._first_buffer = len(slots), len(slots) * (1 + len(spec.counter_dtypes))
        buffers = (slot.state[key] for key in spec.variant.buffer_keys for slot in slots)
        self._shardings = list(map(sharding_of, (*(slot.param for slot in slots), *buffers)))
        super().__init__(spec, slots, work)

    def _shards(self, columns: Sequence[Any]) -> list[Tensor]:
        """Empty unless all are sharded as they were. Gradients must be like their parameters."""
        try:
            is_same = list(map(sharding_of, columns)) == self._shardings[: len(columns)]
        except AttributeError:
            return []
        return list(map(shard_of, columns)) if is_same else []

    def operands(self, work: Work) -> tuple[list[Tensor], list[Tensor]]:
        written, rows = self.selection.written(work), self._rows
        wrappers = written[:rows] + written[self._first_buffer :]
        shards = self._shards(wrappers)
        return shards and shards[:rows] + written[rows : self._first_buffer] + shards[rows:], wrappers

    def gradients(self, work: Work) -> Sequence[Any]:
        grads = self.selection.pick(work.grads)
        if shards := self._shards(grads):
            return shards
        pairs = [(grad, sharding) for grad, sharding in zip(grads, self._shardings) if grad is not None]
        if all(is_dtensor(grad) and sharding_of(grad) == sharding for grad, sharding in pairs):
            return [None if grad is None else shard_of(grad) for grad in grads]
        return []

    @staticmethod
    def shape_of(kernel: Kernel, param: Tensor) -> Shape:
        own, whole = kernel.shape_of(local(param)), kernel.shape_of(param)
        return own._replace(elsewhere=whole.size() - own.size())


class ShardedBucket(Bucket):
    members_class = ShardedMembers

    def __init__(self, spec: KernelSpec, kernels: RuleKernels, slots: Sequence[Slot], work: Work) -> None:
        super().__init__(spec, kernels, slots, work)
        self._kernels, self._groups = kernels, groups_of(slots[0].param)
        # Counted among the tensors that these groups divide, which all of their ranks list alike.
        alike = [index for index, param in enumerate(work.params) if groups_of(param) == self._groups]
        positions = {index: position for position, index in enumerate(alike)}
        self._positions = torch.tensor([positions[slot.index] for slot in slots], device=spec.device)
        self._division = Division(alike[0], len(alike), self._groups)

    def in_stages(self, total: str | None) -> Sharded | None:
        """Its launch for a total or for the update, if that has to hear from other ranks."""
        kernel = self._kernels.totals[total] if total else self._kernels.update
        if not (self._groups and kernel.manifest["totals"] and self._to_bump):
            return None
        launcher = self._totals[total] if total else self._launch
        return Sharded(launcher, kernel.manifest, self._division, self._positions)
