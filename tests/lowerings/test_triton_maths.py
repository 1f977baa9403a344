"""Every function that a kernel has, against torch."""

import math

import pytest
import torch
from emulator import EmulatedGpu, memory_of, obstacle
from support import device_of, every_backend, step_checked
from torch.nn import Parameter

import optim_compile as oc
from optim_compile.lowerings.cpp import ops as cpp_ops
from optim_compile.lowerings.triton import ops as triton_ops
from optim_compile.runtime.cards import BUILD_OPTIONS


def _unary(names):
    return {name: lambda x, y, name=name: getattr(torch, name)(x) for name in names.split()}


def _binary(names):
    return {name: getattr(torch, name) for name in names.split()}


EXACT = {
    **_unary("neg abs sign floor ceil round trunc reciprocal"),
    **_binary("div fmod"),
    "copysign": lambda x, y: x.copysign(y.nan_to_num()),  # The sign of a NaN is not defined.
    "negative_zero": lambda x, y: torch.where(x > y, x, -0.0),
    "masks": lambda x, y: (x > 0).maximum(y.isinf()) ^ ((x < 1) < (y < 1)),
    "integers": lambda x, y: (-((x > 0).long() * 3 - (y > 0).long())).clamp(min=-2).sign().abs(),
}
ROUNDED = _unary("sqrt rsqrt exp exp2 expm1 log log2 log1p sin cos tanh erf sigmoid") | _binary("atan2 pow")
FUNCTIONS = EXACT | ROUNDED
WITH_A_SCALAR = {
    "scalar_base": lambda x, scalar: scalar**x,
    "scalar_exponent": lambda x, scalar: x**scalar,
    "scalar_mask": lambda x, scalar: (x > 0) & (scalar > 0),
}


def every_function(param, grad, state, h):
    for name, function in FUNCTIONS.items():
        setattr(state, name, function(param, grad))
    for name, function in WITH_A_SCALAR.items():
        setattr(state, name, function(param, h.lr))


class EveryFunction(oc.RuleOptimizer):
    """Each buffer gets one function of the parameter and its gradient."""

    rule = oc.Rule(every_function, scalars=("lr",), state=tuple(map(oc.Buffer, FUNCTIONS | WITH_A_SCALAR)))


def state_after_a_step(cls, path, x, y, **defaults):
    param = Parameter(x.contiguous().to(device_of(path)))
    param.grad = y.contiguous().to(param.device)
    optimizer = cls([param], defaults)
    step_checked(oc.compile(optimizer, backend=None if path == "compiled" else "triton", strict=True), path)
    return {name: value.cpu() for name, value in optimizer.state[param].items()}


def arguments(dtype):
    """Each edge meets each other one, and random numbers follow."""
    info = torch.finfo(dtype)
    tiny = [0.0, 4 * info.tiny * info.eps, info.tiny / 4, info.tiny, 1e-20, 1e-9]
    halves = [0.5 - info.eps / 4, 0.5, 1.5, 2.5, 0.5 / info.eps + 0.5]
    large = [20.0, 80.0, 140.0, 1 / info.eps + 1, 1e30, info.max, math.inf]
    edges = torch.tensor([*tiny, *halves, 0.1, 1.0, 2.0, 3.0, *large], dtype=dtype)
    edges = torch.cat([edges, -edges, edges.new_tensor([math.nan])])
    pairs = torch.cat([torch.cartesian_prod(edges, edges), 6 * torch.randn(1000, 2, dtype=dtype)])
    return pairs.unbind(1)  # Strides keep torch from its vectorised `fmod`, whose quotient can overflow.


def assert_agrees(name, actual, expected, roundings):
    info = torch.finfo(actual.dtype)
    tolerances = {"rtol": roundings * info.eps, "atol": roundings * info.eps * info.tiny}
    torch.testing.assert_close(actual, expected, **tolerances, equal_nan=True, msg=f"{name}: {{}}".format)
    assert ((actual.signbit() == expected.signbit()) | expected.isnan()).all(), name


@every_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_function_agrees_with_torch(dtype, path):
    x, y = arguments(dtype)
    state = state_after_a_step(EveryFunction, path, x, y, lr=1.25)
    for name, function in FUNCTIONS.items():
        assert_agrees(name, state[name], function(x, y).to(dtype), 4 * (name in ROUNDED))
    for name, function in WITH_A_SCALAR.items():
        assert_agrees(name, state[name], function(x, 1.25).to(dtype), 4)


