"""A strand with its tensors and numbers taken out. Strands with equal bodies share a kernel."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from optim_compile.adapters import core
from optim_compile.lowerings.ir.program import Domain, Input, Kind, LoweringError, Program
from optim_compile.polyfills.mode import PolyfillMode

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
    args: tuple[object, ...]
    kwargs: tuple[tuple[str, Any], ...]
    result: Register
    dtype: torch.dtype
    fills: Domain | None  # which it spreads its value over, if its arguments do not span that


@dataclass(frozen=True)
class Body:
    """The first registers are its inputs."""

    inputs: tuple[Input, ...]
    instructions: tuple[Instruction, ...]
    # The variable that each instruction's result had in the step. They are no part of what it computes.
    labels: tuple[str | None, ...] = field(compare=False, repr=False)

    @property
    def title(self) -> str:
        return f"{len(self.instructions)} traced op{'s' * (len(self.instructions) != 1)}"

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        from optim_compile.lowerings.ir.inductor_adapter import name_last_node

        # A scalar stays a float64, as a Python number is. A counter is what it is in eager.
        registers = {
            number: _rounded(tensor, item.dtype) if item.kind is Kind.COUNTER else tensor
            for number, (tensor, item) in enumerate(zip(tensors, self.inputs))
        }

        def read(value: object) -> Any:
            return registers[value.number] if isinstance(value, Register) else value

        for (name, args, kwargs, result, dtype, fills), label in zip(self.instructions, self.labels):
            with PolyfillMode():
                value = _FUNCTIONS[name](*map(read, args), **{key: read(item) for key, item in kwargs})
            if fills:
                value = torch.zeros(fills.traced_shape, dtype=value.dtype, device="cpu").copy_(value)
            registers[result.number] = _rounded(value, dtype)
            if label:
                name_last_node(label)
        return [registers[number] for number in range(len(tensors))]

    @core.never_traced
    def lower(self) -> Program:
        from optim_compile.lowerings.ir.tracing import lower_update

        try:
            return lower_update(self.run, self.inputs, reads_names=False)
        except (TypeError, KeyError) as error:
            raise LoweringError(f"it calls an op in a form that is not known here: {error}") from error


def _rounded(value: Tensor, dtype: torch.dtype) -> Tensor:
    """After every op, as in eager: Kahan summation, for one, depends on it."""
    return value.to(dtype).float() if dtype.itemsize == 2 else value.to(dtype)


def _variable(node: Node) -> str | None:
    """Dynamo names a node after the variable that it is assigned to, and otherwise after its op."""
    name, op = (
        re.sub(r"[_\d]+$", "", text)
        for text in (node.name, str(getattr(node.target, "__name__", node.target)))
    )
    return None if name.strip("_") == op.strip("_") else name


def body_of(strand: Strand) -> tuple[Body, list[Any]]:
    """The body, and what its scalar inputs are in this strand: numbers, scalar nodes and 0-d cells."""
    scalars: list[Any] = []
    numbers = {cell: number for number, cell in enumerate(strand.operands)}
    temporaries: dict[Cell, int] = {}

    def encode(value: object, is_literal: bool = False) -> Any:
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
    inputs += [Input("scalar", Kind.SCALAR)] * len(scalars)
    return Body(tuple(inputs), tuple(instructions), tuple(_variable(op.node) for op in strand.ops)), scalars
