"""Under ZeroRedundancyOptimizer each rank steps some of the parameters. This reaches the other ranks."""

import weakref
from typing import Any

from torch import Tensor

from optim_compile.adapters import distributed
from optim_compile.rules.transforms import start_average

from .transport import broadcast


class Peers:
    def __init__(self, outer: Any) -> None:
        self._outer, self.group = weakref.ref(outer), outer.process_group
        self.device = next(param for group in outer.param_groups for param in group["params"]).device

    def all_averages(self, own: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        averages = {}
        for param, rank in distributed.owning_ranks(self._outer()).items():
            averages[param] = own[param] if param in own else start_average(param)
            broadcast(distributed.local(averages[param]), self.group, rank)
        return averages
