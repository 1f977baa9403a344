"""The foreach ops that `install` gives Inductor, against eager on torch's own samples."""

import re

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import decomposition, lowering
from torch._inductor.utils import run_and_get_code
from torch.testing._internal import common_methods_invocations as opinfo
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import optim_compile as oc
from optim_compile.lowerings.foreach import table
from optim_compile.lowerings.foreach.pass_adapter import overload_name
from optim_compile.tools.stock_inductor_adapter import recorded_triton

aten = torch.ops.aten
ALREADY_LOWERED = ("mul.Tensor", "div.Tensor", "pow.List")
OPINFOS = {
    op.name.removeprefix("_foreach_"): op
    for name in dir(opinfo)
    if re.fullmatch("foreach_.*_db", name)
    for op in getattr(opinfo, name)
}


def functional_overloads():
    names = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::_foreach_")}
    parts = (name.removeprefix("aten::").partition(".") for name in names)
    ops = (getattr(getattr(aten, packet), overload or "default") for packet, _, overload in parts)
    return {overload_name(op): op for op in ops if not op._schema.is_mutable}


OVERLOADS = functional_overloads()
COMPARED = sorted({*table.FALLBACKS, *ALREADY_LOWERED})


@pytest.fixture(autouse=True)
def installed(graphs):
    with oc.install():
        yield


def test_no_overload_is_left_to_fall_back():
    decomposed = decomposition.select_decomp_table()
    stock = {name for name, op in OVERLOADS.items() if op in lowering.foreach_ops or op in decomposed}
    ours = {*table.FALLBACKS, *table.LIBRARY_CALLS}
    assert sorted(OVERLOADS.keys() - stock - ours) == []
    assert table.FALLBACKS.keys() <= OVERLOADS.keys()


