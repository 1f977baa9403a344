"""Muon gives what torch.optim.Muon gives, with its products batched."""

import pytest
import torch
from procedure_support import (
    assert_takes_torchs_arguments,
    both_paths,
    build,
    copies_of,
    every_path,
    step_checked,
    through_a_file,
)
from support import assert_same, changes_nothing, device_of, make_params, params_of, set_grads, snapshot
from torch.nn import Parameter
from torch.testing._internal.two_tensor import TwoTensor

import optim_compile as oc
from optim_compile.step.procedures import newton_schulz
from optim_compile.testing import count_launches

SHAPES = [(12, 20), (20, 12), (16, 16), (12, 20), (16, 16), (5, 3), (1, 7)]


def muon(path, params=None, **options):
    params = make_params(SHAPES, device=device_of(path)) if params is None else params
    return build("Muon", path, params, **{"lr": 0.05} | options)


def train(optimizer, path, steps=3, first_seed=0):
    for seed in range(first_seed, first_seed + steps):
        set_grads(params_of(optimizer), seed)
        step_checked(optimizer, path)
    return optimizer


def assert_follows_torch(ours, stock, path, edit=lambda params: None, steps=3):
    """Each step starts from equal parameters. The iteration amplifies a bfloat16 rounding that falls the
    other way to a few percent of a step, so the typical matrix is held to much less than the worst."""
    errors = []
    for seed in range(steps):
        starts = [param.detach().cpu().clone() for param in params_of(ours)]
        for param, start in zip(params_of(stock), starts):
            param.data.copy_(start)
        for optimizer in (ours, stock):
            set_grads(params_of(optimizer), seed)
            edit(params_of(optimizer))
        step_checked(ours, path)
        stock.step()
        for actual, expected, start in zip(snapshot(ours), snapshot(stock), starts):
            got, want = actual.pop("param"), expected.pop("param")
            torch.testing.assert_close(actual, expected)
            errors.append((got - want).norm() / (want - start).norm().clamp_min(1e-30))
    assert max(errors) < 0.08 and (path == "gpu" or torch.stack(errors).median() < 1e-4), errors


def test_signature_and_defaults_are_torchs():
    assert_takes_torchs_arguments("Muon", make_params(SHAPES))


@every_path
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "weight_decay": 0, "ns_steps": 4},
        {"momentum": 0.5, "ns_coefficients": (3.0, -3.2, 1.2), "adjust_lr_fn": "match_rms_adamw"},
        {"lr": torch.tensor([0.02]), "eps": 100.0, "ns_steps": 0},
    ],
    ids=lambda options: "-".join(options) or "defaults",
)
def test_matches_torch(options, path):
    assert_follows_torch(muon(path, **options), muon("stock", **options), path)


def test_the_unclamped_rate_is_smaller_for_a_wide_matrix():
    moves = []
    for name in ("original", "spectral_unclamped"):
        params = [Parameter(torch.zeros(4, 16))]
        train(muon("eager", params, adjust_lr_fn=name), "eager", 1)
        moves.append(params[0].detach())
    torch.testing.assert_close(moves[0] / 2, moves[1])


@both_paths
def test_groups_and_missing_gradients(path):
    def make(side):
        params = make_params([*SHAPES, (4, 0)])
        return muon(side, [{"params": params[:3], "lr": 0.2, "nesterov": False}, {"params": params[3:]}])

    def drop(params):
        params[1].grad = params[4].grad = None

    ours, stock = make(path), make("stock")
    stock.param_groups[1]["params"].pop()  # torch divides by an empty matrix's width
    assert_follows_torch(ours, stock, path, drop)
    assert params_of(ours)[1] not in ours.state
    ours.zero_grad()
    with changes_nothing(ours):
        assert ours.step(lambda: 3.0) == 3.0


@both_paths
def test_column_major_matrices_need_no_fallback(path):
    def make():
        params = make_params(SHAPES)
        return params + [Parameter(param.detach().mT.contiguous().mT.clone()) for param in params]

    assert_follows_torch(muon(path, make()), muon("stock", make()), path)


def test_a_matrix_with_gaps_runs_eagerly_and_strict_refuses_it():
    def make():
        return [*make_params(SHAPES), Parameter(make_params([(6, 10)])[0].data[:, ::2])]

    with pytest.warns(oc.FallbackWarning, match="layout"):
        assert_follows_torch(muon("fused", make()), muon("stock", make()), "fused")
    strict = oc.compile(muon("stock", make()), strict=True)
    set_grads(params_of(strict), 0)
    with changes_nothing(strict), pytest.raises(oc.FallbackError, match="layout"):
        strict.step()


def test_a_tensor_subclass_keeps_its_own_ops():
    plain = make_params([(6, 4), (4, 6)])
    wrapped = [TwoTensor(param.detach().clone(), param.detach().clone()) for param in plain]
    set_grads(plain, 0)
    for two, param in zip(wrapped, plain):
        two.grad = TwoTensor(param.grad.clone(), param.grad.clone())
    muon("stock", plain).step()
    muon("eager", wrapped).step()
    torch.testing.assert_close([two.b for two in wrapped], plain)


@both_paths
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_other_dtypes_follow_float32(dtype, path):
    ours, wide = (muon(side, make_params(SHAPES, dtype), lr=1.0) for side in (path, "stock"))
    for param in params_of(wide):
        param.data = param.data.float()
    starts = [param.detach().clone() for param in params_of(wide)]
    train(ours, path, 2), train(wide, "stock", 2)
    for got, want, start in zip(params_of(ours), params_of(wide), starts):
        assert got.dtype == ours.state[got]["momentum_buffer"].dtype == dtype
        assert (got - want).norm() < 0.08 * (want - start).norm()


