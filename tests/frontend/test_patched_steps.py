"""A patch on a `torch.optim` step, or on anything that the step calls, stays in force."""

import functools
import sys
from unittest.mock import patch

import pytest
import torch
from support import Pair, assert_same, make_params, params_of, run_python, set_grads, step_checked
from test_traced_steps import Loop

import optim_compile as oc

ADAM = sys.modules["torch.optim.adam"]
PLACES = {
    "step": (torch.optim.AdamW, "step"),
    "helper of the base class": (torch.optim.Adam, "_init_group"),
    "functional": (ADAM, "adam"),
    "single tensor": (ADAM, "_single_tensor_adam"),
}

pytestmark = pytest.mark.filterwarnings("ignore::optim_compile.FallbackWarning")


@pytest.fixture(autouse=True)
def inherited_helper(monkeypatch):
    """The first `torch.compile` gives AdamW a copy of its own, which would hide a patch on Adam."""
    oc.compile(Loop(make_params()))
    torch.optim.AdamW(make_params())  # Torch wraps the step for its hooks now, whatever ran before.
    if "_init_group" in vars(torch.optim.AdamW):
        monkeypatch.delattr(torch.optim.AdamW, "_init_group")


def doubling(stock):
    """A stand-in for any of those, which first doubles the gradients."""

    def patched(first, *args, **kwargs):
        for param in first if isinstance(first, list) else params_of(first):
            param.grad.mul_(2)
        return stock(first, *args, **kwargs)

    return patched


class Proxy:
    """As `wrapt` makes them: every attribute is the original's."""

    def __init__(self, stock):
        self._stock = stock

    def __getattr__(self, name):
        return getattr(self._stock, name)

    def __call__(self, *args, **kwargs):
        return doubling(self._stock)(*args, **kwargs)

    def __get__(self, instance, owner):
        return self if instance is None else functools.partial(self, instance)


STYLES = {"plain": doubling, "wraps": lambda stock: functools.wraps(stock)(doubling(stock)), "proxy": Proxy}


def patched(place, style="wraps"):
    owner, name = PLACES[place]
    return patch.object(owner, name, STYLES[style](getattr(owner, name)))


def step_eagerly(pair):
    pair.path = "stock"
    pair.step(times=2)
    pair.path = "compiled"


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("place", PLACES)
def test_a_patch_before_compiling(place, style):
    with patched(place, style):
        pair = Pair("AdamW", "compiled")
        step_eagerly(pair)
    pair.step()


@pytest.mark.parametrize("place", PLACES)
def test_a_patch_that_comes_and_goes_after_compiling(place):
    pair, calls = Pair("AdamW", "compiled"), []
    pair.ours.register_step_pre_hook(lambda *_: calls.append(1))
    pair.step()
    with patched(place, "proxy" if place == "functional" else "wraps"):
        step_eagerly(pair)
    pair.step()
    assert len(calls) == 4


def test_a_patch_on_an_instance():
    pair = Pair("AdamW", "compiled")
    pair.step()
    for optimizer in pair.both:
        optimizer._init_group = functools.partial(doubling(torch.optim.Adam._init_group), optimizer)
    step_eagerly(pair)


@pytest.mark.parametrize(
    ("name", "module", "function"),
    [
        ("Muon", "_muon", "_zeropower_via_newtonschulz"),
        ("LBFGS", "lbfgs", "_cubic_interpolate"),
        ("SparseAdam", "_functional", "sparse_adam"),
        ("Adafactor", "_adafactor", "_single_tensor_adafactor"),
    ],
)
def test_the_other_optimizers_are_watched_too(name, module, function):
    def stepper():
        return type(oc.compile(getattr(torch.optim, name)(make_params([(2, 2)])))._stepper).__name__

    home = sys.modules[f"torch.optim.{module}"]
    stock = getattr(home, function)
    with patch.object(home, function, functools.wraps(stock)(lambda *args, **kwargs: None)):
        assert stepper() == "TracedStepper"
    assert stepper() != "TracedStepper"


def test_one_stock_step_in_place_of_another():
    with patch.object(torch.optim.AdamW, "step", torch.optim.Adamax.step):
        assert oc.compile(torch.optim.AdamW(make_params()))._stepper.rule is None


def test_a_patch_on_a_class_without_a_rule():
    param = torch.nn.Parameter(torch.zeros(2))
    optimizer = oc.compile(Loop([param], lambda p, *_: p.sub_(p.grad)), backend="cpp")
    param.grad = torch.ones(2)
    step_checked(optimizer, "compiled")
    with patch.object(Loop, "step", lambda self: param.data.fill_(7)):
        optimizer.step()
    assert param.tolist() == [7, 7]


def test_a_patch_after_torch_compile(graphs):
    def train(optimizer):
        optimizer.step()

    pair = Pair("AdamW", "compiled")
    set_grads(params_of(pair.ours), 0)
    pair.ours.step = whole = torch.compile(pair.ours.step, backend="eager")
    pair.step()
    with patched("functional"):
        step_eagerly(pair)
    assert pair.ours.step is whole

    optimizer, compiled = Pair("AdamW", "compiled").ours, torch.compile(train, backend="eager")
    set_grads(params_of(optimizer), 0)
    step_checked(optimizer, "compiled", lambda: compiled(optimizer))
    with patched("functional"), pytest.raises(RuntimeError, match="was patched"):
        compiled(optimizer)


def test_narrow_state_refuses_a_patch():
    optimizer = oc.compile(torch.optim.AdamW(make_params()), state_dtype=torch.bfloat16)
    set_grads(params_of(optimizer), 0)
    with patched("step"), pytest.raises(ValueError, match="state_dtype"):
        optimizer.step()


def test_under_strict_a_patched_step_runs_in_kernels():
    eager, ours = torch.optim.AdamW(make_params()), oc.compile(torch.optim.AdamW(make_params()), strict=True)
    for optimizer in (eager, ours):
        set_grads(params_of(optimizer), 0)
    with patched("step"):
        eager.step()
        step_checked(ours, "compiled")
    assert_same(ours, eager)


@pytest.mark.slow
def test_a_patch_on_a_base_class_before_the_import():
    script = """
        import functools, torch
        torch.optim.Adam.step = functools.wraps(torch.optim.Adam.step)(lambda self: print("patched"))
        import optim_compile as oc
        oc.compile(torch.optim.AdamW([torch.nn.Parameter(torch.ones(2))])).step()
    """
    assert run_python(script).stdout == "patched\n"
