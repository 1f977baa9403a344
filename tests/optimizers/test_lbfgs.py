"""LBFGS takes the steps that torch.optim.LBFGS takes."""

import copy
import inspect
import math
import pickle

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
from support import changes_nothing, device_of, make_params, params_of, snapshot
from torch.nn import Parameter

import optim_compile as oc
from optim_compile.step.procedures import flat_vectors, vector_queue
from optim_compile.step.procedures.line_search import Point, StrongWolfe
from optim_compile.tools.harness.launches import count_launches

SHAPES = [(5, 3), (7,), (), (2, 3, 4)]
WOLFE = {"line_search_fn": "strong_wolfe"}
with_and_without_search = pytest.mark.parametrize("search", [{"lr": 0.5}, WOLFE], ids=["fixed", "wolfe"])


@pytest.fixture(params=["short", "long"])
def both_queues(request, monkeypatch):
    """Sends small problems down the path of large ones too."""
    if request.param == "long":
        monkeypatch.setattr(vector_queue, "_SHORT", 0)
        monkeypatch.setattr(flat_vectors, "_CHUNK", 200)


def valley(x):
    """Convex, but neither quadratic nor separable."""
    weights = torch.linspace(0.1, 3, len(x), dtype=x.dtype, device=x.device)
    return (weights * (x - 1).square()).sum() + x.diff().square().add(1).sqrt().sum()


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1].square()).square() + (1 - x[:-1]).square()).sum()


def flat(params):
    return torch.cat([(torch.view_as_real(p) if p.is_complex() else p).reshape(-1) for p in params])


def closure_of(optimizer, objective=valley):
    def closure():
        optimizer.zero_grad()
        loss = objective(flat(params_of(optimizer)))
        loss.backward()
        return loss.detach()

    return closure


def lbfgs(path, params=None, dtype=torch.float64, **options):
    params = make_params(SHAPES, dtype, device_of(path)) if params is None else params
    return build("LBFGS", path, params, **{"max_iter": 4, "max_eval": 9, "history_size": 7} | options)


def train(optimizer, path, steps=3, objective=valley):
    """Only a first step that should run kernels is checked, since the profiler is slow."""
    for step in range(steps):
        if step or path in ("stock", "eager"):
            optimizer.step(closure_of(optimizer, objective))
        else:
            step_checked(optimizer, path, closure_of(optimizer, objective))
    return optimizer


def state_of(optimizer):
    return optimizer.state[params_of(optimizer)[0]]


def assert_alike(actual, expected, tolerance=1e-8):
    """Torch holds a length as a number or as a tensor, as it happens."""
    snapshots = copy.deepcopy([snapshot(actual), snapshot(expected)])
    for first, *_ in snapshots:
        first.update({"t": float(first["t"])} if "t" in first else {})
    torch.testing.assert_close(*snapshots, rtol=tolerance, atol=tolerance / 100, check_device=False)


def test_signature_and_defaults_are_torchs():
    assert_takes_torchs_arguments("LBFGS", make_params())


@pytest.mark.one_in(4, "triton")
@every_path
@with_and_without_search
def test_matches_torch_in_float64(search, path, both_queues):
    ours, stock = lbfgs(path, **search), lbfgs("stock", **search)
    assert_alike(train(ours, path), train(stock, "stock"))
    assert len(state_of(ours)["old_dirs"]) == 7 < state_of(ours)["n_iter"] - 1


@both_paths
@pytest.mark.parametrize(
    "options",
    [
        {"tolerance_grad": 0.5},
        {"tolerance_grad": 100.0},
        {"tolerance_change": 0.05},
        {"tolerance_change": 0.05} | WOLFE,
        {"max_eval": 3},
        {"max_iter": 1, "max_eval": None} | WOLFE,
        {"history_size": 1},
        {"lr": torch.tensor([0.5], dtype=torch.float64)},
        {"lr": 1e-7, "tolerance_change": 0},  # too little curvature to keep a pair
    ],
    ids=lambda options: "-".join(options),
)
def test_stops_and_forgets_where_torch_does(options, path):
    assert_alike(train(lbfgs(path, **options), path), train(lbfgs("stock", **options), "stock"))


