"""Ops that are given a changing scalar: eager's result, from one graph that never reads the value."""

import math
import warnings

import pytest
import torch
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

import optim_compile as oc
from optim_compile.polyfills import routing
from optim_compile.polyfills.dynamo_adapter import scalar_maths
from optim_compile.polyfills.mode import PolyfillMode

INF, NAN = math.inf, math.nan
# 0 and 1 are lerp's exact ends, and ATen takes a root for an exponent of 1/2.
VALUES = (0.3, 0.7, 0.0, 1.0, 0.5, -0.5, 2.0, -1.25)

SINGLE = {
    "add": ("y, alpha=s", "y, alpha=-s", "s, alpha=2"),
    "sub": ("y, alpha=s", "other=y, alpha=1 - s"),
    "subtract": ("y, alpha=s",),
    "addcmul": ("y, z, value=s", "tensor2=z, tensor1=y, value=-s"),
    "addcdiv": ("y, z, value=s",),
    "mul": ("s", "1 - s"),
    "div": ("s",),
    "lerp": ("y, s", "y, weight=1 - s"),
    "clamp": ("-s, s", "min=s", "max=s", "s, 1.5"),
    "clip": ("None, s",),
    "clamp_min": ("s",),
    "clamp_max": ("s",),
    "pow": ("s",),
}
FOREACH = {
    "add": ("s", "[y, z], alpha=s", "[y, z], alpha=-s", "[s, 2 * s]"),
    "sub": ("s", "[y, z], alpha=s", "alpha=s, other=[y, z]", "[s, 2 * s]"),
    "mul": ("s", "1 - s", "[s, 2 * s]"),
    "div": ("s", "[s, 2 * s]"),
    "addcmul": ("[y, z], [z, y], s", "[y, z], [z, y], value=-s", "[y, z], [z, y], [s, 2 * s]"),
    "addcdiv": ("[y, z], [z, y], value=s", "[y, z], [z, y], [s, 2 * s]"),
    "lerp": ("[y, z], s", "[y, z], weight=1 - s"),
    "clamp_min": ("s",),
    "clamp_max": ("s",),
    "maximum": ("s", "[s, 2 * s]"),
    "minimum": ("s",),
    "pow": ("s",),
}
CALLS = {
    **{
        name: [
            form.format(name, args)
            for args in arguments
            for form in ("torch.{}(x, {})", "x.{}({})", "x.{}_({})")
        ]
        for name, arguments in SINGLE.items()
    },
    **{
        f"_foreach_{name}": [
            f"torch._foreach_{name}{suffix}([x, w], {args})" for args in arguments for suffix in ("", "_")
        ]
        for name, arguments in FOREACH.items()
    },
}
CALLS["add"] += ["torch.Tensor.add_(x, y, alpha=s)"]
CALLS["clamp"] += ["torch.clamp_(x, min=s)"]
CALLS["pow"] += ["x ** s", "s ** x", "torch.pow(s, x)", "pow(s, x)"]
CALLS["_foreach_pow"] += ["torch._foreach_pow(s, [x, w])"]
CALLS["_foreach_add"] += ["torch._foreach_add_([x, w], z.flatten()[0].clone(), alpha=s)"]

SPECIAL = torch.tensor([INF, -INF, NAN, 0.0, -0.0, 1.0, -2.0, 1e8])


def operands(*dtypes, shapes=((2, 3),) * 3):
    def make():
        generator = torch.Generator().manual_seed(0)
        x, y, z = (torch.rand(shape, generator=generator) * 4 + 1 for shape in shapes)
        return x.to(dtypes[0]), y.to(dtypes[1]), z.to(dtypes[2])

    return make


def special_values():
    x, y = torch.meshgrid(SPECIAL, SPECIAL, indexing="ij")
    return x.clone(), y.clone(), y.flip(1)


OPERANDS = {
    "inf-nan": special_values,
    "float64": operands(*[torch.float64] * 3),
    "bfloat16": operands(*[torch.bfloat16] * 3),
    "complex": operands(*[torch.complex64] * 3),
    "integer": operands(*[torch.int32] * 3),
    "promoting": operands(torch.float16, torch.float64, torch.int64),
    "narrower": operands(torch.float64, torch.float32, torch.float16),
    "0-d": operands(*[torch.float32] * 3, shapes=((), (), ())),
    "0-d-other": operands(torch.float16, torch.float64, torch.float64, shapes=((3,), (), ())),
    "broadcast": operands(*[torch.float32] * 3, shapes=((3,), (2, 1), (1, 3))),
}
SCALARS = {"float": float, "tensor": lambda value: torch.tensor(value, dtype=torch.float64)}


