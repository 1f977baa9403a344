"""Adafactor beside torch's, and Lamb beside timm's."""

import copy

import pytest
import torch
from support import (
    CONFIGS,
    Pair,
    assert_same,
    changes_nothing,
    device_of,
    every_backend,
    every_path,
    make_params,
    params_of,
    set_grads,
    step_checked,
    widen_state,
    with_options,
)
from torch.nn import Parameter

import optim_compile as oc

SHAPES = [(), (7,), (5, 3), (6, 4, 3, 3), (9, 8, 1, 1), (70, 300), (2, 3, 7, 7)]


def configs_of(cls):
    return pytest.mark.parametrize(
        "config",
        [c for c in CONFIGS if c.cls is cls and "state_dtype" not in c.options],
        ids=lambda config: config.name,
    )


@pytest.mark.one_in(5, "triton")
@every_path
@configs_of(oc.Adafactor)
def test_adafactor_matches_torch(config, path):
    def some_are_zero_or_missing(optimizer, params):
        params[2].grad[1], params[2].grad[:, 0], params[3].grad = 0, 0, None
        params[4].grad.zero_()

    pair = Pair("Adafactor", path, lambda device: make_params(SHAPES, device=device), **config.arguments())
    pair.step(some_are_zero_or_missing)
    pair.step(times=2)
    pair.step(some_are_zero_or_missing)


@pytest.mark.one_in(3, "fused", "compiled", "triton")
@every_path
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_adafactor_in_other_dtypes(dtype, path):
    pair = Pair("Adafactor", path, lambda device: make_params(SHAPES, dtype, device))
    widen_state(pair.stock)
    pair.stock.param_groups[0]["eps"] = (torch.finfo(dtype).eps, 1e-3)
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-12)
    pair.step(times=3, rtol=tolerance, atol=tolerance)


@pytest.mark.one_in(2)
@every_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_adafactor_gives_the_same_bits_in_channels_last(dtype, path):
    shapes, outcomes = [(60, 11, 3, 3), (9, 8, 1, 1), (2, 3, 7, 1), (2, 2, 70, 5), (1, 2, 2, 300)], []
    for layout in (torch.contiguous_format, torch.channels_last):
        params = [Parameter(p.to(memory_format=layout)) for p in make_params(shapes, dtype, device_of(path))]
        outcomes.append(with_options("Adafactor", path, params, {"lr": 0.1}, ema_decay=0.5))
        for seed in range(2):
            set_grads(params, seed)
            step_checked(outcomes[-1], path)
    assert not params[0].is_contiguous()
    assert_same(*outcomes, rtol=0, atol=0)


def test_adafactor_runs_a_transposed_matrix_eagerly():
    with pytest.warns(oc.FallbackWarning, match="contiguous matrices"):
        Pair("Adafactor", "compiled", lambda _: [Parameter(torch.ones(3, 5).mT), *make_params()]).step(
            times=2
        )


@every_path
def test_adafactor_refuses_state_of_another_shape_and_complex_parameters(path):
    pair = Pair("Adafactor", path)
    pair.step(times=3)
    state = pair.ours.state[params_of(pair.ours)[2]]
    state["row_var"], state["col_var"] = state["col_var"], state["row_var"]
    with (
        changes_nothing(pair.ours),
        pytest.raises(RuntimeError, match=r"must be a tensor of shape \(2, 3, 1\)"),
    ):
        pair.ours.step()
    with pytest.raises(RuntimeError, match="does not support complex"):
        Pair("Adafactor", path, lambda device: make_params(dtype=torch.complex64, device=device)).step()


@every_backend
@pytest.mark.parametrize("name", ["Adafactor", "Lamb"])
def test_launches_do_not_grow_with_the_tensors(name, path):
    counts = []
    for repeats in (1, 8):
        optimizer = with_options(name, path, make_params(SHAPES[:4] * repeats, device=device_of(path)), {})
        for seed in range(2):
            set_grads(params_of(optimizer), seed)
            launches = step_checked(optimizer, path)
        counts.append(launches.total)
    assert counts[0] == counts[1]


def lamb_pair(path, dtype=torch.float32, **arguments):
    timm = pytest.importorskip("timm.optim")

    def groups():
        params = make_params(SHAPES, dtype, device_of(path))
        params[1].data.zero_()
        return [{"params": params[:5]}, {"params": params[5:], "weight_decay": 0}]

    return with_options("Lamb", path, groups(), arguments), timm.Lamb(groups(), **arguments)


def step_both(ours, theirs, path, seeds, step=None, **tolerances):
    for seed in seeds:
        for side in (ours, theirs):
            set_grads(params_of(side), seed)
            params_of(side)[2].grad = None if seed == 1 else params_of(side)[2].grad
            side.param_groups[0]["lr"] = 0.05 / (1 + seed)
        step_checked(ours, path, step)
        theirs.step()
        assert_same(ours, theirs, **tolerances)


@pytest.mark.one_in(3, "fused", "compiled", "triton")
@every_path
@configs_of(oc.Lamb)
def test_lamb_matches_timm(config, path):
    arguments = config.arguments()
    if arguments.pop("maximize", False):
        ours, theirs = lamb_pair(path, **arguments)
        for group in ours.param_groups:
            group["maximize"] = True
        theirs.register_step_pre_hook(
            lambda *_: torch._foreach_neg_([p.grad for p in params_of(theirs) if p.grad is not None]) and None
        )
    else:
        ours, theirs = lamb_pair(path, **arguments | {"lr": float(arguments.get("lr", 0.1))})
    step_both(ours, theirs, path, range(4))


@every_path
def test_lamb_matches_timm_in_float64(path):
    step_both(*lamb_pair(path, torch.float64), path, range(4), rtol=1e-12, atol=1e-13)


@every_path
def test_lamb_swaps_checkpoints_with_timm(path):
    ours, theirs = lamb_pair(path)
    step_both(ours, theirs, path, range(2))
    from_ours, from_theirs = copy.deepcopy((ours.state_dict(), theirs.state_dict()))
    ours.load_state_dict(from_theirs)
    theirs.load_state_dict(from_ours)
    step_both(ours, theirs, path, range(2, 4))


@pytest.mark.parametrize("name", ["Adafactor", "Lamb"])
def test_inside_a_larger_compiled_function(name, graphs):
    ours, eager = (with_options(name, path, make_params(SHAPES), {}) for path in ("compiled", "for-loop"))

    def step(optimizer):
        optimizer.param_groups[0]["weight_decay"] = 0.3
        optimizer.step()
        state = optimizer.state[params_of(optimizer)[2]]
        return [value + 1 for value in (*state.values(), optimizer.param_groups[0].get("step", 0))]

    compiled = torch.compile(step, fullgraph=True)
    for seed in range(4):
        for side in (ours, eager):
            set_grads(params_of(side), seed)
        seen = []
        step_checked(ours, "compiled", lambda seen=seen: seen.append(compiled(ours)))
        torch.testing.assert_close(seen[0], step(eager))
        assert_same(ours, eager)
    assert graphs() <= 3