@both_paths
@with_and_without_search
def test_maximize_mirrors_minimize(search, path):
    up = train(lbfgs(path, maximize=True, **search), path, objective=lambda x: -valley(x))
    assert_alike(up, train(lbfgs(path, **search), path), tolerance=0)
    if "maximize" in inspect.signature(torch.optim.LBFGS).parameters:
        assert_alike(up, train(lbfgs("stock", maximize=True, **search), "stock", 3, lambda x: -valley(x)))


CURVES = {
    "quartic": lambda x: (x - 3).pow(4).sum(),
    "wavy": lambda x: (0.05 * x.square() - x + (5 * x).sin() / 6).sum(),
    "kink": lambda x: (x - 0.7).abs().sum(),
    "wall": lambda x: (torch.exp(4 * (x - 2)) - x).sum(),
    "well": lambda x: (-x / (x.square() + 2)).sum(),
}


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("max_eval", [2, 4, 25])
def test_the_search_tries_torchs_lengths(curve, max_eval):
    def tried(path, lr):
        points, param = [], Parameter(torch.zeros(1, dtype=torch.float64))
        optimizer = lbfgs(path, [param], lr=lr, max_iter=1, max_eval=max_eval, **WOLFE)
        optimizer.step(closure_of(optimizer, lambda x: points.append(x.item()) or CURVES[curve](x)))
        return [*points, param.item()]

    for lr in (1e-4, 0.03, 1.0, 7.0, 30.0):
        assert tried("eager", lr) == pytest.approx(tried("stock", lr), rel=1e-6)


@pytest.mark.parametrize("beyond", [math.nan, math.inf])
def test_the_search_backs_away_from_a_loss_that_is_not_finite(beyond):
    def evaluate(length, keep):
        return (
            Point(length, (length - 1) ** 2, 2 * (length - 1))
            if length < 2
            else Point(length, beyond, beyond)
        )

    found = StrongWolfe(evaluate, evaluate(0.0, None), 25).search(100.0, 1.0)
    assert found.loss < 1 and abs(found.slope) <= 0.9 * 2


@both_paths
@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-6), (torch.float32, 2e-3)])
def test_solves_rosenbrock_in_as_few_evaluations(dtype, error, path, both_queues):
    def solve(side):
        params = [Parameter(torch.tensor([-1.2, 1.0] * 5, dtype=dtype))]
        optimizer = train(lbfgs(side, params, tolerance_change=1e-14, **WOLFE), side, 1, rosenbrock)
        optimizer.param_groups[0].update(max_iter=200, max_eval=300)
        optimizer.step(closure_of(optimizer, rosenbrock))
        return optimizer

    ours, stock = solve(path), solve("stock")
    assert (flat(params_of(ours)) - 1).abs().max() < error
    assert state_of(ours)["func_evals"] < 1.25 * state_of(stock)["func_evals"]


@both_paths
def test_float32_directions_are_accurate_at_a_condition_number_of_a_million(path, both_queues):
    curvatures = torch.logspace(0, 6, 3000)

    def turned(side, dtype):
        param = Parameter(params_of(guide)[0].detach().to(dtype, copy=True))
        optimizer = lbfgs(side, [param])
        optimizer.load_state_dict(copy.deepcopy(guide.state_dict()))
        optimizer.param_groups[0].update(max_iter=1, line_search_fn=None)
        param.grad = (curvatures * param.detach().float()).to(dtype)
        optimizer.step(lambda: 0.0)
        return optimizer

    guide = lbfgs("stock", make_params([(3000,)]), max_iter=15, max_eval=30, history_size=30, **WOLFE)
    for _ in range(4):
        guide.step(closure_of(guide, lambda x: (curvatures * x.square()).sum() / 2))
        ours, exact = turned(path, torch.float32), state_of(turned("stock", torch.float64))["d"]
        assert (state_of(ours)["d"] - exact).norm() < 16 * 2**-23 * exact.norm()
    step_checked(ours, path, lambda: 0.0)


