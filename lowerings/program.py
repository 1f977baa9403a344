"""The loop body of one parameter, in the form that both back ends print."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum
from functools import cached_property

import torch


class LoweringError(Exception):
    """The function uses something that a kernel cannot express."""


class Kind(Enum):
    ELEMENTS = "elements"  # as many values as the parameter has
    COUNTER = "counter"  # one value for each parameter, which the kernel may advance
    SCALAR = "scalar"  # a hyperparameter


@dataclass(frozen=True)
class Input:
    name: str
    kind: Kind
    dtype: torch.dtype = torch.float64  # as stored

    @property
    def compute_dtype(self) -> torch.dtype:
        if self.kind is Kind.ELEMENTS and self.dtype != torch.float64:
            return torch.float32
        return torch.float64


@dataclass(frozen=True, eq=False)
class Value:
    """One of Inductor's scalar ops. `literal` holds a constant's number or a load's input position."""

    op: str
    args: tuple["Value", ...]
    dtype: torch.dtype
    literal: float = 0


@dataclass(frozen=True)
class Program:
    inputs: tuple[Input, ...]
    values: tuple[Value, ...]  # each after its arguments
    stores: dict[int, Value]  # by input position

    def positions(self, *kinds: Kind) -> list[int]:
        return [position for position, item in enumerate(self.inputs) if item.kind in kinds]

    def stores_of(self, kind: Kind) -> dict[int, Value]:
        return {position: v for position, v in self.stores.items() if self.inputs[position].kind is kind}

    def needed_by(self, results: Iterable[Value]) -> list[Value]:
        needed = set(results)
        for value in reversed(self.values):
            if value in needed:
                needed.update(value.args)
        return [value for value in self.values if value in needed]

    @cached_property
    def varying(self) -> set[Value]:
        """The values that differ from one element to the next."""
        found: set[Value] = set()
        for value in self.values:
            loads_elements = value.op == "load" and self.inputs[int(value.literal)].kind is Kind.ELEMENTS
            if loads_elements or found.intersection(value.args):
                found.add(value)
        return found

    @cached_property
    def element_values(self) -> list[Value]:
        """What the loop computes for every element."""
        needed = self.needed_by(self.stores_of(Kind.ELEMENTS).values())
        return [value for value in needed if value in self.varying]

    @cached_property
    def _loop_invariants(self) -> list[Value]:
        used = {arg for value in self.element_values for arg in value.args}
        used.update(self.stores_of(Kind.ELEMENTS).values())
        return [value for value in self.values if value in used and value not in self.varying]

    @cached_property
    def loop_constants(self) -> list[Value]:
        return [value for value in self._loop_invariants if value.op == "constant"]

    @cached_property
    def hoisted(self) -> list[Value]:
        """What the loop needs that is computed once for each tensor."""
        return [value for value in self._loop_invariants if value.op != "constant"]

    @cached_property
    def scalar_values(self) -> list[Value]:
        """Everything behind the hoisted values and the counters."""
        return self.needed_by([*self.hoisted, *self.stores_of(Kind.COUNTER).values()])

    def identifier(self, position: int) -> str:
        """An input's name, made safe for source code."""
        return f"{re.sub(r'[^A-Za-z0-9]+', '_', self.inputs[position].name).lstrip('0123456789_')}_{position}"

    @cached_property
    def names(self) -> dict[Value, str]:
        return {
            value: self.identifier(int(value.literal)) if value.op == "load" else f"t{index}"
            for index, value in enumerate(self.values)
        }
