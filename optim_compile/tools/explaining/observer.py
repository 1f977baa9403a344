"""Observes a compiled replica's steps: its launches, its graphs, and the bytes that torch's own ops move."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from optim_compile.adapters.distributed import local
from optim_compile.lowerings.ir.table import Shape
from optim_compile.runtime import memory
from optim_compile.runtime.backend import Kernel
from optim_compile.runtime.observing import OBSERVER
from optim_compile.step.obstacles import dense_part

from ..harness.trial import params_of


class ObservedLaunch(NamedTuple):
    kernel: Kernel
    table: list[int]
    shapes: Sequence[Shape]


class Owner(NamedTuple):
    position: int  # This is the parameter's place in the optimizer.
    role: str  # It is "param", "grad" or a state key.


def owners_by_address(optimizer: Optimizer) -> dict[int, Owner]:
    owners: dict[int, Owner] = {}
    for position, param in enumerate(params_of(optimizer)):
        grad = None if param.grad is None else dense_part(param.grad)
        for role, value in (("param", param), ("grad", grad), *optimizer.state.get(param, {}).items()):
            if isinstance(value, Tensor) and memory.has_address(local(value)) and local(value).numel():
                owners.setdefault(local(value).data_ptr(), Owner(position, str(role)))
    return owners


class StepObserver:
    def __init__(
        self, optimizer: Optimizer, around_graph: AbstractContextManager[object] | None = None
    ) -> None:
        self._optimizer, self._around_graph = optimizer, around_graph or nullcontext()
        self.launches: list[ObservedLaunch] = []  # These are the latest step's.
        self.runner: object | None = None  # This ran the latest graph.
        self.input_positions: dict[int, int] = {}  # It maps that graph's inputs to their parameters.

    @contextmanager
    def observing(self) -> Iterator[None]:
        self.launches, token = [], OBSERVER.set(self)
        try:
            yield
        finally:
            OBSERVER.reset(token)

    def launched(self, kernel: Kernel, table: Sequence[int], shapes: Sequence[Shape]) -> None:
        self.launches.append(ObservedLaunch(kernel, list(table), shapes))

    def running(self, runner: object, inputs: Sequence[object]) -> AbstractContextManager[object]:
        if runner is not self.runner:
            owners, self.runner = owners_by_address(self._optimizer), runner
            by_identity = {id(param): position for position, param in enumerate(params_of(self._optimizer))}
            self.input_positions = {}
            for index, value in enumerate(inputs):
                if id(value) in by_identity:
                    self.input_positions[index] = by_identity[id(value)]
                elif isinstance(value, Tensor) and memory.has_address(value) and value.data_ptr() in owners:
                    self.input_positions[index] = owners[value.data_ptr()].position
        return self._around_graph
