"""Checkpoints of 8-bit state and master weights: resumed, converted, and exchanged with torch."""

import copy
import io
import pickle
import warnings
from itertools import permutations

import pytest
import torch
from support import (
    PATHS,
    assert_same,
    changes_nothing,
    device_of,
    make_params,
    params_of,
    set_grads,
    step_checked,
    with_options,
)
from test_checkpoints import either_form, load, save
from torch import bfloat16, float16, float32, int8

import optim_compile as oc

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is", "error:the checkpoint holds", "error::optim_compile.FallbackWarning"
)

SHAPES = [(13, 9, 6, 6), (7,)]  # The first is large enough for 8 bits, and ends in a part of a block.
PACKED = {"state_dtype": int8, "master_weights": True}
STORAGES = {
    "plain": {},
    "int8": {"state_dtype": int8},
    "bfloat16": {"state_dtype": bfloat16},
    "float32": {"state_dtype": float32},
    "master": {"master_weights": True},
    "packed": PACKED,
}
MOMENTS = "exp_avg", "exp_avg_sq"
has_dtype_choice = pytest.mark.skipif(
    not hasattr(torch.optim, "preserve_state_dtype_on_load"), reason="torch 2.16 added it"
)


def make(path="for-loop", dtype=bfloat16, layout=torch.contiguous_format, name="AdamW", **options):
    model = torch.nn.ParameterList(make_params(SHAPES, dtype, device_of(path)))
    model[0].data = model[0].data.contiguous(memory_format=layout)
    arguments = {"lr": 0.01} | ({"momentum": 0.9} if name == "SGD" else {})
    return model, with_options(name, path, model.parameters(), arguments, **options)


def train(optimizer, seeds, path="for-loop"):
    for seed in seeds:
        set_grads(params_of(optimizer), seed)
        step_checked(optimizer, path, optimizer.step)
        optimizer.zero_grad()
    return optimizer