class Calls(TorchDispatchMode):
    """Records the overload and the arguments that a call of `torch._foreach_*` comes down to."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.seen.append((overload_name(func), args, kwargs or {}))
        return result


def samples(name, dtype):
    """Arguments that eager accepts for one overload."""
    op = name.partition(".")[0]
    # Torch has no samples of its own for `powsum`, and none of `zero` out of place.
    info = OPINFOS[{"powsum": "norm"}.get(op, op)]
    function = OVERLOADS[name] if op == "zero" else getattr(torch, f"_foreach_{op}")
    for sample in info.sample_inputs("cpu", dtype, num_input_tensors=[3], allow_higher_dtype_scalars=True):
        kwargs = {key: value for key, value in sample.kwargs.items() if key != "disable_fastpath"}
        if isinstance(kwargs.get("value"), list):  # newer samples use the keyword of another front end
            kwargs["scalars"] = kwargs.pop("value")
        if name.endswith(".Tensor") and "scalars" in kwargs:
            kwargs["scalars"] = torch.as_tensor(kwargs["scalars"])
        try:
            with Calls() as calls:
                function(sample.input, *sample.args, **kwargs)
        except (RuntimeError, TypeError):
            continue
        yield from ((args, kwargs) for seen, args, kwargs in calls.seen if seen == name)


def compare(calls, expect_fallback=False):
    """Compiles all the calls as one graph."""
    inputs = [(args, kwargs) for _, args, kwargs in calls]
    ops = [OVERLOADS[name] for name, _, _ in calls]

    def run(inputs):
        return [op(*args, **kwargs) for op, (args, kwargs) in zip(ops, inputs)]

    actual, (code,) = run_and_get_code(torch.compile(run, fullgraph=True, dynamic=False), inputs)
    storages = {x.data_ptr() for x in tree_leaves(inputs) if torch.is_tensor(x) and x.numel()}
    for (name, _, kwargs), got, want in zip(calls, actual, run(inputs), strict=True):
        tolerance = {"rtol": 2e-2, "atol": 2e-2} if want[0].element_size() == 2 else {}
        label = f"{name} {kwargs}"
        torch.testing.assert_close(
            got, want, equal_nan=True, msg=lambda m, at=label: f"{at}: {m}", **tolerance
        )
        assert not any(x.data_ptr() in storages for x in got), label
    assert bool(re.search(r"= torch\.ops\.aten\._foreach_", code)) == expect_fallback


def is_real(args):
    return not any(
        isinstance(x, complex) or (torch.is_tensor(x) and x.is_complex()) for x in tree_leaves(args)
    )


def real_calls(name, dtype):
    return [(name, args, kwargs) for args, kwargs in samples(name, dtype) if is_real(args)]


def test_each_overload_matches_eager_on_a_sample():
    def size(call):
        return all(x.numel() for x in tree_leaves(call[1]) if torch.is_tensor(x))

    compare([max(real_calls(name, torch.float32), key=size) for name in COMPARED])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int64], ids=str)
@pytest.mark.parametrize("part", range(4))
def test_each_overload_matches_eager_on_every_sample(part, dtype):
    compare([call for name in COMPARED[part::4] for call in real_calls(name, dtype)])


def test_complex_tensors_stay_with_aten():
    names = ("exp.default", "mul.ScalarList", "norm.Scalar")
    compare([(name, *next(samples(name, torch.complex64))) for name in names], expect_fallback=True)


def test_in_place_forms_with_dynamic_sizes_and_other_layouts(graphs):
    def run(xs, ys):
        torch._foreach_sigmoid_(xs)
        torch._foreach_mul_(xs, [2.0, 3.0])
        torch._foreach_lerp_(xs, ys, torch._foreach_frac(ys))
        torch._foreach_zero_(ys)
        return torch._foreach_norm(xs, 3), torch._foreach_max(xs)

    compiled = torch.compile(run, fullgraph=True, dynamic=True)
    for size in (5, 9):
        want = [[torch.randn(size, 3).t(), torch.randn(size + 2)] for _ in range(2)]
        got = tree_map_only(torch.Tensor, torch.clone, want)
        torch.testing.assert_close((compiled(*got), got), (run(*want), want))
    assert graphs() == 1
    assert counters["optim_compile"]["lowered _foreach_sigmoid.default"] == 1


def test_gradients_through_a_lowered_op():
    def run(xs):
        return sum(x.sum() for x in torch._foreach_mul(torch._foreach_tanh(xs), [2.0, 3.0]))

    xs = [torch.randn(4, requires_grad=True), torch.randn(2, 3, requires_grad=True)]
    actual = torch.autograd.grad(torch.compile(run, fullgraph=True)(xs), xs)
    torch.testing.assert_close(actual, torch.autograd.grad(run(xs), xs))
    assert counters["optim_compile"]["lowered _foreach_tanh.default"] == 1


@pytest.mark.slow
def test_gradients_of_lowered_ops_at_ties_and_bounds():
    bounded = ("maximum", "minimum", "clamp_min", "clamp_max", "pow")
    scalars = ([0.0, 1.0], [0.5, 2.0])
    ops = [
        *(lambda xs, ys, n=n, s=s: getattr(torch, f"_foreach_{n}")(xs, s) for n in bounded for s in scalars),
        *(lambda xs, ys, order=order: torch._foreach_norm(xs, order) for order in (1, 2, 3, torch.inf)),
        *(lambda xs, ys, n=n: getattr(torch, f"_foreach_{n}")(xs) for n in ("asin", "log", "frac", "floor")),
        lambda xs, ys: torch._foreach_max(xs),
        lambda xs, ys: torch._foreach_lerp(xs, ys, ys),
        lambda xs, ys: torch._foreach_addcdiv(xs, ys, xs, [0.0, 2.0]),
    ]

    def run(leaves):
        return [result for op, pair in zip(ops, leaves) for result in op(*pair)]

    def gradients(function):
        columns = [[-2.0, 0.0, 0.5, 1.0, 2.0, 2.0], [0.0] * 3], [[0.0, 0.5, 1.0, 1.0, 0.0, 2.0], [1.0] * 3]
        leaves = [[[torch.tensor(x, requires_grad=True) for x in xs] for xs in columns] for _ in ops]
        total = sum(result.sum() for result in function(leaves))
        return torch.autograd.grad(total, tree_leaves(leaves), allow_unused=True, materialize_grads=True)

    torch.testing.assert_close(gradients(torch.compile(run, fullgraph=True)), gradients(run), equal_nan=True)
    assert counters["optim_compile"]["lowered _foreach_maximum.ScalarList"] == len(scalars)


def test_a_list_stays_one_triton_launch():
    def run(xs, ys, s):
        torch._foreach_exp_(xs)
        torch._foreach_mul_(xs, [float(i) for i in range(len(xs))])
        torch._foreach_sub_(xs, ys, alpha=s)

    xs, ys = ([torch.ones(size) for size in range(3, 11)] for _ in range(2))
    with recorded_triton():
        _, (code,) = run_and_get_code(torch.compile(run, fullgraph=True), xs, ys, torch.tensor(0.5))
    assert len(re.findall(r"triton_\w+\.run\(", code)) == 1
    assert "= torch.ops.aten._foreach_" not in code
