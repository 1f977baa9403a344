"""Tells an optimizer that it is the inner one of a ZeroRedundancyOptimizer, which never says so itself."""

import weakref
from collections.abc import Mapping
from typing import Any

import torch.distributed
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from optim_compile.adapters import core, distributed
from optim_compile.ranks.peers import Peers
from optim_compile.rules.group_options import with_own_overrides
from optim_compile.rules.options import GROUP_OPTIONS

from . import checkpoints

_loading_watched: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


def _before_loading(outer: Any, state_dict: dict[str, Any]) -> None:
    """It changes the checkpoint, as ZeRO's own load does, since ZeRO reads the groups again from there."""
    if (stepper := vars(outer.optim).get("_stepper")) is None:  # Ours is inside some other class.
        return
    saved, own_keys = state_dict["param_groups"], stepper.own_keys()
    for index, own in enumerate(outer.param_groups[: len(saved)]):
        saved[index] = with_own_overrides(saved[index], own, own_keys)


def _after_loading(outer: Any) -> None:
    inner = outer.optim
    if (stepper := vars(inner).get("_stepper")) is None:
        return
    checkpoints.load_skips(inner, outer.param_groups)
    for group in inner.param_groups:
        for param in group["params"]:
            checkpoints.adopt_state(inner, group, param)
    stepper.after_loading(inner)


def _watch_loading(outer: Any) -> None:
    if outer not in _loading_watched:
        _loading_watched.add(outer)
        outer.register_load_state_dict_pre_hook(_before_loading)
        outer.register_load_state_dict_post_hook(_after_loading)


def notice_construction(inner: Any, keywords: Mapping[str, Any]) -> None:
    """ZeRO copies its keywords into each group, where they would pass for that group's own options."""
    if (outer := distributed.zero_under_construction()) is None:
        return
    copied = {name: keywords[name] for name in GROUP_OPTIONS if name in keywords}
    outer.defaults = {name: value for name, value in outer.defaults.items() if name not in copied}
    for group in (*outer.param_groups, *inner.param_groups):
        for name in [name for name, value in copied.items() if name in group and group[name] == value]:
            del group[name]
    _watch_loading(outer)


def join(outer: Any) -> None:
    """The outer optimizer saves and loads the inner one's state without asking it."""
    inner = outer.optim
    stepper = vars(inner).get("_stepper")
    if stepper is None or stepper.team.peers is not None:
        return
    stepper.team.peers = Peers(outer)
    outer.register_state_dict_post_hook(lambda zero, saved: checkpoints.save_skips(zero.optim, saved))
    _watch_loading(outer)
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
