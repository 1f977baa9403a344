"""A run of ops with its tensors and numbers taken out. Runs with equal bodies share a kernel."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optim_compile.adapters import core
from optim_compile.lowerings.cpp import ops as cpp_ops
from optim_compile.lowerings.ir.program import Domain, Input, Kind, LoweringError, Program
from optim_compile.lowerings.triton import ops as triton_ops
from optim_compile.polyfills.mode import PolyfillMode
from optim_compile.rules.rule import REAL_DTYPES

from . import elementwise, reducing
from .forms import NumberSlot, TensorSlot
from .fused import Fused
from .tape import Cell, Op

_FUNCTIONS = elementwise.FUNCTIONS | reducing.FUNCTIONS
_PRINTED_BY = {"cpp": cpp_ops.assignments, "triton": triton_ops.assignments}
_KINDS = {
    Domain.TENSOR: Kind.COUNTER,
    Domain.ROW: Kind.ROWS,
    Domain.COLUMN: Kind.COLUMNS,
    Domain.ELEMENT: Kind.ELEMENTS,
}


@dataclass(frozen=True)
class Register:
    number: int


class Instruction(NamedTuple):
    name: str
    args: tuple[object, ...]
    kwargs: tuple[tuple[str, Any], ...]
    result: Register
    dtype: torch.dtype
    fills: Domain | None = None  # It spreads its value over this, if its arguments do not span that.


@dataclass(frozen=True)
class Body:
    """The first registers are its inputs."""

    inputs: tuple[Input, ...]
    instructions: tuple[Instruction, ...]
    # The variable that each instruction's result had in the step. They are no part of what it computes.
    labels: tuple[str | None, ...] = field(compare=False, repr=False)
    op_count: int = field(compare=False, repr=False)

    @property
    def title(self) -> str:
        return f"{self.op_count} traced op{'s' * (self.op_count != 1)}"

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
            if not isinstance(value, Tensor):
                value = torch.full((), value, dtype=torch.float64, device="cpu")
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


@lru_cache(maxsize=4096)
def lowering_obstacle(body: Body, backend: str) -> str | None:
    """Why the back end cannot spell it. This traces the body, and builds nothing."""
    from optim_compile.adapters.dynamo import compile_lock

    try:
        with compile_lock:
            program = body.lower()
        _PRINTED_BY[backend](program, program.live, lambda value: "")
    except LoweringError as error:
        return str(error)
    return None


def _rounded(value: Tensor, dtype: torch.dtype) -> Tensor:
    """After every op, as in eager: Kahan summation, for one, depends on it."""
    return value.to(dtype).float() if dtype.itemsize == 2 else value.to(dtype)


class _Encoder:
    def __init__(self, fused: Fused, inputs: Iterable[object]) -> None:
        self.fused = fused
        self.registers: dict[object, Register] = {item: Register(at) for at, item in enumerate(inputs)}
        self.instructions: list[Instruction] = []
        self.labels: list[str | None] = []

    def register(self, item: object) -> Register:
        return self.registers.setdefault(item, Register(-1 - len(self.registers)))

    def emit(self, instruction: Instruction, label: str | None = None) -> Register:
        self.instructions.append(instruction)
        self.labels.append(label)
        return instruction.result

    def converted(self, name: str, value: object, dtype: torch.dtype) -> Register:
        return self.emit(Instruction(name, (value,), (), self.register(object()), dtype))

    def operand(self, op: Op, place: int | str, leaf: object) -> object:
        assert op.effect.call is not None and op.effect.common_dtype is not None
        if not isinstance(leaf, (TensorSlot, NumberSlot)):
            return leaf
        name, common = op.effect.call.name, op.effect.common_dtype
        item = op.operands[leaf.index] if isinstance(leaf, TensorSlot) else op.numbers[leaf.index]
        value, cell = self.register(item), item if isinstance(item, Cell) else None
        if cell in self.fused.borrowed and cell and cell.layout.dtype == torch.bool:
            return self.converted("same", value, torch.bool)
        if name == "mul_by_reciprocal" and place == 0:
            return self.converted("reciprocal", value, common)
        is_widened = cell and common == torch.float64 and cell.layout.dtype not in (common, torch.bool)
        return self.converted("same", value, common) if is_widened or leaf in op.effect.rounded else value

    def add(self, op: Op) -> None:
        assert op.effect.call is not None
        (name, args, kwargs), result = op.effect.call, op.results[0]
        if name == "nan_to_num":  # Its defaults are those of the dtype, which the kernel widens.
            given = dict(zip(("nan", "posinf", "neginf"), args[1:])) | kwargs
            limit = torch.finfo(result.layout.dtype).max if result.layout.dtype.is_floating_point else 1
            stated = {key: value for key, value in given.items() if value is not None}
            args, kwargs = args[:1], {"posinf": limit, "neginf": -limit} | stated
        encoded = tuple(self.operand(op, *pair) for pair in enumerate(args))
        keywords = tuple((key, self.operand(op, key, leaf)) for key, leaf in kwargs.items())
        domain = self.fused.domain_of(result)
        spans = not op.effect.reduces and domain in map(self.fused.domain_of, op.read_by_kernel)
        target, dtype = self.register(result), result.layout.dtype
        self.emit(Instruction(name, encoded, keywords, target, dtype, None if spans else domain), op.label)


def body_of(fused: Fused) -> tuple[Body, list[int]]:
    """Its scalar inputs are the numbers at the places that this returns, and then the borrowed cells."""
    numbers = [number for op in fused.ops for number in op.numbers]
    encoder = _Encoder(fused, (*fused.operands, *numbers, *fused.borrowed))
    for op in fused.ops:
        encoder.add(op)
    inputs = [Input("tensor", _KINDS[fused.domain_of(cell)], cell.layout.dtype) for cell in fused.operands]
    inputs += [Input("scalar", Kind.SCALAR)] * (len(numbers) + len(fused.borrowed))
    body = Body(tuple(inputs), tuple(encoder.instructions), tuple(encoder.labels), len(fused.ops))
    return body, numbers


def trial_of(op: Op, fused: Fused) -> Body:
    """A body with this one op of the run, to find out whether a back end can lower it."""
    cells = list(dict.fromkeys(op.read_by_kernel))
    encoder, inputs = _Encoder(fused, ("result", *cells, *op.numbers)), [Input("result", Kind.ELEMENTS)]
    for cell in cells:
        dtype, domain = cell.layout.dtype, fused.domain_of(cell)
        kind = _KINDS.get(domain, Kind.ROWS)
        inputs.append(Input("tensor", kind, dtype if dtype in REAL_DTYPES else torch.float32))
        if dtype == torch.bool:
            encoder.registers[cell] = encoder.converted("same", encoder.register(cell), dtype)
    inputs += [Input("scalar", Kind.SCALAR)] * len(op.numbers)
    encoder.add(op)
    result = encoder.register(op.results[0])
    encoder.emit(Instruction("same", (result,), (), Register(0), torch.float64, Domain.ELEMENT))
    return Body(tuple(inputs), tuple(encoder.instructions), tuple(encoder.labels), 1)
