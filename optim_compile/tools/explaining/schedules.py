"""What happens to a replica between steps: how its settings change, and which gradients it gets."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from optim_compile.rules.options import StepOptions

from ..harness.trial import Step
from ..harness.watch import Watch

Memo = dict[int, object]  # This is what `deepcopy` keeps of the objects that it has copied.
# Takes a replica and the memo that made it, and returns the call that changes its settings between steps.
MakeSchedule = Callable[[Optimizer, Memo], Step]

CompiledAs = tuple[Any, StepOptions]  # These are the back end and the options.

DECAY = 0.97


class Course(NamedTuple):
    description: str
    schedule: MakeSchedule
    # For each step of a script, a byte for each parameter says whether it had a gradient. They repeat.
    gradients: Sequence[bytes] = ()
    real_run: Watch | None = None  # This followed the script's own optimizer.
    compiled_as: Sequence[CompiledAs] = ()  # This is how the script compiled it and its inner optimizers.


def decaying(optimizer: Optimizer, memo: Memo) -> Step:
    """Most runs have a scheduler, so without one the learning rate moves anyway."""

    def advance() -> None:
        for group in optimizer.param_groups:
            if group.get("lr") is not None:
                group["lr"] *= DECAY

    return advance


def copy_of(scheduler: LRScheduler) -> MakeSchedule:
    def schedule(optimizer: Optimizer, memo: Memo) -> Step:
        memo[id(scheduler.optimizer)] = optimizer  # It may be a trainer's wrapper, which has no replica.
        own = copy.deepcopy(scheduler, memo)

        def advance() -> None:
            with suppress(ValueError, IndexError):  # A schedule that has run out keeps its last settings.
                own.step(1.0) if isinstance(own, ReduceLROnPlateau) else own.step()

        return advance

    return schedule


def replaying(history: Sequence[Sequence[dict[str, object]]]) -> MakeSchedule:
    """`history` has what changed in each group between one step and the next. The last settings stay."""

    def schedule(optimizer: Optimizer, memo: Memo) -> Step:
        remaining = iter(copy.deepcopy(history))

        def advance() -> None:
            for group, changes in zip(optimizer.param_groups, next(remaining, ())):
                group.update(changes)

        return advance

    return schedule
