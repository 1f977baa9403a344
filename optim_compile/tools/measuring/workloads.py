"""The parameters and gradients that a benchmark steps on, and how they change from step to step."""

import math
import random
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from ..harness.trial import Step, Trial
from .parameter_sets import EMBEDDINGS, shapes_of
from .timing import BLOCK_SECONDS, Timer, block_timer, time_step

ParamGroups = list[dict[str, object]]
Params = list[Tensor] | ParamGroups
Builder = Callable[[Params], tuple[Optimizer, Step]]  # Returns a new optimizer, and the call that steps it.
GradientSets = Sequence[Sequence[Tensor]]


class Workload:
    """Sets of gradients take turns, since in training they are rarely at the same address twice."""

    def __init__(self, params: list[Tensor], grads: GradientSets) -> None:
        self.params, self.device, self._turns = params, params[0].device, cycle(grads)
        self.swap()

    def swap(self) -> None:
        for param, grad in zip(self.params, next(self._turns)):
            param.grad = grad

    def set_gradients(self, optimizer: Optimizer, step: int) -> None:
        self.swap()

    def trial(self, optimizer: Optimizer, step: Step) -> Trial:
        return Trial(optimizer, step, self.params, partial(self.set_gradients, optimizer))

    def warm_up(self, build: Builder, steps: int) -> tuple[Trial, Timer]:
        """Does all the compiling. Returns the trial that did it, and a timer for what `build` builds."""
        trial = self.trial(*build(self.params)).train(steps)
        return trial, block_timer(partial(time_step, trial), BLOCK_SECONDS)


class ChangingWorkload(Workload):
    """Each round has new optimizers, so every path takes exactly the same steps."""

    optimizers = 1  # A round builds this many, one after the other.
    untimed_steps, timed_steps = 0, 30
    times_construction = False

    def param_groups(self, index: int) -> ParamGroups:
        """Returns the groups for the optimizer of this index in a round."""
        return [{"params": self.params}]

    def _run_round(self, build: Builder) -> tuple[Trial, float]:
        """Returns the last trial, and the mean time of a step."""
        seconds = 0.0
        for index in range(self.optimizers):
            groups, start = self.param_groups(index), time.perf_counter()
            optimizer, step = build(groups)
            if self.times_construction:
                seconds += time.perf_counter() - start
            trial = self.trial(optimizer, step).train(self.untimed_steps)
            seconds += sum(time_step(trial) for _ in range(self.timed_steps))
        return trial, seconds / (self.optimizers * self.timed_steps)

    def warm_up(self, build: Builder, steps: int) -> tuple[Trial, Timer]:
        """It takes a whole round instead of `steps`, since any step of one may need a new kernel."""
        trial, _ = self._run_round(build)
        return trial, lambda: [self._run_round(build)[1]]


class NewExperts(ChangingWorkload):
    """A mixture of experts, in which a parameter has a gradient only when it was routed to."""

    def set_gradients(self, optimizer: Optimizer, step: int) -> None:
        self.swap()
        router = random.Random(step)
        for param in self.params:
            if router.random() >= 0.1:
                param.grad = None


class SettledExperts(NewExperts):
    untimed_steps = 100  # By then every expert has had a gradient, and so has its state.


class Splatting(ChangingWorkload):
    """Gaussian splatting adds points by replacing each parameter and its state with longer ones."""

    _LEARNING_RATES = (2e-4, 5e-3, 1e-3, 5e-2, 2e-3, 1e-4)
    _NEW_POINTS = 50

    def param_groups(self, index: int) -> ParamGroups:
        return [{"params": [p], "lr": lr} for p, lr in zip(self.params, self._LEARNING_RATES)]

    @torch.no_grad()
    def set_gradients(self, optimizer: Optimizer, step: int) -> None:
        for group in optimizer.param_groups:
            (old,) = group["params"]
            new = group["params"][0] = Parameter(torch.cat([old, old[: self._NEW_POINTS]]))
            new.grad = torch.randn_like(new)
            if state := optimizer.state.pop(old, None):
                for key, value in state.items():
                    if isinstance(value, Tensor) and value.shape[:1] == old.shape[:1]:
                        state[key] = torch.cat([value, torch.zeros_like(value[: self._NEW_POINTS])])
                optimizer.state[new] = state


