"""`torch.compile` around the step, alone and inside a larger function."""

import pytest
import torch
from support import (
    NAMES,
    Pair,
    assert_same,
    every_optimizer,
    make_params,
    params_of,
    set_grads,
    stateful,
    step_checked,
    takes,
)
from torch.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR

import optim_compile as oc

pytestmark = pytest.mark.usefixtures("graphs")


def scheduler_for(optimizer):
    if "betas" in optimizer.defaults or "momentum" in optimizer.defaults:
        return OneCycleLR(optimizer, 0.1, total_steps=20)
    return CosineAnnealingLR(optimizer, 20)


@pytest.mark.filterwarnings("error:.*lr_scheduler")
@pytest.mark.parametrize(
    "path", ["for-loop", "fused", "compiled", pytest.param("gpu", marks=pytest.mark.gpu)]
)
@every_optimizer
def test_the_step_is_one_graph_under_a_scheduler(name, path, graphs):
    pair = Pair(name, path)
    schedulers = [scheduler_for(optimizer) for optimizer in pair.both]
    step = torch.compile(pair.ours.step, fullgraph=True)
    for seed in range(12):
        for optimizer in pair.both:
            set_grads(params_of(optimizer), seed)
            params_of(optimizer)[seed % 3].grad = None
        step_checked(pair.ours, "compiled", step)
        pair.stock.step()
        for scheduler in schedulers:
            scheduler.step()
    assert_same(pair.ours, pair.stock)
    assert graphs() == 1


def test_many_optimizers_do_not_reach_the_recompile_limit(graphs):
    for name in [*NAMES, *["Adam"] * 12]:
        optimizer = getattr(oc, name)(make_params())
        set_grads(params_of(optimizer), 0)
        step_checked(optimizer, "compiled", torch.compile(optimizer.step, fullgraph=True))
    assert graphs() == len(NAMES)


def test_hooks_that_dynamo_cannot_trace_run_every_step(graphs):
    optimizer, seen = oc.SGD(make_params()), []
    step = torch.compile(optimizer.step, fullgraph=True)
    step()
    optimizer.register_step_post_hook(lambda *_: seen.append(params_of(optimizer)[0].sum().item()))
    step()
    step()
    assert len(seen) == 2 and graphs() == 1


def run_both(function, name="AdamW", steps=4, fullgraph=True, make=None, before=None, **options):
    """Runs `function(optimizer, params, value)` compiled on ours and plainly on stock, and compares."""
    pair = Pair(name, "for-loop", make, **options)
    compiled = torch.compile(function, fullgraph=fullgraph)
    for seed in range(steps):
        pair.change(lambda _, params, seed=seed: set_grads(params, seed))
        if before:
            pair.change(lambda optimizer, _, seed=seed: before(optimizer, seed))
        value, results = 0.01 * (seed + 1), []

        def call_ours(value=value, results=results):
            results.append(compiled(pair.ours, params_of(pair.ours), value))

        step_checked(pair.ours, "compiled", call_ours)
        torch.testing.assert_close(results[0], function(pair.stock, params_of(pair.stock), value))
        assert_same(pair.ours, pair.stock)
        assert pair.ours.param_groups[0].get("capturable") == pair.stock.param_groups[0].get("capturable")
    return pair


def reschedule(optimizer, seed):
    optimizer.param_groups[0].update(lr=0.1 / (seed + 1), betas=(0.9 - 0.01 * seed, 0.99))


def test_a_wrapper_around_the_step_is_one_graph(graphs):
    run_both(lambda optimizer, params, value: optimizer.step(), before=reschedule)
    assert graphs() == 1


def test_gradients_written_before_and_parameters_read_after(graphs):
    def train(optimizer, params, value):
        before = params[0] * 1
        params[0].grad.mul_(3)
        params[1].grad = params[1].detach().cos()
        params[2].grad = None
        optimizer.step()
        return before.detach(), [param.detach().sum() for param in params]

    run_both(train, before=reschedule)
    assert graphs() == 1


def test_parameters_read_only_after(graphs):
    def train(optimizer, params, value):
        optimizer.step()
        return params[0].detach() * 2

    run_both(train, before=reschedule)
    assert graphs() == 1


def test_gradients_cleared_after():
    def train(optimizer, params, value):
        optimizer.step()
        params[0].grad.zero_()
        params[1].grad = None

    run_both(train)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "Rprop", "ASGD"])
def test_learning_rate_written_before(name, graphs):
    def train(optimizer, params, value):
        optimizer.param_groups[0]["lr"] = value
        optimizer.step()
        optimizer.param_groups[0]["lr"] = 5.0

    run_both(train, name, steps=7)
    assert graphs() <= 2  # Dynamo takes a float argument for a constant until it has seen it change


def test_tensor_learning_rate_written_in_place(graphs):
    def train(optimizer, params, value):
        optimizer.param_groups[0]["lr"].mul_(0.5)
        optimizer.step()
        optimizer.param_groups[0]["lr"].add_(0.01)

    run_both(train, make=lambda _: [{"params": make_params(), "lr": torch.tensor(0.1)}])
    assert graphs() == 1


def test_flags_written_before():
    def train(optimizer, params, value):
        optimizer.param_groups[0]["maximize"] = True
        optimizer.param_groups[0]["weight_decay"] = 0.5
        optimizer.step()
        optimizer.param_groups[0]["maximize"] = False

    run_both(train, "Adam")