@both_paths
@with_and_without_search
def test_complex_parameters_match_torch(search, path):
    def make():
        return [*make_params(SHAPES[:2], torch.complex128), *make_params(SHAPES[2:], torch.float64)]

    assert_alike(train(lbfgs(path, make(), **search), path), train(lbfgs("stock", make(), **search), "stock"))


@both_paths
@pytest.mark.parametrize(
    "dtypes",
    [(torch.float32,), (torch.float32, torch.float64), (torch.bfloat16,), (torch.float16,)],
    ids=lambda dtypes: "-".join(map(str, dtypes)),
)
def test_narrow_and_mixed_dtypes_follow_float64(dtypes, path):
    params = [param for dtype in dtypes for param in make_params(SHAPES, dtype)]
    exact = train(
        lbfgs("stock", [Parameter(param.detach().double().clone()) for param in params]), "stock", 1
    )
    ours = train(lbfgs(path, params), path, 1)
    assert state_of(ours)["d"].dtype == {torch.float16: torch.float32}.get(dtypes[-1], dtypes[-1])
    assert (flat(params) - flat(params_of(exact))).abs().max() < 30 * torch.finfo(dtypes[0]).eps


@both_paths
@pytest.mark.parametrize("scale", [1e-3, 1, 30])
def test_float16_trains_and_resumes_where_float32_does(scale, path):
    def bowl(x):
        return (x.float().square() * torch.linspace(0.1, 2, len(x))).sum() * scale

    ours = lbfgs(path, make_params([(50,)], torch.float16), max_iter=20, max_eval=25)
    first_loss = bowl(flat(params_of(ours)))
    train(ours, path, 1, bowl)
    resumed = lbfgs(path, copy.deepcopy(params_of(ours)))
    resumed.load_state_dict(through_a_file(ours.state_dict()))
    for optimizer in (ours, resumed):
        optimizer.step(closure_of(optimizer, bowl))
    assert bowl(flat(params_of(ours))) < 1e-3 * first_loss
    assert torch.equal(flat(params_of(resumed)), flat(params_of(ours)))


@both_paths
def test_missing_sparse_and_empty_gradients_match_torch(path):
    def trained(side):
        table, unused, empty, dense = params = make_params([(6, 3), (4,), (0, 2), (5,)], torch.float64)
        optimizer = lbfgs(side, params, **WOLFE)

        def closure():
            optimizer.zero_grad()
            rows = torch.nn.functional.embedding(torch.tensor([1, 4, 1]), table, sparse=True)
            (loss := valley(flat([rows, empty, dense]))).backward()
            return loss.item()

        step_checked(optimizer, side, closure)
        assert table.grad.is_sparse and unused.grad is None
        return optimizer

    assert_alike(trained(path), trained("stock"))


def test_no_gradients_at_all_change_nothing():
    optimizer = lbfgs("fused")
    assert optimizer.step(lambda: 2.0) == 2.0
    assert state_of(optimizer) == {"func_evals": 1, "n_iter": 0}
    assert flat(params_of(optimizer)).equal(flat(make_params(SHAPES, torch.float64)))


def channels_last():
    first, second = make_params([(3,), (2, 3, 4, 2)], torch.float64)
    return [first, Parameter(second.detach().contiguous(memory_format=torch.channels_last))]


