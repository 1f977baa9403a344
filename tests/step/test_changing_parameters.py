"""When some parameters change, Python looks at those alone, and the result is torch's."""

import random

import pytest
import torch
from support import Pair, every_backend, make_params, params_of, set_grads
from torch.nn import Parameter

import optim_compile as oc
from optim_compile.step import kernel_path


@pytest.fixture
def placed(monkeypatch):
    """The positions that Python has had to look at."""
    found, gather = [], kernel_path.gather

    def recording(work, variants, indices, **options):
        found.extend(indices)
        return gather(work, variants, indices, **options)

    monkeypatch.setattr(kernel_path, "gather", recording)
    return found


@every_backend
def test_each_expert_is_placed_once(path, placed, either_checks):
    pair = Pair("AdamW", path, lambda device: make_params([(3, 2)] * 12, device=device))
    seen = set()
    for seed in range(8):
        active = random.Random(seed).sample(range(12), 3)
        seen.update(active)

        def route(optimizer, params, active=active):
            for index in set(range(12)).difference(active):
                params[index].grad = None

        pair.step(route)
    assert sorted(placed) == sorted(seen)


def grow(optimizer, params):
    for position, old in enumerate(params):
        new = optimizer.param_groups[0]["params"][position] = Parameter(torch.cat([old.data, old.data[:2]]))
        new.grad = torch.cat([old.grad, old.grad[:2]])
        state = optimizer.state.pop(old)
        is_long = {key for key, value in state.items() if value.dim() and len(value) == len(old)}
        optimizer.state[new] = state | {key: torch.cat([state[key], state[key][:2]]) for key in is_long}


@every_backend
@pytest.mark.parametrize("name", ["Adam", "Adafactor"])
def test_longer_parameters_and_state_need_no_python(name, path, placed):
    pair = Pair(name, path, lambda device: make_params([(40, 3), (40,)], device=device))
    pair.step()
    pair.step(grow, times=3)
    assert placed == [0, 1]


def test_a_new_group_and_new_flags_leave_earlier_groups_alone(placed):
    pair = Pair("Adam", "compiled")
    pair.step()
    pair.change(
        lambda optimizer, _: optimizer.add_param_group({"params": make_params([(4,), (5,)]), "lr": 0.2})
    )
    pair.step()
    pair.step(lambda optimizer, _: optimizer.param_groups[1].update(weight_decay=0.1))
    pair.step(lambda optimizer, params: optimizer.state.pop(params[1]))
    assert placed == [0, 1, 2, 3, 4, 3, 4, 1]


def test_moving_a_parameter_to_the_next_group_gives_it_that_groups_rate():
    def groups(device):
        params = make_params([(3,)] * 4)
        return [{"params": params[:2]}, {"params": params[2:], "lr": 0.5}]

    pair = Pair("Adam", "compiled", groups)
    pair.step()
    pair.step(lambda o, _: o.param_groups[1]["params"].insert(0, o.param_groups[0]["params"].pop()))
    pair.step(lambda o, _: o.param_groups[0]["params"].append(o.param_groups[1]["params"].pop(0)))


def test_the_norm_does_not_depend_on_which_gradients_came_first():
    dtypes = [torch.float64, torch.float32, torch.bfloat16] * 7
    params = [param for dtype in dtypes for param in make_params([(37,)], dtype)]
    norms = set()
    for seed in range(4):
        optimizer = oc.SGD(params, lr=0, fused=True, max_grad_norm=1.0)
        for present in (*([param] for param in random.Random(seed).sample(params, 5 * seed)), params[1:]):
            optimizer.zero_grad()
            set_grads(present, 0)
            optimizer.step()
        norms.add(optimizer.grad_norm.item())
    assert len(norms) == 1


def test_one_class_serves_every_value_of_an_option():
    optimizers = [
        oc.compile(torch.optim.AdamW(make_params()), strict=limit > 2, max_grad_norm=limit)
        for limit in (1, 2, 3)
    ]
    assert len(set(map(type, optimizers))) == 1
    for limit, optimizer in enumerate(optimizers, 1):
        set_grads(params_of(optimizer), 0)
        optimizer.step()
        first_moments = [optimizer.state[param]["exp_avg"] for param in params_of(optimizer)]
        assert torch.nn.utils.get_total_norm(first_moments) == pytest.approx(0.1 * limit, rel=1e-4)


def test_an_interrupted_step_leaves_no_launcher_for_the_old_shapes(monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    pair = Pair("Adafactor", "compiled", lambda _: make_params([(40, 3), (40,)]))
    pair.step()
    pair.change(grow)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("optim_compile.runtime.launch.Launch.shapes", interrupt)
        pair.ours.step()
    pair.step()
