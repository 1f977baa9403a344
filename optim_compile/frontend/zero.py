"""Tells an optimizer that it is the inner one of a ZeroRedundancyOptimizer, which never says so itself."""

import weakref
from typing import Any

import torch.distributed
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from optim_compile.adapters import core, distributed
from optim_compile.ranks.peers import Peers

from . import checkpoints


def _after_loading(outer: Any) -> None:
    checkpoints.load_skips(outer.optim, outer.param_groups)
    outer.optim._stepper.after_loading(outer.optim)


def join(outer: Any) -> None:
    """The outer optimizer saves and loads the inner one's state without asking it."""
    inner = outer.optim
    stepper = vars(inner).get("_stepper")
    if stepper is None or stepper.team.peers is not None:
        return
    stepper.team.peers = Peers(outer)
    outer.register_state_dict_post_hook(lambda zero, saved: checkpoints.save_skips(zero.optim, saved))
    outer.register_load_state_dict_post_hook(_after_loading)
    # It may have loaded a checkpoint already.
    if not getattr(inner, "skipped_steps", 1):
        checkpoints.load_skips(inner, outer.param_groups)
    stepper.look_for_blanks(inner)


# Optimizers that may turn out to be inside a ZeroRedundancyOptimizer, and the hook that will tell.
_watched: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()
hooks: list[RemovableHandle] = []


@core.never_traced
def _join_watched(outer: object) -> None:
    if distributed.inside_zero(outer) in _watched:
        join(outer)


def _before_any_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    if distributed.is_zero(optimizer):
        _join_watched(optimizer)


def watch(optimizer: Any) -> None:
    """An inner optimizer has no link to the outer one, but torch's global hook sees that one step first."""
    if (
        distributed.zero_is_imported()
        and torch.distributed.is_initialized()
        and not optimizer._stepper.team.peers
    ):
        _watched.add(optimizer)
        if not hooks:
            hooks.append(distributed.before_every_step(_before_any_step))


def stop_watching(optimizer: Optimizer) -> None:
    """The hook slows every step, so it goes once it has served. It cannot remove itself while it runs."""
    _watched.discard(optimizer)
    if hooks and not _watched:
        hooks.pop().remove()
