"""Workloads in which the gradients, the parameters or the optimizer itself change as training goes on."""

import math
import random
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from .workloads import Workload

ParamGroups = list[dict[str, Any]]


class ChangingWorkload:
    """Each round starts afresh, so every path takes exactly the same steps."""

    optimizers = 1  # How many a round builds, one after the other.
    untimed_steps, timed_steps = 0, 30
    times_construction = False

    def __init__(self, tensors: Workload) -> None:
        self.tensors = tensors

    def param_groups(self, index: int) -> ParamGroups:
        """Returns the groups for the optimizer of this index in a round."""
        return [{"params": self.tensors.params}]

    def set_gradients(self, optimizer: Optimizer, step: int) -> None:
        """Prepares a step. The first has the number 1."""
        self.tensors.swap()


class NewExperts(ChangingWorkload):
    """A mixture of experts, in which a parameter has a gradient only when it was routed to."""

    def set_gradients(self, optimizer: Optimizer, step: int) -> None:
        self.tensors.swap()
        router = random.Random(step)
        for param in self.tensors.params:
            if router.random() >= 0.1:
                param.grad = None


class SettledExperts(NewExperts):
    untimed_steps = 100  # By then every expert has had a gradient, and so has its state.


class Splatting(ChangingWorkload):
    """Gaussian splatting adds points by replacing each parameter and its state with longer ones."""

    _LEARNING_RATES = (2e-4, 5e-3, 1e-3, 5e-2, 2e-3, 1e-4)
    _NEW_POINTS = 50

    def param_groups(self, index: int) -> ParamGroups:
        return [{"params": [p], "lr": lr} for p, lr in zip(self.tensors.params, self._LEARNING_RATES)]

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

    def __init__(self, tensors: Workload) -> None:
        super().__init__(tensors)
        self.timed_steps = math.ceil(len(tensors.params) / self._TENSORS_A_STEP)

    def _unfreeze_last(self, count: int) -> None:
        self.tensors.swap()
        for distance_from_end, param in enumerate(reversed(self.tensors.params)):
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
        return [{"params": self.tensors.params, "lr": 1e-5 * 1000 ** (index / self.optimizers)}]


CHANGING_WORKLOADS: dict[str, type[ChangingWorkload]] = {
    "experts-start": NewExperts,
    "experts": SettledExperts,
    "splatting": Splatting,
    "unfreezing": Unfreezing,
    "sweep": Sweep,
}
