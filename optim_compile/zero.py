"""Under ZeroRedundancyOptimizer each rank steps some of the parameters. This joins what must be global."""

import weakref
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from .adapters import distributed
from .options import checkpoints
from .options.pieces import start_average


class Peers:
    """Kept by the inner optimizer as `_peers`."""

    def __init__(self, outer: Any) -> None:
        self._outer, self._group = weakref.ref(outer), outer.process_group
        self._device = next(param for group in outer.param_groups for param in group["params"]).device

    def sum(self, part: float | Tensor) -> float | Tensor:
        if isinstance(part, Tensor):
            total = part.to(self._device, torch.float64, copy=True)
        else:
            total = torch.full((), part, dtype=torch.float64, device=self._device)
        torch.distributed.all_reduce(total, group=self._group)
        return total.item() if total.is_cpu and not isinstance(part, Tensor) else total

    def all_averages(self, own: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        averages = {}
        for param, rank in distributed.owning_ranks(self._outer()).items():
            averages[param] = own[param] if param in own else start_average(param)
            torch.distributed.broadcast(averages[param], group_src=rank, group=self._group)
        return averages


def join(inner: Any, outer: Any) -> None:
    """The outer optimizer saves and loads the inner one's state without asking it."""
    if outer is not None and "_peers" not in vars(inner):
        vars(inner)["_peers"] = Peers(outer)
        outer.register_state_dict_post_hook(lambda zero, saved: checkpoints.save_skips(zero.optim, saved))
        outer.register_load_state_dict_post_hook(
            lambda zero: checkpoints.load_skips(zero.optim, zero.param_groups)
        )
