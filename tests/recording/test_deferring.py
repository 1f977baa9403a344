"""A step whose ops are held back never sees stale memory, loses no write, and leaves nothing switched on."""

import collections
import copy
import cProfile
import gc
import io
import pickle
import queue
import random
import signal
import sys
import threading
import weakref

import numpy
import pytest
import torch
from support import make_params
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import optim_compile as oc
from optim_compile.recording.account import Route
from optim_compile.recording.deferring import pending
from optim_compile.recording.fusion import planning, running

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


class Doubling(torch.optim.Optimizer):
    """Doubles each parameter before and after `look`, so that all tests share a few kernels."""

    def __init__(self, look, count=2):
        super().__init__(make_params([(4, 5)] * count), {})
        self.look, self.params = look, self.param_groups[0]["params"]

    @torch.no_grad()
    def step(self, closure=None):
        random.random()  # No trace can stand in for this.
        seen = []
        for param in self.params:
            param.mul_(2)
            seen.append(closure() if closure else self.look(param))
            param.mul_(2)
        return seen


@pytest.fixture(autouse=True)
def leaves_nothing_behind():
    def settings():
        modes = torch.overrides._get_current_function_mode_stack()
        return modes, sys.getprofile(), signal.getsignal(signal.SIGINT), torch._C.ScriptFunction.__call__

    before = settings()
    yield
    assert settings() == before


@pytest.fixture(autouse=True)
def launches(monkeypatch):
    """A profiler would change the route, so they are counted here."""
    keys, launch = [], running.Runner._launch

    def counted(runner, key, parts):
        keys.append(key)
        launch(runner, key, parts)

    monkeypatch.setattr(running.Runner, "_launch", counted)
    return keys


def both(look, count=2):
    return oc.compile(Doubling(look, count), backend="cpp"), Doubling(look, count)


def compare(look):
    ours, eager = both(look)
    seen, expected = ours.step(), eager.step()
    assert ours._stepper.tracer.account.route is Route.DEFERRED
    torch.testing.assert_close(seen, expected)
    torch.testing.assert_close(ours.params, eager.params)
    return ours


def saved_and_loaded(p):
    torch.save(p, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def in_thread(p):
    answers = queue.Queue()
    threading.Thread(target=lambda: answers.put(p.detach().clone())).start()
    return answers.get()


def deep_copy_with_gradient(p):
    holder = torch.zeros(4, 5)
    holder.grad = p.detach()
    p.mul_(2)
    return copy.deepcopy(holder).grad


def replaces_data(p):
    old, p.data = p.data, torch.ones(4, 5)
    return old


def sets_storage(p):
    old = p.detach()
    p.set_(torch.ones(4, 5))
    return old


def swaps(p):
    torch.utils.swap_tensors(p, other := torch.nn.Parameter(torch.ones(4, 5)))
    return other.detach()


def in_backward_hook(p):
    seen, x = [], torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: seen.append(p.detach().clone()))
    with torch.enable_grad():
        x.sum().backward()
    return seen


def without_function_modes(p):
    with torch._C.DisableTorchFunction():
        return p.clone()


def with_tangent(p):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(forward_ad.make_dual(p.detach(), torch.ones(4, 5)) * 2).tangent


