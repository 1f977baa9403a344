"""Prints a `Program` as Triton kernels over a table.

`update` runs a block of elements in each program. If there are counters, `prepare` advances them
first, since the blocks of a tensor would race on them. The source uses only what Triton's
interpreter also has, so a machine without a GPU tests the text that a GPU runs.
"""

import math
from collections.abc import Iterable
from string import Template
from textwrap import indent

import torch

from . import table
from .program import Kind, LoweringError, Program, Value

_TYPES = {
    torch.bool: "tl.int1",
    torch.int64: "tl.int64",
    torch.float32: "tl.float32",
    torch.float64: "tl.float64",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.uint16",  # converted by its bits: the interpreter would truncate
}
_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip
_LOGIC = {"and": "&", "or": "|", "xor": "^"}
_MATH = ("abs", "sqrt", "exp", "log", "log2", "sin", "cos", "erf", "floor", "ceil")
_OPS = {
    **{op: f"{{0}} {symbol} {{1}}" for op, symbol in _INFIX.items()},
    **{op: f"tl.{op}({{0}})" for op in _MATH},
    "pow": "power({0}.to(tl.float64), {1}.to(tl.float64)).to({type})",
    "fma": "{0} * {1} + {2}",
    "neg": "{0} * -1",
    "square": "{0} * {0}",
    "reciprocal": "1.0 / {0}",
    "rsqrt": "1.0 / tl.sqrt({0})",
    "sigmoid": "1.0 / (1.0 + tl.exp(-{0}))",
    "sign": "({0} > 0).to({type}) - ({0} < 0).to({type})",
    "relu": "tl.where({0} < 0, 0, {0})",
    "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "where": "tl.where({0}, {1}, {2})",
    "isnan": "{0} != {0}",
    "isinf": "tl.abs({0}) == float('inf')",
    # Through integers, because the interpreter cannot broadcast the result of comparing two floats.
    **{
        f"logical_{op}": f"(tl.where({{0}} != 0, 1, 0) {symbol} tl.where({{1}} != 0, 1, 0)) != 0"
        for op, symbol in _LOGIC.items()
    },
    "round_to_bfloat16": "from_bfloat16(to_bfloat16({0}))",
    "round_to_float16": "{0}.to(tl.float16).to(tl.float32)",
    "logical_not": "{0} == 0",
}
# In float32 the plain spellings are approximations.
_FLOAT32_OPS = _OPS | {
    "truediv": "tl.div_rn({0}, {1})",
    "sqrt": "tl.sqrt_rn({0})",
    "reciprocal": "tl.div_rn(tl.full([], 1, tl.float32), {0})",
    "rsqrt": "tl.div_rn(tl.full([], 1, tl.float32), tl.sqrt_rn({0}))",
}

_PRELUDE = '''\
# The loader supplies `jit`: triton.jit on a GPU, the interpreter elsewhere.
import triton.language as tl


@jit
def from_bfloat16(bits):
    return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@jit
def to_bfloat16(x):
    bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
    return tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16)


@jit
def power(base, exponent):
    size = tl.where(tl.abs(base) == 1, 1.0, tl.exp(exponent * tl.log(tl.abs(base))))
    size = tl.where(exponent == 0, 1.0, size)
    signed = tl.where(tl.floor(exponent / 2) * 2 == exponent, size, -size)
    return tl.where(base < 0, tl.where(tl.floor(exponent) == exponent, signed, float("nan")), size)


@jit
def scalar(words, live):
    """A hyperparameter, from the table itself or from a tensor on the device."""
    number = tl.load(words, mask=live, other=0).to(tl.float64, bitcast=True)
    single = tl.load(words + 1, mask=live, other=0)
    double = tl.load(words + 2, mask=live, other=0)
    number += tl.load(single.to(tl.pointer_type(tl.float32)), mask=single != 0, other=0).to(tl.float64)
    return number + tl.load(double.to(tl.pointer_type(tl.float64)), mask=double != 0, other=0)
'''

_PREPARE = Template("""

@jit
def prepare(table, rows, hoisted, found_inf):
    r = tl.program_id(0) * $prologue_rows + tl.arange(0, $prologue_rows)
    row = table + r
    numel = tl.load(row + $numel * rows, mask=r < rows, other=$absent)
    live = tl.where(tl.load(found_inf) == 0, numel, $absent) != $absent
$scalars
""")

_UPDATE = Template("""

@jit
def update(table, rows, hoisted, found_inf, block_rows, first_blocks):
    r = tl.load(block_rows + tl.program_id(0))
    row = table + r
    start = (tl.program_id(0).to(tl.int64) - tl.load(first_blocks + r)) * $block
    left = tl.load(row + $numel * rows) - start
    live = (left > 0) & (tl.load(found_inf) == 0)
    if live:
$setup
        # Only a whole, aligned block may promise the compiler 16-byte accesses.
        if (left >= $block) & ((($addresses) & 15) == 0):
$whole
        else:
            inside = tl.arange(0, $block) < left
$partial
""")


def _constant(value: Value) -> str:
    number = repr(value.literal) if math.isfinite(value.literal) else f"float('{value.literal}')"
    return f"tl.full([], {number}, {_TYPES[value.dtype]})"


