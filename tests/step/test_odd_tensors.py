"""float16 parameters, bfloat16 moments, tensors without memory, and NumPy's numbers."""

import contextlib
import copy
import math

import numpy
import pytest
import torch
from support import (
    GPU,
    NAMES,
    assert_same,
    device_of,
    every_path,
    make_params,
    params_of,
    set_grads,
    stateful,
    step_checked,
    with_options,
)
from torch._subclasses import FakeTensorMode
from torch.nn import Parameter
from warm_python import run_warm

import optim_compile as oc

RULES = [*NAMES, "Adafactor", "Lamb", "Lion"]
usual_paths = pytest.mark.parametrize("path", ["for-loop", "foreach", "compiled", GPU])


def extreme_gradient(step):
    """Squares that underflow and overflow float16, gradients that stop, and sums that overflow."""
    return torch.tensor([[1e-3 * (step == 0), 1e-6, 0.0], [3e4, 300.0 * (-1) ** step, 1e-4]]).half()


@pytest.mark.one_in(2, "fused", "compiled")
@usual_paths
@pytest.mark.parametrize("name", RULES)
def test_float16_follows_float32(name, path):
    arguments = {"lr": 1e-6, "momentum": 0.9} if name == "SGD" else {}
    if name == "ASGD":
        arguments = {"lr": 1e-6}
    elif name == "Adafactor":
        arguments = {"eps": (torch.finfo(torch.float16).eps, 1e-3)}  # its default depends on the dtype
    half, full = Parameter(torch.ones(2, 3, device=device_of(path)).half()), Parameter(torch.ones(2, 3))
    ours = with_options(name, path, [half], arguments)
    expected = (getattr(torch.optim, name, None) or getattr(oc, name))([full], **arguments)
    for step in range(12):
        half.grad, full.grad = extreme_gradient(step).to(half.device), extreme_gradient(step).float()
        step_checked(ours, path)
        expected.step()
        full.data = full.data.half().float()
        if step == 3:
            ours.load_state_dict(copy.deepcopy(ours.state_dict()))
    torch.testing.assert_close(half.float().cpu(), full, rtol=4e-3, atol=1e-3)


@every_path
def test_a_users_rule_and_its_totals_get_float32_for_float16(path):
    def normalised(param, grad, state, h):
        state.square.lerp_(grad * grad, 0.5)
        param.sub_(grad / (state.square.sqrt() + 1e-8) * (h.lr * (h.total < math.inf)))

    class Normalised(oc.RuleOptimizer):
        totals = {"total": lambda param, grad, state, h: (grad * grad).sum()}  # noqa: RUF012
        rule = oc.Rule(normalised, scalars=("lr",), state=(oc.Buffer("square"),), totals=totals)

    param = Parameter(torch.zeros(2, 3, device=device_of(path)).half())
    param.grad = extreme_gradient(0).to(param.device)
    optimizer = Normalised([param], {"lr": 0.5**0.5, "foreach": path == "foreach"})
    if path not in ("for-loop", "foreach"):
        oc.compile(optimizer, backend="triton" if path == "triton" else None)
    step_checked(optimizer, path)
    torch.testing.assert_close(param.cpu(), -torch.tensor([[1, 1, 0], [1, 1, 1]]).half(), rtol=0.02, atol=0)


@pytest.mark.parametrize("how", ["compiled after torch loaded it", "loaded from torch"])
def test_a_second_moment_that_float16_has_lost_does_not_blow_up(how):
    param = Parameter(torch.ones(2, 3).half())
    first, stock = oc.Adam([param]), torch.optim.Adam([param])
    param.grad = extreme_gradient(0)
    first.step()
    stock.load_state_dict(first.state_dict())
    if how == "loaded from torch":
        first.load_state_dict(stock.state_dict())
    optimizer = oc.compile(first if how == "loaded from torch" else stock)
    for step in range(1, 20):
        param.grad = extreme_gradient(step)
        step_checked(optimizer, "compiled")
    assert (param - 1).abs().max() < 0.03


@pytest.mark.one_in(2, "triton")
@every_path
@pytest.mark.parametrize("narrow", [("exp_avg", "exp_avg_sq"), ("exp_avg",)])
def test_bfloat16_moments_of_float32_parameters_run_as_they_are(narrow, path):
    ours = with_options("AdamW", path, make_params(device=device_of(path)), {"lr": 0.05})
    stock, moments = torch.optim.AdamW(make_params(), lr=0.05), {}
    for param in params_of(ours)[:2]:  # the last keeps float32
        moments[param] = {
            key: torch.zeros_like(param, dtype=torch.bfloat16 if key in narrow else None)
            for key in ("exp_avg", "exp_avg_sq")
        }
        ours.state[param].update(moments[param], step=torch.tensor(0.0))
    for seed in range(4):
        for optimizer in (ours, stock):
            set_grads(params_of(optimizer), seed)
        step_checked(ours, path)
        stock.step()
        for mine, theirs in zip(params_of(ours), params_of(stock)):
            for key, moment in moments.get(mine, {}).items():
                assert ours.state[mine][key] is moment
                torch.testing.assert_close(moment.cpu(), stock.state[theirs][key].to(moment.dtype))
                stock.state[theirs][key].copy_(moment)
        assert_same(ours, stock, check_dtype=False)


