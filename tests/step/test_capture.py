"""A step is refused under CUDA graph capture if a replay would leave out a part of it.

Without a card, meta tensors stand for CUDA tensors. They have no kernels and no values to read.
"""

import re
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from support import Pair, assert_same, make_params, params_of, set_grads, step_checked
from test_traced_steps import Loop, tensor_counter
from torch.nn import Parameter

import optim_compile as oc
from optim_compile.adapters import core, dispatching
from optim_compile.recording.account import Route

pytestmark = pytest.mark.filterwarnings("ignore::optim_compile.FallbackWarning")

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
every_card = pytest.mark.parametrize("device", ["meta", CUDA])
FIRST, SECOND = (re.escape(f'param_groups[0]["params"][{position}]') for position in range(2))


@pytest.fixture(autouse=True)
def meta_is_capturable(monkeypatch):
    monkeypatch.setattr(core, "capturable_devices", lambda: ["meta", "cuda"])


def capturing(device):
    if device == "cuda":
        return torch.cuda.graph(torch.cuda.CUDAGraph())
    return mock.patch.object(core, "is_capturing", lambda: True)


def with_gradients(params):
    set_grads(params, 0)
    return params


def matrices(*devices):
    return with_gradients([make_params([(4, 3)], device=device)[0] for device in devices])


def with_gaps(device):
    """No kernel takes it."""
    return with_gradients([Parameter(torch.ones(4, 6, device=device)[:, ::2])])


def stepped(optimizer):
    optimizer.step()
    return optimizer


def writes(optimizer):
    """Changes whenever a tensor is written, added or replaced."""
    places = [*optimizer.param_groups, *optimizer.state.values()]
    values = [*params_of(optimizer), *(value for place in places for value in place.values())]
    return [(id(value), value._version) for value in values if torch.is_tensor(value)]


@contextmanager
def refused(optimizer, device, message):
    before = writes(optimizer)
    with pytest.raises(RuntimeError, match=f"in a CUDA graph: .*{message}"), capturing(device):
        yield
    assert writes(optimizer) == before


def fallback(device, **arguments):
    return torch.optim.Adam([("gaps", with_gaps(device)[0])], **arguments)


def lamb_beside_a_frozen_group(device):
    return oc.Lamb([{"params": matrices(device)}, {"params": [torch.ones(2)]}])


def with_unused_parameter(optimizer):
    optimizer.param_groups[0]["params"] += make_params([(2,)], device=params_of(optimizer)[0].device)
    return optimizer


def scaled(optimizer):
    optimizer.found_inf = torch.zeros((), device=params_of(optimizer)[0].device)
    return optimizer


def sparse(optimizer):
    (param,) = params_of(optimizer)
    rows, values = torch.tensor([[0, 0]], device=param.device), torch.ones(2, 3, device=param.device)
    param.grad = torch.sparse_coo_tensor(rows, values, param.shape, check_invariants=False)
    return optimizer


def with_blank_averages(optimizer):
    """A meta tensor has no zeros to look for."""
    optimizer._stepper.make_averages_blank(optimizer)
    return optimizer