@pytest.mark.parametrize(
    ("name", "key", "options"),
    [("AdamW", "exp_avg", {}), ("AdamW", "step", {}), ("SGD", "momentum_buffer", {"dampening": 0.5})],
)
def test_state_read_after(name, key, options, graphs):
    def train(optimizer, params, value):
        optimizer.step()
        return optimizer.state[params[1]][key] * 2

    run_both(train, name, **options)
    assert graphs() == 1


@pytest.mark.parametrize("name", ["AdamW", "Rprop", "SGD"])
def test_state_read_and_written_before(name):
    key = {"AdamW": "exp_avg", "Rprop": "step_size", "SGD": "momentum_buffer"}[name]

    def train(optimizer, params, value):
        old = None
        if params[0] in optimizer.state:
            old = optimizer.state[params[0]][key] + 1
            optimizer.state[params[1]][key].mul_(0.5)
            optimizer.state[params[2]][key] = torch.ones_like(params[2])
        optimizer.step()
        return old

    run_both(train, name, **({"dampening": 0.5} if takes(name, "dampening") else {}))


def test_a_counter_and_a_scalar_weight_read_before(graphs):
    def train(optimizer, params, value):
        old = [optimizer.state[params[0]]["step"] + 1, params[1] * 2] if params[0] in optimizer.state else []
        optimizer.step()
        return old

    run_both(train, make=lambda device: make_params([(5, 3), ()], device=device))
    assert graphs() == 2


def test_state_cleared_before():
    def train(optimizer, params, value):
        optimizer.state.clear()
        optimizer.step()

    run_both(train)


def test_state_read_through_an_alias():
    pair = Pair("Adam", "fused")
    pair.step()
    moments = [optimizer.state[params_of(optimizer)[0]]["exp_avg"][1] for optimizer in pair.both]

    def train(optimizer, moment):
        before = moment * 1
        optimizer.step()
        return moment - before

    torch.testing.assert_close(
        torch.compile(train, fullgraph=True)(pair.ours, moments[0]), train(pair.stock, moments[1])
    )


def test_two_steps_in_one_function():
    def train(optimizer, params, value):
        optimizer.step()
        params[0].grad.neg_()
        optimizer.step()

    run_both(train, "SGD", dampening=0.5)


def test_hooks_inside_a_larger_function():
    def halve(optimizer, args, kwargs):
        optimizer.param_groups[0]["params"][0].grad.mul_(0.5)

    def add_hook(optimizer, seed):
        if seed == 1:
            optimizer.register_step_pre_hook(halve)

    run_both(lambda optimizer, params, value: optimizer.step(), "SGD", before=add_hook)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_whole_training_step(dtype):
    def train(optimizer, params, value):
        optimizer.zero_grad()
        loss = sum((param * param).abs().sum() for param in params)
        loss.backward()
        optimizer.step()
        return loss.detach(), params[0].detach() + 1

    run_both(train, fullgraph=False, make=lambda _: make_params(dtype=dtype))


def test_a_closure():
    pair = Pair("Adam", "for-loop")
    steps = [torch.compile(pair.ours.step), pair.stock.step]
    for _ in range(3):
        losses = []
        for optimizer, step, path in zip(pair.both, steps, ("compiled", "stock")):

            def closure(optimizer=optimizer):
                optimizer.zero_grad()
                loss = params_of(optimizer)[0].square().sum()
                loss.backward()
                return loss

            step_checked(optimizer, path, lambda: losses.append(step(closure)))  # noqa: B023
        torch.testing.assert_close(*losses)
    assert_same(pair.ours, pair.stock)


def test_grad_scale_set_inside_the_function():
    def train(optimizer, scale, found_inf):
        optimizer.grad_scale, optimizer.found_inf = scale * 2, found_inf
        optimizer.step()
        return params_of(optimizer)[0].grad * 1

    param = torch.nn.Parameter(torch.zeros(2))
    optimizer, compiled = (
        oc.SGD([param], fused=True, **stateful("SGD"), dampening=0.5),
        torch.compile(train, fullgraph=True),
    )
    for found_inf, expected in [(1.0, 0.0), (0.0, -0.1)]:
        param.grad = torch.full((2,), 8.0)
        grad = compiled(optimizer, torch.tensor(2.0), torch.tensor(found_inf))
        torch.testing.assert_close(param.data, torch.full((2,), expected))
    assert grad.tolist() == [2, 2]


def test_differentiable_stays_differentiable():
    start = torch.ones(3, requires_grad=True)
    param = start.clone()
    param.grad = start * 2
    torch.compile(oc.SGD([param], lr=0.25, differentiable=True).step)()
    assert torch.autograd.grad(param.sum(), start)[0].tolist() == [0.5] * 3


@pytest.mark.filterwarnings("ignore::optim_compile.FallbackWarning")
def test_a_parameter_that_falls_back_gets_its_version_bumped():
    optimizer = oc.SGD(make_params())
    step, param = torch.compile(optimizer.step, fullgraph=True), params_of(optimizer)[0]
    set_grads(params_of(optimizer), 0)
    param.grad = param.grad[:1].expand_as(param)
    step()
    before = param._version
    step_checked(optimizer, "compiled", step)
    assert param._version > before


def test_a_group_appended_before():
    def train(optimizer, params, value):
        if len(optimizer.param_groups) == 1:
            first = optimizer.param_groups[0]
            optimizer.param_groups.append({**first, "params": [first["params"].pop()], "lr": 0.3})
        optimizer.step()

    run_both(train)
