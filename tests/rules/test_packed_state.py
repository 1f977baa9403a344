"""8-bit state, master weights and gradients of another dtype, on every path."""

import math
import platform
import shlex
from contextlib import contextmanager

import pytest
import torch
from emulated_card import ORDERS, emulated_card
from support import (
    NAMES,
    assert_same,
    command_of,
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
from optim_compile.lowerings.ir import packing
from optim_compile.runtime import kernels

INT8, MASTER = {"state_dtype": torch.int8}, {"master_weights": True}
RULES = [*NAMES, "Lion", "Lamb", "Adafactor"]
SHAPES = [(70, 61), (7,), (4099,)]
half_dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def trained(name, path, params, steps=3, grad_dtype=None, **options):
    """With `grad_dtype`, the gradients have only the values that this dtype can hold."""
    optimizer = with_options(name, path, params, stateful(name), **options)
    for seed in range(steps):
        set_grads(params, seed)
        for param in params if grad_dtype else ():
            param.grad.copy_(param.grad.to(grad_dtype))
        step_checked(optimizer, path)
    return optimizer


def masters(optimizer):
    return list(oc.master_state_dict(optimizer, torch.nn.ParameterList(params_of(optimizer))).values())


def saved_state(optimizer):
    return optimizer.state_dict()["state"]


@pytest.mark.one_in(9)
@every_path
@half_dtypes
@pytest.mark.parametrize("name", RULES)
def test_master_weights_give_the_bits_of_a_float32_run(name, dtype, path):
    params = make_params(dtype=dtype, device=device_of(path))
    wide = [Parameter(param.detach().float()) for param in params]
    ours, expected = trained(name, path, params, **MASTER), trained(name, path, wide, grad_dtype=dtype)
    torch.testing.assert_close(masters(ours), wide, rtol=0, atol=0)
    torch.testing.assert_close(params, [param.to(dtype) for param in wide], rtol=0, atol=0)
    for mine, theirs in zip(saved_state(ours).values(), saved_state(expected).values()):
        torch.testing.assert_close({key: mine[key] for key in theirs}, theirs, rtol=0, atol=0)


@pytest.mark.one_in(2)
@every_path
@pytest.mark.parametrize("storage", [{}, INT8], ids=["float32", "int8"])
def test_master_weights_clip_skip_and_average_as_float32_does(storage, path):
    options = storage | {"max_grad_norm": 1.0, "skip_nonfinite": True, "ema_decay": 0.9}
    params = make_params(SHAPES, torch.bfloat16, device_of(path))
    wide = [Parameter(param.detach().float()) for param in params]
    ours = trained("AdamW", path, params, **MASTER, **options)
    expected = trained("AdamW", path, wide, grad_dtype=torch.bfloat16, **options)
    params[0].grad[0, 0] = math.inf
    step_checked(ours, path)
    assert ours.skipped_steps == 1
    torch.testing.assert_close(masters(ours), wide, rtol=0, atol=0)
    averages = [[x.state[param]["param_ema"] for param in params_of(x)] for x in (ours, expected)]
    torch.testing.assert_close(*averages, rtol=0, atol=0)


@pytest.mark.one_in(2)
@every_path
@half_dtypes
@pytest.mark.parametrize("storage", [{}, INT8], ids=["float32", "int8"])
def test_overwritten_weights_move_by_no_more_than_their_rounding(storage, dtype, path):
    (param,) = make_params([(4110,)], dtype, device_of(path))
    optimizer = trained("SGD", path, [param], **MASTER, **storage)
    new = torch.tensor([0.0, -0.0, 1.0, -300.0, 1e-7, math.inf], dtype=dtype, device=param.device).repeat(685)
    param.data.copy_(new)
    optimizer.param_groups[0]["lr"] = 0.0
    step_checked(optimizer, path)
    assert param.equal(new) and not masters(optimizer)[0].isnan().any()
    finite = new.isfinite()
    torch.testing.assert_close(masters(optimizer)[0][finite], new[finite].float(), rtol=2**-8, atol=1e-40)


def test_master_weights_follow_torch_where_plain_bfloat16_stalls():
    ours, plain, stock = (
        Parameter(torch.ones(9, dtype=dtype)) for dtype in (*[torch.bfloat16] * 2, torch.float32)
    )
    optimizers = [
        oc.compile(torch.optim.AdamW([ours], 1e-4), **MASTER),
        *(torch.optim.AdamW([x], 1e-4) for x in (plain, stock)),
    ]
    for _ in range(100):
        for optimizer, param in zip(optimizers, (ours, plain, stock)):
            param.grad = torch.ones_like(param)
            optimizer.step()
    torch.testing.assert_close(masters(optimizers[0])[0], stock)
    assert plain[0] == 1 and ours[0] < 0.995


def test_master_weights_take_sparse_gradients():
    tables = [Parameter(torch.ones(50, 8, dtype=dtype)) for dtype in (torch.bfloat16, torch.float32)]
    ours, stock = (
        oc.compile(torch.optim.SparseAdam(tables[:1]), strict=True, **MASTER),
        torch.optim.SparseAdam(tables[1:]),
    )
    for step in range(3):
        for table in tables:
            table.grad = None
            torch.nn.functional.embedding(torch.tensor([step, 7, 7]), table, sparse=True).sum().backward()
        step_checked(ours, "compiled"), stock.step()
    torch.testing.assert_close(masters(ours), tables[1:])


def rounded_reference(name, steps):
    """Ours, and torch's float32 step from the weights and the state that ours had before its last."""
    params, copies = make_params(SHAPES), make_params(SHAPES)
    ours = with_options(name, "for-loop", params, stateful(name), **INT8)
    plain = getattr(torch.optim, name, None) or getattr(oc, name)
    stock = plain(copies, **stateful(name))
    for seed in range(steps):
        if seed:
            stock.load_state_dict(
                torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, ours.state_dict())
            )
            for param, copy in zip(params, copies):
                copy.data.copy_(param)
        for optimizer in (ours, stock):
            set_grads(params_of(optimizer), seed)
            optimizer.step()
    return ours, stock


