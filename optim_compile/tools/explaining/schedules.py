"""Ways to change a replica's settings between steps."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from .replica import Schedule

DECAY = 0.97


def decaying(optimizer: Optimizer, memo: dict[int, Any]) -> Callable[[], None]:
    """Most runs have a scheduler, so without one the learning rate moves anyway."""

    def advance() -> None:
        for group in optimizer.param_groups:
            if group.get("lr") is not None:
                group["lr"] *= DECAY

    return advance


def _stepper(scheduler: Any) -> Callable[[], Any]:
    return partial(scheduler.step, 1.0) if isinstance(scheduler, ReduceLROnPlateau) else scheduler.step


def copy_of(scheduler: Any) -> Schedule:
    def schedule(optimizer: Optimizer, memo: dict[int, Any]) -> Callable[[], Any]:
        memo[id(scheduler.optimizer)] = optimizer  # it may be a trainer's wrapper, which has no replica
        return _stepper(copy.deepcopy(scheduler, memo))

    return schedule


def replaying(history: Sequence[Sequence[dict[str, Any]]]) -> Schedule:
    """`history` has what changed in each group between one step and the next. The last settings stay."""

    def schedule(optimizer: Optimizer, memo: dict[int, Any]) -> Callable[[], None]:
        remaining = iter(copy.deepcopy(history))

        def advance() -> None:
            for group, changes in zip(optimizer.param_groups, next(remaining, ())):
                group.update(changes)

        return advance

    return schedule
