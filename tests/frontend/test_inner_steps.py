"""`compile` reaches the step inside a wrapper such as SAM, and the one behind `super().step()`."""

import copy
import gc
import math
import pickle
import sys
import weakref
from unittest.mock import patch

import pytest
import torch
from support import count_kernels, make_params, params_of, set_grads
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import SGD, Optimizer

import optim_compile as oc

SETTINGS = {"lr": 0.1, "momentum": 0.9}
OPTIONS = {"max_grad_norm": 0.5, "skip_nonfinite": True, "ema_decay": 0.75}

pytestmark = pytest.mark.filterwarnings("error:the checkpoint holds")


def sgd(params):
    return SGD(params, **SETTINGS)


class Sharp(Optimizer):
    """A short SAM, whose checkpoint leaves out the inner optimizer."""

    def __init__(self, params, make=sgd):
        super().__init__(params, {})
        self.base = make(self.param_groups)
        self.param_groups = self.base.param_groups

    @torch.no_grad()
    def first_step(self, zero_grad=False):
        for param in params_of(self):
            self.state[param]["shift"] = 0.05 * param.grad
            param.add_(self.state[param]["shift"])
        self.zero_grad()

    @torch.no_grad()
    def second_step(self, zero_grad=False):
        for param in params_of(self):
            param.sub_(self.state[param].pop("shift"))
        self.base.step()
        self.zero_grad()

    def step(self, closure):
        self.first_step()
        closure()
        self.second_step()

    def __getstate__(self):
        return super().__getstate__() | {"base": self.base}


class Several(Optimizer):
    def __init__(self, params):
        self.parts = [sgd(params[:1]), sgd(params[1:])]
        super().__init__([group for part in self.parts for group in part.param_groups], {})

    def step(self):
        for part in self.parts:
            part.step()


def library(name="pytorch_optimizer"):
    return pytest.importorskip(name)


def in_training(optimizer):
    optimizer.train()
    return optimizer


def sam(name):
    return lambda model: getattr(library(), name)(model.parameters(), SGD, **SETTINGS)


def around(name, **settings):
    return lambda model: getattr(library(), name)(sgd(model.parameters()), **settings)


TWO_PASSES = {
    "short SAM": lambda model: Sharp(model.parameters()),
    **{name: sam(name) for name in ("SAM", "LookSAM", "FriendlySAM")},
    "WSAM": lambda model: library().WSAM(model, model.parameters(), SGD, **SETTINGS),
}
ONE_PASS = {
    "Lookahead": around("Lookahead", k=2),
    "OrthoGrad": around("OrthoGrad"),
    "TRAC": around("TRAC"),
    "ScheduleFree": lambda model: in_training(around("ScheduleFreeWrapper")(model)),
    "timm": lambda model: library("timm.optim").Lookahead(sgd(model.parameters()), k=2),
    "nested": lambda model: library().Lookahead(around("OrthoGrad")(model), k=2),
}
WRAPPERS = TWO_PASSES | ONE_PASS


def innermost(optimizer):
    inner = next((value for value in vars(optimizer).values() if isinstance(value, Optimizer)), None)
    return optimizer if inner is None else innermost(inner)


class Run:
    """Without `compiles`, plain torch clips just before the inner step and averages after the outer one."""

    def __init__(self, make, compiles, **options):
        self.model = nn.ParameterList(make_params())
        self.optimizer, self.compiles, self.options = make(self.model), compiles, options
        self.averages = [param.detach().clone() for param in self.model]
        if compiles:
            assert oc.compile(self.optimizer, strict=True, **options) is self.optimizer
        elif "max_grad_norm" in options:
            innermost(self.optimizer).register_step_pre_hook(self.clip)

    def clip(self, *_):
        self.norm = clip_grad_norm_(self.model.parameters(), self.options["max_grad_norm"])

    def backward(self):
        self.optimizer.zero_grad()
        with torch.enable_grad():
            sum((param - 1).pow(4).sum() for param in self.model).mul(0.01).backward()

    def step(self, style="step"):
        self.backward()
        if style == "in parts":
            self.optimizer.first_step(zero_grad=True)
            self.backward()
            self.optimizer.second_step(zero_grad=True)
        else:
            self.optimizer.step(*[self.backward] * (style == "closure"))
        for average, param in zip(self.averages, self.model):
            average.lerp_(param.detach(), 1 - self.options.get("ema_decay", 0))


def runs(make, **options):
    return Run(make, True, **options), Run(make, False, **options)


