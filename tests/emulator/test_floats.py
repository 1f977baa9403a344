"""Floating-point instructions, against NumPy, torch and exact fractions."""

import math
import operator
from fractions import Fraction

import numpy
import pytest
import torch

from .snippets import evaluate

TYPES = {"f16": numpy.float16, "f32": numpy.float32, "f64": numpy.float64}
every_type = pytest.mark.parametrize("type", TYPES)
wide_types = pytest.mark.parametrize("type", ["f32", "f64"])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy warns of each edge.


def normals(type, count, seed=0):
    return (8 * numpy.random.default_rng(seed).standard_normal(count)).astype(TYPES[type])


def samples(type):
    info = numpy.finfo(TYPES[type])
    sizes = [0, info.smallest_subnormal, info.tiny / 4, info.tiny, 0.5, 1, 1.5, 2.5, info.max, math.inf]
    edges = numpy.array([*sizes, *(-float(size) for size in sizes), math.nan], TYPES[type])
    return numpy.concatenate([edges, normals(type, 11)])


def pairs(type):
    return (grid.ravel() for grid in numpy.meshgrid(samples(type), samples(type)))


def assert_identical(actual, expected, body=""):
    """Zeros must agree in sign, and one NaN is as good as another."""
    numpy.testing.assert_array_equal(actual, expected, body)
    assert ((numpy.signbit(actual) == numpy.signbit(expected)) | numpy.isnan(expected)).all(), body


def check(body, expected, *operands):
    assert_identical(evaluate(body, expected.dtype, *operands), expected, body)


def rounded(exact, type, mode):
    """The float that a fraction becomes. Ties are not handled."""
    near = TYPES[type](float(exact))
    around = [numpy.nextafter(near, TYPES[type](toward)) for toward in (-math.inf, math.inf)] + [near]
    below = max(x for x in around if Fraction(float(x)) <= exact)
    above = min(x for x in around if Fraction(float(x)) >= exact)
    nearest = min(below, above, key=lambda x: abs(Fraction(float(x)) - exact))
    return {"rm": below, "rp": above, "rz": min(below, above, key=abs), "rn": nearest}[mode]


def exactly(function, type, mode, *operands):
    rows = zip(*(map(Fraction, operand.tolist()) for operand in operands))
    return numpy.array([rounded(function(*row), type, mode) for row in rows])


@every_type
def test_arithmetic_is_ieee(type):
    a, b = pairs(type)
    for name, expected in {"add": a + b, "sub": a - b, "mul": a * b}.items():
        check(f"{name}.rn.{type} %d, %a, %b;", expected, a, b)
    check(f"neg.{type} %d, %a;", -a, a)
    check(f"abs.{type} %d, %a;", abs(a), a)
    if type != "f16":
        check(f"div.rn.{type} %d, %a, %b;", a / b, a, b)
        check(f"rcp.rn.{type} %d, %a;", 1 / a, a)
        check(f"sqrt.rn.{type} %d, %a;", numpy.sqrt(a), a)
        check(f"copysign.{type} %d, %a, %b;", numpy.copysign(b, a), a, b)


@every_type
def test_a_fused_multiply_add_rounds_once(type):
    a, b = normals(type, 64), normals(type, 64, seed=1)
    c = -(a * b)  # Two roundings would leave 0.
    expected = exactly(lambda a, b, c: a * b + c, type, "rn", a, b, c)
    check(f"fma.rn.{type} %d, %a, %b, %c;", expected, a, b, c)


@wide_types
@pytest.mark.parametrize("mode", ["rz", "rm", "rp"])
def test_directed_rounding(type, mode):
    a, b, c = (normals(type, 32, seed) for seed in range(3))
    for name, function in {"add": operator.add, "mul": operator.mul, "div": operator.truediv}.items():
        check(f"{name}.{mode}.{type} %d, %a, %b;", exactly(function, type, mode, a, b), a, b)
    expected = exactly(lambda a, b, c: a * b + c, type, mode, a, b, c)
    check(f"fma.{mode}.{type} %d, %a, %b, %c;", expected, a, b, c)
    check(f"cvt.{mode}.f16.{type} %d, %a;", exactly(operator.pos, "f16", mode, a), a)


@every_type
def test_comparisons_are_ordered_unless_they_end_in_u(type):
    a, b = pairs(type)
    unordered = numpy.isnan(a) | numpy.isnan(b)
    outcomes = {"nan": unordered, "num": ~unordered}
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        holds = getattr(operator, name)(a, b)
        outcomes |= {name: holds & ~unordered, f"{name}u": holds | unordered}
    for name, expected in outcomes.items():
        check(f"setp.{name}.{type} %p0, %a, %b; selp.b32 %d, 1, 0, %p0;", expected.astype(numpy.int32), a, b)


@pytest.mark.parametrize(
    ("name", "function", "zero"),
    [
        ("min", numpy.fmin, -0.0),
        ("max", numpy.fmax, 0.0),
        ("min.NaN", numpy.minimum, -0.0),
        ("max.NaN", numpy.maximum, 0.0),
    ],
)
def test_extremes_drop_a_nan_unless_asked_and_order_the_zeros(name, function, zero):
    a, b = pairs("f32")
    expected = function(a, b)
    expected[a == b] = a[a == b]
    expected[(a == b) & (numpy.signbit(a) != numpy.signbit(b))] = zero
    check(f"{name}.f32 %d, %a, %b;", expected, a, b)