@both_paths
def test_a_bfloat16_average_is_not_normalized_in_place(path):
    """Torch before 2.16 does that without Nesterov momentum."""
    params = make_params([(6, 4)], torch.bfloat16)
    optimizer = train(muon(path, params, nesterov=False, momentum=0.5), path, 1)
    assert optimizer.state[params[0]]["momentum_buffer"].equal(params[0].grad / 2)


def test_a_matrix_and_its_transpose_share_their_products():
    optimizer = train(muon("fused", make_params([(12, 20), (20, 12)] * 9)), "fused", 1)
    with count_launches() as launches:
        optimizer.step()
    assert (launches.aten.count("aten::bmm"), launches.aten.count("aten::baddbmm")) == (5, 10)
    assert launches.kernels == 3


def test_scratch_is_bounded_and_kept(monkeypatch):
    monkeypatch.setattr(newton_schulz, "_CPU_BATCH_ELEMENTS", 1000)
    ours, stock = (muon(side, make_params([(12, 20), (20, 12)] * 7)) for side in ("eager", "stock"))
    assert_follows_torch(ours, stock, "eager", steps=1)
    kept = ours._stepper.procedure._scratch._kept
    with count_launches() as launches:
        ours.step()
    assert launches.kernels == 0 and launches.aten.count("aten::bmm") == 4 * 5
    assert ours._stepper.procedure._scratch._kept is kept and kept.numel() <= 4 * 1000


@both_paths
def test_a_bad_gradient_stays_in_its_own_matrix(path):
    optimizer = muon(path, params := make_params([(4, 6)] * 3))
    set_grads(params, 0)
    params[0].grad[0, 0] = float("nan")
    params[1].grad.zero_()
    step_checked(optimizer, path)
    assert [param.isfinite().all().item() for param in params] == [False, True, True]


@pytest.mark.parametrize("path", ["eager", "fused", "compiled"])
def test_checkpoints_load_both_ways(path):
    ours, stock = muon(path), train(muon("stock"), "stock")
    ours.load_state_dict(through_a_file(stock.state_dict()))
    assert_follows_torch(ours, stock, path)
    back = muon("stock")
    back.load_state_dict(through_a_file(ours.state_dict()))
    assert_follows_torch(ours, back, path)


@pytest.mark.parametrize("path", ["eager", "fused", "compiled"])
def test_copies_train_on_alike(path):
    optimizer = train(muon(path), path)
    copies = copies_of(optimizer)
    train(optimizer, path)
    for duplicate in copies:
        assert type(duplicate) is type(optimizer)
        assert_same(train(duplicate, path), optimizer, rtol=0, atol=0)


@pytest.mark.parametrize("path", ["eager", "compiled"])
def test_torch_compile_takes_one_graph_under_a_scheduler(path, graphs):
    traced, plain = muon(path), muon("fused")
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 9) for optimizer in (traced, plain)]
    step = torch.compile(traced.step, fullgraph=True)
    for seed in range(4):
        set_grads(params_of(traced), seed)
        step()
        train(plain, "fused", 1, seed)
        for scheduler in schedulers:
            scheduler.step()
    assert_same(traced, plain, rtol=0, atol=0)
    assert graphs() == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr": -1.0}, "Learning rate should be >= 0 but is: -1.0"),
        ({"lr": torch.ones(2)}, "Tensor lr must be 1-element"),
        ({"momentum": -1.0}, "momentum should be >= 0"),
        ({"weight_decay": -1.0}, "weight decay should be >= 0"),
        ({"adjust_lr_fn": "other"}, "function other is not supported"),
        ({"params": make_params([(3,)])}, "only supports 2D parameters"),
    ],
)
def test_the_constructor_refuses_what_torch_refuses(options, message):
    for path in ("eager", "stock"):
        with pytest.raises(ValueError, match=message):
            muon(path, **options)


def add_group(*params, **options):
    def edit(optimizer):
        optimizer.add_param_group({"params": list(params) or make_params([(2, 2)])} | options)
        set_grads(optimizer.param_groups[-1]["params"], 0)

    return edit


def make_sparse(optimizer):
    params_of(optimizer)[-1].grad = params_of(optimizer)[-1].grad.to_sparse()


def set_average(value):
    return lambda optimizer: optimizer.state[params_of(optimizer)[-1]].update(momentum_buffer=value)


@both_paths
@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (make_sparse, RuntimeError, "does not support sparse gradients"),
        (add_group(*make_params([(2, 2)], torch.complex64)), RuntimeError, "does not support complex"),
        (add_group(*make_params([(2, 2, 2, 2)])), ValueError, "only supports 2D parameters"),
        (add_group(ns_steps=100), ValueError, "less than 100"),
        (add_group(ns_coefficients=(1.0, 2.0)), ValueError, "exactly 3 values"),
        (add_group(adjust_lr_fn="other"), ValueError, "function other is not supported"),
        (set_average(torch.zeros(7)), RuntimeError, r"shape, \(1, 7\)"),
        (set_average(torch.zeros(1, 7).double()), RuntimeError, "torch.float64"),
    ],
)
def test_a_refused_step_changes_nothing(edit, error, message, path):
    optimizer = train(muon(path), path, 1)
    edit(optimizer)
    with changes_nothing(optimizer), pytest.raises(error, match=message):
        optimizer.step()


def test_options_are_passed_on():
    optimizer = muon("eager", skip_nonfinite=True)
    set_grads(params_of(optimizer), 0)
    params_of(optimizer)[0].grad[0, 0] = float("inf")
    with changes_nothing(optimizer):
        optimizer.step()
    assert optimizer.skipped_steps == 1


def test_a_closure_that_raises_changes_nothing():
    optimizer = train(muon("fused"), "fused", 1)
    with changes_nothing(optimizer), pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