def averages_of(run):
    return list(oc.ema_state_dict(run.optimizer, run.model).values())


def step_both(ours, eager, style="step", times=3):
    for _ in range(times):
        with count_kernels() as launches:
            ours.step(style)
        eager.step(style)
        assert launches.kernels
        torch.testing.assert_close(list(ours.model), list(eager.model))
        if "ema_decay" in ours.options:
            torch.testing.assert_close(averages_of(ours), eager.averages)
        if "max_grad_norm" in ours.options:
            torch.testing.assert_close(ours.optimizer.grad_norm, eager.norm)


def style_of(name):
    return "closure" if name in TWO_PASSES else "step"


@pytest.mark.parametrize("name", WRAPPERS)
def test_the_inner_step_is_a_kernel(name):
    ours, eager = runs(WRAPPERS[name])
    step_both(ours, eager, style_of(name))
    assert len(ours.optimizer._stepper.inner_steppers(ours.optimizer)) == 1


@pytest.mark.parametrize("name", WRAPPERS)
def test_the_options_apply_and_a_checkpoint_carries_them(name):
    ours, eager = runs(WRAPPERS[name], **OPTIONS)
    step_both(ours, eager, style_of(name))
    resumed, again = runs(WRAPPERS[name], **OPTIONS)
    for new, old in ((resumed, ours), (again, eager)):
        new.optimizer.load_state_dict(copy.deepcopy(old.optimizer.state_dict()))
        new.model.load_state_dict(old.model.state_dict())
        new.averages = old.averages
    step_both(resumed, again, style_of(name))


@pytest.mark.parametrize("name", TWO_PASSES)
def test_the_options_apply_without_a_call_of_step(name):
    step_both(*runs(TWO_PASSES[name], **OPTIONS), "in parts")


def test_gsam_keeps_its_method_called_grad_norm():
    def make(model):
        base = sgd(model.parameters())
        rho = type("Constant", (), {"step": lambda self: 0.05})()
        return library().GSAM(model.parameters(), base, model, rho)

    ours, eager = runs(make, **OPTIONS)
    for run in (ours, eager):
        run.optimizer.forward_backward_func = lambda run=run: (run.backward(), None)
        run.step()
    torch.testing.assert_close(
        (list(ours.model), ours.optimizer.base_optimizer.grad_norm), (list(eager.model), eager.norm)
    )
    ours.model[0].grad.fill_(math.nan)  # It makes its own gradients, so a stale one must not stop it.
    ours.optimizer.step()
    assert ours.optimizer.skipped_steps == 0


def test_an_average_that_was_saved_in_the_wrappers_own_state_goes_on():
    ours, eager = runs(ONE_PASS["Lookahead"], ema_decay=0.75)
    step_both(ours, eager)
    saved = copy.deepcopy(ours.optimizer.state_dict())
    for position, state in saved["base_optimizer"]["state"].items():
        saved["lookahead_state"][0, position]["param_ema"] = state.pop("param_ema")
    with pytest.warns(UserWarning, match="holds no average"):  # The inner optimizer cannot know better.
        ours.optimizer.load_state_dict(saved)
    step_both(ours, eager)


def poison(run):
    run.backward()
    run.model[0].grad.fill_(math.nan)


@pytest.mark.parametrize("name", ["Lookahead", "TRAC", "SAM"])
def test_a_skip_leaves_no_trace_but_its_count(name):
    ours, eager = runs(WRAPPERS[name], **OPTIONS)
    step_both(ours, eager, style_of(name), times=1)
    poison(ours)
    ours.optimizer.step(*[lambda: poison(ours)] * (name == "SAM"))
    step_both(ours, eager, style_of(name))
    resumed = Run(WRAPPERS[name], True, **OPTIONS).optimizer
    resumed.load_state_dict(ours.optimizer.state_dict())
    assert ours.optimizer.skipped_steps == resumed.skipped_steps == innermost(resumed).skipped_steps == 1


def test_a_skip_that_comes_too_late_is_an_error():
    ours = Run(TWO_PASSES["short SAM"], True, **OPTIONS)
    poison(ours)
    with pytest.raises(RuntimeError, match="weights hold NaN"):
        ours.optimizer.step(ours.backward)


def test_a_step_that_goes_past_the_inner_optimizer_is_an_error():
    class OnlyPerturbs(Sharp):
        step = Sharp.first_step

    with pytest.raises(ValueError, match="without stepping its inner optimizer"):
        Run(lambda model: OnlyPerturbs(model.parameters()), True, max_grad_norm=1.0).step()


