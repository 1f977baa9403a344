"""Clipping, skipping and averaging equal the recipes that people write by hand, on every path."""

import copy
import math
import pickle

import pytest
import torch
from support import (
    EAGER_PATHS,
    GPU,
    NAMES,
    Recipe,
    assert_same,
    build,
    changes_nothing,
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

ALL = {"max_grad_norm": 2.0, "skip_nonfinite": True, "ema_decay": 0.7}


def beside_recipe(name, path, make=None, **options):
    make = make or (lambda device: make_params(device=device))
    ours = with_options(name, path, make(device_of(path)), stateful(name), **options)
    return ours, Recipe(build(name, "stock", make(device_of(path)), **stateful(name)), **options)


def step_both(ours, recipe, path, seed, edit=None, step=None):
    for side in (ours, recipe.optimizer):
        set_grads(params_of(side), seed)
        if edit:
            edit(params_of(side))
    launches = step_checked(ours, path, step)
    recipe.step()
    recipe.check(ours)
    return launches


def poison(params, value=math.nan):
    params[-1].grad.view(-1)[-1] = value


def shrink(params):
    for param in params:
        param.grad.mul_(0.01)


def drop_first(params):
    params[0].grad = None


@pytest.mark.one_in(3, "fused", "compiled", "triton")
@every_path
@pytest.mark.parametrize("name", [*NAMES, "Adafactor"])
def test_all_three_equal_the_recipe(name, path):
    ours, recipe = beside_recipe(name, path, **ALL)
    for seed, edit in enumerate([poison, drop_first, None, shrink, poison, None, drop_first, None]):
        step_both(ours, recipe, path, seed, edit)
    assert ours.skipped_steps.item() == 2


@pytest.mark.one_in(3, "fused", "compiled", "triton")
@every_path
@pytest.mark.parametrize("option", ALL)
def test_each_alone_over_groups_and_dtypes(option, path):
    def make(device):
        dtypes = (torch.float32, torch.complex64, torch.float64)
        return [
            {"params": make_params(dtype=dtype, device=device), "weight_decay": 0.1 * at}
            for at, dtype in enumerate(dtypes)
        ]

    ours, recipe = beside_recipe("AdamW", path, make, **{option: ALL[option]})
    for seed in range(4):
        for side in (ours, recipe.optimizer):
            set_grads(params_of(side), seed)
        step_checked(ours, path)
        recipe.step()
        recipe.norm = recipe.norm.float()
        recipe.check(ours)


def test_clipping_costs_one_more_launch_and_leaves_the_gradients_alone():
    ours, recipe = beside_recipe("AdamW", "compiled", lambda _: make_params([(3, 3)] * 40), **ALL)
    norms = []
    step_both(ours, recipe, "compiled", 9)
    for seed in range(2):
        assert step_both(ours, recipe, "compiled", seed).total == 2
        norms.append(ours.grad_norm)
    assert norms[0] != norms[1]  # a logged norm is not overwritten
    torch.testing.assert_close(torch.nn.utils.get_total_norm([p.grad for p in params_of(ours)]), norms[1])


@every_backend
def test_the_norm_covers_parameters_that_run_eagerly(path):
    def make(device):
        return [*make_params(device=device), Parameter(torch.ones(4, 6, device=device)[:, ::2])]

    ours, recipe = beside_recipe("Adam", path, make, **ALL)
    with pytest.warns(oc.FallbackWarning, match="layout"):
        for seed, edit in enumerate([None, lambda params: params[-1].grad.fill_(math.inf), None]):
            step_both(ours, recipe, path, seed, edit)


@pytest.mark.one_in(5)
@every_path
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", ["SGD", "NAdam", "Lamb"])
def test_a_skipped_step_changes_nothing(name, bad, path):
    ours = with_options(name, path, make_params(device=device_of(path)), stateful(name), **ALL)
    for taken in range(2):
        set_grads(params_of(ours), 0)
        poison(params_of(ours), bad)
        with changes_nothing(ours):
            ours.step()
        assert len(ours.state) == 3 * taken and ours.param_groups[0].get("step", taken) == taken
        assert ours.skipped_steps.item() == taken + 1 and not ours.grad_norm.isfinite()
        set_grads(params_of(ours), 0)
        step_checked(ours, path)


@every_path
def test_half_precision_gradients_do_not_overflow_the_norm(path):
    (param,) = make_params([(100,)], torch.float16, device_of(path))
    ours = with_options("SGD", path, [param], {}, **ALL)
    param.grad = torch.full_like(param, 30000)
    step_checked(ours, path)
    assert ours.grad_norm.item() == pytest.approx(300000) and ours.skipped_steps.item() == 0


@pytest.mark.parametrize("path", ["fused", "triton", GPU])
@pytest.mark.parametrize("skips", [False, True])
def test_clipping_sees_the_gradients_that_a_scaler_unscales(skips, path):
    device, options = device_of(path), ALL | {"skip_nonfinite": skips}
    ours = oc.AdamW(make_params(device=device), fused=True, **options)
    if path == "triton":
        oc.compile(ours, backend="triton")
    recipe = Recipe(torch.optim.AdamW(make_params(device=device)), **ALL)
    scaler = torch.amp.GradScaler(device, init_scale=1024)
    scaler.scale(torch.ones((), device=device))
    for seed, edit in enumerate([poison, None, poison, None]):
        for side, scale in ((ours, scaler.get_scale()), (recipe.optimizer, 1)):
            set_grads(params_of(side), seed)
            torch._foreach_mul_([param.grad for param in params_of(side)], scale)
            if edit:
                edit(params_of(side))
        step_checked(ours, path, lambda: scaler.step(ours))
        scaler.update()
        recipe.step()
        recipe.check(ours)
    assert scaler.get_scale() == 256 and (not skips or ours.skipped_steps.item() == 2)


@pytest.mark.one_in(4)
@pytest.mark.filterwarnings("ignore::optim_compile.FallbackWarning")
@every_path
@pytest.mark.parametrize("options", [ALL, {"max_grad_norm": 2.0}], ids=["all", "clip"])
@pytest.mark.parametrize("name", ["Adagrad", "SGD"])
def test_sparse_gradients_are_coalesced_for_the_norm_and_every_row_is_averaged(name, options, path):
    def sparsify(params):
        rows = torch.tensor([[4, 0, 4]], device=params[0].device)
        params[0].grad = torch.sparse_coo_tensor(rows, params[0].grad[:3], (5, 3), check_invariants=True)

    device = device_of(path)
    ours = with_options(name, path, make_params(device=device), {"lr": 0.1}, **options)
    recipe = Recipe(build(name, "stock", make_params(device=device), lr=0.1), **options)
    for seed, edit in enumerate([None, sparsify, sparsify]):
        step_both(ours, recipe, path, seed, edit)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("form", ["step", "alone", "reads", "state"])
@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_under_torch_compile(name, form, graphs):
    ours, recipe = beside_recipe(name, "compiled", **ALL)
    first, seen = params_of(ours)[0], []

    def alone():
        ours.step()

    def reads():
        ours.step()
        return ours.grad_norm * 2, ours.skipped_steps + 1

    def state():
        ours.step()
        return ours.state[first]["param_ema"] * 2

    step = torch.compile(
        {"step": ours.step, "alone": alone, "reads": reads, "state": state}[form], fullgraph=True
    )
    for seed, edit in enumerate([None, None, poison, shrink, None]):
        oc.set_options(ours, max_grad_norm=seed + 1.0, ema_decay=0.1 * seed + 0.1)
        recipe.limit, recipe.decay = seed + 1.0, 0.1 * seed + 0.1
        step_both(ours, recipe, "compiled", seed, edit, lambda: seen.append(step()))
        if form == "reads":
            torch.testing.assert_close(
                seen[-1], (recipe.norm * 2, torch.tensor(1 + (seed >= 2))), equal_nan=True
            )
        if form == "state":
            torch.testing.assert_close(seen[-1], ours.state[first]["param_ema"] * 2)
    assert graphs() == 1 and ours._stepper.kernel_count == 1


@every_path
def test_options_can_join_a_run_and_leave_it(path):
    ours = build("Adam", path, make_params(device=device_of(path)), lr=0.05)
    recipe = Recipe(build("Adam", "stock", make_params(device=device_of(path)), lr=0.05))
    step_both(ours, recipe, path, 0)
    oc.set_options(ours, **ALL)
    recipe = Recipe(recipe.optimizer, **ALL)
    step_both(ours, recipe, path, 1)
    oc.set_options(ours, max_grad_norm=None)
    recipe.limit = math.inf
    step_both(ours, recipe, path, 2)


@pytest.mark.parametrize("path", [*EAGER_PATHS, "fused", "compiled"])
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))]
)
def test_a_copy_keeps_its_options(duplicate, path):
    ours, recipe = beside_recipe("AdamW", path, **ALL)
    step_both(ours, recipe, path, 0, poison)
    oc.set_options(ours, max_grad_norm=0.5)
    ours, recipe.limit = duplicate(ours), 0.5
    step_both(ours, recipe, path, 1)
    assert ours.skipped_steps.item() == 1


