"""A queue of vectors that acts as the rows of a matrix.

No result depends on where a row lies in memory, so a queue that is filled again from a checkpoint
gives the same bits.
"""

from collections.abc import Iterator
from typing import Any

import numpy
import torch
from numpy.typing import NDArray
from torch import Tensor

from optim_compile.runtime.lists import KernelLists, Lists

Numbers = NDArray[numpy.float64]  # one for each row; on so few, NumPy is several times faster than torch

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


def _as_numbers(tensor: Tensor) -> Numbers:
    return tensor.to("cpu", torch.float64).numpy()


class VectorQueue:
    def __init__(self) -> None:
        self.rows: list[Tensor] = []

    def append(self, row: Tensor) -> None:
        self.rows.append(row)

    def pop_oldest(self) -> Tensor:
        """An `append` must follow before the next pass."""
        return self.rows.pop(0)

    def _blocks(self) -> Iterator[list[Tensor]]:
        """The last is filled up with repeats, which come from the cache, so that one kernel serves."""
        for start in range(0, len(self.rows), _BLOCK):
            block = self.rows[start : start + _BLOCK]
            yield block + [block[-1].detach() for _ in range(_BLOCK - len(block))]

    def _products(self, lists: Lists, *vectors: Tensor) -> Numbers:
        if isinstance(lists, KernelLists):
            function = products_with_one if len(vectors) == 1 else products_with_two
            results = (lists.apply(function, [[x] for x in (*vectors, *block)]) for block in self._blocks())
            table = torch.cat([result.view(-1, _BLOCK) for result in results], 1)[:, : len(self.rows)]
        else:  # torch's own products need no temporary
            table = torch.stack([row.dot(x) for row in self.rows for x in vectors]).view(-1, len(vectors)).mT
        return _as_numbers(table)

    def products(self, lists: Lists, vector: Tensor) -> Numbers:
        return self._products(lists, vector)[0]

    def products_with_both(self, lists: Lists, vector: Tensor, other: Tensor) -> tuple[Numbers, Numbers]:
        """A row's product with `other` has the same bits whichever rows are queued with it."""
        first, second = self._products(lists, vector, other)
        return first, second

    def add_to(self, lists: Lists, total: Tensor, weights: Numbers) -> None:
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
        self._size, self._capacity, self._end = size, 0, 0
        self._room = self._terms = self._matrix = torch.empty(0, size)

    def append(self, row: Tensor) -> None:
        count = len(self.rows)
        if self._end == self._capacity:
            self._make_room(row, count + count // 2 + 16)
        self._room[self._end] = row
        self._end += 1
        self._matrix = self._room[self._end - count - 1 : self._end]
        super().append(row)

    def _make_room(self, like: Tensor, capacity: int) -> None:
        count = len(self.rows)
        kept = self._room[self._end - count : self._end]
        if capacity == self._capacity:  # the two areas change places, which spares fresh pages
            self._room, self._terms = self._terms, self._room
        else:
            with torch.inference_mode(False):
                padded = like.new_empty(2, capacity, self._size + -self._size % _ALIGNMENT)
            self._room, self._terms = padded[..., : self._size].unbind()
        self._room[:count] = kept
        self._capacity, self._end = capacity, count

    def products(self, lists: Lists, vector: Tensor) -> Numbers:
        return _as_numbers(torch.mv(self._matrix, vector))

    def products_with_both(self, lists: Lists, vector: Tensor, other: Tensor) -> tuple[Numbers, Numbers]:
        # How BLAS rounds a row depends on its place among the others.
        terms = torch.mul(self._matrix, other, out=self._terms[: len(self.rows)])
        return self.products(lists, vector), _as_numbers(terms.sum(1))

    def add_to(self, lists: Lists, total: Tensor, weights: Numbers) -> None:
        total.addmv_(self._matrix.mT, torch.from_numpy(weights).to(total))


def new_queue(size: int) -> VectorQueue:
    return PackedQueue(size) if size < _SHORT else VectorQueue()