def test_set_options_reaches_the_inner_optimizer_and_leaves_it_its_own():
    ours, eager = runs(TWO_PASSES["short SAM"], max_grad_norm=0.5)
    oc.set_options(ours.optimizer.base, skip_nonfinite=True)
    for run in (ours, eager):
        run.options = {"max_grad_norm": 0.25, "ema_decay": 0.5}
    oc.set_options(ours.optimizer, **ours.options)
    step_both(ours, eager, "in parts")
    assert ours.optimizer.skipped_steps == 0
    with (
        oc.ema_weights(ours.optimizer, ours.model),
        pytest.raises(RuntimeError, match="ema_weights"),
    ):
        ours.optimizer.base.step()
    oc.set_options(ours.optimizer.base, ema_decay=0.5)
    with pytest.raises(ValueError, match="`ema_decay` already"):
        ours.step("closure")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda both: pickle.loads(pickle.dumps(both))])
def test_a_copy_of_a_wrapper_goes_on(clone):
    ours, eager = runs(TWO_PASSES["short SAM"], **OPTIONS)
    step_both(ours, eager, "in parts", times=1)
    dropped = weakref.ref(ours.optimizer)
    gc.disable()
    try:
        ours.model, ours.optimizer = clone((ours.model, ours.optimizer))
        assert dropped() is None
    finally:
        gc.enable()
    step_both(ours, eager, "in parts")


def test_an_inner_optimizer_may_be_replaced():
    ours, eager = runs(TWO_PASSES["short SAM"], **OPTIONS)
    step_both(ours, eager, "in parts", times=1)
    for run in (ours, eager):
        run.optimizer.base = sgd(run.optimizer.param_groups)
    eager.optimizer.base.register_step_pre_hook(eager.clip)
    step_both(ours, eager, "in parts")


def test_a_scheduler_and_a_scaler_work_through_a_wrapper():
    ours, eager = runs(ONE_PASS["timm"], **OPTIONS)
    for run in (ours, eager):
        scheduler, scaler = torch.optim.lr_scheduler.StepLR(run.optimizer, 1), torch.amp.GradScaler("cpu")
        with count_kernels() as launches:
            for _ in range(2):
                run.optimizer.zero_grad()
                scaler.scale(sum(param.square().sum() for param in run.model)).backward()
                scaler.step(run.optimizer)
                scaler.update()
                scheduler.step()
        assert bool(launches.kernels) is run.compiles
    torch.testing.assert_close((list(ours.model), ours.optimizer.grad_norm), (list(eager.model), eager.norm))


def test_several_inner_optimizers_share_one_clip_and_cannot_bypass_it():
    ours, eager = runs(lambda model: Several(list(model)), **OPTIONS)
    step_both(ours, eager)
    with pytest.raises(ValueError, match="cannot be stepped in another way"):
        ours.optimizer.parts[0].step()


def test_an_inner_optimizer_that_stays_eager_refuses_the_options():
    def make():
        return Sharp(make_params(), lambda groups: SGD(groups, differentiable=True))

    with pytest.raises(oc.FallbackError, match="differentiable"):
        oc.compile(make(), strict=True)
    with pytest.warns(oc.FallbackWarning), pytest.raises(ValueError, match="inner optimizer stays eager"):
        oc.compile(make(), max_grad_norm=1.0)


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_opacus_clips_what_it_has_noised_and_a_virtual_step_is_not_averaged():
    opacus = library("opacus")

    def train(compiles):
        torch.manual_seed(0)
        model = opacus.GradSampleModule(nn.Linear(3, 2))
        inner, averages = sgd(model.parameters()), [param.detach().clone() for param in model.parameters()]
        optimizer = opacus.optimizers.DPOptimizer(
            inner, noise_multiplier=1.0, max_grad_norm=1.0, expected_batch_size=4
        )
        if compiles:
            oc.compile(optimizer, strict=True, **OPTIONS)
        else:
            optimizer.attach_step_hook(lambda _: clip_grad_norm_(model.parameters(), 0.5))
        with count_kernels() as launches:
            for is_virtual in (True, False, False):
                optimizer.signal_skip_step(is_virtual)
                optimizer.zero_grad()
                model(torch.randn(4, 3)).square().mean().backward()
                optimizer.step()
                for average, param in zip(averages, () if is_virtual else model.parameters()):
                    average.lerp_(param.detach(), 0.25)
        assert bool(launches.kernels) is compiles
        if compiles:
            averages = [state["param_ema"] for state in optimizer.state_dict()["state"].values()]
        return list(model.parameters()), averages

    torch.testing.assert_close(train(True), train(False))