def function_of(calls):
    """Makes each call on copies of its own, and returns what it gave and what it may have changed."""
    lines = ["def run(first, y, z, s):", " out = []"]
    for call in calls:
        lines += [" x, w = first.clone(), first + 1", f" out.append(({call}, x, w))"]
    namespace = {"torch": torch}
    exec("\n".join([*lines, " return out"]), namespace)
    return namespace["run"]


def eager_accepts(call, *args):
    try:
        function_of([call])(*args)
    except (RuntimeError, TypeError):
        return False
    return True


def aliasing(outcome):
    result, *targets = outcome
    return type(result), [[leaf is target for target in targets] for leaf in tree_leaves(result)]


def assert_matches(calls, actual, expected, value):
    for call, got, want in zip(calls, actual, expected, strict=True):
        label = f"{call} at s={value}"
        assert aliasing(got) == aliasing(want), label
        for a, b in zip(tree_leaves(got), tree_leaves(want), strict=True):
            tolerance = {}
            if b.dtype in (torch.float16, torch.bfloat16):  # eager rounds some scalars to half precision
                tolerance = {"rtol": 2e-2, "atol": 4e-2}
            elif b.dtype == torch.float64 and "pow" not in call:
                tolerance = {"rtol": 1e-13, "atol": 1e-13}
            if "lerp" in call and value in (0, 1) and b.dtype == torch.float32:
                tolerance = {"rtol": 0, "atol": 0}
            torch.testing.assert_close(
                a, b, equal_nan=True, msg=lambda m, at=label: f"{at}: {m}", **tolerance
            )


def reads_a_value(graph):
    return any(
        node.target is torch.ops.aten._local_scalar_dense.default and node.users for node in graph.nodes
    )


@pytest.fixture
def installed():
    with oc.install():
        yield


def comparisons():
    every_call = [call for calls in CALLS.values() for call in calls]
    # A few calls of each op are enough to try its dtypes. The slow cases try every spelling.
    brief = [calls[0] for calls in CALLS.values()] + [
        c for c in every_call if c.endswith(("_(s)", "_(y, alpha=s)"))
    ]
    for scalar in SCALARS:
        for kind in OPERANDS:
            marks = () if kind == "inf-nan" else pytest.mark.slow
            yield pytest.param(every_call, kind, scalar, "aot", id=f"all-{kind}-{scalar}", marks=marks)
            if kind in ("bfloat16", "integer", "promoting", "0-d", "broadcast"):
                is_quick = (scalar == "float") == (kind in ("bfloat16", "integer", "broadcast"))
                marks = () if is_quick else pytest.mark.slow
                yield pytest.param(brief, kind, scalar, "aot", id=f"brief-{kind}-{scalar}", marks=marks)
        yield pytest.param(brief, "inf-nan", scalar, "inductor", id=f"inductor-brief-{scalar}")
        for kind in ("inf-nan", "promoting"):
            name = f"inductor-all-{kind}-{scalar}"
            yield pytest.param(every_call, kind, scalar, "inductor", id=name, marks=pytest.mark.slow)


@pytest.mark.parametrize(("calls", "kind", "scalar", "backend"), list(comparisons()))
def test_a_changing_scalar_gives_eagers_result_from_one_graph(
    calls, kind, scalar, backend, graphs, installed
):
    make, wrap = OPERANDS[kind], SCALARS[scalar]
    accepted = [call for call in calls if eager_accepts(call, *make(), wrap(0.3))]
    assert len(accepted) >= len(calls) * (0.95 if kind == "inf-nan" else 0.25)
    run, recorder = function_of(accepted), AotEagerAndRecordGraphs()
    compiled = torch.compile(run, fullgraph=True, backend=recorder if backend == "aot" else backend)
    # A float is a constant until it is seen to change. This skips that first graph.
    with torch._dynamo.config.patch(assume_static_by_default=scalar != "float"):
        for value in VALUES:
            args = (*make(), wrap(value))
            for tensor in args[:3]:
                torch._dynamo.mark_static(tensor)
            assert_matches(accepted, compiled(*args), run(*make(), wrap(value)), value)
    assert graphs() == 1
    assert not any(reads_a_value(module.graph) for module in recorder.fw_graphs)


def test_every_polyfill_is_compared():
    text = " ".join(call for calls in CALLS.values() for call in calls)
    assert [name for name in routing.NAMES if f".{name}(" not in text] == []


def test_the_mode_gives_eagers_result_for_tensor_scalars():
    make, s = OPERANDS["float64"], torch.tensor(0.3, dtype=torch.float64)
    calls = [call for calls in CALLS.values() for call in calls if eager_accepts(call, *make(), s)]
    with PolyfillMode(), torch.profiler.profile() as profile:
        actual = function_of(calls)(*make(), s)
    assert_matches(calls, actual, function_of(calls)(*make(), s), 0.3)
    assert "aten::_local_scalar_dense" not in {event.name for event in profile.events()}


