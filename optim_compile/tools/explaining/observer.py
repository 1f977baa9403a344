"""Observes a compiled replica's steps: which kernels it launches, and on whose tensors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from optim_compile.adapters.distributed import local
from optim_compile.lowerings.ir.table import Shape
from optim_compile.runtime import memory
from optim_compile.runtime.backend import Kernel
from optim_compile.runtime.observing import OBSERVER
from optim_compile.step.obstacles import dense_part

from ..harness.trial import params_of, with_inner_optimizers


class ObservedLaunch(NamedTuple):
    kernel: Kernel
    table: list[int]
    shapes: Sequence[Shape]


class Owner(NamedTuple):
    position: int  # This is the parameter's place in the optimizer.
    role: str  # It is "param", "grad" or a state key.


def owners_by_address(optimizer: Optimizer) -> dict[int, Owner]:
    owners: dict[int, Owner] = {}
    positions = {param: position for position, param in enumerate(params_of(optimizer))}
    for holder in with_inner_optimizers(optimizer):
        for param in filter(positions.__contains__, params_of(holder)):
            grad = None if param.grad is None else dense_part(param.grad)
            for role, value in (("param", param), ("grad", grad), *holder.state.get(param, {}).items()):
                if isinstance(value, Tensor) and memory.has_address(local(value)) and local(value).numel():
                    owners.setdefault(local(value).data_ptr(), Owner(positions[param], str(role)))
    return owners


class StepObserver:
    def __init__(self) -> None:
        self.launches: list[ObservedLaunch] = []  # These are the latest step's.

    @contextmanager
    def observing(self) -> Iterator[None]:
        self.launches, token = [], OBSERVER.set(self)
        try:
            yield
        finally:
            OBSERVER.reset(token)

    def launched(self, kernel: Kernel, table: Sequence[int], shapes: Sequence[Shape]) -> None:
        self.launches.append(ObservedLaunch(kernel, list(table), shapes))
