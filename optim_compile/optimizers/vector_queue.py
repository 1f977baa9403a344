"""A queue of vectors that acts as the rows of a matrix.

No result depends on where a row lies in memory, so a queue that is filled again from a checkpoint
gives the same bits.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..runtime.lists import KernelLists, Lists

# Below this, calls cost more than memory traffic, and torch sums a row on one thread.
_SHORT = 32768
_ALIGNMENT = 64
# The rows that one pass takes. It divides the usual history sizes.
_BLOCK = 5


def products_with_one(vector: Tensor, *rows: Tensor) -> tuple[Tensor, ...]:
    return tuple((row * vector).sum() for row in rows)


def products_with_two(first: Tensor, second: Tensor, *rows: Tensor) -> tuple[Tensor, ...]:
    return *products_with_one(first, *rows), *products_with_one(second, *rows)


def add_weighted(total: Tensor, *rows_and_weights: Any) -> None:
    for row, weight in zip(rows_and_weights[:_BLOCK], rows_and_weights[_BLOCK:]):
        total.add_(row, alpha=weight)


class VectorQueue:
    """Products and weights are float64 tensors on the CPU, with an entry for each row."""

    def __init__(self) -> None:
        self.rows: list[Tensor] = []

    def append(self, row: Tensor) -> None:
        self.rows.append(row)

    def pop_oldest(self) -> Tensor:
        return self.rows.pop(0)

    def _blocks(self) -> Iterator[list[Tensor]]:
        """The last is filled up with repeats, which come from the cache, so that one kernel serves."""
        for start in range(0, len(self.rows), _BLOCK):
            block = self.rows[start : start + _BLOCK]
            yield block + [block[-1].detach() for _ in range(_BLOCK - len(block))]

    def products(self, lists: Lists, *vectors: Tensor) -> list[Tensor]:
        """With one vector or two. No product depends on the other rows."""
        if isinstance(lists, KernelLists):
            function = products_with_one if len(vectors) == 1 else products_with_two
            results = (lists.apply(function, [[x] for x in (*vectors, *block)]) for block in self._blocks())
            table = torch.cat([result.view(-1, _BLOCK) for result in results], 1)[:, : len(self.rows)]
        else:  # torch's own products need no temporary
            table = torch.stack([torch.stack([row.dot(vector) for row in self.rows]) for vector in vectors])
        return list(table.to("cpu", torch.float64).unbind())

    def add_to(self, lists: Lists, total: Tensor, weights: Tensor) -> None:
        numbers = weights.tolist()
        if isinstance(lists, KernelLists):
            numbers += [0.0] * _BLOCK
            for start, block in zip(range(0, len(numbers), _BLOCK), self._blocks()):
                lists.apply(add_weighted, [[x] for x in (total, *block)], numbers[start : start + _BLOCK])
        else:
            for row, weight in zip(self.rows, numbers):
                total.add_(row, alpha=weight)


class PackedQueue(VectorQueue):
    """Keeps a copy of short rows in one matrix, so that a pass is one call.

    The rows themselves are no views of it, or a pickle would hold the whole matrix for each.
    """

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size, self._end = size, 0
        self._room = self._matrix = self._terms = torch.empty(0, size)

    def append(self, row: Tensor) -> None:
        count = len(self.rows)
        if self._end == len(self._room):
            with torch.inference_mode(False):
                padded = row.new_empty(2, count + count // 2 + 8, self._size + -self._size % _ALIGNMENT)
            self._room, self._terms = padded[..., : self._size].unbind()
            self._end = count
            self._room[:count] = self._matrix
        self._room[self._end] = row
        self._end += 1
        self._matrix = self._room[self._end - count - 1 : self._end]
        super().append(row)

    def pop_oldest(self) -> Tensor:
        self._matrix = self._matrix[1:]
        return super().pop_oldest()

    def products(self, lists: Lists, *vectors: Tensor) -> list[Tensor]:
        # BLAS is less accurate here, and how it rounds a row depends on its place among the others.
        terms = self._terms[: len(self.rows)]
        return [torch.mul(self._matrix, x, out=terms).sum(1).to("cpu", torch.float64) for x in vectors]

    def add_to(self, lists: Lists, total: Tensor, weights: Tensor) -> None:
        total.addmv_(self._matrix.mT, weights.to(total))


def new_queue(size: int) -> VectorQueue:
    return PackedQueue(size) if size < _SHORT else VectorQueue()