@pytest.mark.parametrize("name", ["addcmul", "addcmul_", "addcdiv", "addcdiv_"])
def test_scalars_may_come_packed_in_a_tensor(name, graphs, installed):
    op = getattr(torch, f"_foreach_{name}")

    def run(x, y, z, scalars):
        return op([x, y], [z, z], [z + 1, z + 2], scalars)

    compiled, make = torch.compile(run, fullgraph=True, backend="aot_eager"), OPERANDS["float64"]
    for scalars in torch.randn(3, 2):
        torch.testing.assert_close(compiled(*make(), scalars), run(*make(), scalars))
    assert graphs() == 1


def test_the_deprecated_order_of_arguments(graphs, installed):
    def run(x, y, z, s):
        return x.add_(s, y).addcmul_(s, y, z).addcdiv(-s, y, z)

    compiled, make = torch.compile(run, fullgraph=True, backend="aot_eager"), OPERANDS["float64"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for value in VALUES:
            s = torch.tensor(value)
            torch.testing.assert_close(compiled(*make(), s), run(*make(), s))
    assert graphs() == 1


def test_lerp_is_exact_at_constant_ends(graphs, installed):
    calls = [
        f"torch._foreach_lerp{suffix}([x, w], [y, z], {weight})"
        for suffix in ("", "_")
        for weight in ("0.0", "1.0", "[1.0, 0.0]")
    ]
    calls += ["x.lerp_(y, 1.0)", "x.lerp(y, 0.0)"]
    run = function_of(calls)
    assert_matches(
        calls, torch.compile(run, fullgraph=True)(*special_values(), 1), run(*special_values(), 1), 1
    )
    assert graphs() == 1


@pytest.mark.parametrize(
    "call",
    [
        "x.int().add(y.int(), alpha=s)",
        "torch._foreach_mul_([x.int()], [s.item(), 1.0])",
        "torch._foreach_sub_([x.int()], s)",
        "torch._foreach_add_([x, w], [y], alpha=s)",
        "x.sub_(y, alpha=s.expand(3))",
        "x[0].sub_(y, alpha=s)",
    ],
)
def test_what_eager_refuses_is_still_refused(call, graphs, installed):
    args = (*OPERANDS["float64"](), torch.tensor(0.5))
    assert not eager_accepts(call, *args)
    with pytest.raises((RuntimeError, TypeError)):
        torch.compile(function_of([call]), backend="aot_eager")(*args)


def test_gradients_flow_through_the_polyfills(graphs, installed):
    def run(first, y, s):
        x, w = first * 1, first * 2
        torch._foreach_lerp_([x, w], [y, y], s)
        torch._foreach_addcmul_([x], [w], [y], s)
        return (x.pow_(s).clamp_(max=2 * s).sub_(w, alpha=s) + s**y).sum()

    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    inputs = [x.requires_grad_() for x in OPERANDS["float64"]()[:2]]
    for s in (0.3, 0.7, 0.5, 2.0):
        expected = torch.autograd.grad(run(*inputs, s), inputs)
        torch.testing.assert_close(torch.autograd.grad(compiled(*inputs, s), inputs), expected)
    assert graphs() == 2


EDGES = torch.tensor([-INF, -2.0, -1.25, -0.5, -0.0, 0.0, 0.3, 0.5, 1.0, 1.5, 2.0, INF, NAN])


def gradients_of(run, calls, dtype, scalar):
    """Each call has operands of its own, in which every two of the edge values meet."""
    x, y = torch.meshgrid(EDGES.to(dtype), EDGES.to(dtype), indexing="ij")
    leaves = [[t.clone().requires_grad_() for t in (x, x.flip(0), y, y.flip(1))] for _ in calls]
    outputs = run(leaves, scalar)
    weights = [torch.linspace(0.5, 2, t.numel(), dtype=t.dtype).view(t.shape) for t in outputs]
    inputs = tree_leaves(leaves) + [scalar] * getattr(scalar, "requires_grad", False)
    found = torch.autograd.grad(outputs, inputs, weights, allow_unused=True, materialize_grads=True)
    return [t.detach() for t in outputs], found


def differentiable_function_of(calls):
    lines = ["def run(leaves, s):", " out = []"]
    for number, call in enumerate(calls):
        lines += [f" x, w, y, z = [t.clone() for t in leaves[{number}]]", f" result = {call}"]
        lines += [" out += [result] if isinstance(result, torch.Tensor) else result"]
    namespace = {"torch": torch}
    exec("\n".join([*lines, " return out"]), namespace)
    return namespace["run"]


def eager_differentiates(call, scalar):
    try:
        gradients_of(differentiable_function_of([call]), [call], torch.float32, scalar)
    except (RuntimeError, TypeError):
        return False
    return True


def gradient_cases():
    bounds = ["x.clamp(-s, s)", "x.clamp_(s, 1.5)", "x.clamp_min(s)", "x.clamp_max_(s)", "x ** s", "s ** x"]
    bounds += [f"torch._foreach_{name}([x, w], s)" for name in ("maximum", "minimum", "clamp_min_", "pow")]
    yield pytest.param(bounds, torch.float32, "float", "aot_eager", id="bounds")
    yield pytest.param(bounds[:3], torch.bfloat16, "float", "aot_eager", id="bounds-bfloat16")
    yield pytest.param(bounds[:3], torch.bfloat16, "float", "inductor", id="half", marks=pytest.mark.slow)
    for backend in ("aot_eager", "inductor"):
        for scalar in (*SCALARS, "leaf"):
            for name, calls in CALLS.items():
                if scalar != "leaf" or name in ("_foreach_add", "_foreach_mul", "_foreach_div"):
                    label = f"{name}-{scalar}-{backend}"
                    yield pytest.param(
                        calls, torch.float32, scalar, backend, id=label, marks=pytest.mark.slow
                    )


@pytest.mark.parametrize(("calls", "dtype", "scalar", "backend"), list(gradient_cases()))
def test_gradients_at_ties_and_bounds_are_eagers(calls, dtype, scalar, backend, graphs, installed):
    wrap = SCALARS.get(scalar, lambda value: torch.tensor(value, requires_grad=True))
    calls = [call for call in calls if eager_differentiates(call, wrap(0.3))]
    assert calls
    run = differentiable_function_of(calls)
    compiled = torch.compile(run, fullgraph=True, backend=backend)
    # Dynamo's first graph takes a float for a constant, and so has none of the polyfills.
    if scalar == "float":
        gradients_of(torch.compile(run, fullgraph=True, backend="eager"), calls, dtype, 0.1)
    for value in (*VALUES, 1.5, -1.0, -2.0, 3.0):
        actual, expected = (gradients_of(f, calls, dtype, wrap(value)) for f in (compiled, run))
        torch.testing.assert_close(actual, expected, equal_nan=True, msg=lambda m, s=value: f"at s={s}: {m}")
    assert graphs() == 1 + (scalar == "float")


def test_forward_derivatives_at_a_tie(graphs, installed):
    def run(x, bound):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(forward_ad.make_dual(x, x + 1).clamp(min=bound)).tangent

    compiled, x = torch.compile(run, fullgraph=True, backend="aot_eager"), torch.tensor([0.5, 1.0, 2.0])
    for bound in x.tolist():
        torch.testing.assert_close(compiled(x, bound), run(x, bound))
    assert graphs() == 2


def counter_maths(beta, step):
    return (
        1 - beta**step,
        0.9**step,
        step**-0.5,
        math.pow(beta, step),
        math.pow(0.9, step),
        math.pow(step, -0.8),
        math.sqrt(1 - beta**step),
        math.sqrt(step),
        math.log(step),
        math.log(beta),
        math.log(step, 10),
        math.log10(step),
        math.exp(-beta * step),
        min(beta, 1 - 1 / step),
        min(1.0, step / 4),
        max(beta, 0.6),
        max(step, 3),
    )


@pytest.mark.parametrize(("backend", "context"), [("eager", scalar_maths), ("inductor", oc.install)])
def test_maths_on_a_counter_stays_symbolic(backend, context, graphs):
    def run(x, beta, step):
        values = counter_maths(beta, step)
        return [x * value for value in values] + [x.add(x, alpha=value) for value in values]

    compiled, x = torch.compile(run, fullgraph=True, backend=backend), torch.ones(2, dtype=torch.float64)
    with context():
        for step in range(1, 9):
            beta = 0.5 + step / 40
            torch.testing.assert_close(compiled(x, beta, step), run(x, beta, step), rtol=1e-14, atol=1e-14)
    assert graphs() == 2


@pytest.mark.parametrize(
    ("function", "arguments"),
    [(math.pow, [(2.0, 2), (3.0, 3), (-2.0, 3), (-3.0, 4)]), (math.log, [(2.0, 2), (3.0, 3), (-1.0, 2)])],
)
def test_maths_outside_the_usual_domain(function, arguments, graphs):
    def outcome(run, *args):
        try:
            return run(torch.ones(1), *args).item()
        except ValueError:
            return "refused"

    def run(x, a, b):
        return x * function(a, b)

    compiled = torch.compile(run, backend="eager")
    with scalar_maths():
        assert [outcome(compiled, *args) for args in arguments] == [outcome(run, *args) for args in arguments]
    assert graphs() >= 2
