"""Steps on the emulated card, where Triton's compiled code and our host code for a GPU run against torch."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from emulated_card import ORDERS, emulated_card
from emulator import GpuFault
from support import (
    GPU,
    SUPPORTED_CONFIGS,
    Recipe,
    assert_same,
    device_of,
    fullest_config,
    make_params,
    params_of,
    set_grads,
    with_decay_groups,
)
from torch.nn import Parameter
from torch.testing._internal.two_tensor import TwoTensor
from unruled import UNRULED

import optim_compile as oc
from optim_compile.lowerings.triton import printer, tasks
from optim_compile.runtime import cards, kernels
from optim_compile.tools.harness import counts
from optim_compile.tools.harness.checks import ConfigCheck
from optim_compile.tools.harness.launches import count_launches

# Between them these have each kind of kernel. The tests below add clipping, Lamb and Adafactor.
QUICK = [*map(fullest_config, ("SGD", "RAdam", "Muon", "LBFGS", "SparseAdam")), *UNRULED]
QUICK_CASES = [(config.name, ORDERS[at % 2]) for at, config in enumerate(QUICK)]
CASES = [
    pytest.param(
        config,
        order,
        id=f"{config.name}-{order}",
        marks=() if (config.name, order) in QUICK_CASES else pytest.mark.slow,
    )
    for config in (*SUPPORTED_CONFIGS, *UNRULED)
    for order in ORDERS
]
CLIPPED = {"max_grad_norm": 1.0, "skip_nonfinite": True}


@pytest.mark.parametrize(("config", "order"), CASES)
def test_a_config_of_the_harness_passes(config, order):
    with emulated_card(order) as card:
        result = ConfigCheck(config, torch.float32, stock=False).run("triton")
        assert (result.problems, result.fallbacks, result.parity) == ([], [], True)
        assert card.gpu.log and result.uploads > 0
    if config not in UNRULED:
        assert result.launches == counts.read(counts.SHIPPED)[config.name]["triton"]


def awkward_params(device="cpu"):
    """They have many blocks, tails, split folds, tiny matrices, no elements, or an address off the grid."""
    shapes = [
        (1100, 9),
        (9, 1100),
        (40, 30, 3, 3),
        (130, 70),
        (4096,),
        (2051,),
        (1,),
        (0,),
        (3000,),
        (50, 44),
    ]
    params = make_params(shapes, device=device)
    for param in params[-2:]:
        param.data = torch.cat([param.new_zeros(1), param.data.flatten()])[1:].view(param.shape)
    return params


def pair(cls, reference, params=make_params, arguments=(), **options):
    """Ours, and a `Recipe` around an eager optimizer."""
    ours, theirs = (kind(with_decay_groups(params()), **dict(arguments)) for kind in (cls, reference))
    return oc.compile(ours, backend="triton", strict=True, **options), Recipe(theirs, **options)


adamw_pair = partial(pair, torch.optim.AdamW, torch.optim.AdamW)


def step_both(ours, recipe, seed):
    for side in (ours, recipe.optimizer):
        set_grads(params_of(side), seed)
        params_of(side)[seed % len(params_of(side))].grad = None
    recipe.step()
    with count_launches() as launches:
        ours.step()
    return launches


def timm_lamb(params):
    return pytest.importorskip("timm.optim").Lamb(params)


@pytest.mark.parametrize("order", [*ORDERS, GPU])
@pytest.mark.parametrize(
    ("cls", "reference", "options", "expected"),
    [
        (torch.optim.AdamW, torch.optim.AdamW, {}, 2),
        (torch.optim.AdamW, torch.optim.AdamW, CLIPPED, 3),
        (torch.optim.Adafactor, torch.optim.Adafactor, {}, 8),
        (oc.Lamb, timm_lamb, {}, 5),
    ],
    ids=["AdamW", "clipped", "Adafactor", "Lamb"],
)
def test_two_groups_of_awkward_shapes_share_their_launches(cls, reference, options, expected, order):
    def params():  # Torch's Adafactor divides by the number of elements.
        return [
            param for param in awkward_params(device_of(order)) if param.numel() or cls is torch.optim.AdamW
        ]

    with nullcontext() if order == "gpu" else emulated_card(order) as card:
        ours, recipe = pair(cls, reference, params, **options)
        for seed in range(4):
            launches = step_both(ours, recipe, seed)
            assert_same(ours, recipe.optimizer)
        assert (launches.kernels, launches.aten, launches.uploads) == (expected, [], 1)
        assert card is None or len(card.gpu.log) == 4 * expected
    if options:
        recipe.check(ours)


def test_a_step_uploads_only_what_has_changed_and_allocates_no_host_memory(card):
    ours, _ = adamw_pair(**CLIPPED)
    set_grads(params_of(ours), 0)
    uploads = []
    for lr in (0.1, 0.1, 0.1, 0.2, 0.2):
        ours.param_groups[0]["lr"] = lr
        with count_launches() as launches:
            ours.step()
        uploads.append(launches.uploads)
    assert uploads == [1, 1, 0, 1, 0]  # The second step is the first whose state is not new.
    for lr in (0.3, 0.4, 0.5):
        ours.param_groups[0]["lr"], buffers = lr, card.pinned_buffers
        ours.step()
        assert card.pinned_buffers == buffers


def test_queued_steps_keep_their_own_tables(card):
    ours, recipe = adamw_pair(**CLIPPED)
    step_both(ours, recipe, 0), step_both(ours, recipe, 1)
    before, alive = params_of(ours)[0].detach().clone(), []
    with card.gpu.stalled():
        for seed in range(2, 8):
            for side in (ours, recipe.optimizer):
                side.param_groups[0]["lr"] = 0.01 * seed
            step_both(ours, recipe, seed)
            alive += [param.grad for param in params_of(ours)]  # A card would free them in order.
        assert params_of(ours)[0].equal(before)
    recipe.check(ours)


def test_a_step_follows_the_current_stream(card):
    ours, recipe = adamw_pair()
    for seed, stream in enumerate((0, 0, 7, 7, 0)):
        card.gpu.stream = stream
        step_both(ours, recipe, seed)
    recipe.check(ours)


def feed(ours, recipe, seed, lr, is_finite=True):
    """In place, since a graph has the addresses."""
    set_grads(params_of(recipe.optimizer), seed)
    params_of(recipe.optimizer)[0].grad[0, 0] = 1.0 if is_finite else torch.inf
    for mine, theirs in zip(params_of(ours), params_of(recipe.optimizer)):
        mine.grad = theirs.grad.clone() if mine.grad is None else mine.grad.copy_(theirs.grad)
    for mine, theirs in zip(ours.param_groups, recipe.optimizer.param_groups):
        mine["lr"].fill_(lr)
        theirs["lr"] = lr
    recipe.step()


def test_replays_and_plain_steps_take_turns_and_all_update_the_readings(card):
    ours, recipe = adamw_pair(**CLIPPED)
    for group in ours.param_groups:
        group["lr"] = torch.tensor(0.0)
    feed(ours, recipe, 0, 0.01)
    ours.step()
    with card.gpu.capture() as graph:
        ours.step()
    for seed, step in enumerate((graph.replay, ours.step, graph.replay, graph.replay, ours.step), 1):
        feed(ours, recipe, seed, 0.01 * seed, is_finite=seed != 3)
        step()
        recipe.check(ours)
        assert ours.skipped_steps == (seed >= 3)


def test_a_replay_advances_a_clock_unless_it_skips(card):
    ours = oc.compile(oc.Lamb(with_decay_groups(make_params())), backend="triton", skip_nonfinite=True)
    set_grads(params_of(ours), 0)
    ours.step()
    with card.gpu.capture() as graph:
        ours.step()
    for value, steps in ((1.0, 2), (torch.nan, 2), (1.0, 3)):
        params_of(ours)[-1].grad[0] = value
        graph.replay()
        assert [group["step"] for group in ours.param_groups] == [steps, steps]


@pytest.mark.parametrize("options", [{}, CLIPPED], ids=["plain", "clipped"])
def test_the_kernels_unscale_and_skip_for_a_grad_scaler(options, card):
    ours, recipe = adamw_pair(**options)
    for seed, found_inf in enumerate((1.0, 0.0, 1.0, 0.0)):
        ours.grad_scale, ours.found_inf = torch.tensor(8.0), torch.tensor(found_inf)
        for side in (ours, recipe.optimizer):
            set_grads(params_of(side), seed)
        for param in params_of(ours):
            param.grad *= 8
        launched = card.gpu.launches
        ours.step()
        assert card.gpu.launches > launched
        if not found_inf:
            recipe.step()
        assert_same(ours, recipe.optimizer)


@pytest.fixture
def own_kernels(monkeypatch, tmp_path):
    """What a test builds here reaches no other."""
    monkeypatch.setenv("OPTIM_COMPILE_CACHE", str(tmp_path))
    for loaded in ("_loaded", "_joint"):
        monkeypatch.setattr(kernels, loaded, {})


def with_source_edited(old, new):
    def edited(*arguments):
        module = generate(*arguments)
        assert old in module.source
        return module._replace(source=module.source.replace(old, new))

    generate = printer.generate
    return mock.patch.object(printer, "generate", edited)


@pytest.mark.parametrize(
    ("fault", "planted"),
    [
        ("misaligned access", lambda: with_source_edited(") & 15) == 0)", ") & 3) == 0)")),
        (
            "load out of bounds",
            lambda: with_source_edited("inside = steps < count\n", "inside = steps <= count\n"),
        ),
        ("race between programs", lambda: mock.patch.object(tasks.Task, "follows", lambda *_: False)),
    ],
    ids=["misaligned", "out of bounds", "race"],
)
def test_a_fault_that_is_planted_in_our_kernels_is_caught(fault, planted, card, own_kernels):
    params = awkward_params()[-1:] if "misaligned" in fault else make_params([(7,)])
    optimizer = oc.compile(torch.optim.Adagrad(params), backend="triton")
    set_grads(params, 0)
    with planted(), pytest.raises(GpuFault) as caught:
        optimizer.step()
    assert caught.value.kind == fault


def test_a_module_that_cannot_be_built_runs_eagerly_before_any_launch(card, own_kernels):
    ours, recipe = adamw_pair(**CLIPPED)
    oc.compile(ours, backend="triton", strict=False)
    failing = mock.patch.object(cards, "compile_for", side_effect=RuntimeError("no ptxas"))
    with failing, pytest.warns(oc.FallbackWarning, match="Triton failed: no ptxas"):
        for seed in range(3):
            step_both(ours, recipe, seed)
    assert not card.gpu.log
    recipe.check(ours)


def test_a_parameter_that_grows_gets_new_programs(card):
    ours, recipe = pair(torch.optim.SGD, torch.optim.SGD, arguments={"lr": 0.1})
    for seed, size in enumerate((7, 5000, 3), 1):
        for side in (ours, recipe.optimizer):
            side.param_groups[1]["params"][0] = Parameter(torch.ones(size))
        step_both(ours, recipe, 3 * seed)
        assert_same(ours, recipe.optimizer)


def test_a_norm_has_the_same_bits_at_any_alignment(card):
    values, norms = torch.randn(20_000), []
    for offset in (0, 1):
        param = Parameter(torch.zeros(20_000))
        param.grad = torch.empty(20_001)[offset:][:20_000].copy_(values)
        optimizer = oc.compile(torch.optim.SGD([param], 1.0), backend="triton", max_grad_norm=1.0)
        optimizer.step()
        norms.append((optimizer.grad_norm, param.detach()))
    torch.testing.assert_close(*norms, rtol=0, atol=0)
    torch.testing.assert_close(norms[0][0], values.double().norm().float(), rtol=2e-7, atol=0)
    assert card.gpu.log


@pytest.mark.parametrize(
    "held",
    [Parameter, torch.Tensor.half, torch.Tensor.double, lambda x: TwoTensor(x, x.clone())],
    ids=["parameter", "float16", "float64", "subclass without storage"],
)
def test_any_tensor_can_hold_a_hyperparameter_or_the_flag(held, card):
    ours, recipe = pair(torch.optim.SGD, torch.optim.SGD, arguments={"lr": 0.25})
    for group in ours.param_groups:
        group["lr"] = held(torch.tensor(0.25))
    step_both(ours, recipe, 0)
    ours.found_inf = held(torch.tensor(1.0))
    ours.step()
    assert_same(ours, recipe.optimizer)
    assert len(card.gpu.log) == 2