@pytest.mark.parametrize("name", RULES)
def test_a_step_with_8_bit_state_is_torchs_step_and_then_a_rounding(name):
    ours, stock = rounded_reference(name, steps=3)
    torch.testing.assert_close(params_of(ours), params_of(stock), rtol=2e-5, atol=2e-6)
    for mine, theirs in zip(saved_state(ours).values(), saved_state(stock).values()):
        for key in theirs.keys() - {"rounding_counter"}:
            span = 2**-15 * float(theirs[key].abs().max())
            torch.testing.assert_close(mine[key].float(), theirs[key], rtol=0.126, atol=span)


def assert_nearly_same(actual, expected):
    """Paths differ in the last bit of a float32, which now and then tips a rounding."""
    for mine, theirs in zip(saved_state(actual).values(), saved_state(expected).values()):
        assert mine.keys() == theirs.keys()
        for key in mine.keys() - {"param_remainder"}:
            assert (~mine[key].cpu().isclose(theirs[key], rtol=1e-4, atol=1e-6)).sum() <= 2, key
    for mine, theirs in zip(masters(actual), masters(expected)):
        assert (~mine.cpu().isclose(theirs, rtol=1e-5, atol=1e-5)).sum() <= 4


@pytest.mark.one_in(5)
@pytest.mark.parametrize(
    "path", ["foreach", "compiled", "triton", pytest.param("gpu", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("name", RULES)
def test_every_path_rounds_to_the_same_codes(name, path):
    ours = trained(name, path, make_params(SHAPES, device=device_of(path)), **INT8)
    assert_nearly_same(ours, trained(name, "for-loop", make_params(SHAPES), **INT8))


@pytest.mark.one_in(2)
@pytest.mark.parametrize("order", ORDERS)
def test_packed_kernels_run_on_the_emulated_card(order):
    def params():
        tensors = make_params([*SHAPES, (9000,)], torch.bfloat16)
        tensors[-1].data = tensors[-1].data[1:]  # It is off the grid of vectors.
        return tensors

    options = INT8 | MASTER | {"max_grad_norm": 1.0}
    with emulated_card(order) as card:
        ours = trained("AdamW", "triton", params(), **options)
        assert len(card.gpu.log) == 3 * 3
    assert_nearly_same(ours, trained("AdamW", "for-loop", params(), **options))


def replacing(param, grad, state, h):
    state.unsigned = state.unsigned + 1
    param.copy_(grad)


class Replacing(oc.RuleOptimizer):
    rule = oc.Rule(replacing, (), state=(oc.Buffer("unsigned", in_8_bits="unsigned"),))


@every_backend
def test_a_kernel_splits_any_float32_into_its_nearest_bfloat16_and_a_remainder(path):
    values = torch.randint(-(1 << 31), 1 << 31, (20_011,)).int()
    values[::7], values[::101] = values[::7] & -0x8000, 0x7FFFFFFF
    param = Parameter(torch.zeros(len(values), dtype=torch.bfloat16, device=device_of(path)))
    param.grad_dtype = torch.float32
    param.grad = whole = values.view(torch.float32).to(param.device)
    optimizer = oc.compile(
        Replacing([param], {}, **INT8, **MASTER), backend=None if path == "compiled" else "triton"
    )
    step_checked(optimizer, path)
    torch.testing.assert_close(masters(optimizer)[0], whole, rtol=0, atol=0, equal_nan=True)
    no_tie = (values & 0xFFFF) != 0x8000
    torch.testing.assert_close(param[no_tie], whole[no_tie].bfloat16(), rtol=0, atol=0, equal_nan=True)


def remembering(param, grad, state, h):
    param.copy_(state.signed - state.unsigned)
    state.signed, state.unsigned = grad, grad.abs()


class Remembering(oc.RuleOptimizer):
    rule = oc.Rule(remembering, (), state=tuple(oc.Buffer(x, in_8_bits=x) for x in ("signed", "unsigned")))


@every_backend
def test_kernels_write_and_read_the_codes_of_eager_for_any_value(path):
    assert_codes_of_eager(path)


@pytest.mark.parametrize(
    "compiler", ["clang++", "zig", *["g++ -mno-avx2"] * (platform.machine() == "x86_64")]
)
def test_so_do_those_of_other_compilers_and_processors(compiler, monkeypatch):
    monkeypatch.setenv("CXX", shlex.join(command_of(compiler)))
    monkeypatch.setattr(kernels, "_loaded", {})
    assert_codes_of_eager("compiled")
    test_master_weights_clip_skip_and_average_as_float32_does(INT8, "compiled")


def test_8_bit_state_beside_a_reduction_along_rows_runs_eagerly():
    def normalised(param, grad, state, h):
        param.sub_(state.mean.lerp_(grad, 0.1) / oc.mean_square(grad, -1).sqrt())

    class Normalised(oc.RuleOptimizer):
        rule = oc.Rule(normalised, (), state=(oc.Buffer("mean", in_8_bits="signed"),))

    (param,) = make_params(SHAPES[:1])
    set_grads([param], 0)
    expected = param.detach() - 0.1 * param.grad / param.grad.square().mean(-1, keepdim=True).sqrt()
    with pytest.warns(oc.FallbackWarning, match="8-bit state lies in blocks"):
        Normalised([param], {"fused": True}, **INT8).step()
    torch.testing.assert_close(param, expected)


def assert_codes_of_eager(path):
    bits = torch.randint(-(1 << 31), 1 << 31, (80, 64)).int() >> torch.arange(80)[:, None] % 16
    edges = torch.tensor([0.0, -0.0, 1e-44, math.inf, -math.inf, math.nan, 3.4e38]).repeat_interleave(70)
    values = torch.cat([bits.view(torch.float32).flatten(), edges, torch.randn(999)])
    results = []
    for device, backend in ((device_of(path), "cpp" if path == "compiled" else "triton"), ("cpu", None)):
        param = Parameter(torch.zeros_like(values, device=device))
        param.grad, optimizer = values.to(device), Remembering([param], {}, **INT8)
        if backend:
            oc.compile(optimizer, backend=backend, strict=True)
        for _ in range(2):
            step_checked(optimizer, path if backend else "for-loop")
        state = saved_state(optimizer)[0]
        results.append([param, state["signed"], state["unsigned"]])
    torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True, check_device=False)


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def test_codes_depend_on_neither_the_threads_nor_the_neighbours():
    outcomes = []
    for count in (1, 3):
        with threads(count):
            outcomes.append(
                trained("AdamW", "compiled", make_params([(4099,), (50_001,), (33_333,)]), **INT8)
            )
    assert_same(*outcomes, rtol=0, atol=0)


def final_loss(scales, **options):
    """A noisy quadratic, whose gradient has these scales. The loss leaves them out, as Adam should."""
    generator = torch.Generator().manual_seed(0)
    param = Parameter(torch.randn(scales.shape, generator=generator))
    optimizer = oc.compile(torch.optim.Adam([param], 0.02, eps=1e-30), strict=True, **options)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 600)
    for _ in range(600):
        param.grad = scales * (param.detach() + torch.randn(scales.shape, generator=generator))
        optimizer.step()
        schedule.step()
    return param.detach().square().mean().item()


@pytest.mark.parametrize(
    "scales",
    [
        lambda: torch.full((128, 64), 1e-14),
        lambda: 10 ** (-4 * torch.rand(128, 64)),
        lambda: (10 ** (-8 * torch.rand(128, 1))).expand(128, 64),
        lambda: (10 ** (-3 * torch.rand(400, 1))).expand(400, 20),
    ],
    ids=["tiny", "neighbours", "rows", "short rows"],
)
def test_8_bit_state_trains_like_float32(scales):
    scales = scales()
    expected = final_loss(scales)
    assert expected < 0.02 and final_loss(scales, **INT8) == pytest.approx(expected, rel=0.1)


def test_an_element_whose_gradient_has_ended_comes_to_rest():
    param = Parameter(torch.zeros(4096))
    optimizer = oc.compile(torch.optim.Adam([param]), strict=True, **INT8)
    for step in range(300):
        param.grad, before = torch.randn(4096), param.detach().clone()
        param.grad[::2] *= step < 5
        optimizer.step()
    assert param[::2].equal(before[::2]) and not param[1::2].equal(before[1::2])


def bytes_of(optimizer):
    tensors = [
        x for param in params_of(optimizer) for x in (param, param.grad, *optimizer.state[param].values())
    ]
    return sum(x.nbytes for x in tensors) / sum(param.numel() for param in params_of(optimizer))


def test_adamw_takes_half_the_bytes():
    optimizer = trained("AdamW", "compiled", make_params([(256, 256)], torch.bfloat16), **INT8, **MASTER)
    assert bytes_of(optimizer) == pytest.approx(8 + 4 / packing.BLOCK, abs=0.001)


@pytest.mark.parametrize(
    ("name", "arguments", "wide"),
    [
        ("Adagrad", {}, {"sum"}),
        ("ASGD", {}, {"ax"}),
        ("RMSprop", {"centered": True, "momentum": 0.9}, {"square_avg", "grad_avg"}),
        ("AdamW", {"ema_decay": 0.9}, {"param_ema"}),
    ],
)
def test_small_tensors_and_what_8_bits_would_harm_stay_in_float32(name, arguments, wide):
    large, small = params = make_params(SHAPES[:2], torch.bfloat16)
    optimizer = getattr(oc, name)(params, **arguments, **INT8)
    set_grads(params, 0)
    optimizer.step()
    assert {key for key, x in optimizer.state[large].items() if x.dim() and x.dtype is torch.float32} == wide
    assert {x.dtype for x in optimizer.state[small].values() if x.dim()} == {torch.float32}


@pytest.mark.parametrize("path", ["for-loop", "compiled"])
def test_state_is_widened_for_a_sparse_gradient(path):
    (param,), (copy,) = make_params(SHAPES[:1]), make_params(SHAPES[:1])
    ours, stock = (
        with_options("SGD", path, [param], stateful("SGD"), **INT8),
        torch.optim.SGD([copy], **stateful("SGD")),
    )
    for is_sparse in (False, True):
        for own in (param, copy):
            own.grad = torch.ones_like(own).to_sparse(1) if is_sparse else torch.ones_like(own)
        with pytest.warns(oc.FallbackWarning) if is_sparse and path == "compiled" else threads(1):
            ours.step()
        stock.step()
        assert ours.state[param]["momentum_buffer"].dtype is (torch.float32 if is_sparse else torch.int8)
    assert "momentum_buffer_scale" not in ours.state[param]
    torch.testing.assert_close(param, copy)


def test_a_buffer_of_a_users_rule_stays_wide_until_it_is_declared():
    class Undeclared(oc.RuleOptimizer):
        rule = oc.Rule(
            remembering, (), state=(oc.Buffer("signed"), oc.Buffer("unsigned", in_8_bits="unsigned"))
        )

    (param,) = make_params(SHAPES[:1])
    with pytest.warns(UserWarning, match="leaves 'signed' in float32"):
        optimizer = Undeclared([param], {}, **INT8)
    set_grads([param], 0)
    optimizer.step()
    assert [optimizer.state[param][key].dtype for key in ("signed", "unsigned")] == [
        torch.float32,
        torch.uint8,
    ]


@pytest.mark.parametrize("damage", ["short", "missing", "wide"])
@pytest.mark.parametrize("path", ["for-loop", "compiled"])
def test_scales_that_do_not_fit_are_refused(damage, path, either_checks):
    (param,) = make_params(SHAPES[:1])
    optimizer = trained("Lion", path, [param], **INT8)
    state, before = optimizer.state[param], param.detach().clone()
    scales = state.pop("exp_avg_scale")
    if damage != "missing":
        state["exp_avg_scale"] = scales[:-1].clone() if damage == "short" else scales.float()
    with pytest.raises((RuntimeError, KeyError), match="exp_avg_scale"):
        optimizer.step()
    assert param.equal(before)


@pytest.mark.one_in(3)
@every_path
@pytest.mark.parametrize(
    ("dtype", "grad_dtype", "options"),
    [
        (torch.float32, torch.bfloat16, {}),
        (torch.float32, torch.float16, {"max_grad_norm": 1.0}),
        (torch.bfloat16, torch.float32, MASTER),
        (torch.float64, torch.float32, {}),
    ],
    ids=str,
)
def test_gradients_of_another_dtype_count_at_their_value(dtype, grad_dtype, options, path):
    params = make_params(dtype=dtype, device=device_of(path))
    wide = [
        Parameter(param.detach().to(torch.promote_types(dtype, torch.float32), copy=True)) for param in params
    ]
    ours, stock = with_options("AdamW", path, params, {}, **options), torch.optim.AdamW(wide)
    for seed in range(3):
        set_grads(wide, seed)
        for param, copy in zip(params, wide):
            param.grad_dtype = grad_dtype
            param.grad = copy.grad.to(grad_dtype, copy=True)
            copy.grad.copy_(param.grad)
        torch.nn.utils.clip_grad_norm_(wide, options.get("max_grad_norm", math.inf))
        step_checked(ours, path), stock.step()
    torch.testing.assert_close(masters(ours), wide, rtol=2e-5, atol=2e-6)
    moments = [[x.state[param]["exp_avg"] for param in params_of(x)] for x in (ours, stock)]
    torch.testing.assert_close(*moments, rtol=2e-5, atol=2e-6)


@pytest.mark.parametrize("path", ["for-loop", "foreach", "compiled"])
def test_the_norm_of_narrower_gradients_is_not_rounded(path):
    (param,) = make_params([(999,)])
    param.grad_dtype = torch.bfloat16
    param.grad = torch.randn(999).bfloat16()
    optimizer = with_options("SGD", path, [param], {}, max_grad_norm=1.0)
    step_checked(optimizer, path)
    torch.testing.assert_close(optimizer.grad_norm, param.grad.float().norm())


@pytest.mark.parametrize("path", ["for-loop", "compiled"])
def test_a_step_in_backward_gives_the_same_bits(path):
    outcomes = []
    for in_backward in (False, True):
        params = make_params(SHAPES, torch.bfloat16)
        groups = [{"params": params[:2]}, {"params": params[2:], "state_dtype": None, "ema_decay": 0.9}]
        outcomes.append(optimizer := with_options("AdamW", path, groups, {}, **INT8, **MASTER))
        if in_backward:
            oc.step_in_backward(optimizer, bucket_bytes=1)
        for _ in range(3):
            before = params[0].detach().clone()
            sum(param.square().sum() for param in params).backward()
            assert params[0].equal(before) is not in_backward
            optimizer.step()
            optimizer.zero_grad()
    assert_same(*outcomes, rtol=0, atol=0)
    states = [optimizer.state[param] for param in (params[0], params[2])]
    assert [(x["exp_avg"].dtype, "param_ema" in x) for x in states] == [
        (torch.int8, False),
        (torch.float32, True),
    ]
