"""A strand with its tensors and numbers taken out. Strands with equal bodies share a kernel."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..adapters import core
from ..lowerings.program import Input, Kind, LoweringError, Program
from ..polyfills.mode import PolyfillMode
from .dataflow import Cell
from .elementwise import FUNCTIONS
from .strands import Strand


class Register(NamedTuple):
    number: int


class Instruction(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    result: Register
    dtype: torch.dtype
    fills: bool  # it spreads a scalar over the elements


class Body(NamedTuple):
    """The first registers are its inputs."""

    inputs: tuple[Input, ...]
    instructions: tuple[Instruction, ...]

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        # A scalar stays a float64, as a Python number is. A counter is what it is in eager.
        registers = {
            number: _rounded(tensor, item.dtype) if item.kind is Kind.COUNTER else tensor
            for number, (tensor, item) in enumerate(zip(tensors, self.inputs))
        }

        any_elements = next(t for t, item in zip(tensors, self.inputs) if item.kind is Kind.ELEMENTS)

        def read(value: Any) -> Any:
            return registers[value.number] if isinstance(value, Register) else value

        for name, args, kwargs, result, dtype, fills in self.instructions:
            with PolyfillMode():
                value = FUNCTIONS[name](*map(read, args), **{key: read(item) for key, item in kwargs})
            if fills:
                value = torch.zeros_like(any_elements, dtype=value.dtype).copy_(value)
            registers[result.number] = _rounded(value, dtype)
        return [registers[number] for number in range(len(tensors))]

    @core.never_traced
    def lower(self) -> Program:
        from ..lowerings.tracing import lower_update

        try:
            return lower_update(self.run, self.inputs)
        except (TypeError, KeyError) as error:
            raise LoweringError(f"it calls an op in a form that is not known here: {error}") from error


def _rounded(value: Tensor, dtype: torch.dtype) -> Tensor:
    """After every op, as in eager: Kahan summation, for one, depends on it."""
    return value.to(dtype).float() if dtype.itemsize == 2 else value.to(dtype)


def body_of(strand: Strand) -> tuple[Body, list[Any]]:
    """The body, and what its scalar inputs are in this strand: numbers, scalar nodes and 0-d cells."""
    scalars: list[Any] = []
    numbers = {cell: number for number, cell in enumerate(strand.operands)}
    temporaries: dict[Cell, int] = {}

    def encode(value: Any, is_literal: bool = False) -> Any:
        if isinstance(value, Cell) and value not in strand.borrowed:
            return Register(
                numbers[value] if value in numbers else temporaries.setdefault(value, -1 - len(temporaries))
            )
        if isinstance(value, (Cell, Node)) or (isinstance(value, (int, float)) and not is_literal):
            scalars.append(value)
            return Register(len(numbers) + len(scalars) - 1)
        return value

    instructions = []
    for op in strand.ops:
        assert op.call is not None
        name, args, kwargs = op.call
        # A known exponent lets x ** 2 become a product.
        literals = name in ("pow", "nan_to_num")
        encoded = tuple(encode(arg, literals and index > 0) for index, arg in enumerate(args))
        keywords = tuple((key, encode(value, literals)) for key, value in kwargs.items())
        result = op.writes[0]
        has_elements = any(not strand.is_counter(cell) for cell in op.reads)
        fills = not has_elements and not strand.is_counter(result)
        instructions.append(Instruction(name, encoded, keywords, encode(result), result.example.dtype, fills))
    inputs = [
        Input("tensor", Kind.COUNTER if strand.is_counter(cell) else Kind.ELEMENTS, cell.example.dtype)
        for cell in strand.operands
    ]
    return Body((*inputs, *[Input("scalar", Kind.SCALAR)] * len(scalars)), tuple(instructions)), scalars
