"""How Triton spells each scalar op, and the functions that those spellings call."""

import math
from collections.abc import Callable, Iterable

import torch

from ..ir import packing, rounding, table
from ..ir.program import LoweringError, Program, Value

TYPES = {
    torch.bool: "tl.int1",
    torch.int64: "tl.int64",
    torch.uint32: "tl.uint32",
    torch.float32: "tl.float32",
    torch.float64: "tl.float64",
    torch.float16: "tl.float16",
    torch.int16: "tl.int16",
    torch.int8: "tl.uint8",  # Codes are read by their bits.
    torch.uint8: "tl.uint8",
    torch.bfloat16: "tl.uint16",  # converted by its bits: the interpreter would truncate
}
_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=",
}  # fmt: skip
_LOGIC = {"and": "&", "or": "|", "xor": "^"}
_MATH = ("abs", "erf", "floor", "ceil")
# Torch's own kernels call these too. On a card `tl.exp` is an approximation, and `%` rounds its quotient.
_LIBDEVICE_UNARY = ("sqrt", "exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "tanh", "trunc")
_LIBDEVICE_BINARY = ("atan2", "copysign", "fmod")
LIBDEVICE_NAMES = (*_LIBDEVICE_UNARY, *_LIBDEVICE_BINARY, "nearbyint", "pow")
_OPS = {
    **{op: f"{{0}} {symbol} {{1}}" for op, symbol in _INFIX.items()},
    **{op: f"tl.{op}({{0}})" for op in _MATH},
    **{op: f"libdevice.{op}({{0}})" for op in _LIBDEVICE_UNARY},
    **{op: f"libdevice.{op}({{0}}, {{1}})" for op in _LIBDEVICE_BINARY},
    "round": "libdevice.nearbyint({0})",  # Its `round` takes halves away from zero.
    "pow": "power({0}, {1})",
    "fma": "{0} * {1} + {2}",
    "neg": "{0} * -1",  # Triton 3.6 subtracts from zero for `-x`, which never gives -0.
    "square": "{0} * {0}",
    "reciprocal": "1.0 / {0}",
    "rsqrt": "1.0 / tl.sqrt({0})",
    "sigmoid": "1.0 / (1.0 + libdevice.exp(-{0}))",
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
    "noise_key": f"mixed({{0}}.to(tl.int64).to(tl.uint32) + {{1}} * {rounding.STREAM_STRIDE})",
    "noise": "mixed(offsets.to(tl.uint32) + {0})",
    "round_by_low_bits": "round_by({0}, {1} & 0xFFFF, 16)",
    "round_by_high_bits": "round_by({0}, {1} >> 16, 16)",
    "even_noise": f"{{0}} + offsets.to(tl.uint32) * {rounding.GOLDEN_STEP}",
    "round_to_level": f"round_by({{0}}, {{1}} >> {32 - packing.DROPPED_BITS}, {packing.DROPPED_BITS})",
    "with_remainder": "with_remainder({0}, {1})",
    "upper_half": "round_by({0}, 0x8000, 16)",
    "bits": "{0}.to(tl.uint32, bitcast=True)",
}
_ONE_OVER = "tl.div_rn(tl.full([], 1, tl.float32), {})"
# In float32 the plain division and root are approximations.
_FLOAT32_OPS = _OPS | {
    "truediv": "tl.div_rn({0}, {1})",
    "sqrt": "root({0})",
    "reciprocal": _ONE_OVER.format("{0}"),
    "rsqrt": _ONE_OVER.format("root({0})"),
    "sigmoid": _ONE_OVER.format("1.0 + libdevice.exp(-{0})"),
    "pow": "libdevice.pow({0}, {1})",
}

_MIXER_ROUNDS = "\n".join(f"    x = (x ^ (x >> {shift})) * {factor}" for shift, factor in rounding.ROUNDS)
LIBRARY = f'''\
# The loader supplies `jit`: triton.jit on a GPU, the interpreter elsewhere.
# For the interpreter, it also replaces `libdevice`.
import triton.language as tl
from triton.language.extra import libdevice


@jit
def from_bfloat16(bits):
    return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@jit
def to_bfloat16(x):
    bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
    return tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16)


@jit
def root(x):
    """NVIDIA's plain float32 root is approximate. On AMD, Triton 3.6's `sqrt_rn` fails on subnormals."""
    if hasattr(libdevice, "sqrt_rn"):  # Only NVIDIA's has it.
        return tl.sqrt_rn(x)
    else:
        return libdevice.sqrt(x)


@jit
def power(base, exponent):
    """Exact where Python's is and a rule may compare it: for powers of two, and of small integers.

    A card's `pow` can miss those by a rounding. Both arguments are float64.
    """
    base, exponent = tl.broadcast(base, exponent)
    result = libdevice.pow(base, exponent)
    is_whole = (tl.floor(base) == base) & (tl.floor(exponent) == tl.abs(exponent))
    result = tl.where(is_whole, libdevice.nearbyint(result), result)
    bits = tl.abs(base).to(tl.int64, bitcast=True)
    log2 = (bits >> 52) - 1023
    is_power_of_two = ((bits << 12) == 0) & (tl.abs(log2) < 1023)
    # An exponent that fits a float32 leaves the product no rounding error, which `exp2` would magnify.
    is_exact = is_power_of_two & (log2 != 0) & (exponent.to(tl.float32) == exponent) & (result == result)
    exact = libdevice.copysign(libdevice.exp2(exponent * log2.to(tl.float64)), result)
    return tl.where(exponent == 1, base, tl.where(is_exact, exact, result))


@jit
def mixed(x):
{_MIXER_ROUNDS}
    return x ^ (x >> {rounding.LAST_SHIFT})


@jit
def round_by(x, noise, dropped: tl.constexpr):
    bits = ((x.to(tl.uint32, bitcast=True) + noise) >> dropped) << dropped
    return tl.where(x != x, 0x7FC00000, bits).to(tl.float32, bitcast=True)
'''


def _constant(value: Value) -> str:
    if repr(value.literal) == "-0.0":  # `tl.full` drops the sign of a zero.
        return _OPS["neg"].format(f"tl.full([], 0, {TYPES[value.dtype]})")
    number = repr(value.literal) if math.isfinite(value.literal) else f"float('{value.literal}')"
    return f"tl.full([], {number}, {TYPES[value.dtype]})"


def cast(expression: str, dtype: torch.dtype) -> str:
    return f"{expression} != 0" if dtype == torch.bool else f"{expression}.to({TYPES[dtype]})"


def assignments(program: Program, values: Iterable[Value], read: Callable[[Value], str]) -> list[str]:
    """`read` spells a load, and a reduction that has been computed."""
    lines = []
    for value in values:
        ops = _FLOAT32_OPS if value.dtype == torch.float32 else _OPS
        if value.op == "load" or value.is_reduction:
            expression = read(value)
        elif value.op == "constant":
            expression = _constant(value)
        elif value.op == "extent":
            length = table.extent(value.literal, "tl.load(shapes + {} * rows + r, mask=live, other=1)".format)
            expression = f"({length}).to(tl.float64)"
        elif value.op == "to_dtype":
            expression = cast(program.names[value.args[0]], value.dtype)
        elif value.op in ops:
            expression = ops[value.op].format(
                *(program.names[a] for a in value.args), type=TYPES[value.dtype]
            )
        else:
            raise LoweringError(f"the Triton back end has no `{value.op}`")
        lines.append(f"{program.names[value]} = {expression}")
    return lines
