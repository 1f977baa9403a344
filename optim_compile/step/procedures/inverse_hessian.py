"""The L-BFGS estimate of the inverse Hessian.

Each loop of the two-loop recursion is a triangular solve with the products of steps and gradient
changes, which are kept. The vector work is then four passes, each over all steps or all changes. The
compact form of Byrd, Nocedal and Schnabel would also keep the changes' products with each other,
which saves no pass and squares their condition number.
"""

from typing import Any

import numpy
import torch
from torch import Tensor

from optim_compile.runtime.lists import Lists

from .flat_vectors import Layout, columns_of
from .vector_queue import Numbers, new_queue

_LEAST_CURVATURE = 1e-10


def form_pair(
    step: Tensor, change: Tensor, direction: Tensor, gradient: Tensor, previous: Tensor, length: Any
) -> tuple[Tensor, ...]:
    step.copy_(direction).mul_(length)
    change.copy_(gradient).sub_(previous)
    direction.copy_(gradient).neg_()
    return (step * change).sum(), (change * change).sum()


def _quotient(positive: float, divisor: float) -> float:
    """A divisor can underflow in half precision."""
    return positive / divisor if divisor else torch.inf


def _solve(matrix: Numbers, vector: Numbers, upper: bool) -> Numbers:
    operands = torch.from_numpy(matrix), torch.from_numpy(vector[:, None])
    return torch.linalg.solve_triangular(*operands, upper=upper).numpy()[:, 0]


class InverseHessian:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.steps, self.changes = new_queue(layout.size), new_queue(layout.size)
        self.inverse_curvatures: list[Tensor] = []
        self.scale: Any = 1
        self.weights: Numbers | None = None  # of the changes, in the latest direction
        # [i, j] is step i times change j, for i <= j.
        self._products: Numbers = numpy.empty((0, 0))
        self._spares: list[Tensor] = []

    def add_pair(
        self, lists: Lists, step: Tensor, change: Tensor, inverse_curvature: Tensor, vector: Tensor
    ) -> Numbers:
        """Returns the steps' products with `vector`, which come from the same pass as the new column."""
        self.steps.append(step)
        self.changes.append(change)
        self.inverse_curvatures.append(inverse_curvature)
        along_steps, column = self.steps.products_with_both(lists, vector, change)
        products = numpy.zeros((len(column), len(column)))
        products[:-1, :-1], products[:, -1] = self._products, column
        # As the checkpoint has it, and positive even where the sum above cancels.
        products[-1, -1] = _quotient(1, float(inverse_curvature))
        self._products = products
        return along_steps

    def _keep_newest(self, count: int) -> None:
        while len(self.inverse_curvatures) > count:
            self._spares = [self.steps.pop_oldest(), self.changes.pop_oldest()]
            self._products = self._products[1:, 1:]
            del self.inverse_curvatures[0]

    def turn(
        self,
        lists: Lists,
        direction: Tensor,
        length: float,
        gradient: Tensor,
        previous: Tensor,
        capacity: int,
    ) -> None:
        """Learns from a move along `direction`, and replaces that by the next direction over `scale`."""
        self._spares = self._spares or [self._layout.new_flat(), self._layout.new_flat()]
        step, change = self._spares
        columns = columns_of(step, change, direction, gradient, previous)
        curvature, square = map(sum, lists.apply(form_pair, columns, (length,)).tolist())
        if curvature > _LEAST_CURVATURE:
            self._spares = []
            self._keep_newest(capacity - 1)
            self.scale = self._layout.scalar(_quotient(curvature, square))
            along_steps = self.add_pair(lists, step, change, self._layout.scalar(1 / curvature), direction)
        elif self.inverse_curvatures:
            along_steps = self.steps.products(lists, direction)
        else:
            self.weights = numpy.empty(0)
            return
        self.weights = _solve(self._products, along_steps, upper=True)
        self.changes.add_to(lists, direction, -self.weights)
        along_changes = self.changes.products(lists, direction)
        wanted = self._products.diagonal() * self.weights * _quotient(1, float(self.scale)) - along_changes
        self.steps.add_to(lists, direction, _solve(self._products.T, wanted, upper=False))
