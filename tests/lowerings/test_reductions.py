"""Reductions in a rule: each kind, on shapes that reach every way of cutting a tensor."""

import math

import pytest
import torch
from support import (
    GPU,
    assert_same,
    device_of,
    every_backend,
    make_params,
    params_of,
    set_grads,
    step_checked,
)

import optim_compile as oc
from optim_compile.runtime.fallbacks import Fallbacks
from optim_compile.runtime.lists import EagerLists, KernelLists

# Whole matrices in a tile, whole rows in a tile, rows longer than a tile; one band and several.
MATRICES = [
    (1, 1),
    (5, 3),
    (70, 9, 1, 1),
    (50, 4, 3, 3),
    (3, 7, 7),
    (2, 1, 9),
    (2, 9, 1),
    (16, 16),
    (2, 17, 16),
]
MATRICES += [(2, 90, 5), (3, 300), (1, 257), (300, 1), (2, 70, 260)]
LARGE = [(9000, 8), (8, 9000), (3, 200, 700), (300, 40, 3, 3), (400, 200, 1, 1), (600, 700)]


def optimizer_with(update, path, shapes, dtype=torch.float32, **declaration):
    class Custom(oc.RuleOptimizer):
        rule = oc.Rule(
            update, scalars=("lr",), **{"state": (oc.Counter("step"), oc.Buffer("out"))} | declaration
        )

    params = make_params(shapes, device=device_of(path))
    optimizer = Custom(
        [torch.nn.Parameter(p.to(dtype)) for p in params], {"lr": 0.1, "foreach": path == "foreach"}
    )
    if path in ("for-loop", "foreach"):
        return optimizer
    return oc.compile(optimizer, backend="triton" if path == "triton" else None)


def train(optimizer, path, steps=2):
    for seed in range(steps):
        set_grads(params_of(optimizer), seed)
        launches = step_checked(optimizer, path)
    optimizer.launches = launches
    return optimizer


def agrees_with_float64(update, path, shapes, **declaration):
    expected = train(optimizer_with(update, "for-loop", shapes, torch.float64, **declaration), "for-loop")
    ours = train(optimizer_with(update, path, shapes, **declaration), path)
    assert_same(ours, expected, rtol=1e-4, atol=1e-4, check_dtype=False)
    return ours


WHOLE = {
    "sums": lambda x, y: (
        x.sum() / 100
        + torch.mean(y)
        + 2 ** -oc.mean_square(x) * y
        + oc.squared_norm(y) / 1e5
        + (x > 0).sum() / 1000
    ),
    "norms": lambda x, y: (
        (x.norm() + torch.norm(y, 1) + torch.linalg.vector_norm(x, 3)) / 100 + y.norm(math.inf)
    ),
    "extremes": lambda x, y: x.max() + 2 * y.min() + x.abs().amax() + torch.amin(y) + torch.max(x, y),
    "nested": lambda x, y: (x - (y * (x - x.mean()).abs().max()).mean()).std() + x.var(correction=0),
}
ALONG = {
    "rows": lambda x, y: x.mean(-1, keepdim=True) + y.amax(dim=-1, keepdim=True),
    "columns": lambda x, y: oc.mean_square(x, -2) + y.amin(-2, True) + x.norm(dim=-2, keepdim=True) / 10,
    "matrices": lambda x, y: x.mean((-2, -1), keepdim=True) * y + y.amax((-1, -2), keepdim=True),
    "nested": lambda x, y: (
        (x * y.mean(-1, keepdim=True)).mean(-2, keepdim=True).amax(-1, keepdim=True)
        + x.mean(-1, keepdim=True).mean()
        + (y.amax(-2, keepdim=True) > 1).float().sum(-2, keepdim=True) / 100
    ),
}


def rule_around(expression):
    def update(param, grad, state, h):
        state.step += 1
        state.out.mul_(0.5).add_(expression(grad, param))
        param.sub_(state.out / state.step, alpha=h.lr)

    return update


every_list_path = pytest.mark.parametrize("path", ["foreach", "compiled", "triton", GPU])


@pytest.mark.one_in(2, "triton")
@every_list_path
@pytest.mark.parametrize("name", WHOLE)
def test_over_a_tensor(name, path):
    ours = agrees_with_float64(rule_around(WHOLE[name]), path, [(2,), (40000,), (3, 5, 7), (2049,)])
    assert path != "compiled" or ours.launches.total == 1


@pytest.mark.one_in(2, "triton")
@every_list_path
@pytest.mark.parametrize("name", ALONG)
def test_along_rows_and_columns(name, path):
    agrees_with_float64(rule_around(ALONG[name]), path, MATRICES + LARGE * (path != "triton"))


@every_list_path
def test_totals_span_dtypes_and_groups_and_see_each_other(path):
    totals = {
        "grad_sum": lambda param, grad, state, h: grad.sum(),
        "spread": lambda param, grad, state, h: (grad * h.lr - h.grad_sum / 1000).abs().sum(),
    }

    def update(param, grad, state, h):
        param.sub_(grad * (h.grad_sum / h.spread))

    optimizer = optimizer_with(update, path, [(3000,), (4, 4), (5,)], totals=totals)
    optimizer.add_param_group({"params": make_params([(9,)], torch.float64, device_of(path)), "lr": 0.7})
    params = params_of(optimizer)
    for without in (None, 1):
        set_grads(params, 0)
        if without:
            params[without].grad = None
        active = [
            (p, group["lr"])
            for group in optimizer.param_groups
            for p in group["params"]
            if p.grad is not None
        ]
        grad_sum = sum(p.grad.double().sum() for p, _ in active)
        spread = sum((p.grad.double() * lr - grad_sum / 1000).abs().sum() for p, lr in active)
        expected = [p.detach() - p.grad * (grad_sum / spread) for p, _ in active]
        step_checked(optimizer, path)
        torch.testing.assert_close([p for p, _ in active], expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["rows", "columns", "nested"])
