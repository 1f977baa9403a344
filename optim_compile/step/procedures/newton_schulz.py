"""Brings matrices close to orthogonal in bfloat16, many at a time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optim_compile.adapters import core
from optim_compile.adapters.distributed import sharded_like, whole

# A batch needs up to four times its size in scratch. On a CPU, one that outgrows the cache is slower.
_CPU_BATCH_ELEMENTS = 3 << 19
_DEVICE_BATCH_ELEMENTS = 1 << 25


class Iteration(NamedTuple):
    coefficients: Sequence[float]
    steps: int
    eps: float

    def run(self, x: Tensor, spare: Any = None, gram: Any = None, factor: Any = None) -> Tensor:
        """Scales the singular values to at most 1, then maps each to a*s + b*s**3 + c*s**5, repeatedly.

        `x` is a wide matrix or a stack of them. It is overwritten, as is any scratch that is given.
        """
        a, b, c = self.coefficients
        product, add_product = (torch.mm, torch.addmm) if x.dim() == 2 else (torch.bmm, torch.baddbmm)
        x.div_(torch.linalg.vector_norm(x, dim=(-2, -1), keepdim=True).clamp_min(self.eps))
        for _ in range(self.steps):
            square = product(x, x.mT, out=gram)
            polynomial = add_product(square, square, square, beta=b, alpha=c, out=factor)
            x, spare = add_product(x, polynomial, x, beta=a, out=spare), None if spare is None else x
        return x


def _is_tall(matrix: Tensor) -> bool:
    return matrix.size(0) > matrix.size(1)


def _transposed_if(condition: bool, matrix: Tensor) -> Tensor:
    return matrix.mT if condition else matrix


class Lone:
    """A tensor subclass, which can share no memory with plain tensors. A DTensor is gathered first."""

    def __init__(self, like: Tensor) -> None:
        self.inputs = [torch.empty_like(like, dtype=torch.bfloat16)]

    def orthogonalized(self, iteration: Iteration) -> list[Tensor]:
        (given,), is_tall = self.inputs, _is_tall(self.inputs[0])
        result = _transposed_if(is_tall, iteration.run(_transposed_if(is_tall, whole(given))))
        return [sharded_like(given, result)]


class Stack:
    """Matrices of one shape or its transpose. Inputs and results are laid out as the given ones are."""

    def __init__(self, like: Sequence[Tensor], scratch: "Scratch") -> None:
        count, (short, long) = len(like), sorted(like[0].shape)
        shapes = [(count, short, long)] * 2 + [(count, short, short)] * 2
        self._first, self._second, *self._squares = scratch.take(shapes, like[0].device)
        self._is_tall = list(map(_is_tall, like))
        # Whether the wide form lies in memory column by column, and must be copied to join the stack.
        self._is_turned = [_is_tall(x) != (x.mT.is_contiguous() and not x.is_contiguous()) for x in like]
        self._staged = self._wide_forms(self._first, self._second)
        self.inputs = list(map(_transposed_if, self._is_tall, self._staged))

    def _wide_forms(self, stack: Tensor, other: Tensor) -> list[Tensor]:
        """The matrices of `stack`, with room in `other` standing in for the turned ones."""
        stand_ins = other.view(other.mT.shape).mT
        return [(stand_ins if is_turned else stack)[index] for index, is_turned in enumerate(self._is_turned)]

    def _copy_turned(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        if any(self._is_turned):
            torch._foreach_copy_(
                list(compress(targets, self._is_turned)), list(compress(sources, self._is_turned))
            )

    def orthogonalized(self, iteration: Iteration) -> list[Tensor]:
        self._copy_turned(self._first.unbind(), self._staged)
        # A batched product of one matrix is slower than a plain one.
        stacks = [stack.squeeze(0) for stack in (self._first, self._second, *self._squares)]
        result = iteration.run(*stacks)
        last, other = (self._first, self._second) if result is stacks[0] else (self._second, self._first)
        results = self._wide_forms(last, other)
        # Torch transposes fastest into a contiguous matrix.
        self._copy_turned([matrix.mT for matrix in results], last.mT.unbind())
        return list(map(_transposed_if, self._is_tall, results))


class Scratch:
    """Kept between steps on a CPU, where fresh memory costs a fault for each page."""

    def __init__(self) -> None:
        self._kept: Tensor | None = None

    def take(self, shapes: Sequence[tuple[int, int, int]], device: torch.device) -> list[Tensor]:
        sizes = [count * rows * columns for count, rows, columns in shapes]
        memory = self._kept if device.type == "cpu" else None
        if memory is None or len(memory) < sum(sizes):
            with torch.inference_mode(False):  # or no later step outside that mode could write it
                memory = torch.empty(sum(sizes), dtype=torch.bfloat16, device=device)
            if device.type == "cpu":
                self._kept = memory
        return [part.view(shape) for part, shape in zip(memory[: sum(sizes)].split(sizes), shapes)]


def batches(matrices: Sequence[Tensor], scratch: Scratch) -> Iterator[tuple[list[int], Lone | Stack]]:
    """Each batch, with its matrices' positions. It is valid until the next. Empty matrices are left out."""
    alike: dict[Any, list[int]] = defaultdict(list)
    for position, matrix in enumerate(matrices):
        if not core.has_plain_storage(matrix):
            yield [position], Lone(matrix)
        elif matrix.numel():
            alike[matrix.device, min(matrix.shape), max(matrix.shape)].append(position)
    for (device, short, long), positions in alike.items():
        limit = _CPU_BATCH_ELEMENTS if device.type == "cpu" else _DEVICE_BATCH_ELEMENTS
        count = -(-len(positions) // max(1, limit // (short * long)))
        for number in range(count):
            share = positions[number * len(positions) // count : (number + 1) * len(positions) // count]
            yield share, Stack([matrices[position] for position in share], scratch)
