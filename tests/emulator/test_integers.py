"""Integer instructions, against Python's unbounded integers."""

import itertools
import operator
import random

import numpy
import pytest

from .snippets import evaluate

TYPES = {
    f"{letter}{bits}": numpy.dtype(f"{kind}{bits}")
    for letter, kind in [("s", "int"), ("u", "uint")]
    for bits in (16, 32, 64)
}


def samples(type):
    info, rng = numpy.iinfo(TYPES[type]), random.Random(0)
    edges = [n for n in (-7, -1, 0, 1, 2, 7) if n >= info.min] + [info.min, info.max - 1, info.max]
    return edges + [rng.randint(info.min, info.max) >> shift for shift in (0, 0, 0, 5, 9)]


def check(body, function, result_type, operand_types, rows=None):
    rows = (
        rows or list(itertools.product(*map(samples, operand_types)))[:: 3 if len(operand_types) == 3 else 1]
    )
    operands = [numpy.array(column, TYPES[type]) for column, type in zip(zip(*rows), operand_types)]
    bits = int(result_type[1:])
    actual = evaluate(body, f"uint{bits}", *operands)
    assert actual.tolist() == [function(*row) % 2**bits for row in rows], body


def quotient(a, b):
    """It is rounded toward zero."""
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


@pytest.mark.parametrize("type", TYPES)
def test_arithmetic(type):
    bits = int(type[1:])
    functions = {
        "add": operator.add,
        "sub": operator.sub,
        "mul.lo": operator.mul,
        "mul.hi": lambda a, b: a * b >> bits,
        "min": min,
        "max": max,
    }
    for name, function in functions.items():
        check(f"{name}.{type} %d, %a, %b;", function, type, [type] * 2)
    check(f"mad.lo.{type} %d, %a, %b, %c;", lambda a, b, c: a * b + c, type, [type] * 3)
    if type[0] == "s":
        check(f"neg.{type} %d, %a;", operator.neg, type, [type])
        check(f"abs.{type} %d, %a;", abs, type, [type])
    if bits < 64:
        wide = f"{type[0]}{2 * bits}"
        check(f"mul.wide.{type} %d, %a, %b;", operator.mul, wide, [type] * 2)
        check(f"mad.wide.{type} %d, %a, %b, %c;", lambda a, b, c: a * b + c, wide, [type, type, wide])


@pytest.mark.parametrize("type", TYPES)
def test_division(type):
    rows = [(a, b) for a, b in itertools.product(samples(type), repeat=2) if b]
    check(f"div.{type} %d, %a, %b;", quotient, type, [type] * 2, rows)
    check(f"rem.{type} %d, %a, %b;", lambda a, b: a - quotient(a, b) * b, type, [type] * 2, rows)
    check(f"div.{type} %d, %a, %b;", lambda a, b: -1, type, [type] * 2, [(5, 0)])


@pytest.mark.parametrize("type", TYPES)
def test_comparisons(type):
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        body = f"setp.{name}.{type} %p0, %a, %b; selp.b32 %d, 1, 0, %p0;"
        check(body, getattr(operator, name), "u32", [type] * 2)


@pytest.mark.parametrize("type", TYPES)
def test_shifts_saturate_their_distance(type):
    rows = list(itertools.product(samples(type), [0, 1, 15, 16, 31, 32, 63, 64, 200]))
    check(f"shl.b{type[1:]} %d, %a, %b;", operator.lshift, type, [type, "u32"], rows)
    check(f"shr.{type} %d, %a, %b;", operator.rshift, type, [type, "u32"], rows)


@pytest.mark.parametrize("bits", [32, 64])
def test_operations_on_bits(bits):
    type = f"u{bits}"
    for name, function in {"and": operator.and_, "or": operator.or_, "xor": operator.xor}.items():
        check(f"{name}.b{bits} %d, %a, %b;", function, type, [type] * 2)
    check(f"not.b{bits} %d, %a;", operator.invert, type, [type])
    check(f"brev.b{bits} %d, %a;", lambda a: int(f"{a:0{bits}b}"[::-1], 2), type, [type])
    check(f"popc.b{bits} %d, %a;", int.bit_count, "u32", [type])
    check(f"clz.b{bits} %d, %a;", lambda a: bits - a.bit_length(), "u32", [type])
    check(f"bfe.{type} %d, %a, 3, 8;", lambda a: a >> 3 & 255, type, [type])
    check(f"bfe.s{bits} %d, %a, 3, 8;", lambda a: (a >> 3 & 127) - (a >> 3 & 128), type, [type])
    check(f"bfi.b{bits} %d, %a, %b, 4, 8;", lambda a, b: b & ~0xFF0 | a << 4 & 0xFF0, type, [type] * 2)


@pytest.mark.parametrize(
    ("body", "function"),
    [
        ("shf.l.wrap.b32 %d, %a, %b, %c;", lambda a, b, c: (b << 32 | a) << c % 32 >> 32),
        ("shf.r.clamp.b32 %d, %a, %b, %c;", lambda a, b, c: (b << 32 | a) >> min(c, 32)),
        ("lop3.b32 %d, %a, %b, %c, 0xCA;", lambda a, b, c: a & b | ~a & c),
        ("prmt.b32 %d, %a, %b, 0x5432;", lambda a, b, c: b << 16 | a >> 16),
        ("prmt.b32 %d, %a, %b, 0x8880;", lambda a, b, c: (a & 127) - (a & 128)),
        ("mov.b32 {%h0, %h1}, %a; mov.b32 %d, {%h1, %h0};", lambda a, b, c: a << 16 | a >> 16),
        ("add.cc.u32 %r0, %a, %b; addc.u32 %d, %c, 0;", lambda a, b, c: c + (a + b >> 32)),
        ("sub.cc.u32 %r0, %a, %b; subc.u32 %d, %c, 0;", lambda a, b, c: c - (a < b)),
        ("mad.lo.cc.u32 %r0, %a, %b, %c; madc.hi.u32 %d, %a, %b, 0;", lambda a, b, c: a * b + c >> 32),
    ],
)
def test_words_are_mixed_and_carried(body, function):
    check(body, function, "u32", ["u32"] * 3)


@pytest.mark.parametrize("source", TYPES)
def test_conversions_wrap_or_saturate(source):
    for target, dtype in TYPES.items():
        check(f"cvt.{target}.{source} %d, %a;", int, target, [source])
        if not numpy.can_cast(TYPES[source], dtype):
            info = numpy.iinfo(dtype)
            clamp = lambda a, info=info: min(max(a, info.min), info.max)  # noqa: E731
            check(f"cvt.sat.{target}.{source} %d, %a;", clamp, target, [source])