def test_flushing_and_saturation():
    def flushed(x):
        return numpy.where(abs(x) < numpy.finfo(x.dtype).tiny, x * 0, x)

    a, b = pairs("f32")
    check("add.rn.ftz.f32 %d, %a, %b;", flushed(flushed(a) + flushed(b)), a, b)
    check("div.rn.ftz.f32 %d, %a, %b;", flushed(flushed(a) / flushed(b)), a, b)
    check("add.rn.sat.f32 %d, %a, %b;", numpy.nan_to_num(a + b).clip(0, 1) + 0, a, b)


def test_the_callers_flushing_does_not_reach_the_card(request):
    a = numpy.float32([1e-40])
    expected = a + a
    request.addfinalizer(lambda: torch.set_flush_denormal(False))
    assert torch.set_flush_denormal(True)
    actual = evaluate("add.rn.f32 %d, %a, %a;", a.dtype, a)
    assert actual.tobytes() == expected.tobytes()
    assert (a + a).tobytes() == bytes(4)  # The caller's mode is back.


def test_conversions_between_floats():
    halves = numpy.arange(0, 2**16, 67, dtype=numpy.uint16).view(numpy.float16)
    check("cvt.f32.f16 %d, %a;", halves.astype(numpy.float32), halves)
    with_ties = (halves.astype(numpy.float32) + numpy.nextafter(halves, numpy.float16(math.inf))) / 2
    for a in (with_ties, samples("f32"), numpy.float32([65519, 65520, 2**-25, 2**-24])):
        check("cvt.rn.f16.f32 %d, %a;", a.astype(numpy.float16), a)
        check("cvt.f64.f32 %d, %a;", a.astype(numpy.float64), a)
        expected = torch.from_numpy(a).bfloat16().float().numpy()
        check("cvt.rn.bf16.f32 %h0, %a; cvt.f32.bf16 %d, %h0;", expected, a)
    a = numpy.concatenate([samples("f64"), normals("f64", 32) * 1e-41])
    check("cvt.rn.f32.f64 %d, %a;", a.astype(numpy.float32), a)


def test_a_register_holds_two_halves():
    a, b = normals("f32", 32), normals("f32", 32, seed=1)
    both = numpy.stack([b, a], axis=1).astype(numpy.float16)  # The first operand is the upper half.
    body = "cvt.rn.f16x2.f32 %r0, %a, %b; mul.rn.f16x2 %d, %r0, %r0;"
    check(body, (both * both).view(numpy.int32).ravel(), a, b)


@wide_types
@pytest.mark.parametrize(
    ("mode", "function"),
    [("rni", numpy.rint), ("rzi", numpy.trunc), ("rmi", numpy.floor), ("rpi", numpy.ceil)],
)
def test_rounding_to_whole_numbers(type, mode, function):
    a = samples(type)
    check(f"cvt.{mode}.{type}.{type} %d, %a;", function(a), a)
    a = a[~numpy.isnan(a)]
    for target, dtype in {"s32": "int32", "u32": "uint32", "s64": "int64", "u64": "uint64"}.items():
        info = numpy.iinfo(dtype)
        expected = [int(min(max(whole, info.min), info.max)) for whole in function(a).tolist()]
        assert evaluate(f"cvt.{mode}.{target}.{type} %d, %a;", dtype, a).tolist() == expected


@wide_types
def test_integers_become_floats_with_one_rounding(type):
    just_over_a_tie = 2**62 + 2**38 + 1  # As a double it would be a tie between two float32s.
    a = numpy.array([0, 1, -1, 2**24 + 3, 2**53 + 3, just_over_a_tie, -just_over_a_tie, -(2**63), 2**63 - 1])
    check(f"cvt.rn.{type}.s64 %d, %a;", a.astype(TYPES[type]), a)
    check(f"cvt.rn.{type}.u64 %d, %a;", a.astype(numpy.uint64).astype(TYPES[type]), a)


@pytest.mark.parametrize(
    ("instruction", "function"),
    [
        ("rcp.approx.f32 %d, %a", lambda a, b: 1 / a),
        ("sqrt.approx.f32 %d, %a", lambda a, b: numpy.sqrt(a)),
        ("rsqrt.approx.f32 %d, %a", lambda a, b: 1 / numpy.sqrt(a)),
        ("ex2.approx.f32 %d, %a", lambda a, b: numpy.exp2(a)),
        ("lg2.approx.f32 %d, %a", lambda a, b: numpy.log2(a)),
        ("sin.approx.f32 %d, %a", lambda a, b: numpy.sin(a)),
        ("cos.approx.f32 %d, %a", lambda a, b: numpy.cos(a)),
        ("tanh.approx.f32 %d, %a", lambda a, b: numpy.tanh(a)),
        ("div.approx.f32 %d, %a, %b", operator.truediv),
        ("div.full.f32 %d, %a, %b", operator.truediv),
    ],
)
def test_approximations_are_close_but_not_exact(instruction, function):
    a, b = abs(normals("f32", 256)), normals("f32", 256, seed=1)
    expected = function(a.astype(numpy.float64), b).astype(numpy.float32)
    actual = evaluate(f"{instruction};", numpy.float32, a, b)
    numpy.testing.assert_array_max_ulp(actual, expected, 1)
    assert (actual != expected).any()