def test_a_copy_keeps_its_options_even_if_the_class_restores_itself():
    class RestoresItself(torch.optim.AdamW):
        def __setstate__(self, state):
            vars(self).update(state, _optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={})
            self._patch_step_function()

    ours = copy.deepcopy(oc.compile(RestoresItself(make_params()), **ALL))
    step_both(ours, Recipe(torch.optim.AdamW(make_params()), **ALL), "compiled", 0)


def test_without_the_option_a_groups_own_skipped_steps_are_left_alone():
    ours = oc.compile(Plain(make_params()))
    ours.param_groups[0]["skipped_steps"] = 3
    ours.load_state_dict(ours.state_dict())
    assert ours.param_groups[0]["skipped_steps"] == 3


def test_compile_adds_to_the_constructors_options_and_a_copy_keeps_them():
    ours = oc.compile(oc.AdamW(make_params(), ema_decay=0.7), max_grad_norm=2.0)
    for optimizer in (ours, copy.deepcopy(ours)):
        recipe = Recipe(torch.optim.AdamW(make_params()), max_grad_norm=2.0, ema_decay=0.7)
        step_both(optimizer, recipe, "compiled", 0)


class Plain(torch.optim.Optimizer):
    """It has no rule, and starts its state when that is empty."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})

    @torch.no_grad()
    def step(self, closure=None):
        loss = None if closure is None else closure()
        for param in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            if not self.state[param]:
                self.state[param]["sum"] = torch.zeros_like(param)
            param.sub_(self.state[param]["sum"].add_(param.grad), alpha=0.1)
        return loss


def test_an_optimizer_without_a_rule_gets_them_unfused():
    ours, recipe = oc.compile(Plain(make_params()), backend="cpp", **ALL), Recipe(Plain(make_params()), **ALL)
    for seed, edit in enumerate([poison, None, shrink, poison, None]):
        step_both(ours, recipe, "stock" if edit is poison else "compiled", seed, edit)
    restored = oc.compile(Plain(params_of(ours)), **ALL)
    restored.load_state_dict(ours.state_dict())
    assert_same(restored, ours, rtol=0, atol=0)
    assert restored.skipped_steps.item() == 2


def test_without_a_rule_a_closures_gradients_are_clipped_but_cannot_be_skipped():
    ours, recipe = oc.compile(Plain(make_params()), max_grad_norm=2.0), Recipe(Plain(make_params()), 2.0)
    for seed in range(3):
        ours.step(lambda seed=seed: set_grads(params_of(ours), seed))
        set_grads(params_of(recipe.optimizer), seed)
        recipe.step()
        recipe.check(ours)
    oc.set_options(ours, skip_nonfinite=True)
    with changes_nothing(ours), pytest.raises(ValueError, match="closure cannot be skipped"):
        ours.step(lambda: None)


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (
            torch.optim.Adam,
            {"max_grad_norm": 0},
            ValueError,
            "max_grad_norm must be None or a number above 0",
        ),
        (torch.optim.Adam, {"max_grad_norm": math.nan}, ValueError, "max_grad_norm must be"),
        (torch.optim.Adam, {"max_grad_norm": "1"}, ValueError, "max_grad_norm must be"),
        (torch.optim.Adam, {"ema_decay": 1.5}, ValueError, "ema_decay must be None or from 0 to 1, not 1.5"),
        (torch.optim.Adam, {"ema_decay": True}, ValueError, "ema_decay must be"),
        (torch.optim.Adam, {"state_dtype": torch.float16}, ValueError, "state_dtype must be"),
        (torch.optim.Adam, {"skip_nonfinite": "no"}, ValueError, "True or False"),
        (torch.optim.Adam, {"max_norm": 1.0}, TypeError, "'max_norm'; the options are max_grad_norm"),
        (
            lambda p: torch.optim.Adam(p, differentiable=True),
            {"ema_decay": 0.9},
            ValueError,
            "differentiable",
        ),
        (Plain, {"state_dtype": torch.bfloat16}, ValueError, "Plain has no rule"),
        (Plain, {"stochastic_rounding": True}, ValueError, "Plain has no rule"),
    ],
)
def test_what_cannot_work_is_refused(make, options, error, message):
    optimizer = make(make_params())
    before = type(optimizer)
    with pytest.raises(error, match=message):
        oc.compile(optimizer, **options)
    assert type(optimizer) is before


def test_an_option_in_a_group_is_not_silently_ignored():
    with pytest.warns(UserWarning, match="`max_grad_norm` applies to the whole optimizer"):
        oc.Adam([{"params": make_params(), "max_grad_norm": 0.9}])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["AdamW", "Adafactor", "Lamb"])
def test_no_step_after_the_first_waits_for_the_card(name):
    ours = with_options(name, "fused", make_params(device="cuda"), {}, **ALL, state_dtype=torch.bfloat16)
    set_grads(params_of(ours), 0)
    ours.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        ours.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert ours.grad_norm.item() > 0