class Unfreezing(ChangingWorkload):
    """Fine-tuning that starts with the last layer, and ends once the first is trained too."""

    _TENSORS_A_STEP = 4

    def __init__(self, params: list[Tensor], grads: GradientSets) -> None:
        super().__init__(params, grads)
        self.timed_steps = math.ceil(len(params) / self._TENSORS_A_STEP)

    def _unfreeze_last(self, count: int) -> None:
        self.swap()
        for distance_from_end, param in enumerate(reversed(self.params)):
            param.requires_grad_(distance_from_end < count)
            if not param.requires_grad:
                param.grad = None

    def param_groups(self, index: int) -> ParamGroups:
        self._unfreeze_last(0)
        return super().param_groups(index)

    def set_gradients(self, optimizer: Optimizer, step: int) -> None:
        self._unfreeze_last(step * self._TENSORS_A_STEP)


class Sweep(ChangingWorkload):
    """A search over learning rates from 1e-5 to 1e-2, in which each optimizer lives for a few steps."""

    optimizers, timed_steps, times_construction = 200, 3, True

    def param_groups(self, index: int) -> ParamGroups:
        return [{"params": self.params, "lr": 1e-5 * 1000 ** (index / self.optimizers)}]


CHANGING_WORKLOADS: dict[str, type[ChangingWorkload]] = {
    "experts-start": NewExperts,
    "experts": SettledExperts,
    "splatting": Splatting,
    "unfreezing": Unfreezing,
    "sweep": Sweep,
}


def _misaligned_grads(params: list[Tensor]) -> list[Tensor]:
    """Views of one buffer, as in DDP's buckets, each starting at an odd element."""
    starts, end = [], 0
    for param in params:
        starts.append(end | 1)
        end = starts[-1] + param.numel()
    flat = params[0].new_empty(end).normal_()
    return [flat[start : start + param.numel()].view(param.shape) for start, param in zip(starts, params)]


def _dense_tensors(
    shapes: Sequence[tuple[int, ...]], dtype: torch.dtype, device: torch.device | str, layout: str
) -> tuple[list[Tensor], GradientSets]:
    params: list[Tensor] = []
    for shape in shapes:
        values = torch.randn(shape, dtype=dtype, device=device)
        is_reordered = layout == "channels_last" and len(shape) == 4
        params.append(Parameter(values.to(memory_format=torch.channels_last) if is_reordered else values))
    if layout == "misaligned":
        return params, [_misaligned_grads(params) for _ in range(2)]
    return params, [[torch.randn_like(param) for param in params] for _ in range(2)]


def _sparse_workload(name: str, dtype: torch.dtype, device: torch.device | str) -> Workload:
    """Tokens follow Zipf's law, so a gradient repeats its rows as a real one does."""
    rows, width, lookups = EMBEDDINGS[name]
    table, grads = Parameter(torch.randn(rows, width, dtype=dtype, device=device)), []
    frequencies = (1 / torch.arange(1, rows + 1))[torch.randperm(rows)]
    for _ in range(2):
        tokens = torch.multinomial(frequencies, lookups, replacement=True).to(device)
        looked_up = torch.nn.functional.embedding(tokens, table, sparse=True)
        grads.append(torch.autograd.grad(looked_up, table, torch.randn_like(looked_up)))
    return Workload([table], grads)


def workload_of(
    name: str,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    layout: str = "contiguous",
    only_matrices: bool = False,
) -> Workload:
    if name in EMBEDDINGS:
        return _sparse_workload(name, dtype, device)
    shapes = [shape for shape in shapes_of(name) if len(shape) == 2 or not only_matrices]
    return CHANGING_WORKLOADS.get(name, Workload)(*_dense_tensors(shapes, dtype, device, layout))
