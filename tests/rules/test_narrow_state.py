"""bfloat16 state and stochastic rounding, and checkpoints made with every option."""

import io
import math

import pytest
import torch
from support import (
    NAMES,
    assert_same,
    build,
    device_of,
    every_backend,
    every_path,
    make_params,
    params_of,
    set_grads,
    stateful,
    step_checked,
    with_options,
)
from torch.nn import Parameter

import optim_compile as oc

NARROW = {"state_dtype": torch.bfloat16}
EVERYTHING = NARROW | {
    "stochastic_rounding": True,
    "ema_decay": 0.9,
    "max_grad_norm": 1.0,
    "skip_nonfinite": True,
}


def train(optimizer, path, seeds=range(3)):
    for seed in seeds:
        set_grads(params_of(optimizer), seed)
        step_checked(optimizer, path)
    return optimizer


def nudged(path, steps=1, count=1, size=20000, change=2**-10, **options):
    """Ones in bfloat16, after steps that each add a fraction of a unit in the last place, which is 2^-7."""
    params = [Parameter(torch.ones(size, dtype=torch.bfloat16, device=device_of(path))) for _ in range(count)]
    optimizer = with_options("SGD", path, params, {"lr": 1.0}, stochastic_rounding=True, **options)
    history = []
    for _ in range(steps):
        for param in params:
            param.data.fill_(1)
            param.grad = torch.full_like(param, -change)
        step_checked(optimizer, path)
        history += [(param.detach().cpu().double() - 1) * 2**7 for param in params]
    return torch.stack(history)


@pytest.mark.one_in(3, "triton")
@every_path
@pytest.mark.parametrize("fraction", [1 / 128, 1 / 8, 3 / 4])
def test_the_noise_is_unbiased(fraction, path):
    ups = nudged(path, steps=3, change=fraction * 2**-7)
    assert set(ups.unique().tolist()) == {0, 1}
    assert abs(ups.mean() - fraction) < 4 * math.sqrt(fraction * (1 - fraction) / ups.numel())


def test_the_noise_is_independent_between_steps_tensors_seeds_and_neighbours():
    ups = torch.cat([nudged("compiled", 4, 3, change=2**-8, rounding_seed=seed) for seed in (0, 1)])
    ups = torch.cat([ups, ups[:1].roll(1), ups[:1].roll(64)])
    assert (ups.corrcoef() - torch.eye(len(ups))).abs().max() < 4.5 / math.sqrt(ups.shape[1])


def test_two_buffers_get_independent_noise():
    param = Parameter(torch.zeros(20000))
    optimizer = oc.Adam([param], betas=(1 - 1.00390625 / 2,) * 2, fused=True, **NARROW)
    param.grad = torch.ones(20000)
    step_checked(optimizer, "fused")
    moments = torch.stack([optimizer.state[param][key].double() for key in ("exp_avg", "exp_avg_sq")])
    assert moments.std(1).min() > 0 and moments.corrcoef()[0, 1].abs() < 0.03


@every_path
def test_every_path_draws_the_same_noise_and_leaves_torchs_generator_alone(path):
    """Replicas agree because nothing but the seed, the position and the count goes in."""
    expected = nudged("for-loop", 2, 2)
    before = torch.manual_seed(123).get_state()
    assert nudged(path, 2, 2).equal(expected) and torch.get_rng_state().equal(before)


def test_the_noise_does_not_depend_on_the_thread_count():
    before, outcomes = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            outcomes.append(nudged("compiled", size=300_001))
    finally:
        torch.set_num_threads(before)
    assert outcomes[0].equal(outcomes[1])