class Halving(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return result / 2 if func in (torch.Tensor.mul, torch.Tensor.mul_, torch.empty) else result


class Negating(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        return -result if func is torch.ops.aten.mul.Tensor else result


def under(context):
    def look(p):
        with context():
            doubled = p * 2
            return doubled, numpy.zeros(1).sum()

    return look


class Wrapper(torch.Tensor):
    """Even a view of it reads the tensor inside."""

    def __new__(cls, inner):
        return torch.zeros(1).as_subclass(cls)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return args[0].inner + 0


def through_subclass(p):
    wrapper = Wrapper(p)
    p.mul_(2)
    return wrapper.t()


def through_earlier_storage(p):
    alias = torch.from_dlpack(p.detach())
    p.mul_(2)
    return alias + 0


LOOKS = {
    "item": lambda p: p[0, 0].item(),
    "tolist": lambda p: p.tolist(),
    "printing": lambda p: list(f"{p} {p[0, 0]:.3f}".encode()),
    "numpy": lambda p: p.detach().numpy().copy(),
    "array": lambda p: numpy.array(p.detach()),
    "dlpack": through_earlier_storage,
    "capsule": lambda p: torch.from_dlpack(torch.utils.dlpack.to_dlpack(p.detach())).clone(),
    "constructor": lambda p: torch.Tensor([p.norm()]),
    "alias": lambda p: torch.Tensor(p.detach()) + 0,
    "list": lambda p: torch.tensor([p.norm()]),
    "deque": lambda p: torch.tensor(collections.deque([p.norm()])),
    "pickle": lambda p: pickle.loads(pickle.dumps(p)),
    "save": saved_and_loaded,
    "deepcopy": deep_copy_with_gradient,
    "aten": lambda p: torch.ops.aten.add(p, 1),
    "thread": in_thread,
    "data": replaces_data,
    "set_": sets_storage,
    "swap": swaps,
    "hook": in_backward_hook,
    "no modes": without_function_modes,
    "tangent": with_tangent,
    "subclass": through_subclass,
    "function mode": under(Halving),
    "dispatch mode": under(Negating),
    "inference": lambda p: int(under(torch.inference_mode)(p)[0].is_inference()),
    "default device": under(lambda: torch.device("meta")),
    "view of a dropped result": lambda p: (p * 2)[0],
    "dropped results": lambda p: [(p * 2).shape[0] for _ in range(2)],
}


@pytest.mark.parametrize("name", LOOKS)
def test_the_step_sees_what_it_has_written(name, launches):
    compare(LOOKS[name])
    assert launches


def test_torchscript_sees_what_the_step_has_written(launches):
    compare(torch.jit.CompilationUnit("def look(p):\n    return p + 1\n").look)
    assert launches


@pytest.mark.slow
def test_a_compiled_helper_sees_what_the_step_has_written(launches):
    compare(torch.compile(lambda p: p + 1, backend="eager"))
    assert launches


def test_a_profiler_that_the_step_starts_keeps_running():
    def listener(*event):
        pass

    def look(p):
        saved = sys.getprofile()
        sys.setprofile(listener)
        seen = p * 2
        assert sys.getprofile() is listener
        sys.setprofile(saved)
        return seen

    def look_with_cprofile(p):
        with cProfile.Profile():
            return p * 2

    compare(look)
    compare(look_with_cprofile)


def test_a_mode_that_the_step_leaves_on_stays_on():
    mode = Halving()
    ours, _ = both(lambda p: mode.__enter__(), count=1)
    ours.step()
    stack = torch.overrides._get_current_function_mode_stack()
    mode.__exit__(None, None, None)
    assert stack == [mode]


@pytest.mark.parametrize("place", ["step", "closure", "closure in a thread"])
def test_a_deferred_step_inside_another(place):
    results = []
    for outer, inner in zip(both(None), both(lambda p: p * 2)):
        inner.params[:] = outer.params
        outer.look = lambda p, inner=inner: inner.step()
        if place == "closure in a thread":
            outer.look = lambda p, inner=inner: (
                thread := threading.Thread(target=inner.step),
                thread.start(),
                thread.join(),
            )
        outer.step(inner.step) if place == "closure" else outer.step()
        results.append(outer.params)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_writes_before_an_exception_take_effect(error, launches):
    def fail(p):
        raise error

    ours, eager = both(fail)
    for optimizer in (ours, eager):
        with pytest.raises(error):
            optimizer.step()
    torch.testing.assert_close(ours.params, eager.params)
    assert launches


@pytest.mark.parametrize(
    "place", [(planning, "load_kernel"), (running.Runner, "_advance")], ids=["build", "run"]
)
def test_ctrl_c_loses_no_write(place, monkeypatch):
    def interrupted(*args, original=getattr(*place)):  # noqa: B008
        signal.raise_signal(signal.SIGINT)
        return original(*args)

    ours, eager = both(lambda p: None)
    monkeypatch.setattr(*place, interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            ours.step()
    finally:
        signal.signal(signal.SIGINT, handler)
    eager.step()
    torch.testing.assert_close(ours.params, eager.params)


def test_what_the_step_drops_is_not_kept_for_long(monkeypatch):
    def look(p):
        made = p.sin()
        alive.add(made)
        p.add_(made)
        counts.append(len(alive))

    alive, counts = weakref.WeakSet(), []
    monkeypatch.setattr(pending, "_MOST_NEW_BYTES", 200)
    ours, _ = both(look, count=30)
    ours.step()
    gc.collect()  # Building a kernel leaves cycles behind.
    gc.disable()
    try:
        ours.step()
        assert 1 < max(counts) < 10 and not alive
    finally:
        gc.enable()
