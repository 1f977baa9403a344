"""Kernels write through addresses. Whatever happens between steps, the result is eager's or an error."""

import copy
import gc
import random
import weakref

import pytest
import torch
from support import (
    Pair,
    assert_same,
    build,
    changes_nothing,
    device_of,
    every_backend,
    every_optimizer,
    every_path,
    make_params,
    params_of,
    set_grads,
    step_checked,
)
from torch.nn import Parameter
from torch.testing._internal.two_tensor import TwoTensor

import optim_compile as oc

may_fall_back = pytest.mark.filterwarnings("ignore::optim_compile.FallbackWarning")


@pytest.mark.one_in(6, "triton")
@every_path
@every_optimizer
def test_a_different_subset_has_gradients_each_step(name, path):
    pair = Pair(name, path, lambda device: make_params([(3, 2), (5,), (), (4,), (2100,)], device=device))
    for seed in range(10):
        missing = random.Random(seed).sample(range(5), seed % 4 + (seed < 2))

        def drop(optimizer, params, missing=missing):
            for index in missing:
                params[index].grad = None

        pair.step(drop)


@pytest.mark.parametrize("count", [3, 100])
def test_a_gradient_that_moves_into_written_memory_is_found_among_few_or_many(count):
    def alias(optimizer, params):
        params[0].grad = params[-1].detach()

    pair = Pair("Adam", "compiled", lambda _: make_params([(0,), (4,)] * count)[1:])
    pair.step(times=2)
    pair.step(lambda optimizer, params: setattr(params[2], "grad", None))
    with pytest.warns(oc.FallbackWarning, match="shares memory"):
        pair.step(alias)


def reassign_data(optimizer, params):
    params[0].data = torch.randn_like(params[0])


def resize_with_its_state(optimizer, params):
    params[1].grad = None
    params[1].data = torch.randn(3000).to(params[1].device)
    optimizer.state.pop(params[1])


def shrink_in_place(optimizer, params):
    params[1].grad = None
    for tensor in (params[1], *(v for v in optimizer.state[params[1]].values() if v.dim())):
        tensor.data = tensor.data[:2]


def change_dtype(optimizer, params):
    for param in params:
        param.data = param.data.double()
    optimizer.load_state_dict(optimizer.state_dict())


def add_group(optimizer, params):
    optimizer.add_param_group({"params": make_params([(9,)], device=params[0].device), "lr": 0.3})


def replace_a_parameter(optimizer, params):
    optimizer.param_groups[0]["params"][0] = Parameter(torch.randn_like(params[0]))


def reorder_parameters(optimizer, params):
    optimizer.param_groups[0]["params"].reverse()


def replace_a_state_tensor(optimizer, params):
    optimizer.state[params[0]]["exp_avg"] = torch.randn_like(params[0])


def move_a_state_tensor(optimizer, params):
    optimizer.state[params[0]]["exp_avg"].data = torch.randn_like(params[0])


def replace_the_counter(optimizer, params):
    optimizer.state[params[2]]["step"] = torch.tensor(50.0, dtype=torch.float64)


def reset_one_state(optimizer, params):
    optimizer.state[params[0]] = {}


def clear_all_state(optimizer, params):
    optimizer.state.clear()


def reload(optimizer, params):
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


def flip_a_flag(optimizer, params):
    optimizer.param_groups[0].update(maximize=True, weight_decay=0.2)


def edit_betas_in_place(optimizer, params):
    optimizer.param_groups[0]["betas"] = [0.5, 0.6]
    optimizer.zero_grad()
    optimizer.step()
    optimizer.param_groups[0]["betas"][0] = 0.1


@pytest.mark.one_in(3, "triton")
@every_path
@pytest.mark.parametrize(
    "change",
    [
        *(
            reassign_data,
            resize_with_its_state,
            shrink_in_place,
            change_dtype,
            add_group,
            replace_a_parameter,
        ),
        *(reorder_parameters, replace_a_state_tensor, move_a_state_tensor, replace_the_counter),
        *(reset_one_state, clear_all_state, reload, flip_a_flag, edit_betas_in_place),
    ],
)
def test_changes_between_steps(change, path):
    pair = Pair("Adam", path)
    pair.step(times=2)
    pair.change(change)
    pair.step(times=2)


@pytest.mark.gpu
def test_the_model_changes_device():
    def move(optimizer, params):
        for param in params:
            param.grad, param.data = None, param.data.cuda()
        optimizer.load_state_dict(optimizer.state_dict())

    pair = Pair("Adam", "compiled")
    pair.step()
    pair.change(move)
    pair.step(times=2)


