"""Parameters and gradients to step on."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import cycle

import torch
from torch import Tensor
from torch.nn import Parameter

from . import timing
from .parameter_sets import EMBEDDINGS, shapes_of


class Workload:
    """Sets of gradients take turns, since in training they are rarely at the same address twice."""

    def __init__(self, params: list[Parameter], grads: Sequence[Sequence[Tensor]]) -> None:
        self.params, self.device, self._turns = params, params[0].device, cycle(grads)
        self.swap()

    def swap(self) -> None:
        for param, grad in zip(self.params, next(self._turns)):
            param.grad = grad

    def warm(self, step: timing.Step, times: int) -> None:
        for _ in range(times):
            self.swap()
            step()

    def time_step(self, step: timing.Step) -> float:
        self.swap()
        return timing.seconds_of(step, self.device)

    def medians(self, steps: Mapping[str, timing.Step], rounds: int) -> dict[str, float]:
        timers = {
            label: timing.block_timer(partial(self.time_step, step), 0.02) for label, step in steps.items()
        }
        return timing.interleaved_medians(timers, rounds)


def _misaligned_grads(params: list[Parameter]) -> list[Tensor]:
    """Views of one buffer, as in DDP's buckets, each starting at an odd element."""
    starts, end = [], 0
    for param in params:
        starts.append(end | 1)
        end = starts[-1] + param.numel()
    flat = params[0].new_empty(end).normal_()
    return [flat[start : start + param.numel()].view(param.shape) for start, param in zip(starts, params)]


def _dense_workload(
    shapes: Sequence[tuple[int, ...]], dtype: torch.dtype, device: torch.device | str, layout: str
) -> Workload:
    params = []
    for shape in shapes:
        values = torch.randn(shape, dtype=dtype, device=device)
        is_reordered = layout == "channels_last" and len(shape) == 4
        params.append(Parameter(values.to(memory_format=torch.channels_last) if is_reordered else values))
    if layout == "misaligned":
        return Workload(params, [_misaligned_grads(params) for _ in range(2)])
    return Workload(params, [[torch.randn_like(param) for param in params] for _ in range(2)])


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
    return _dense_workload(shapes, dtype, device, layout)