@with_and_without_search
def test_channels_last_keeps_torchs_order_in_the_state(search):
    """Torch itself refuses such a gradient."""
    stock = train(lbfgs("stock", make_params([(3,), (2, 3, 4, 2)], torch.float64), **search), "stock")
    assert_alike(train(lbfgs("eager", channels_last(), **search), "eager"), stock)
    with pytest.warns(oc.FallbackWarning, match="layout"):
        assert_alike(train(lbfgs("fused", channels_last(), **search), "fused"), stock)
    strict = oc.compile(lbfgs("stock", channels_last(), **search), strict=True)
    with changes_nothing(strict), pytest.raises(oc.FallbackError, match="layout"):
        strict.step(closure_of(strict))


def resumed(optimizer, path):
    other = lbfgs(path, [Parameter(param.detach().clone()) for param in params_of(optimizer)])
    other.load_state_dict(through_a_file(optimizer.state_dict()))
    return other


@pytest.mark.parametrize("path", ["eager", "fused", "compiled"])
@with_and_without_search
def test_checkpoints_load_both_ways(search, path):
    stock = train(lbfgs("stock", **search), "stock", 1)
    ours = train(resumed(stock, path), path, 1)
    assert_alike(ours, train(stock, "stock", 1))
    assert_alike(train(resumed(ours, "stock"), "stock", 1), train(stock, "stock", 1))


