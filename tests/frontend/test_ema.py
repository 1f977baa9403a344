"""Using the average: swapping it in, exporting it, and what becomes of it in checkpoints."""

import copy

import pytest
import torch
from support import device_of, every_path, params_of, set_grads, step_checked, with_options
from torch import nn

import optim_compile as oc


def trained(path="compiled", dtype=torch.float32, steps=3, ema_decay=0.9):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 2))
    model[2].weight = model[0].weight
    model[3].bias.requires_grad_(False)
    model.to(device_of(path), dtype)
    optimizer = with_options("AdamW", path, list(model.parameters()), {"lr": 0.1}, ema_decay=ema_decay)
    for seed in range(steps):
        set_grads([param for param in params_of(optimizer) if param.requires_grad], seed)
        step_checked(optimizer, path)
    return model, optimizer


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_swap_shows_the_average_and_loses_nothing(dtype):
    model, optimizer = trained(dtype=dtype)
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    exported = oc.ema_state_dict(optimizer, model)
    with pytest.raises(KeyError), oc.ema_weights(optimizer, model):
        assert_equal(dict(model.state_dict()), {k: v.to(before[0][k].dtype) for k, v in exported.items()})
        assert not model[0].weight.equal(before[0]["0.weight"])
        model(torch.randn(8, 4, dtype=dtype))  # moves the running statistics
        raise KeyError
    assert_equal((model.state_dict(), optimizer.state_dict()["state"]), before)


def test_the_export_is_a_copy_that_the_model_loads():
    model, optimizer = trained(dtype=torch.bfloat16)
    exported = oc.ema_state_dict(optimizer, model)
    average = optimizer.state[model[0].weight]["param_ema"]
    assert_equal(exported["0.weight"], average)
    assert average.dtype == torch.float32 and exported["0.weight"].data_ptr() != average.data_ptr()
    assert exported["2.weight"] is exported["0.weight"]
    assert_equal([exported["3.bias"], exported["1.running_var"]], [model[3].bias.data, model[1].running_var])
    model.load_state_dict(exported)
    assert_equal(model[0].weight.data, average.bfloat16())


@every_path
def test_the_average_follows_the_stored_weight_and_does_not_freeze_in_bfloat16(path):
    model, optimizer = trained(path, torch.bfloat16, steps=0, ema_decay=0.9999)
    weight = model[0].weight
    expected = weight.detach().double()
    for seed in range(5):
        set_grads([weight], seed)
        step_checked(optimizer, path)
        expected.lerp_(weight.detach().double(), 1e-4)
    torch.testing.assert_close(optimizer.state[weight]["param_ema"].double(), expected, rtol=3e-7, atol=1e-9)


@pytest.mark.parametrize("compiles", [False, True])
def test_a_step_inside_the_swap_is_refused(compiles):
    model, optimizer = trained()
    step = torch.compile(optimizer.step) if compiles else optimizer.step
    with oc.ema_weights(optimizer, model), pytest.raises(RuntimeError, match="inside `ema_weights`"):
        step()
    step_checked(optimizer, "compiled", step)


def test_a_wrong_model_or_no_average_is_an_error():
    model, optimizer = trained()
    with pytest.raises(ValueError, match="none of the model's parameters"):
        oc.ema_state_dict(optimizer, copy.deepcopy(model))
    with (
        pytest.raises(ValueError, match="keeps no average"),
        oc.ema_weights(oc.SGD(model.parameters()), model),
    ):
        pass


def test_a_checkpoint_without_the_option_keeps_the_average_and_says_so():
    model, optimizer = trained(dtype=torch.bfloat16)
    plain = oc.AdamW(model.parameters())
    with pytest.warns(UserWarning, match="holds an average"):
        plain.load_state_dict(optimizer.state_dict())
    assert_equal(oc.ema_state_dict(plain, model), oc.ema_state_dict(optimizer, model))


@every_path
def test_a_checkpoint_without_an_average_starts_one_from_the_weights_loaded_after_it(path):
    source, plain = trained(path, ema_decay=None)
    model, optimizer = trained(path, steps=0, ema_decay=1.0)
    with pytest.warns(UserWarning, match="holds no average"):
        optimizer.load_state_dict(plain.state_dict())
    model.load_state_dict(source.state_dict())
    set_grads([model[0].weight], 0)
    step_checked(optimizer, path)
    assert_equal(oc.ema_state_dict(optimizer, model), source.state_dict())