def test_the_same_bits_on_any_number_of_threads(name):
    update, before, outcomes = rule_around(ALONG[name]), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            outcomes.append(train(optimizer_with(update, "compiled", LARGE), "compiled"))
    finally:
        torch.set_num_threads(before)
    for other in outcomes[1:]:
        assert_same(other, outcomes[0], rtol=0, atol=0)


def lists_for(path):
    return KernelLists("test", "triton" if path == "triton" else None, Fallbacks(strict=True))


def sum_and_largest(x):
    return x.sum(), x.max()


@every_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_error_of_a_sum_does_not_grow(dtype, path):
    """A tenth is the worst case: every addition rounds the same way."""
    sizes = [1000, 200_000] if path == "triton" else [1000, 20_000_000]
    tensors = [torch.full((size,), 0.1, dtype=dtype, device=device_of(path)) for size in sizes]
    sums = lists_for(path).apply(sum_and_largest, [tensors])[0].tolist()
    allowed = 1e-7 if dtype == torch.float32 else 2e-14
    assert sums == pytest.approx([size * tensors[0][0].item() for size in sizes], rel=allowed)


@every_backend
@pytest.mark.parametrize("dim", [-1, -2])
def test_the_error_along_an_axis_does_not_grow(dim, path):
    length = 5000 if path == "triton" else 4_000_000

    def update(param, grad, state, h):
        state.out = state.out * 0 + grad.mean(dim, keepdim=True)

    optimizer = optimizer_with(update, path, [(2, length) if dim == -1 else (length, 2)])
    (param,) = params_of(optimizer)
    param.grad = torch.full_like(param, 0.1)
    step_checked(optimizer, path)
    torch.testing.assert_close(optimizer.state[param]["out"], param.grad, rtol=5e-7, atol=0)


@every_backend
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_a_reduction_loses_no_nan_or_infinity(bad, path):
    tensors = [-torch.rand(size, device=device_of(path)) - 1 for size in (1, 70, 40000)]
    for tensor in tensors:
        tensor[len(tensor) // 2] = bad
    actual, expected = (lists.apply(sum_and_largest, [tensors]) for lists in (lists_for(path), EagerLists()))
    torch.testing.assert_close(actual, expected, equal_nan=True)


def scale_and_measure(target, source, factor, shift):
    target.copy_(source * factor + shift)
    return (source.abs().sum(),)


@every_backend
def test_lists_mix_dtypes_scalars_and_eager_rows(path):
    def operands():
        sources = [p.detach() for p in make_params([(5, 3), (70,), (4, 6), ()], device=device_of(path))]
        targets = [torch.zeros_like(source, dtype=torch.float16) for source in sources]
        targets[1], targets[2] = targets[1].double(), targets[2].T.contiguous().T
        return [targets, sources], [[1.0, 2.0, 3.0, 4.0], torch.tensor(0.5, device=device_of(path))]

    ours, expected = operands(), operands()
    lists = KernelLists("test", "triton" if path == "triton" else None, Fallbacks(strict=False))
    with pytest.warns(oc.FallbackWarning, match="layout"):
        results = lists.apply(scale_and_measure, *ours)
    torch.testing.assert_close(results, EagerLists().apply(scale_and_measure, *expected), rtol=1e-6, atol=0)
    torch.testing.assert_close(ours[0], expected[0], rtol=1e-3, atol=1e-3)
    assert all(target._version for target in ours[0][0])


def test_lists_refuse_tensors_that_overlap():
    flat = torch.arange(10.0)
    with pytest.raises(oc.FallbackError, match="shares memory"):
        lists_for("compiled").apply(scale_and_measure, [[flat[1:]], [flat[:-1]]], [1.0, 0.0])
    assert flat.equal(torch.arange(10.0))


@pytest.mark.parametrize(
    ("expression", "shape", "cause"),
    [
        (lambda x, y: x.sum(0, keepdim=True), (3, 3), "whole tensor, or dim -1 or -2"),
        (lambda x, y: x.sum(-1), (3, 3), "keepdim"),
        (lambda x, y: x.max(-1, keepdim=True)[0], (3, 3), "indices"),
        (lambda x, y: x.prod(), (3, 3), "not an elementwise op"),
        (lambda x, y: x.sum(-1, keepdim=True), (3,), "contiguous matrices"),
        (lambda x, y: x.sum(-1, keepdim=True), (0, 3), "not empty"),
    ],
)
def test_other_reductions_run_eagerly(expression, shape, cause):
    expected = train(optimizer_with(rule_around(expression), "for-loop", [shape]), "for-loop")
    with pytest.warns(oc.FallbackWarning, match=cause):
        assert_same(train(optimizer_with(rule_around(expression), "compiled", [shape]), "for-loop"), expected)
