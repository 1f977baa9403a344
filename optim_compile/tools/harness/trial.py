"""A short, seeded training run whose outcome can be compared with another's."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import numpy
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR

from optim_compile.frontend.checkpoints import with_integer_counters
from optim_compile.frontend.optimizer import stepper_of

from .launches import CLOSURE_RANGE

MakeOptimizer = Callable[[list[Tensor]], Optimizer]
Outcome = dict[str, Any]

# Past RAdam's switch at step six, and short of the eight recompiles at which Dynamo gives up.
STEPS = 7


@dataclass(frozen=True)
class Problem:
    # The last is more than one Triton block, and not a whole number of vectors.
    shapes: Sequence[Sequence[int]] = ((5, 3), (7,), (2, 3, 4), (50, 43))
    gradients: Literal["dense", "sparse", "closure"] = "dense"
    dtype: torch.dtype = torch.float32
    device: str = "cpu"
    scratch_keys: Sequence[str] = ()  # state that no step reads, and that is not compared


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


@contextmanager
def seeded(seed: int, device: str) -> Iterator[None]:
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


class Trial:
    """With `exact`, it runs in float64 on the very numbers that the problem's dtype gets."""

    def __init__(self, make: MakeOptimizer, problem: Problem, exact: bool = False) -> None:
        self._problem, self._dtype = problem, torch.float64 if exact else problem.dtype
        self._random = torch.Generator().manual_seed(0)
        self.params: list[Tensor] = [torch.nn.Parameter(self._draw(shape, 0.05)) for shape in problem.shapes]
        self._steps = 0
        with self._context():
            self.optimizer = make(self.params)
            has_lr = all(group.get("lr") is not None for group in self.optimizer.param_groups)
            self._scheduler = CosineAnnealingLR(self.optimizer, 2 * STEPS) if has_lr else None
        self.step_function: Callable[..., Any] = self.optimizer.step

    @contextmanager
    def _context(self) -> Iterator[None]:
        """Counters follow the default dtype, and some optimizers draw random numbers."""
        counter_dtype = torch.float64 if self._dtype == torch.float64 else torch.float32
        with _default_dtype(counter_dtype), seeded(self._steps, self._problem.device):
            yield

    def _draw(self, shape: Sequence[int], least: float) -> Tensor:
        """Of either sign but never near zero, where a normalised update would amplify rounding."""
        size, sign = torch.rand((2, *shape), generator=self._random, dtype=torch.float32, device="cpu")
        values = (least + 0.4 * size) * torch.where(sign < 0.5, -1, 1)
        return values.to(self._problem.dtype).to(self._problem.device, self._dtype)

    @torch.profiler.record_function(CLOSURE_RANGE)
    def _closure(self) -> Tensor:
        self.optimizer.zero_grad()
        loss = torch.stack([(param - 1).square().add(1).log().sum() for param in self.params]).sum()
        loss.backward()
        return loss

    @contextmanager
    def next_step(self) -> Iterator[Callable[[], Any]]:
        """Sets fresh gradients, and gives the call that takes the step."""
        self._steps += 1
        for param in self.params:
            grad = self._draw(param.shape, 0.8)
            param.grad = grad.to_sparse(1) if self._problem.gradients == "sparse" else grad
        arguments = [self._closure] if self._problem.gradients == "closure" else []
        with self._context():
            yield lambda: self.step_function(*arguments)

    def train(self, steps: int = STEPS) -> "Trial":
        for _ in range(steps):
            if self._scheduler and self._steps:
                self._scheduler.step()
            with self.next_step() as step:
                step()
        return self

    def outcome(self) -> Outcome:
        found: Outcome = {}

        def add(name: str, value: Any) -> None:
            if isinstance(value, (dict, list, tuple)):
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    add(f"{name}[{key!r}]", item)
            elif isinstance(value, Tensor):
                found[name] = value.detach().to_dense().cpu().clone()
            elif isinstance(value, (int, float, str)):
                found[name] = value

        add("params", self.params)
        states = [self.optimizer.state.get(param, {}) for param in self.params]
        if stepper := stepper_of(self.optimizer):  # as it saves them
            states = [with_integer_counters(stepper.rule, state) for state in states]
        add("state", [{k: v for k, v in s.items() if k not in self._problem.scratch_keys} for s in states])
        return found
