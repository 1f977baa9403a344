"""Under ZeroRedundancyOptimizer each rank steps some of the parameters. This reaches the other ranks."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from optim_compile.adapters import distributed

from .transport import broadcast


class Peers:
    def __init__(self, outer: Any) -> None:
        self._outer, self.group = weakref.ref(outer), outer.process_group
        self.device = next(param for group in outer.param_groups for param in group["params"]).device

    def parameters(self) -> list[Tensor]:
        """Those of all ranks."""
        return list(distributed.owning_ranks(self._outer()))

    def from_owners(
        self, own: dict[Tensor, Tensor], start: Callable[[Tensor], Tensor | None]
    ) -> dict[Tensor, Tensor]:
        """Each parameter's value, from the rank that steps it. `start` makes one, or None to leave it out."""
        values = {}
        for param, rank in distributed.owning_ranks(self._outer()).items():
            if (value := own[param] if param in own else start(param)) is not None:
                values[param] = value
                broadcast(distributed.local(value), self.group, rank)
        return values
