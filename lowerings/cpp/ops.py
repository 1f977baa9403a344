"""How C++ spells each scalar op."""

import math
from collections.abc import Callable, Iterable

import torch

from ..ir import packing, rounding, table
from ..ir.program import LoweringError, Program, Value
from . import maths

TYPES = {
    torch.bool: "bool",
    torch.int64: "i64",
    torch.uint32: "unsigned",
    torch.float32: "float",
    torch.float64: "double",
    torch.bfloat16: "bf16",
    torch.float16: "f16",
    torch.int16: "short",
    torch.int8: "Signed",
    torch.uint8: "Unsigned",
}
_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip
_LIBM = (
    "sqrt",
    "exp",
    "exp2",
    "expm1",
    "log",
    "log1p",
    "log2",
    "sin",
    "cos",
    "tanh",
    "erf",
    "floor",
    "ceil",
    "trunc",
)
_OPS = {
    **{op: f"{{0}} {symbol} {{1}}" for op, symbol in _INFIX.items()},
    **{op: f"__builtin_{op}{{f}}({{0}})" for op in _LIBM},
    **{op: f"__builtin_{op}{{f}}({{0}}, {{1}})" for op in ("pow", "atan2", "copysign", "fmod")},
    "fma": "{0} * {1} + {2}",
    "neg": "-{0}",
    "abs": "__builtin_fabs{f}({0})",
    "square": "{0} * {0}",
    "reciprocal": "1 / {0}",
    "rsqrt": "1 / __builtin_sqrt{f}({0})",
    "round": "__builtin_nearbyint{f}({0})",
    "sigmoid": "1 / (1 + __builtin_exp{f}(-{0}))",
    "sign": "pick({0} > 0, ({type})1, ({type})0) - pick({0} < 0, ({type})1, ({type})0)",
    "relu": "pick({0} < 0, ({type})0, {0})",
    "maximum": "pick(({0} > {1}) | ({0} != {0}), {0}, {1})",
    "minimum": "pick(({0} < {1}) | ({0} != {0}), {0}, {1})",
    "where": "pick({0}, {1}, {2})",
    "isnan": "{0} != {0}",
    "isinf": "__builtin_isinf({0})",
    "logical_and": "(bool){0} & (bool){1}",
    "logical_or": "(bool){0} | (bool){1}",
    "logical_xor": "(bool){0} ^ (bool){1}",
    "logical_not": "!{0}",
    "round_to_bfloat16": "round_to_bfloat16(with_plain_nan({0}))",
    "round_to_float16": "round_to_float16({0})",
    "noise_key": f"mixed((unsigned)(i64){{0}} + {{1}} * {rounding.STREAM_STRIDE}u)",
    "noise": "mixed(place + {0})",
    "round_by_low_bits": "round_by<16>({0}, {1} & 0xffffu)",
    "round_by_high_bits": "round_by<16>({0}, {1} >> 16)",
    "even_noise": f"{{0}} + place * {rounding.GOLDEN_STEP}u",
    "round_to_level": f"round_by<{packing.DROPPED_BITS}>({{0}}, {{1}} >> {32 - packing.DROPPED_BITS})",
    "with_remainder": "with_remainder({0}, {1})",
    "upper_half": "upper_half({0})",
    "bits": "__builtin_bit_cast(unsigned, {0})",
    "to_dtype": "({type}){0}",
}


def _literal(number: float) -> str:
    if math.isnan(number):
        return '__builtin_nan("")'
    return repr(number).replace("inf", "__builtin_inf()")


def _has_only_plain_nans(program: Program, value: Value) -> bool:
    """Those of bfloat16 tensors are plain, and a loop makes those of its scalars so."""
    loads = (v for v in program.needed_by([value]) if v.op == "load" and v.domain)
    return bool(value.domain) and all(program.inputs[int(v.literal)].dtype == torch.bfloat16 for v in loads)


def has_vector_form(value: Value) -> bool:
    return value.op in maths.OPS and value.dtype == torch.float32 and bool(value.domain)


def assignments(program: Program, values: Iterable[Value], read: Callable[[Value], str]) -> list[str]:
    """`read` spells a load, and a reduction that has been computed."""
    lines = []
    for value in values:
        ctype = TYPES[value.dtype]
        if value.op == "load" or value.is_reduction:
            expression = read(value)
        elif value.op == "constant":
            expression = _literal(value.literal)
        elif value.op == "extent":
            expression = table.extent(value.literal, "row.shape({})".format)
        elif value.op == "to_dtype" and value.args[0].dtype == torch.bool:  # a cast would not vectorise
            expression = f"pick({program.names[value.args[0]]}, ({ctype})1, ({ctype})0)"
        elif value.op == "round_to_bfloat16" and _has_only_plain_nans(program, value):
            expression = f"round_to_bfloat16({program.names[value.args[0]]})"  # twice as fast
        elif value.op == "where" and value.domain and not value.args[0].domain:  # It leaves the loop.
            expression = "{} ? {} : {}".format(*(program.names[arg] for arg in value.args))
        elif has_vector_form(value):
            expression = f"vector_{value.op}({', '.join(program.names[arg] for arg in value.args)})"
        elif value.op in _OPS:
            args = (program.names[arg] for arg in value.args)
            expression = _OPS[value.op].format(*args, type=ctype, f="f" if ctype == "float" else "")
        else:
            raise LoweringError(f"the C++ back end has no `{value.op}`")
        lines.append(f"const {ctype} {program.names[value]} = {expression};")
    return lines