@pytest.mark.one_in(4, "triton")
@pytest.mark.parametrize("path", ["for-loop", "foreach", "compiled", "triton", GPU])
@pytest.mark.parametrize(
    ("name", "worst"), [("Adam", 1e20), ("SGD", math.inf), ("Lamb", math.nan), ("Muon", 1e20)]
)
def test_no_limit_changes_no_step(name, worst, path):
    both = [
        with_options(
            name, path, make_params([(2, 3), (3, 3)], device=device_of(path)), {}, max_grad_norm=limit
        )
        for limit in (math.inf, None)
    ]
    for optimizer in both:
        set_grads(params_of(optimizer), 0)
        params_of(optimizer)[0].grad[0, 0] = worst
        step_checked(optimizer, path)
    assert not both[0].grad_norm.isfinite() and params_of(both[0])[1].isfinite().all()
    assert_same(*both, rtol=0, atol=0, equal_nan=True)


@pytest.mark.one_in(6)
@pytest.mark.parametrize("path", ["for-loop", "foreach", "fused"])
@pytest.mark.parametrize("kind", [numpy.float64, numpy.float32])
@pytest.mark.parametrize("name", [*RULES, "Muon"])
def test_numpy_hyperparameters_give_what_python_numbers_give(name, kind, path):
    def train(convert):
        def converted(value):
            if isinstance(value, tuple):
                return tuple(map(converted, value))
            return convert(value) if isinstance(value, float) else value

        defaults = getattr(oc, name)(make_params([(2, 3)]), **stateful(name)).defaults
        arguments = {key: converted(x) for key, x in defaults.items() if isinstance(x, (float, tuple))}
        arguments.pop("max_lr_snapshot", None)
        options = {"max_grad_norm": convert(0.7), "ema_decay": convert(0.9)}
        optimizer = with_options(name, path, make_params([(2, 3)] * 3), arguments, **options)
        for seed in range(7):
            set_grads(params_of(optimizer), seed)
            step_checked(optimizer, path) if seed == 0 else optimizer.step()
        return optimizer

    assert_same(train(kind), train(lambda value: float(kind(value))), rtol=0, atol=0)


def test_numpy_flags_and_seeds_are_taken():
    options = {"rounding_seed": numpy.int64(3), "skip_nonfinite": numpy.True_, "amsgrad": numpy.True_}
    ours, expected = (
        oc.Adam(make_params(), fused=True, state_dtype=torch.bfloat16, **given)
        for given in (options, {key: value.item() for key, value in options.items()})
    )
    for optimizer in (ours, expected):
        set_grads(params_of(optimizer), 0)
        step_checked(optimizer, "fused")
    assert_same(ours, expected, rtol=0, atol=0)


@pytest.mark.one_in(4)
@pytest.mark.parametrize("path", ["for-loop", "foreach", "fused", "compiled"])
@pytest.mark.parametrize("name", [*RULES, "Muon"])
def test_a_step_runs_under_fake_tensor_mode(name, path):
    def shapes(mode, path, options):
        with mode:
            model = torch.nn.Sequential(torch.nn.Linear(3, 4, bias=False), torch.nn.Linear(4, 2, bias=False))
            optimizer = with_options(name, path, list(model.parameters()), stateful(name), **options)
            for _ in range(3):
                model(torch.ones(3)).sum().backward()
                optimizer.step()
            optimizer.state_dict()
        return [{key: (x.shape, x.dtype) for key, x in state.items()} for state in optimizer.state.values()]

    everything = {"max_grad_norm": 1.0, "skip_nonfinite": True, "ema_decay": 0.9}
    for options in ({}, everything | ({} if name == "Muon" else {"state_dtype": torch.bfloat16})):
        assert shapes(FakeTensorMode(), path, options) == shapes(
            contextlib.nullcontext(), "for-loop", options
        )


@pytest.mark.parametrize(
    "build", [oc.AdamW, oc.SGD, oc.Muon, lambda *a, **k: oc.compile(torch.optim.Adam(*a, **k))]
)
def test_a_fused_step_on_meta_parameters_raises(build):
    param = Parameter(torch.ones(2, 3, device="meta"))
    param.grad = torch.ones_like(param)
    optimizer = build([param], fused=True)
    with pytest.raises(RuntimeError, match="meta device"):
        optimizer.step()
    assert not optimizer.state


def test_threads_take_their_first_steps_together(tmp_path):
    script = f"""
        import os, threading, torch, optim_compile as oc
        from concurrent.futures import ThreadPoolExecutor
        os.environ["OPTIM_COMPILE_CACHE"] = {str(tmp_path)!r}

        class Halving(oc.RuleOptimizer):
            rule = oc.Rule(lambda param, grad, state, h: param.sub_(grad * h.lr), scalars=("lr",))
            def __init__(self, params):
                super().__init__(params, {{"lr": 0.5}})

        classes = [Halving, torch.optim.Adam, torch.optim.Rprop, torch.optim.Muon] * 2
        call, start = torch.nn.Module.__call__, threading.Barrier(len(classes))

        def train(cls, compiles=True):
            model = torch.nn.Linear(3, 3, bias=False)
            torch.nn.init.eye_(model.weight)
            optimizer = cls(model.parameters())
            if compiles:
                start.wait()
                oc.compile(optimizer, strict=True)
            for _ in range(3):
                model(torch.arange(3.0)).sum().backward()
                optimizer.step()
            return model.weight

        with ThreadPoolExecutor(len(classes)) as pool:
            results = list(pool.map(train, classes))
        torch.testing.assert_close(results, [train(cls, False) for cls in classes], rtol=0, atol=1e-4)
        assert torch.nn.Module.__call__ is call
    """
    run_warm(script)
