"""The tables that the host fills and a kernel reads. Each is column-major int64, with a row for each tensor.

The *pointer table* changes from step to step. After its fixed columns comes a column of addresses for
each tensor input, in the order of the inputs. A sparse program has two more: the gradient's indices in
sorted order, and where each one's values lie.

The *shape table* does not change. After its fixed columns comes the offset of each area of scratch
memory, in 8-byte words. Only a program with reductions or a sparse gradient reads it.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from .program import ACROSS, DOWN, STACK, Domain, Kind, Program, Value

NUMEL = 0
SCALAR_ROW = 1  # which row of the hyperparameter matrix applies
FIRST_ADDRESS = 2

ABSENT = -1  # in the NUMEL column: leave this parameter and its counters alone

# The shape table starts with the fields of `Shape`.
AXIS_COLUMNS = {STACK: 0, DOWN: 1, ACROSS: 2}
INDEX_LIMIT, ELSEWHERE, CHANNELS = 3, 4, 5


class Shape(NamedTuple):
    """A stack of matrices. A flat tensor is (n, 1, 1), and a sparse gradient (entries, 1, row length)."""

    stack: int
    height: int = 1
    width: int = 1
    index_limit: int = 0  # how many rows a sparse gradient's parameter has
    elsewhere: int = 0  # elements of a shard's tensor that other ranks hold
    channels: int = 1  # in channels_last, how many matrices lie interleaved, element by element

    def box(self, domain: int) -> tuple[int, int, int]:
        """The domain's points as a stack of matrices, so that one kind of loop serves every domain."""
        if domain == Domain.ELEMENT:
            return self.stack, self.height, self.width
        return self.stack, 1, (self.height if domain & DOWN else 1) * (self.width if domain & ACROSS else 1)

    def size(self, domain: int = Domain.ELEMENT) -> int:
        stack, height, width = self.box(domain)
        return stack * height * width


def index_column(program: Program) -> int:
    """In the pointer table, the first column after the tensor inputs."""
    return FIRST_ADDRESS + len(program.inputs) - len(program.positions(Kind.SCALAR))


def scratch_dtype(value: Value) -> torch.dtype:
    return torch.float64 if value.dtype.itemsize == 8 else torch.float32


def extent(axes: float, read: Callable[[int], str]) -> str:
    """As source code, given how to read a column of the shape table."""
    lengths = " * ".join(read(column) for axis, column in AXIS_COLUMNS.items() if int(axes) & axis)
    return f"{lengths} + {read(ELSEWHERE)}"