@may_fall_back
@every_path
@pytest.mark.parametrize(
    ("key", "make", "error", "message"),
    [
        ("exp_avg", lambda t: t[:1].clone(), RuntimeError, r"'exp_avg' of .*\[2\] has shape \(1, 3, 4\)"),
        ("exp_avg_sq", lambda t: t.flatten(), RuntimeError, r"has shape \(24,\)"),
        ("exp_avg", lambda t: t.double(), RuntimeError, "'exp_avg' is torch.float64"),
        ("exp_avg", lambda t: t[:1].expand_as(t), RuntimeError, "expanded"),
        ("exp_avg", lambda t: t.tolist(), RuntimeError, "is a list"),
        ("exp_avg_sq", lambda t: None, KeyError, "has no `exp_avg_sq`"),
        ("step", lambda t: t.repeat(2), RuntimeError, "one element"),
    ],
)
def test_bad_state_is_refused_and_nothing_changes(key, make, error, message, path):
    pair = Pair("AdamW", path)
    pair.step()
    pair.change(add_group)
    set_grads(params_of(pair.ours), 5)
    state = pair.ours.state[params_of(pair.ours)[2]]
    good, state[key] = state[key], make(state[key])
    with changes_nothing(pair.ours), pytest.raises(error, match=message):
        pair.ours.step()
    state[key] = good
    pair.step()


@may_fall_back
@every_path
def test_state_on_the_wrong_device_is_refused(path):
    pair = Pair("AdamW", path)
    pair.step()
    state = pair.ours.state[params_of(pair.ours)[2]]
    good, state["exp_avg_sq"] = state["exp_avg_sq"], state["exp_avg_sq"].to("meta")
    with pytest.raises(RuntimeError, match="meta"):
        pair.ours.step()
    state["exp_avg_sq"] = good
    assert_same(pair.ours, pair.stock)


@may_fall_back
@every_path
def test_a_dtype_change_that_eager_accepts_is_accepted(path):
    pair = Pair("SGD", path)
    pair.step()
    pair.change(lambda optimizer, params: setattr(params[0], "data", params[0].data.double()))
    pair.step(times=2)


@may_fall_back
@every_path
def test_a_resized_parameter_with_its_old_gradient_is_refused(path):
    pair = Pair("SGD", path, momentum=0)
    pair.step()
    params_of(pair.ours)[2].data = torch.zeros(5000, device=device_of(path))
    with changes_nothing(pair.ours), pytest.raises(RuntimeError, match="gradient differs"):
        pair.ours.step()


@every_path
@pytest.mark.parametrize("value", [None, "0.1", torch.ones(2)])
def test_a_bad_hyperparameter_in_a_later_group_changes_nothing(value, path):
    pair = Pair("Adam", path)
    pair.change(add_group)
    pair.step()
    pair.ours.param_groups[1]["lr"] = value
    with changes_nothing(pair.ours), pytest.raises((TypeError, RuntimeError)):
        pair.ours.step()


@every_path
def test_a_sparse_gradient_is_refused(path):
    pair = Pair("Adam", path)
    set_grads(params_of(pair.ours), 0)
    params_of(pair.ours)[2].grad = params_of(pair.ours)[2].grad.to_sparse()
    with changes_nothing(pair.ours), pytest.raises(RuntimeError, match="does not support sparse gradients"):
        pair.ours.step()


@every_backend
@pytest.mark.parametrize("freed", [lambda param: param, lambda param: param.grad])
def test_freed_storage_is_refused(freed, path):
    pair = Pair("Adam", path)
    pair.step()
    before = params_of(pair.ours)[0].clone()
    freed(params_of(pair.ours)[1]).untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="was freed"):
        pair.ours.step()
    assert params_of(pair.ours)[0].equal(before)


LAYOUTS = {
    "contiguous": lambda t: t.contiguous(),
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "transposed": lambda t: t.transpose(0, 3).contiguous().transpose(0, 3),
    "strided": lambda t: torch.stack([t, t], -1)[..., 0],
    "negative": lambda t: torch._neg_view(-t),
}


