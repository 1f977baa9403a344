"""A strand with its tensors and numbers taken out. Strands with equal bodies share a kernel."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from ..adapters import core
from ..lowerings.program import Domain, Input, Kind, LoweringError, Program
from ..polyfills.mode import PolyfillMode
from . import elementwise, reducing
from .dataflow import Cell
from .strands import Strand

_FUNCTIONS = elementwise.FUNCTIONS | reducing.FUNCTIONS
_KINDS: dict[Domain | None, Kind] = {
    Domain.TENSOR: Kind.COUNTER,
    Domain.ROW: Kind.ROWS,
    Domain.COLUMN: Kind.COLUMNS,
    Domain.ELEMENT: Kind.ELEMENTS,
}


class Register(NamedTuple):
    number: int


class Instruction(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    result: Register
    dtype: torch.dtype
    fills: Domain | None  # which it spreads its value over, if its arguments do not span that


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

        def read(value: Any) -> Any:
            return registers[value.number] if isinstance(value, Register) else value

        for name, args, kwargs, result, dtype, fills in self.instructions:
            with PolyfillMode():
                value = _FUNCTIONS[name](*map(read, args), **{key: read(item) for key, item in kwargs})
            if fills:
                value = torch.zeros(fills.traced_shape, dtype=value.dtype, device="cpu").copy_(value)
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
        literals = op.reduces or name in ("pow", "nan_to_num")
        encoded = tuple(encode(arg, literals and index > 0) for index, arg in enumerate(args))
        keywords = tuple((key, encode(value, literals)) for key, value in kwargs.items())
        result = op.writes[0]
        domain = strand.domain_of(result)
        fills = domain if op.reduces or domain not in map(strand.domain_of, op.reads) else None
        instructions.append(Instruction(name, encoded, keywords, encode(result), result.example.dtype, fills))
    inputs = [Input("tensor", _KINDS[strand.domain_of(cell)], cell.example.dtype) for cell in strand.operands]
    return Body((*inputs, *[Input("scalar", Kind.SCALAR)] * len(scalars)), tuple(instructions)), scalars
