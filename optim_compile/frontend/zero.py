"""Under ZeroRedundancyOptimizer each rank steps some of the parameters. This joins what must be global."""

import weakref
from typing import Any

import torch.distributed
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from optim_compile.adapters import core, distributed
from optim_compile.ranks.transport import broadcast
from optim_compile.rules.transforms import start_average

from . import checkpoints


class Peers:
    """Kept by the inner optimizer as `_peers`."""

    def __init__(self, outer: Any) -> None:
        self._outer, self.group = weakref.ref(outer), outer.process_group
        self.device = next(param for group in outer.param_groups for param in group["params"]).device

    def all_averages(self, own: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        averages = {}
        for param, rank in distributed.owning_ranks(self._outer()).items():
            averages[param] = own[param] if param in own else start_average(param)
            broadcast(distributed.local(averages[param]), self.group, rank)
        return averages


def join(inner: Any, outer: Any) -> None:
    """The outer optimizer saves and loads the inner one's state without asking it."""
    if outer is not None and "_peers" not in vars(inner):
        vars(inner)["_peers"] = Peers(outer)
        outer.register_state_dict_post_hook(lambda zero, saved: checkpoints.save_skips(zero.optim, saved))
        outer.register_load_state_dict_post_hook(checkpoints.load_from_zero)


# Optimizers that may turn out to be inside a ZeroRedundancyOptimizer, and the hook that will tell.
_watched: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
hooks: list[RemovableHandle] = []


@core.never_traced
def _join_watched(outer: Any) -> None:
    inner = distributed.inside_zero(outer)
    if inner in _watched and "_peers" not in vars(inner):
        join(inner, outer)
        if not getattr(inner, "skipped_steps", 1):  # the outer optimizer may have loaded a count already
            checkpoints.load_skips(inner, outer.param_groups)


def _before_any_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    if distributed.is_zero(optimizer):
        _join_watched(optimizer)


def watch(optimizer: Optimizer) -> None:
    """An inner optimizer has no link to the outer one, but torch's global hook sees that one step first."""
    if (
        distributed.zero_is_imported()
        and torch.distributed.is_initialized()
        and "_peers" not in vars(optimizer)
    ):
        _watched.add(optimizer)
        if not hooks:
            hooks.append(distributed.before_every_step(_before_any_step))


def stop_watching(optimizer: Optimizer) -> None:
    """The hook slows every step, so it goes once it has served. It cannot remove itself while it runs."""
    _watched.discard(optimizer)
    if hooks and not _watched:
        hooks.pop().remove()
