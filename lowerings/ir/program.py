"""What one parameter's update computes, as scalar ops and reductions."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from functools import cached_property

import torch

from .packing import REMAINDER_DTYPE


class LoweringError(Exception):
    """The function uses something that a kernel cannot express."""


# A tensor is seen as a stack of matrices, which are its last two dimensions.
STACK, DOWN, ACROSS = 1, 2, 4


class Domain(IntEnum):
    """What a value has one of for each. The bits are the axes along which it varies."""

    TENSOR = 0
    MATRIX = STACK
    ROW = STACK | DOWN
    COLUMN = STACK | ACROSS
    ELEMENT = STACK | DOWN | ACROSS

    @property
    def traced_shape(self) -> tuple[int, ...]:
        """A scalar has no dimension, so torch's own promotion rule keeps its maths in float64, and rounds
        it only where it meets an element."""
        return (2, 3 if self & DOWN else 1, 5 if self & ACROSS else 1) if self else ()


class Kind(Enum):
    ELEMENTS = "elements"  # as many values as the parameter has
    ENTRIES = "entries"  # a sparse gradient: the kernel visits only the rows that it names
    ROWS = "rows"  # a value for each row of each matrix
    COLUMNS = "columns"
    SCALES = "scales"  # a value for each block of its owner's codes; see `packing`
    REST = "rest"  # for each element of its owner, the remainder or a float32 copy
    COUNTER = "counter"  # one value for each parameter, which the kernel may advance
    SCALAR = "scalar"  # a hyperparameter


_DOMAINS = {
    Kind.ELEMENTS: Domain.ELEMENT,
    Kind.ENTRIES: Domain.ELEMENT,
    Kind.REST: Domain.ELEMENT,
    Kind.ROWS: Domain.ROW,
    Kind.COLUMNS: Domain.COLUMN,
}
REDUCTIONS = ("sum", "max")


@dataclass(frozen=True)
class Input:
    name: str
    kind: Kind
    dtype: torch.dtype = torch.float64  # as stored
    owner: int | None = None  # the position of the input that it is a part of

    @property
    def domain(self) -> Domain:
        return _DOMAINS.get(self.kind, Domain.TENSOR)

    @property
    def compute_dtype(self) -> torch.dtype:
        if self.dtype == REMAINDER_DTYPE:
            return torch.uint32
        return torch.float32 if self.domain and self.dtype != torch.float64 else torch.float64


@dataclass(frozen=True, eq=False)
class Value:
    """One of Inductor's scalar ops, or a reduction of its argument to `domain`.

    `literal` holds a constant's number, a load's input position, or the axes whose length an `extent` is.
    """

    op: str
    args: tuple["Value", ...]
    dtype: torch.dtype
    literal: float = 0
    domain: Domain = Domain.TENSOR

    @property
    def is_reduction(self) -> bool:
        return self.op in REDUCTIONS


@dataclass(frozen=True)
class Program:
    inputs: tuple[Input, ...]
    values: tuple[Value, ...]  # each after its arguments
    stores: dict[int, Value]  # by input position
    results: tuple[Value, ...] = ()  # one number for each tensor, handed back to the caller
    labels: dict[Value, str] = field(default_factory=dict)  # the variables that held some of the values
    is_channels_last: bool = False  # of its elements; that matters only to rows and columns

    def positions(self, *kinds: Kind) -> list[int]:
        return [position for position, item in enumerate(self.inputs) if item.kind in kinds]

    @cached_property
    def scales(self) -> dict[int, int]:
        """For the position of each input that is stored as codes, that of its scales."""
        return {int(self.inputs[position].owner or 0): position for position in self.positions(Kind.SCALES)}

    def stores_in(self, domain: Domain) -> dict[int, Value]:
        return {position: v for position, v in self.stores.items() if self.inputs[position].domain is domain}

    def needed_by(self, results: Iterable[Value]) -> list[Value]:
        needed = set(results)
        for value in reversed(self.values):
            if value in needed:
                needed.update(value.args)
        return [value for value in self.values if value in needed]

    @cached_property
    def live(self) -> list[Value]:
        return self.needed_by([*self.stores.values(), *self.results])

    @property
    def is_sparse(self) -> bool:
        return bool(self.positions(Kind.ENTRIES))

    @cached_property
    def uses_axes(self) -> bool:
        """Whether it tells rows from columns. If not, any dense layout will do."""
        return any(
            value.domain not in (Domain.TENSOR, Domain.ELEMENT)
            or (value.op == "extent" and value.literal != Domain.ELEMENT)
            for value in self.live
        ) or any(self.inputs[position].kind in (Kind.ROWS, Kind.COLUMNS) for position in self.stores)

    @cached_property
    def digest(self) -> str:
        """Equal only for programs that compute the same. The names of their variables do not count."""
        numbers = {value: number for number, value in enumerate(self.live)}
        values = [(v.op, [numbers[arg] for arg in v.args], v.dtype, v.literal, v.domain) for v in self.live]
        stores = {position: numbers[value] for position, value in self.stores.items()}
        parts = self.inputs, values, stores, [numbers[v] for v in self.results], self.is_channels_last
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def identifier(self, position: int) -> str:
        return _identifier(self.inputs[position].name, position)

    @cached_property
    def names(self) -> dict[Value, str]:
        labels = {value: f"new_{self.inputs[p].name}" for p, value in self.stores.items()} | self.labels
        names = {}
        for number, value in enumerate(self.values):  # the loads come first, in the order of the inputs
            label = self.inputs[number].name if value.op == "load" else labels.get(value)
            names[value] = f"t{number}" if label is None else _identifier(label, number)
        return names


def _identifier(name: str, number: int) -> str:
    """Safe for source code, and told apart from its keywords and from others by the number."""
    return f"{re.sub(r'[^A-Za-z0-9]+', '_', name).lstrip('0123456789_') or 'value'}_{number}"