@pytest.mark.one_in(4)
@pytest.mark.parametrize("path", ["eager", "fused", "compiled"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@with_and_without_search
def test_checkpoints_and_copies_resume_to_the_bit(search, dtype, path, both_queues):
    params = [Parameter(param.detach() / 4) for param in make_params([(333,), (7, 5)], dtype)]
    optimizer = train(lbfgs(path, params, **search), path, 4, rosenbrock)
    others = resumed(optimizer, path), *copies_of(optimizer)
    train(optimizer, path, 2, rosenbrock)
    assert state_of(optimizer)["n_iter"] > 20
    for other in others:
        assert_alike(train(other, path, 2, rosenbrock), optimizer, tolerance=0)


def test_a_checkpoint_is_not_written_to_and_can_be_gone_back_to():
    optimizer = train(lbfgs("eager"), "eager", 2)
    saved, start = through_a_file(optimizer.state_dict()), copy.deepcopy(params_of(optimizer))
    expected = train(copy.deepcopy(optimizer), "eager", 1)
    for _ in range(2):
        optimizer.load_state_dict(saved)
        for param, value in zip(params_of(optimizer), start):
            param.data.copy_(value)
        assert_alike(train(optimizer, "eager", 1), expected, tolerance=0)


def test_a_pickle_holds_each_vector_once():
    optimizer = train(lbfgs("eager", make_params([(5000,)], torch.float64)), "eager")
    assert len(pickle.dumps(optimizer)) < (2 * 7 + 5) * 5000 * 8


def forget_pairs(state):
    for key in ("old_dirs", "old_stps", "ro"):
        del state[key][:2]


@pytest.mark.parametrize("edit", [dict.clear, forget_pairs, lambda state: state.update(n_iter=0)])
def test_edits_to_the_state_count(edit):
    ours, stock = (train(lbfgs(path), path, 1) for path in ("eager", "stock"))
    edit(state_of(ours)), edit(state_of(stock))
    assert_alike(train(ours, "eager", 1), train(stock, "stock", 1))


def test_vectors_are_made_as_needed_and_then_reused(monkeypatch):
    made, new_flat = [], flat_vectors.Layout.new_flat
    monkeypatch.setattr(flat_vectors.Layout, "new_flat", lambda self: made.append(1) or new_flat(self))
    optimizer = train(lbfgs("eager", history_size=100, **WOLFE), "eager", 1)
    assert len(made) <= 2 * 3 + 5
    optimizer.param_groups[0]["history_size"] = 2
    train(optimizer, "eager", 3)
    assert len(state_of(optimizer)["ro"]) == 2 and len(made) <= 2 * 4 + 5


@both_paths
@with_and_without_search
@pytest.mark.parametrize("failing_call", [0, 1, 3])
def test_training_goes_on_after_a_closure_raises(failing_call, search, path):
    optimizer, points = train(lbfgs(path, **search), path, 1), []

    def failing(x):
        points.append(x.detach())
        return valley(x) if len(points) <= failing_call else 1 / 0

    with pytest.raises(ZeroDivisionError):
        optimizer.step(closure_of(optimizer, failing))
    # A search goes back to where it began. A fixed step stays taken.
    assert flat(params_of(optimizer)).equal(points[-2 if search is WOLFE and failing_call else -1])
    stock = train(resumed(optimizer, "stock"), "stock", 1)
    assert_alike(train(optimizer, path, 1), stock)
    assert valley(flat(params_of(optimizer))) < valley(points[-1])


@with_and_without_search
def test_a_closure_that_clamps_the_parameters_matches_torch(search):
    def trained(path):
        optimizer = lbfgs(path, **search)

        def closure():
            params_of(optimizer)[0].data.clamp_(-0.5, 0.9)
            return closure_of(optimizer)()

        optimizer.step(closure)
        return optimizer

    assert_alike(trained("eager"), trained("stock"))


def test_torch_compile_runs_the_kernels_outside_its_graph(graphs):
    optimizer = lbfgs("eager", **WOLFE)
    with count_launches() as launches:
        torch.compile(optimizer.step)(closure_of(optimizer))
    assert launches.kernels > 0 and graphs() == 0
    assert_alike(optimizer, train(lbfgs("fused", **WOLFE), "fused", 1), tolerance=0)


def test_an_average_of_the_weights_leaves_the_steps_as_they_were():
    averaged, plain = (train(lbfgs("eager", **options), "eager") for options in ({"ema_decay": 0.5}, {}))
    assert flat(params_of(averaged)).equal(flat(params_of(plain)))
    assert not state_of(averaged)["param_ema"].equal(params_of(averaged)[0])
    with pytest.raises(ValueError, match="neither clip nor skip"):
        lbfgs("eager", max_grad_norm=1.0)


def test_a_step_returns_the_first_loss():
    optimizer = lbfgs("eager")
    first = valley(flat(params_of(optimizer)))
    assert optimizer.step(closure=closure_of(optimizer)) == first


def test_the_constructor_refuses_a_second_group():
    for path in ("eager", "stock"):
        with pytest.raises(ValueError, match="doesn't support per-parameter options"):
            lbfgs(path, [{"params": [param]} for param in make_params()])


def set_option(**options):
    return lambda optimizer: optimizer.param_groups[0].update(options)


@pytest.mark.parametrize("path", ["eager", "compiled"])
@pytest.mark.parametrize(
    ("edit", "error", "message"),
    [
        (set_option(line_search_fn="armijo"), RuntimeError, "only 'strong_wolfe' is supported"),
        (set_option(history_size=0), ValueError, "history_size must be at least 1"),
        (lambda o: o.add_param_group({"params": make_params([(2,)])}), ValueError, "one group, not 2"),
        (lambda o: state_of(o).update(d=torch.zeros(3)), RuntimeError, "'d' .* 47 real numbers"),
        (lambda o: state_of(o)["ro"].pop(), RuntimeError, "differ in length"),
        (lambda o: state_of(o).pop("t"), KeyError, "has no `t`"),
    ],
)
def test_a_refused_step_changes_nothing(edit, error, message, path):
    optimizer = train(lbfgs(path), path, 1)
    edit(optimizer)
    with changes_nothing(optimizer), pytest.raises(error, match=message):
        optimizer.step(closure_of(optimizer))


def test_a_missing_closure_or_loss_and_mixed_devices_are_named():
    optimizer = lbfgs("eager")
    with changes_nothing(optimizer):
        with pytest.raises(TypeError, match="needs a closure"):
            optimizer.step()
        with pytest.raises(TypeError, match="must return the loss"):
            optimizer.step(lambda: None)
    with pytest.raises(RuntimeError, match="one device"):
        lbfgs("eager", make_params() + make_params(device="meta")).step(lambda: 0.0)
