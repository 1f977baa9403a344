"""8-bit state, master weights and the options of a group, under `torch.compile`."""

import pytest
import torch
from support import assert_same, make_params, params_of, set_grads, step_checked
from torch.optim.lr_scheduler import ExponentialLR

import optim_compile as oc

PACKED = {"state_dtype": torch.int8, "master_weights": True}


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


BACKENDS = ["aot_eager", *slow("inductor")]


def make(place):
    large, small = make_params([(70, 70), (7,)], torch.bfloat16)
    if place == "options":
        return oc.AdamW([large, small], fused=True, **PACKED)
    return oc.AdamW([{"params": [large], **PACKED}, {"params": [small], "ema_decay": 0.5}], fused=True)


def sums(states):
    return [state[key].double().sum() for state in states for key in sorted(state.keys())]


def alone(optimizer, params, value):
    optimizer.step()


def larger(optimizer, params, value):
    params[0].grad.mul_(0.5)
    optimizer.step()
    return params[0].double().sum()


def reading_after(optimizer, params, value):
    optimizer.step()
    return sums(optimizer.state[param] for param in params)


def reading_before(optimizer, params, value):
    before = sums(optimizer.state.get(param, {}) for param in params)
    return before, reading_after(optimizer, params, value)


def indexing_before(optimizer, params, value):
    return len(optimizer.state[params[0]]), reading_after(optimizer, params, value)


def run_both(function, place, backend="aot_eager", steps=4, before=None, fullgraph=True):
    """Compiled and plain, the function gives the same bits. Yields after each step."""
    ours, plain = both = [make(place) for _ in range(2)]
    schedulers = [ExponentialLR(optimizer, 0.9) for optimizer in both]
    compiled = torch.compile(function, fullgraph=fullgraph, backend=backend)
    for seed in range(steps):
        for optimizer in both:
            set_grads(params_of(optimizer), seed)
            if before:
                before(optimizer, seed)
        value, results = 0.1 * (seed + 1), []
        step_checked(ours, "fused", lambda v=value, r=results: r.append(compiled(ours, params_of(ours), v)))
        torch.testing.assert_close(results[0], function(plain, params_of(plain), value))
        assert_same(ours, plain, rtol=0, atol=0)
        for scheduler in schedulers:
            scheduler.step()
        yield


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("place", ["groups", *slow("options")])
@pytest.mark.parametrize("function", [larger, reading_before, *slow(alone, reading_after, indexing_before)])
def test_a_function_is_one_graph_from_the_first_step_and_under_schedules(function, place, backend, graphs):
    def reschedule(optimizer, seed):
        if place == "groups":
            optimizer.param_groups[1]["ema_decay"] = 1 / (seed + 2)

    counts = [graphs() for _ in run_both(function, place, backend, before=reschedule)]
    # A function that reads the state may need another graph once there is some.
    assert counts[1] == counts[-1] <= (1 if function in (alone, larger) else 2)


def test_the_step_as_the_whole_function(graphs):
    ours, plain = make("groups"), make("groups")
    step = torch.compile(ours.step, fullgraph=True, backend="aot_eager")
    for seed, dtype in enumerate((torch.int8, torch.int8, None)):
        for optimizer in (ours, plain):
            optimizer.param_groups[0].update(lr=0.1 / (seed + 1), state_dtype=dtype)
            set_grads(params_of(optimizer), seed)
        step_checked(ours, "fused", step)
        plain.step()
    assert_same(ours, plain, rtol=0, atol=0)
    assert graphs() == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_decay_that_the_function_sets_applies_at_once(backend, graphs):
    def function(optimizer, params, value):
        optimizer.param_groups[1]["ema_decay"] = value
        optimizer.step()

    counts = [graphs() for _ in run_both(function, "groups", backend)]
    assert counts[1] == counts[-1]


@pytest.mark.slow
@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("function", [alone, larger, reading_after])
def test_a_gradient_of_another_dtype_may_break_the_graph_but_not_the_step(function):
    def widen(optimizer, seed):
        param = params_of(optimizer)[0]
        param.grad_dtype = None
        param.grad = param.grad.float()

    assert len(list(run_both(function, "options", steps=2, before=widen, fullgraph=False))) == 2


@pytest.mark.usefixtures("graphs")
def test_storage_that_the_function_sets_applies_at_once():
    def function(optimizer, params, value):
        optimizer.param_groups[0]["state_dtype"] = torch.int8 if value < 0.15 else None
        optimizer.step()

    assert len(list(run_both(function, "groups", steps=2, fullgraph=False))) == 2


@pytest.mark.slow
@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("how", ["group", "set_options", "decay"])
@pytest.mark.parametrize("function", [larger, reading_after, reading_before])
def test_options_may_change_between_calls(function, how, backend):
    def change(optimizer, seed):
        dtype = None if seed == 2 else torch.int8
        if how == "set_options":
            oc.set_options(optimizer, state_dtype=dtype)
        elif how == "group":
            optimizer.param_groups[0]["state_dtype"] = dtype
        else:
            optimizer.param_groups[0]["ema_decay"] = None if seed < 2 else 0.5

    assert len(list(run_both(function, "options", backend, before=change, fullgraph=False))) == 4