def _cast(expression: str, dtype: torch.dtype) -> str:
    return f"{expression} != 0" if dtype == torch.bool else f"{expression}.to({_TYPES[dtype]})"


def _assignments(program: Program, values: Iterable[Value], loads: dict[int, str]) -> list[str]:
    lines = []
    for value in values:
        ops = _FLOAT32_OPS if value.dtype == torch.float32 else _OPS
        if value.op == "load":
            expression = loads[int(value.literal)]
        elif value.op == "constant":
            expression = _constant(value)
        elif value.op == "to_dtype":
            expression = _cast(program.names[value.args[0]], value.dtype)
        elif value.op in ops:
            expression = ops[value.op].format(
                *(program.names[a] for a in value.args), type=_TYPES[value.dtype]
            )
        else:
            raise LoweringError(f"the Triton back end has no `{value.op}`")
        lines.append(f"{program.names[value]} = {expression}")
    return lines


def _accesses(
    program: Program, kind: Kind, pointers: dict[int, str], mask: str
) -> tuple[dict[int, str], list[str]]:
    """The load expression of each input of one kind, and the store statements."""
    loads, stores = {}, []
    for position, pointer in pointers.items():
        item = program.inputs[position]
        loaded = f"tl.load({pointer}{mask})"
        is_bfloat16 = item.dtype == torch.bfloat16
        loads[position] = (
            f"{f'from_bfloat16({loaded})' if is_bfloat16 else loaded}.to({_TYPES[item.compute_dtype]})"
        )
        if position in program.stores_of(kind):
            name = program.names[program.stores[position]]
            stored = f"to_bfloat16({name})" if is_bfloat16 else f"{name}.to({_TYPES[item.dtype]})"
            stores.append(f"tl.store({pointer}, {stored}{mask})")
    return loads, stores


def _addresses(program: Program, kind: Kind, mask: str = "") -> list[str]:
    return [
        f"{program.identifier(position)}_at = tl.load(row + {table.FIRST_ADDRESS + position} * rows{mask})"
        for position in program.positions(kind)
    ]


def _pointer(program: Program, position: int) -> str:
    return f"{program.identifier(position)}_at.to(tl.pointer_type({_TYPES[program.inputs[position].dtype]}))"


def _scalars(program: Program) -> list[str]:
    """The hyperparameter matrix follows the table's last column."""
    scalars = program.positions(Kind.SCALAR)
    columns = table.FIRST_ADDRESS + len(program.inputs) - len(scalars)
    counters = {position: _pointer(program, position) for position in program.positions(Kind.COUNTER)}
    loads, stores = _accesses(program, Kind.COUNTER, counters, ", mask=live")
    loads |= {
        p: f"scalar(scalars + {index * table.WORDS_PER_SCALAR}, live)" for index, p in enumerate(scalars)
    }
    return [
        f"scalar_row = tl.load(row + {table.SCALAR_ROW} * rows, mask=live, other=0)",
        f"scalars = table + {columns} * rows + scalar_row * {len(scalars) * table.WORDS_PER_SCALAR}",
        *_addresses(program, Kind.COUNTER, ", mask=live, other=0"),
        *_assignments(program, program.scalar_values, loads),
        *stores,
    ]


def _elements(program: Program, whole: bool) -> list[str]:
    pointers = {}
    for position in program.positions(Kind.ELEMENTS):
        base = _pointer(program, position)
        pointers[position] = f"{f'tl.multiple_of({base}, 16)' if whole else base} + offsets"
    loads, stores = _accesses(program, Kind.ELEMENTS, pointers, "" if whole else ", mask=inside")
    return [*_assignments(program, program.element_values, loads), *stores]


def _lines(lines: list[str], depth: int) -> str:
    return indent("\n".join(lines), "    " * depth)


def generate(program: Program) -> str:
    layout = {"numel": table.NUMEL, "absent": table.ABSENT, "block": table.BLOCK_ELEMENTS}
    slots = {value: f"hoisted + {index} * rows + r" for index, value in enumerate(program.hoisted)}
    source, setup = _PRELUDE, _scalars(program)
    if program.stores_of(Kind.COUNTER):
        setup += [f"tl.store({at}, {program.names[v]}.to(tl.float64), mask=live)" for v, at in slots.items()]
        source += _PREPARE.substitute(layout, prologue_rows=table.PROLOGUE_ROWS, scalars=_lines(setup, 1))
        setup = [f"{program.names[v]} = {_cast(f'tl.load({at})', v.dtype)}" for v, at in slots.items()]
    setup += [
        *_assignments(program, program.loop_constants, {}),
        *_addresses(program, Kind.ELEMENTS),
        f"offsets = start + tl.arange(0, {table.BLOCK_ELEMENTS})",
    ]
    return source + _UPDATE.substitute(
        layout,
        setup=_lines(setup, 2),
        addresses=" | ".join(f"{program.identifier(p)}_at" for p in program.positions(Kind.ELEMENTS)),
        whole=_lines(_elements(program, whole=True), 3),
        partial=_lines(_elements(program, whole=False), 3),
    )
