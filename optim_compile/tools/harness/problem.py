"""The small, seeded training problem on which `check` compares optimizers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR

from .parity import Outcome, outcome_of
from .trial import Trial, needs_closure, seeded

MakeOptimizer = Callable[[list[Tensor]], Optimizer]

# This is past RAdam's switch at step six, and short of the eight recompiles at which Dynamo gives up.
STEPS = 7


@dataclass(frozen=True)
class ToyProblem:
    # The last shape is more than one Triton block, and not a whole number of vectors.
    shapes: Sequence[Sequence[int]] = ((5, 3), (7,), (2, 3, 4), (50, 43))
    gradients: Literal["dense", "sparse", "closure"] = "dense"
    dtype: torch.dtype = torch.float32
    device: str = "cpu"
    scratch_keys: Sequence[str] = ()  # No step reads this state, so it is not compared.

    def trial(self, make: MakeOptimizer, exact: bool = False) -> Trial:
        """With `exact`, it runs in float64 on the very numbers that the problem's dtype gets."""
        dtype, generator = torch.float64 if exact else self.dtype, torch.Generator().manual_seed(0)

        def draw(shape: Sequence[int], least: float) -> Tensor:
            """Values have either sign but avoid zero, where a normalised update would amplify rounding."""
            size, sign = torch.rand((2, *shape), generator=generator, dtype=torch.float32, device="cpu")
            values = (least + 0.4 * size) * torch.where(sign < 0.5, -1, 1)
            return values.to(self.dtype).to(self.device, dtype)

        def set_gradients(step: int) -> None:
            for param in params:
                grad = draw(param.shape, 0.8)
                param.grad = grad.to_sparse(1) if self.gradients == "sparse" else grad

        @contextmanager
        def context(step: int) -> Iterator[None]:
            """Counters follow the default dtype, and some optimizers draw random numbers."""
            before = torch.get_default_dtype()
            torch.set_default_dtype(torch.float64 if dtype == torch.float64 else torch.float32)
            try:
                with seeded(step, self.device):
                    yield
            finally:
                torch.set_default_dtype(before)

        params: list[Tensor] = [torch.nn.Parameter(draw(shape, 0.05)) for shape in self.shapes]
        with context(0):
            optimizer = make(params)
            has_lr = all(group.get("lr") is not None for group in optimizer.param_groups)
            schedule = CosineAnnealingLR(optimizer, 2 * STEPS).step if has_lr else None
        has_closure = self.gradients == "closure"
        return Trial(optimizer, optimizer.step, params, set_gradients, schedule, has_closure, context)

    def suited_to(self, make: MakeOptimizer) -> "ToyProblem":
        """Adds a closure if the step needs one."""
        with_closure = replace(self, gradients="closure")
        return (
            with_closure if needs_closure(lambda has: (with_closure if has else self).trial(make)) else self
        )

    def outcome(self, make: MakeOptimizer, exact: bool = False, steps: int = STEPS) -> Outcome:
        return outcome_of(self.trial(make, exact).train(steps), self.scratch_keys)