def power(param, grad, state, h):
    state.power = param**grad


class Power(oc.RuleOptimizer):
    rule = oc.Rule(power, scalars=(), state=(oc.Buffer("power"),))


EXACT_POWERS = [
    *((base, n) for base in range(-12, 13) for n in range(13)),
    *((base, n) for base in (2, -2, 0.5, 8, -0.125) for n in range(-340, 340, 7)),
    *((base, n / 2) for base in (4, 0.25, 64) for n in range(-9, 10)),
    *((base, 1) for base in (0.9, 0.999, -1e-300)),
]


@every_backend
def test_float64_powers_are_exact_where_pythons_are(path):
    state = state_after_a_step(Power, path, *torch.tensor(EXACT_POWERS, dtype=torch.float64).T)
    assert state["power"].tolist() == [float(base) ** exponent for base, exponent in EXACT_POWERS]


def test_triton_spells_every_op_that_cpp_does():
    assert cpp_ops._OPS.keys() - triton_ops._OPS.keys() == {"to_dtype"}  # A cast has a branch of its own.


# In the interpreter NumPy stands in for libdevice. The tests below run the spellings as real PTX.
SPELLED = {
    **{name: function for name, function in FUNCTIONS.items() if name in triton_ops._OPS},
    **_unary("square relu isnan isinf logical_not"),
    **_binary("add sub mul eq ne lt le gt ge copysign maximum minimum logical_and logical_or logical_xor"),
    "truediv": torch.div,
    "fma": lambda x, y: x * y + x,
    "where": lambda x, y: torch.where(x < y, y, x),
}
NARROWING = {
    "round_to_bfloat16": lambda x, y: x.bfloat16(),
    "round_to_float16": lambda x, y: x.half(),
}
SPELLINGS_KERNEL = """

@jit
def spellings(xs, ys, results, count):
    offsets = tl.program_id(0) * 128 + tl.arange(0, 128)
    live = offsets < count
    x = tl.load(xs + offsets, mask=live)
    y = tl.load(ys + offsets, mask=live)
"""


def emulated(names, x, y, folder):
    """What each of the named spellings gives on an emulated card."""
    if reason := obstacle():
        pytest.skip(reason)
    import triton

    spellings = triton_ops._FLOAT32_OPS if x.dtype == torch.float32 else triton_ops._OPS
    source = triton_ops.LIBRARY + SPELLINGS_KERNEL
    for row, name in enumerate(names):
        operands = "x < y" if name == "where" else "x", "y", "x"
        expression = spellings[name].format(*operands, type=triton_ops.TYPES[x.dtype])
        source += f"    tl.store(results + {row} * count + offsets, {expression}, mask=live)\n"
    (path := folder / "spellings.py").write_text(source)
    # Triton reads the kernel's source from its file, and its helpers from the namespace.
    exec(compile(source, path, "exec"), namespace := {"jit": triton.jit, "__name__": path.stem})

    x, y, results = x.contiguous(), y.contiguous(), x.new_empty(len(names), len(x))
    with EmulatedGpu(memory_of(results, read_only=[x, y])):
        namespace["spellings"][(triton.cdiv(len(x), 128),)](x, y, results, len(x), **BUILD_OPTIONS)
    return dict(zip(names, results))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_spelling_agrees_with_torch_as_ptx(dtype, tmp_path):
    x, y = arguments(dtype)
    functions = SPELLED | (NARROWING if dtype == torch.float32 else {})
    for name, actual in emulated(functions, x, y, tmp_path).items():
        expected = functions[name](x, y).to(dtype)
        if name in ("maximum", "minimum"):  # Torch may take either of two zeros. Adding 0 drops the sign.
            actual, expected = actual + 0, expected + 0
        assert_agrees(name, actual, expected, 4 * (name in ROUNDED))


def test_float64_powers_are_exact_as_ptx(tmp_path):
    results = emulated(["pow"], *torch.tensor(EXACT_POWERS, dtype=torch.float64).T, tmp_path)
    assert results["pow"].tolist() == [float(base) ** exponent for base, exponent in EXACT_POWERS]


def test_every_spelling_on_floats_runs_as_ptx():
    on_integers = {"noise_key", "noise", "round_by_low_bits", "round_by_high_bits"}
    on_integers |= {"even_noise", "round_to_level", "with_remainder", "upper_half", "bits"}
    assert triton_ops._OPS.keys() - SPELLED.keys() - NARROWING.keys() == on_integers