def from_a_file(checkpoint):
    torch.save(checkpoint, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def forms(optimizer, keys=None):
    states = (optimizer.state[param] for param in params_of(optimizer))
    return [{key: (state[key].dtype, state[key].shape) for key in keys or state} for state in states]


def moments(optimizer, dtype=float32):
    return [state[key].to(dtype) for state in optimizer.state_dict()["state"].values() for key in MOMENTS]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.one_in(6)
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("how", ["file", "pickle", "deepcopy"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_resume_is_bit_for_bit(layout, how, path):
    model, first = make(path, layout=layout, **PACKED)
    train(first, [0], path)
    if how == "file":
        other, resumed = make(path, layout=layout, **PACKED)
        other.load_state_dict(model.state_dict())
        resumed.load_state_dict(from_a_file(first.state_dict()))
    else:
        resumed = copy.deepcopy(first) if how == "deepcopy" else pickle.loads(pickle.dumps(first))
    assert resumed.state[params_of(resumed)[0]]["exp_avg"].dtype is int8
    assert_same(resumed, first, rtol=0, atol=0)
    assert_same(train(resumed, [1], path), train(first, [1], path), rtol=0, atol=0)


@pytest.mark.one_in(2)
@either_form
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
@pytest.mark.parametrize("dtype", [bfloat16, float16, float32], ids=str)
def test_a_distributed_checkpoint_resumes_bit_for_bit(dtype, name, flatten, tmp_path):
    (model, first), (other, resumed) = (make(dtype=dtype, name=name, **PACKED) for _ in range(2))
    save(model, train(first, [0, 1]), tmp_path, flatten)
    load(other, resumed, tmp_path, flatten)
    assert_same(resumed, first, rtol=0, atol=0)
    assert_same(train(resumed, [2]), train(first, [2]), rtol=0, atol=0)


def test_a_checkpoint_does_not_depend_on_the_layout():
    first, (_, other) = train(make(**PACKED)[1], [0]), make(layout=torch.channels_last, **PACKED)
    other.load_state_dict(first.state_dict())
    # Only what is far below the largest value of its new block can differ.
    torch.testing.assert_close(moments(other), moments(first), rtol=0, atol=1e-4)
    assert other.state[params_of(other)[0]]["exp_avg"].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.one_in(8)
@pytest.mark.parametrize("dtype", [bfloat16, float16, float32], ids=str)
@pytest.mark.parametrize("how", ["load", "set_options", "group"])
@pytest.mark.parametrize(("before", "after"), list(permutations(STORAGES, 2)))
def test_state_is_converted_between_any_two_storages(before, after, how, dtype):
    (_, ours), (_, native) = (make(dtype=dtype, **STORAGES[name]) for name in (before, after))
    expected, changes = (
        moments(train(ours, [0])),
        {"state_dtype": None, "master_weights": False} | STORAGES[after],
    )
    if how == "load":
        saved, ours = from_a_file(ours.state_dict()), make(dtype=dtype, **STORAGES[after])[1]
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            ours.load_state_dict(saved)
        drops = dtype is not float32 and "master_weights" in STORAGES[before].keys() - STORAGES[after].keys()
        assert sum("holds master weights" in str(found.message) for found in caught) == drops
    elif how == "set_options":
        oc.set_options(ours, **changes)
    else:
        ours.param_groups[0].update(changes)
        ours.step()  # There are no gradients, so this only converts.
    assert forms(ours, MOMENTS) == forms(train(native, [0]), MOMENTS)
    torch.testing.assert_close(moments(ours), expected, rtol=1 / 16, atol=1e-5)
    for mine, theirs in zip(forms(train(ours, [1])), forms(native)):
        assert {
            key: form for key, form in mine.items() if key in theirs or key != "rounding_counter"
        } == theirs


@pytest.mark.parametrize("dtype", [bfloat16, float32], ids=str)
def test_torch_trains_on_from_our_checkpoint_and_we_from_its(dtype):
    model, ours = make(dtype=dtype, **PACKED)
    train(ours, [0, 1])
    stock = torch.optim.AdamW(copy.deepcopy(list(model)))
    stock.load_state_dict(from_a_file(ours.state_dict()))
    assert_equal(moments(stock), [value.float() for value in moments(ours, dtype)])
    train(stock, [2], "stock")
    torch.testing.assert_close(params_of(stock), params_of(train(ours, [2])), rtol=2**-6, atol=1e-3)

    ours.load_state_dict(from_a_file(stock.state_dict()))
    if dtype is bfloat16:  # Torch has cast the remainder, and has moved the weight without it.
        assert not ours.state[model[0]]["param_remainder"].any()
    torch.testing.assert_close(moments(ours), moments(stock), rtol=1 / 16, atol=1e-5)
    assert train(ours, [3]).state[model[0]]["exp_avg"].dtype is int8


@pytest.mark.parametrize("place", ["compile", "group"])
@pytest.mark.parametrize(("storage", "dtype"), [("int8", float32), ("master", bfloat16), ("master", float16)])
def test_what_torch_has_cast_is_refused(storage, dtype, place):
    options = STORAGES[storage]
    model, first = make(dtype=dtype, **options)
    stock = torch.optim.AdamW(model.parameters())
    stock.load_state_dict(from_a_file(train(first, [0]).state_dict()))
    stock.param_groups[0].update(options if place == "group" else {})
    with changes_nothing(stock), pytest.raises(ValueError, match="and then load the checkpoint"):
        oc.compile(stock, **({} if place == "group" else options))


@pytest.mark.parametrize("place", ["compile", "group"])
def test_torchs_own_state_is_packed_by_compile(place):
    stock = train(torch.optim.AdamW(make_params(SHAPES, bfloat16)), [0], "stock")
    expected = moments(stock)
    stock.param_groups[0].update(PACKED if place == "group" else {})
    oc.compile(stock, **({} if place == "group" else PACKED))
    assert forms(stock) == forms(train(make(**PACKED)[1], [0]))
    torch.testing.assert_close(moments(stock), expected, rtol=1 / 16, atol=1e-5)


@has_dtype_choice
@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("dtype", [bfloat16, float16, float32], ids=str)
@pytest.mark.parametrize("storage", STORAGES)
def test_we_convert_packed_state_whatever_torch_would_do(storage, dtype):
    warnings.filterwarnings("ignore", "the checkpoint holds master")
    saved = train(make(dtype=dtype, **PACKED)[1], [0]).state_dict()
    first, second = (make(dtype=dtype, **STORAGES[storage])[1] for _ in range(2))
    first.load_state_dict(from_a_file(saved))
    with torch.optim.preserve_state_dtype_on_load():
        second.load_state_dict(from_a_file(saved))
    assert_same(second, first, rtol=0, atol=0)


@has_dtype_choice
def test_compile_may_follow_a_load_that_preserves_dtypes():
    model, first = make("compiled", **PACKED, ema_decay=0.5)
    train(first, [0], "compiled")
    stock = torch.optim.AdamW(copy.deepcopy(list(model)))
    with pytest.warns(FutureWarning, match="preserve_state_dtype_on_load"):
        stock.load_state_dict(from_a_file(first.state_dict()))
    with torch.optim.preserve_state_dtype_on_load():
        stock.load_state_dict(from_a_file(first.state_dict()))
    oc.compile(stock, **PACKED, ema_decay=0.5)
    assert_same(train(stock, [1], "compiled"), train(first, [1], "compiled"), rtol=0, atol=0)


@pytest.mark.parametrize("path", ["for-loop", pytest.param("fused", marks=pytest.mark.slow)])
def test_a_scaler_skips_and_unscales(path):
    (model, scaled), (_, plain) = (make(path, dtype=float32, state_dtype=int8) for _ in range(2))
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    for seed in (0, 1, 0, 2):
        set_grads(params_of(scaled), seed)
        for param in model:
            param.grad = scaler.scale(param.grad * (1 if seed else torch.inf))
        scaler.step(scaled)
        scaler.update()
    assert_same(scaled, train(plain, [1, 2], path), rtol=0, atol=0)