ON_HOST = "keeps its `{}` on the CPU"
STARTS = FIRST + " would start its `{}` anew.*take one step before"
REFUSED = {
    "a fallback's counter": (
        lambda device: stepped(oc.compile(fallback(device))),
        r"parameter 'gaps' runs eagerly \(.+\) and keeps its `step` on the CPU.*`capturable=True`",
    ),
    "a fallback that may skip": (
        lambda device: oc.compile(torch.optim.SGD(with_gaps(device)), skip_nonfinite=True),
        rf"{FIRST} runs eagerly \(.+\), and so `skip_nonfinite`",
    ),
    "a fallback under a scaler": (
        lambda device: scaled(oc.compile(torch.optim.SGD(with_gaps(device)))),
        f"{FIRST} runs eagerly .*`GradScaler`",
    ),
    "a counter from a checkpoint": (
        lambda device: oc.compile(stepped(torch.optim.Adam(matrices(device), foreach=False))),
        f"{FIRST} {ON_HOST.format('step')}.*take one step",
    ),
    "the CPU beside a card": (
        lambda device: stepped(oc.compile(torch.optim.SGD(matrices(device, "cpu")))),
        f"{SECOND} is on the CPU",
    ),
    "the same in eager": (lambda device: oc.SGD(matrices(device, "cpu")), f"{SECOND} is on the CPU"),
    "the same in Muon": (lambda device: oc.Muon(matrices(device, "cpu")), f"{SECOND} is on the CPU"),
    "the same under options": (
        lambda device: oc.compile(Loop(matrices(device, "cpu")), max_grad_norm=1.0),
        f"{SECOND} is on the CPU",
    ),
    "a class without capturable": (
        lambda device: stepped(stepped(oc.Adagrad(matrices(device)))),
        f"{FIRST} runs eagerly and {ON_HOST.format('step')}.*with `fused=True`",
    ),
    "what torch refuses": (lambda device: stepped(oc.ASGD(matrices(device))), "needs `capturable=True`"),
    "the counter of rounding": (
        lambda device: stepped(oc.Lion(matrices(device), state_dtype=torch.bfloat16)),
        ON_HOST.format("rounding_counter"),
    ),
    "a clock": (
        lambda device: stepped(lamb_beside_a_frozen_group(device)),
        re.escape('param_groups[1]["step"] is on the CPU'),
    ),
    "sparse in eager": (lambda device: sparse(oc.SGD(matrices(device))), f"{FIRST} .*sparse gradient"),
    "a first step": (lambda device: oc.compile(torch.optim.Adam(matrices(device))), STARTS.format("step")),
    "a first eager step": (lambda device: oc.Lion(matrices(device)), STARTS.format("exp_avg")),
    "a first step of Muon": (lambda device: oc.Muon(matrices(device)), STARTS.format("momentum_buffer")),
    "state that is widened": (
        lambda device: oc.compile(
            stepped(torch.optim.SGD(with_gradients(make_params([(2,)], torch.half, device)), momentum=0.9))
        ),
        STARTS.format("momentum_buffer"),
    ),
    "a new average": (lambda device: oc.SGD(matrices(device), ema_decay=0.9), STARTS.format("param_ema")),
    "a blank average": (
        lambda device: with_blank_averages(stepped(oc.SGD(matrices(device), ema_decay=0.9))),
        STARTS.format("param_ema"),
    ),
    "a new average without a rule": (
        lambda device: oc.compile(Loop(matrices(device)), ema_decay=0.9),
        STARTS.format("param_ema"),
    ),
    "an average under a scaler": (
        lambda device: scaled(stepped(oc.compile(Loop(matrices(device)), ema_decay=0.9))),
        "`ema_decay` under `GradScaler`",
    ),
    "an average that watches a weight": (
        lambda device: with_unused_parameter(stepped(oc.compile(Loop(matrices(device)), ema_decay=0.9))),
        f"{SECOND} has no gradient",
    ),
    "a skip without a rule": (
        lambda device: oc.compile(Loop(matrices(device)), skip_nonfinite=True),
        "`skip_nonfinite` needs the host",
    ),
    "a skip in Muon": (
        lambda device: oc.Muon(matrices(device), skip_nonfinite=True),
        "`skip_nonfinite` needs the host",
    ),
}


@every_card
@pytest.mark.parametrize("case", REFUSED)
def test_what_a_replay_would_leave_out_is_refused(case, device):
    make, message = REFUSED[case]
    optimizer = make(device)
    with refused(optimizer, device, message):
        optimizer.step()


@every_card
def test_a_search_is_refused_before_its_closure_runs(device):
    optimizer = oc.LBFGS(make_params(device=device))
    with refused(optimizer, device, f"{FIRST} is moved by a search"):
        optimizer.step(pytest.fail)


class Wrapper(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})
        self.inner = torch.optim.SGD(self.param_groups)

    def step(self):
        self.inner.step()

    def second_step(self):
        self.inner.step()


