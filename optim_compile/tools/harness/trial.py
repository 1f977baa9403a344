"""The driver of every trial run. `check`, `explain` and `bench` differ only in what they feed it."""

import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_compile.errors import FallbackWarning
from optim_compile.frontend.checkpoints import as_saved
from optim_compile.frontend.inner_optimizers import inner_optimizers
from optim_compile.frontend.optimizer import stepper_of
from optim_compile.recording.traced_stepper import TracedStepper
from optim_compile.rules.options import REMAINDER
from optim_compile.rules.packed import master_of
from optim_compile.step.stepper import Stepper, optimizer_of

from .launches import CLOSURE_RANGE, Launches, count_launches

Step = Callable[[], object]


def params_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def names_of(optimizer: Optimizer) -> list[str]:
    return [
        str(group["param_names"][at])
        if len(group.get("param_names", ())) > at
        else f'param_groups[{index}]["params"][{at}]'
        for index, group in enumerate(optimizer.param_groups)
        for at in range(len(group["params"]))
    ]


def with_inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Each comes before the one that holds it."""
    return [*(x for inner in inner_optimizers(optimizer) for x in with_inner_optimizers(inner)), optimizer]


def innermost_steppers(stepper: Stepper | None) -> list[Stepper]:
    """The stepper itself does the work, unless its step calls others, as a wrapper's does."""
    if stepper is None:
        return []
    inner = stepper.inner_steppers(optimizer_of(stepper.handle))
    return [found for each in inner for found in innermost_steppers(each)] or [stepper]


@contextmanager
def seeded(seed: int, device: str) -> Iterator[None]:
    """Seeds Python, NumPy and torch for the block, and restores their generators afterwards."""
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng([] if device == "cpu" else None):
            # `torch.manual_seed` would seed the cards too, whose state was not saved.
            seed_torch = torch.default_generator.manual_seed if device == "cpu" else torch.manual_seed
            for set_seed in (random.seed, numpy.random.seed, seed_torch):
                set_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)


@contextmanager
def recording_fallbacks() -> Iterator[list[warnings.WarningMessage]]:
    """Collects each `FallbackWarning`, and hides all other warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", FallbackWarning)
        yield caught


@dataclass
class Trial:
    """Steps an optimizer on the gradients and the schedule that it is given."""

    optimizer: Optimizer
    step_function: Callable[..., object]  # This is `optimizer.step`, or something that wraps it.
    params: list[Tensor]
    set_gradients: Callable[[int], object]  # It gets the number of the step, from 1.
    schedule: Step | None = None  # It is called between one step and the next.
    needs_closure: bool = False
    context: Callable[[int], AbstractContextManager[object]] = nullcontext  # It surrounds each step.
    steps: int = 0

    def __post_init__(self) -> None:
        """Schedule-free optimizers refuse to step until told to train. No trial has a user's own instance."""
        cls: Any = type(self.optimizer)
        if callable(getattr(cls, "train", None)) and callable(getattr(cls, "eval", None)):
            cls.train(self.optimizer)

    @property
    def device(self) -> torch.device:
        return self.params[0].device

    @property
    def has_no_rule(self) -> bool:
        """Whether the optimizer is compiled, and its step is still its own Python."""
        return isinstance(stepper_of(self.optimizer), TracedStepper)

    def saved_state(self, param: Tensor) -> dict[str, object]:
        """Returns a parameter's state as a checkpoint would hold it."""
        stepper = stepper_of(self.optimizer)
        state = as_saved(stepper.state_rule if stepper else None, self.optimizer.state.get(param, {}))
        if isinstance(state.get(REMAINDER), Tensor) and param.dtype is torch.bfloat16:
            return state | {REMAINDER: master_of(param, state)}  # Its bits alone have no tolerance.
        return state

    @torch.profiler.record_function(CLOSURE_RANGE)
    def _closure(self) -> Tensor:
        self.optimizer.zero_grad()
        trained = (param for param in self.params if param.requires_grad)
        loss = torch.stack([(param - 1).abs().square().add(1).log().sum() for param in trained]).sum()
        loss.backward()
        return loss

    @property
    def bare_step(self) -> Step:
        """The call that takes a step on the gradients that are there."""
        return partial(self.step_function, self._closure) if self.needs_closure else self.step_function

    @contextmanager
    def next_step(self, follow_schedule: bool = True) -> Iterator[Step]:
        """Prepares a step and yields the call that takes it, so that the call alone can be measured."""
        self.steps += 1
        with self.context(self.steps):
            if self.schedule and follow_schedule and self.steps > 1:
                self.schedule()
            self.set_gradients(self.steps)
            yield self.bare_step

    def train(self, steps: int) -> "Trial":
        for _ in range(steps):
            with self.next_step() as step:
                step()
        return self

    def count_launches(self) -> Launches:
        """Takes one more step. Its settings stay as they are, since new ones might cause a recompile."""
        with self.next_step(follow_schedule=False) as step, count_launches() as launches:
            step()
        return launches


def needs_closure(make_trial: Callable[[bool], Trial]) -> bool:
    """Tries a step without a closure, and then with one. If both fail, it raises the first error."""
    try:
        make_trial(False).train(1)
    except Exception as without_closure:
        try:
            make_trial(True).train(1)
        except Exception:
            raise without_closure from None
        return True
    return False