@pytest.mark.one_in(4, "triton")
@may_fall_back
@every_path
@pytest.mark.parametrize("which", ["param", "grad", "exp_avg", "all"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout, which, path):
    def lay_out(optimizer, params):
        param, state = params[0], optimizer.state[params[0]]
        if which in ("param", "all"):
            param.data = LAYOUTS[layout](param.data)
        if which in ("grad", "all"):
            param.grad = LAYOUTS[layout](param.grad)
        for key in {"exp_avg": ["exp_avg"], "all": ["exp_avg", "exp_avg_sq"]}.get(which, []):
            state[key] = LAYOUTS[layout](state[key])

    pair = Pair("AdamW", path, lambda device: make_params([(2, 3, 4, 5), (4,)], device=device))
    pair.step()
    pair.step(lay_out, times=2)


@every_backend
def test_channels_last_stays_in_the_kernel(path):
    def make(device):
        shapes = [(4, 3, 2, 2), (4, 3, 1, 1), (4, 1, 3, 3)]
        return [
            Parameter(p.data.to(memory_format=torch.channels_last))
            for p in make_params(shapes, device=device)
        ]

    def ambiguous_strides(optimizer, params):
        params[1].grad = params[1].grad.flatten().view(4, 3, 1, 1)

    assert not Pair("AdamW", path, make).step(ambiguous_strides, times=2).aten


@may_fall_back
@every_path
def test_an_expanded_gradient(path):
    pair = Pair("AdamW", path)
    pair.step()
    pair.step(lambda optimizer, params: setattr(params[0], "grad", params[0].grad[:1].expand(5, 3)), times=2)


@may_fall_back
@every_path
def test_an_expanded_parameter_is_refused(path):
    optimizer = build("Adam", path, make_params(device=device_of(path)))
    set_grads(params_of(optimizer), 0)
    params_of(optimizer)[2].data = params_of(optimizer)[2].data[:1].expand(2, 3, 4)
    with changes_nothing(optimizer), pytest.raises(RuntimeError, match="expanded"):
        optimizer.step()


@may_fall_back
@every_path
@pytest.mark.parametrize("which", ["param", "grad"])
def test_conjugate_views(which, path):
    def conjugate(optimizer, params):
        if which == "grad":
            params[0].grad = params[0].grad.conj()
        else:
            params[0].data = params[0].data.conj()

    pair = Pair("SGD", path, lambda device: make_params(dtype=torch.complex64, device=device))
    pair.step()
    pair.step(conjugate, times=3)


@every_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_misaligned_views_of_flat_buffers_stay_in_the_kernel(dtype, path):
    sizes, device = [3, 4099, 1, 2048, 77], device_of(path)
    weights, grads = (torch.randn(sum(sizes) + 2, dtype=dtype, device=device) for _ in range(2))
    edges = weights[[0, -1]].clone()
    views = [Parameter(view) for view in weights[1:-1].split(sizes)]
    copies = [Parameter(view.detach().clone()) for view in views]
    ours, aligned = (build("AdamW", path, params, eps=1e-3) for params in (views, copies))
    for _ in range(3):
        for view, clone, grad in zip(views, copies, grads.normal_()[2:].split(sizes)):
            view.grad, clone.grad = grad, grad.clone()
        launches = step_checked(ours, path)
        aligned.step()
    assert not launches.aten
    assert_same(ours, aligned, rtol=0, atol=0)
    assert weights[[0, -1]].equal(edges)


@may_fall_back
@every_backend
def test_overlapping_parameters(path):
    def make(device):
        flat = make_params([(12,)], device=device)[0].data
        return [Parameter(flat[:8]), *make_params([(3,)], device=device), Parameter(flat[4:])]

    Pair("AdamW", path, make).step(times=3)


@may_fall_back
@every_backend
@pytest.mark.parametrize(("reader", "source"), [(0, 0), (0, 1), (1, 0)])
def test_a_gradient_that_comes_to_alias_a_parameter(reader, source, path):
    pair = Pair("AdamW", path, lambda device: make_params([(6,), (6,), (2,)], device=device))
    pair.step(times=2)
    pair.step(lambda optimizer, params: setattr(params[reader], "grad", params[source].detach()), times=2)
    pair.step()


@may_fall_back
@every_backend
def test_a_strided_gradient_that_comes_to_alias_a_kernels_parameter(path):
    pair = Pair("SGD", path, lambda device: make_params([(12,), (6,), (2,)], device=device))
    pair.step(lambda optimizer, params: setattr(params[1], "grad", params[0].grad[::2]), times=2)
    pair.step(lambda optimizer, params: setattr(params[1], "grad", params[0].detach()[::2]), times=2)


@may_fall_back
@every_backend
def test_a_gradient_that_partly_overlaps_its_parameter_is_refused(path):
    flat = torch.randn(9, device=device_of(path))
    optimizer = build("SGD", path, [*make_params(device=device_of(path)), Parameter(flat[:8])])
    set_grads(params_of(optimizer), 0)
    step_checked(optimizer, path)
    params_of(optimizer)[-1].grad = flat[1:]
    with changes_nothing(optimizer), pytest.raises(RuntimeError, match="shares memory"):
        optimizer.step()


@every_backend
def test_parameters_may_share_a_gradient(path):
    pair = Pair("Adam", path, lambda device: make_params([(6,), (6,)], device=device))
    assert not pair.step(lambda optimizer, params: setattr(params[1], "grad", params[0].grad), times=3).aten


@may_fall_back
@every_backend
def test_parameters_that_share_a_counter(path):
    def share(optimizer, params):
        optimizer.state[params[1]]["step"] = optimizer.state[params[0]]["step"]

    pair = Pair("Adam", path)
    pair.step()
    pair.step(share, times=2)


@may_fall_back
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@every_path
@pytest.mark.parametrize("name", ["Adam", "ASGD"])
def test_a_parameter_listed_twice_steps_twice(name, path):
    def make(device):
        params = make_params(device=device)
        return [*params, params[0]]

    Pair(name, path, make).step(times=3)


@pytest.mark.one_in(4, "triton")
@every_path
@every_optimizer
def test_empty_and_zero_dimensional_tensors(name, path):
    Pair(name, path, lambda device: make_params([(0,), (), (3, 0, 2), (1,)], device=device)).step(times=3)
    Pair(name, path, lambda device: make_params([(0,)], device=device)).change(
        lambda optimizer, _: optimizer.step()
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", ["for-loop", "foreach", "compiled", pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_more_than_two_to_the_31_elements(path):
    large = Parameter(torch.zeros(2**31 + 4099, dtype=torch.bfloat16, device=device_of(path)))
    small = Parameter(torch.zeros(3, dtype=torch.bfloat16, device=device_of(path)))
    optimizer = build("SGD", path, [large, small], lr=0.5)
    large.grad, small.grad = torch.ones_like(large), torch.ones_like(small)
    large.grad[-5:] = 4
    step_checked(optimizer, path)
    assert large[:-5].min() == large[:-5].max() == -0.5
    assert large[-5:].tolist() == [-2] * 5
    assert small.tolist() == [-0.5] * 3


def test_a_subclass_without_plain_storage_runs_eagerly():
    wrapped = Parameter(TwoTensor(torch.ones(3), torch.full((3,), 2.0)))
    optimizer = build("SGD", "compiled", [wrapped, *make_params()], lr=0.5, momentum=0.5)
    set_grads(params_of(optimizer)[1:], 0)
    wrapped.grad = TwoTensor(torch.ones(3), torch.ones(3))
    with pytest.warns(oc.FallbackWarning, match="a TwoTensor has no plain storage") as caught:
        step_checked(optimizer, "compiled")
        step_checked(optimizer, "compiled")
    assert len(caught) == 1
    assert (wrapped.a.tolist(), wrapped.b.tolist()) == ([-0.25] * 3, [0.75] * 3)


def test_a_subclass_with_plain_storage_stays_in_the_kernel():
    class Tagged(Parameter):
        pass

    assert not Pair("Adam", "compiled", lambda _: [Tagged(p.data) for p in make_params()]).step(times=2).aten


def test_a_device_without_a_back_end_runs_eagerly():
    ghost = Parameter(torch.empty(3, device="meta"))
    optimizer = build("Adam", "compiled", [ghost, *make_params()])
    set_grads(params_of(optimizer), 0)
    with pytest.warns(oc.FallbackWarning, match="no back end for meta"):
        step_checked(optimizer, "compiled")
    assert optimizer.state[ghost]["step"] == 1


def test_strict_refuses_a_fallback_and_changes_nothing():
    named = [(f"layer{index}", param) for index, param in enumerate(make_params())]
    optimizer = oc.compile(torch.optim.Adam(named), strict=True)
    set_grads(params_of(optimizer), 0)
    named[2][1].grad = named[2][1].grad[:1].expand(2, 3, 4)
    for _ in range(2):
        with changes_nothing(optimizer), pytest.raises(oc.FallbackError, match=r"'layer2'.*dense layout"):
            optimizer.step()


@may_fall_back
def test_inference_tensors_are_refused_as_in_eager():
    with torch.inference_mode():
        optimizer = build("Adam", "compiled", make_params())
        set_grads(params_of(optimizer), 0)
        step_checked(optimizer, "compiled")
    with changes_nothing(optimizer), pytest.raises(RuntimeError, match="inference tensor"):
        optimizer.step()


@every_backend
def test_autograd_catches_a_graph_that_the_step_made_stale(path):
    pair = Pair("Adam", path)
    pair.step()
    stepped, resting, _ = params_of(pair.ours)
    stale, fresh = (stepped * stepped).sum(), (resting * resting).sum()
    versions = [tensor._version for tensor in pair.ours.state[stepped].values()]
    resting.grad = None
    step_checked(pair.ours, path)
    assert all(
        tensor._version > before for tensor, before in zip(pair.ours.state[stepped].values(), versions)
    )
    fresh.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@every_path
def test_nothing_is_kept_alive(path):
    optimizer = build("Adam", path, make_params(device=device_of(path)))
    gc.collect()
    gc.disable()
    try:
        for seed in range(2):
            set_grads(params_of(optimizer), seed)
            optimizer.step()
            grad = weakref.ref(params_of(optimizer)[0].grad)
            optimizer.zero_grad()
            assert grad() is None
        moment = weakref.ref(optimizer.state[params_of(optimizer)[0]]["exp_avg"])
        del optimizer
        assert moment() is None
    finally:
        gc.enable()