@every_card
@pytest.mark.parametrize("method", ["step", "second_step"])
def test_a_wrapper_cannot_skip(method, device):
    optimizer = oc.compile(Wrapper([torch.ones(2), *matrices(device)]), skip_nonfinite=True)
    with refused(optimizer, device, "`skip_nonfinite` needs the host"):
        getattr(optimizer, method)()


class Momentum(torch.optim.Optimizer):
    """It changes nothing on the host, unless `also(optimizer, state)` does."""

    def __init__(self, params, also=None):
        super().__init__(params, {"lr": 0.1})
        self.also, self.count, self.cpu_count, self.history = also, 0, torch.zeros(()), [1.0, 2.0, 3.0]

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["lr"] = float(str(group["lr"]))  # An equal number is no change.
            for param in group["params"]:
                state = self.state[param]
                if not state:
                    state["m"] = torch.zeros_like(param)
                param.sub_(state["m"].lerp_(param.grad, 0.1), alpha=group["lr"])
                if self.also:
                    self.also(self, state)


def count_in_state(optimizer, state):
    state["step"] = state.get("step", 0) + 1


def count_in_attribute(optimizer, state):
    optimizer.count += 1


def count_in_cpu_tensor(optimizer, state):
    optimizer.cpu_count += 1


def replace_momentum(optimizer, state):
    state["m"] = state["m"] * 0.5


def forget(optimizer, state):
    optimizer.history.pop()


def host_values(optimizer):
    states = [{key: id(value) for key, value in state.items()} for state in optimizer.state.values()]
    return states, optimizer.count, optimizer.cpu_count.item(), list(optimizer.history)


@every_card
@pytest.mark.parametrize(
    ("also", "steps", "message"),
    [
        (None, 0, rf"state\[{FIRST}\]\['m'\] would start anew"),
        (count_in_state, 1, rf"state\[{FIRST}\]\['step'\] changes on the host"),
        (count_in_attribute, 1, ": count changes on the host"),
        (count_in_cpu_tensor, 1, "cpu_count changes on the host"),
        (replace_momentum, 1, r"\['m'\] is replaced by a new tensor"),
        (forget, 1, r"history\[1\] is removed"),
    ],
)
def test_a_step_without_a_rule_that_changes_the_host_is_refused_and_undone(also, steps, message, device):
    optimizer = oc.compile(Momentum(matrices(device), also))
    for _ in range(steps):
        optimizer.step()
    before = host_values(optimizer)
    with pytest.raises(RuntimeError, match=message), capturing(device):
        optimizer.step()
    assert host_values(optimizer) == before


@every_card
def test_a_wrapper_that_counts_is_refused_and_undone(device):
    class Counting(Wrapper):
        def step(self):
            self.param_groups[0]["count"] = self.param_groups[0].get("count", 0) + 1
            self.inner.step()

    optimizer = stepped(oc.compile(Counting(matrices(device))))
    with pytest.raises(RuntimeError, match=r"\['count'\] changes on the host"), capturing(device):
        optimizer.step()
    assert optimizer.param_groups[0]["count"] == 1


class Subclass(torch.optim.SGD):
    def step(self):
        super().step()


ALLOWED = {
    "a subclass that clips": lambda device: oc.compile(Subclass(matrices(device)), max_grad_norm=1.0),
    "no rule": lambda device: without_a_rule(matrices(device)),
    "a wrapper": lambda device: oc.compile(Wrapper(matrices(device)), max_grad_norm=1.0, ema_decay=0.9),
    "a capturable fallback": lambda device: oc.compile(fallback(device, capturable=True), max_grad_norm=1.0),
    "capturable in eager": lambda device: oc.Adam(matrices(device), capturable=True, ema_decay=0.9),
    "no counter": lambda device: oc.Lion(matrices(device)),
    "a clock on the card": lambda device: oc.Lamb(matrices(device)),
    "an idle CPU parameter": lambda device: oc.compile(torch.optim.SGD([*matrices(device), *make_params()])),
    "Muon": lambda device: oc.compile(torch.optim.Muon(matrices(device))),
    "options without a rule": lambda device: with_options_around(matrices(device)),
}