@every_path
def test_values_that_need_no_rounding_pass_unchanged(path):
    values = (
        torch.tensor([0, -0.0, 1, -3.5, math.inf, -math.inf, math.nan, 3e38, 1e-40]).bfloat16().repeat(50)
    )
    param = Parameter(values.clone().to(device_of(path)))
    param.grad = torch.zeros_like(param)
    step_checked(with_options("SGD", path, [param], {}, stochastic_rounding=True), path)
    torch.testing.assert_close(param.detach().cpu(), values, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("path", ["foreach", "compiled"])
def test_a_second_moment_does_not_freeze(path):
    """Rounded to nearest, a decay of 0.999 would leave it at 1 for ever."""
    param = Parameter(torch.zeros(2000))
    optimizer = with_options("Adam", path, [param], {}, **NARROW)
    param.grad = torch.zeros(2000)
    step_checked(optimizer, path)
    second = optimizer.state[param]["exp_avg_sq"].fill_(1)
    for _ in range(300):
        optimizer.step()
    assert second.dtype == torch.bfloat16 and second.double().mean().item() == pytest.approx(
        0.999**300, rel=5e-3
    )


@pytest.mark.one_in(2, "compiled")
@pytest.mark.parametrize("path", ["for-loop", "foreach", "compiled"])
@pytest.mark.parametrize("name", [*NAMES, "Adafactor", "Lamb", "Lion"])
def test_every_rule_follows_its_float32_run(name, path):
    narrow, wide = (
        train(with_options(name, path, make_params(), stateful(name), **options), path)
        for options in (NARROW, {})
    )
    for param, other in zip(params_of(narrow), params_of(wide)):
        torch.testing.assert_close(param, other, rtol=0, atol=0.01)
        buffers = [
            value
            for key, value in narrow.state[param].items()
            if wide.state[other].get(key, param[0].sum()).dim()
        ]
        assert buffers and {value.dtype for value in buffers} == {torch.bfloat16}


@every_path
def test_float32_state_for_half_precision_parameters(path):
    ours = with_options(
        "Adam", path, make_params(dtype=torch.float16, device=device_of(path)), {}, state_dtype=torch.float32
    )
    stock = build("Adam", "stock", make_params())
    for seed in range(3):
        set_grads(params_of(ours), seed)
        for narrow, wide in zip(params_of(ours), params_of(stock)):
            wide.grad = narrow.grad.float().cpu()
        step_checked(ours, path)
        stock.step()
    torch.testing.assert_close(*(side.state_dict()["state"] for side in (ours, stock)), check_device=False)


def saved(optimizer):
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def copies_of(optimizer):
    return [Parameter(param.detach().clone()) for param in params_of(optimizer)]


@pytest.mark.one_in(8)
@every_path
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["NAdam", "Adagrad", "Adafactor", "Lamb"])
def test_a_checkpoint_resumes_bit_for_bit(name, dtype, path):
    first = with_options(name, path, make_params(dtype=dtype, device=device_of(path)), {}, **EVERYTHING)
    params_of(train(first, path))[0].grad.fill_(math.inf)
    first.step()
    # Another seed, because the noise must go on from the checkpoint.
    resumed = with_options(name, path, copies_of(first), {}, **EVERYTHING, rounding_seed=5)
    resumed.load_state_dict(saved(first))
    assert_same(resumed, first, rtol=0, atol=0, check_device=False)
    assert (
        resumed.skipped_steps.item() == 1 and resumed.param_groups[0].keys() == first.param_groups[0].keys()
    )
    assert_same(train(resumed, path, range(3, 6)), train(first, path, range(3, 6)), rtol=0, atol=0)


@every_backend
def test_checkpoints_convert_between_narrow_state_and_torch(path):
    narrow = train(with_options("AdamW", path, make_params(device=device_of(path)), {}, **NARROW), path)
    stock = torch.optim.AdamW(copies_of(narrow))
    stock.load_state_dict(saved(narrow))
    assert stock.state[params_of(stock)[0]]["exp_avg"].dtype == torch.float32
    fresh = train(torch.optim.AdamW(copies_of(narrow)), "stock")
    for source in (train(stock, "stock"), fresh):
        back = with_options("AdamW", path, copies_of(source), {}, **NARROW)
        back.load_state_dict(saved(source))
        assert back.state[params_of(back)[0]]["exp_avg"].dtype == torch.bfloat16
        torch.testing.assert_close(
            params_of(train(back, path)), params_of(train(source, "stock")), rtol=0, atol=1e-4
        )


def test_state_narrows_and_widens_when_the_option_changes():
    optimizer = train(torch.optim.Adam(make_params()), "stock")
    for state_dtype in (torch.bfloat16, None):
        train(oc.compile(optimizer, state_dtype=state_dtype), "compiled")
        assert {state["exp_avg"].dtype for state in optimizer.state.values()} == {
            state_dtype or torch.float32
        }