class Clamped(SGD):
    @torch.no_grad()
    def step(self, closure=None):
        loss = super().step(closure)
        for param in params_of(self):
            param.clamp_(-1, 1)
        return loss


class Deeper(Clamped):
    def step(self, closure=None):
        params_of(self)[0].grad.mul_(2)
        return super().step(closure)


class SharpSubclass(SGD):
    first_step = Sharp.first_step

    @torch.no_grad()
    def second_step(self, zero_grad=False):
        for param in params_of(self):
            param.sub_(self.state[param].pop("shift"))
        super().step()


class SharpSubclassWithStep(SharpSubclass):
    step = Sharp.step


def subclass(cls):
    return lambda model: cls(model.parameters(), **SETTINGS)


@pytest.mark.parametrize("cls", [Clamped, Deeper])
@pytest.mark.parametrize("options", [{}, OPTIONS], ids=["plain", "options"])
def test_super_step_is_a_kernel_and_the_options_are_around_the_whole_step(cls, options):
    ours, eager = Run(subclass(cls), True, **options), Run(subclass(cls), False, ema_decay=0.75)
    if options:
        eager.options, step = options, eager.optimizer.step
        eager.optimizer.step = lambda: (eager.clip(), step())
    step_both(ours, eager)
    ours.model, ours.optimizer = pickle.loads(pickle.dumps((ours.model, ours.optimizer)))
    step_both(ours, eager)


@pytest.mark.parametrize("cls", [SharpSubclass, SharpSubclassWithStep])
def test_super_step_in_another_method_gets_the_options(cls):
    sgd(make_params())  # The clip of the eager run is a hook, which `super().step()` runs only after this.
    step_both(*runs(subclass(cls), **OPTIONS), "in parts")


@pytest.mark.parametrize("is_hooked", [False, True])
def test_hooks_fire_as_often_as_in_eager(is_hooked):
    sgd(make_params())
    counts = []
    with patch.object(SGD, "step", SGD.step if is_hooked else SGD.step.__wrapped__):
        for run in runs(subclass(Clamped)):
            calls = []
            run.optimizer.register_step_post_hook(lambda *_, calls=calls: calls.append(1))
            with count_kernels() as launches:
                run.step()
            counts.append((len(calls), launches.kernels))
    assert counts == [(1 + is_hooked, 1), (1 + is_hooked, 0)]


@pytest.mark.filterwarnings("ignore::optim_compile.FallbackWarning")
def test_super_step_follows_a_patch():
    optimizer, calls = oc.compile(Clamped(make_params(), **SETTINGS)), []
    set_grads(params_of(optimizer), 0)
    with patch.object(sys.modules["torch.optim.sgd"], "sgd", lambda *args, **kwargs: calls.append(1)):
        optimizer.step()
    with count_kernels() as launches:
        optimizer.step()
    assert (calls, launches.kernels) == ([1], 1)


@pytest.mark.parametrize("make", [subclass(Clamped), TWO_PASSES["SAM"]], ids=["subclass", "SAM"])
def test_narrow_state_reaches_the_inner_step_and_survives_a_checkpoint(make):
    ours, resumed = (Run(make, True, state_dtype=torch.bfloat16) for _ in range(2))
    ours.step("closure")
    resumed.optimizer.load_state_dict(ours.optimizer.state_dict())
    for run in (ours, resumed):
        assert run.optimizer.state[run.model[0]]["momentum_buffer"].dtype is torch.bfloat16


@pytest.mark.parametrize("make", [subclass(SharpSubclass), TWO_PASSES["short SAM"]], ids=["subclass", "SAM"])
def test_torch_compile_keeps_the_options(make, graphs):
    sgd(make_params())
    ours, eager = runs(make, **OPTIONS)
    ours.optimizer.second_step = torch.compile(ours.optimizer.second_step, backend="eager")
    step_both(ours, eager, "in parts")


def test_a_subclass_of_ours_that_never_calls_our_step_says_so():
    class Replaced(oc.SGD):
        def step(self):
            params_of(self)[0].data.zero_()

    with pytest.raises(ValueError, match="never calls"):
        Replaced(make_params(), max_grad_norm=1.0)
    with pytest.raises(oc.FallbackError, match="never calls"):
        oc.compile(Replaced(make_params()), strict=True)