@pytest.mark.parametrize("case", ALLOWED)
def test_what_stays_on_the_card_is_captured(case):
    optimizer = stepped(ALLOWED[case]("meta"))
    before = writes(optimizer)
    with capturing("meta"):
        optimizer.step()
    assert writes(optimizer) != before


@pytest.mark.gpu
@pytest.mark.parametrize("case", ALLOWED)
def test_what_is_captured_replays_as_plain_steps(case):
    ours, plain = (stepped(stepped(ALLOWED[case]("cuda"))) for _ in range(2))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ours.step()
    for _ in range(3):
        graph.replay()
        plain.step()
    assert_same(ours, plain)


def with_options_around(params):
    return oc.compile(Momentum(params), ema_decay=0.9, max_grad_norm=1.0)


def without_a_rule(params):
    return oc.compile(Momentum(params))


def in_cpp(params):
    return oc.compile(torch.optim.SGD(params), backend="cpp")


@pytest.mark.parametrize("make", [in_cpp, oc.Adam, oc.Lamb, oc.Muon, without_a_rule, with_options_around])
def test_a_steady_step_on_the_cpu_is_refused(make):
    optimizer = stepped(stepped(make(matrices("cpu"))))
    with refused(optimizer, "cpu", f"{FIRST} is on the CPU"):
        optimizer.step()


def test_triton_on_the_cpu_is_captured_as_on_a_card():
    pair = Pair("Adam", "triton")
    with_gradients(params_of(pair.ours))
    with refused(pair.ours, "cpu", STARTS.format("step")):
        pair.ours.step()
    pair.step()
    with capturing("cpu"):
        pair.step()


def test_asking_about_a_capture_leaves_cuda_alone(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", pytest.fail)  # It raises without CUDA.
    assert not core.is_capturing()


def test_a_capture_takes_an_earlier_trace_but_makes_none():
    ours = oc.compile(Loop(matrices("cpu"), tensor_counter), backend="triton")
    eager, tracer = Loop(matrices("cpu"), tensor_counter), ours._stepper.tracer
    with capturing("cpu"):
        step_checked(ours, "stock")
    ours.step()
    assert tracer.account.route is Route.REPLAYED
    with capturing("cpu"):
        step_checked(ours, "compiled")
        ours.state.clear()
        with pytest.warns(oc.FallbackWarning, match="CUDA graph is being captured"):
            step_checked(ours, "stock")
    stepped(stepped(stepped(eager))).state.clear()
    assert_same(ours, stepped(eager))


def test_strict_refuses_a_capture_that_has_no_trace():
    optimizer = oc.compile(Loop(matrices("cpu"), tensor_counter), backend="triton", strict=True)
    with capturing("cpu"), pytest.raises(oc.FallbackError, match="CUDA graph is being captured"):
        optimizer.step()
    assert not optimizer.state


def test_no_trace_passes_over_torchs_own_check():
    class Checked(Loop):
        check = dispatching.CAPTURE_CHECKS[0]

        def step(self):
            self.check()
            super().step()

    optimizer = oc.compile(Checked(matrices("cpu"), tensor_counter), backend="triton", strict=True)
    optimizer.param_groups[0]["capturable"] = False
    assert stepped(stepped(optimizer))._stepper.tracer.account.route is Route.REPLAYED
    with capturing("cpu"), pytest.raises(oc.FallbackError, match="CUDA graph"):
        optimizer.step()


@pytest.mark.gpu
def test_torch_refuses_its_patched_step_as_in_eager(monkeypatch):
    step = core.without_hooks(torch.optim.Adam.step)
    monkeypatch.setattr(torch.optim.Adam, "step", lambda self: step(self))
    optimizer = stepped(stepped(oc.compile(torch.optim.Adam(matrices("cuda")), backend="triton")))
    before = writes(optimizer)
    with pytest.raises(RuntimeError, match="capturable is False"), capturing("cuda"):
        optimizer.step()
    assert writes(optimizer) == before
