"""What only a card shows: streams, a host that runs ahead, CUDA graphs, and waiting.

Each result is compared with an eager run on the CPU that uses nothing of this package.
"""

from contextlib import contextmanager
from unittest import mock

import pytest
import textbook
import torch
from support import NAMES, Recipe, make_params, params_of, stateful, step_checked, with_options

import optim_compile as oc

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
SHAPES = [(300, 70), (7,), (2, 3, 4)]  # These give whole blocks and masked ones.
RULES = [*NAMES, "Adafactor", "Lamb", "Lion"]
GUARDED = {"max_grad_norm": 1.0, "skip_nonfinite": True}
CASES = {
    "AdamW": ("AdamW", {}),
    "SGD": ("SGD", {}),
    "clip": ("AdamW", {"max_grad_norm": 1.0}),
    "skip": ("AdamW", {"skip_nonfinite": True}),
    "everything": ("AdamW", GUARDED | {"ema_decay": 0.9, "state_dtype": torch.bfloat16}),
    "Lamb": ("Lamb", {}),
    "Adafactor": ("Adafactor", {}),
}
RATES = [0.05, 0.001, 0.03, 0.0, 0.02, 0.04]

every_case = pytest.mark.parametrize(("name", "options"), CASES.values(), ids=CASES)
both_ways_in = pytest.mark.parametrize("path", ["gpu", "fused"])
both_kinds_of_lr = pytest.mark.parametrize("tensor_lr", [False, True], ids=["float", "tensor"])


def schedule(rates):
    """Pairs each rate with gradients. Their norms differ, so that a stale norm shows."""
    generator = torch.Generator().manual_seed(len(rates))
    return [
        ([(torch.randn(shape, generator=generator) * (1 + number / 4)).to(DEVICE) for shape in SHAPES], lr)
        for number, lr in enumerate(rates)
    ]


def feed(optimizer, grads, lr, in_place=False):
    for param, grad in zip(params_of(optimizer), grads, strict=True):
        param.grad = param.grad.copy_(grad) if in_place else grad.to(param.device, copy=True)
    group = optimizer.param_groups[0]
    group["lr"] = group["lr"].fill_(lr) if torch.is_tensor(group["lr"]) else lr


def assert_all_in_kernels(optimizer):
    assert optimizer._stepper.kernel_count > 0 and not optimizer._stepper.eager_parameters


class Reference(Recipe):
    def __init__(self, name, options):
        options = ({"max_grad_norm": 1.0} if name == "Lamb" else {}) | options
        self.is_narrow = options.pop("state_dtype", None) is not None
        make = getattr(textbook, name, None) or getattr(torch.optim, name)
        super().__init__(make(make_params(SHAPES), **stateful(name)), **options)

    def follow(self, steps):
        for grads, lr in steps:
            feed(self.optimizer, grads, lr)
            self.step()
        return self

    def check(self, ours):
        assert_all_in_kernels(ours)
        for mine, theirs in zip(params_of(ours), params_of(self.optimizer), strict=True):
            expected = {"param": theirs, **self.optimizer.state[theirs]}
            if self.decay:
                expected["param_ema"] = self.averages[theirs]
            actual = {"param": mine, **ours.state[mine]}
            for key, value in expected.items():
                # The reference keeps float32 moments. Rounding them moves a weight far less than a step does.
                tolerance = (3e-2 if key.startswith("exp_avg") else 1e-3) if self.is_narrow else 2e-5
                error = (actual[key].detach().cpu().float() - value).abs().max()
                assert error <= tolerance * value.abs().max(), key
        if hasattr(ours, "grad_norm"):
            torch.testing.assert_close(ours.grad_norm.cpu(), self.norm, rtol=2e-5, atol=0, equal_nan=True)


def started(name, options, path="gpu", tensor_lr=False):
    """Our optimizer and its reference, after the steps that create the state and load the kernels."""
    arguments = stateful(name) | ({"lr": torch.tensor(0.05, device=DEVICE)} if tensor_lr else {})
    ours = with_options(name, path, make_params(SHAPES, device=DEVICE), arguments, **options)
    steps = schedule([0.05, 0.01])
    for grads, lr in steps:
        feed(ours, grads, lr)
        step_checked(ours, path)
    torch.cuda.synchronize()
    return ours, Reference(name, options).follow(steps)


def stall(cycles=100_000_000):
    """Keeps the current stream busy, and returns the event that ends that."""
    torch.cuda._sleep(cycles)
    return torch.cuda.current_stream().record_event()


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def captured(optimizer):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        optimizer.step()
    return graph


def counting_replays():
    graph = torch.cuda.CUDAGraph
    return mock.patch.object(graph, "replay", autospec=True, side_effect=graph.replay)


@every_case
def test_a_step_runs_on_the_current_stream(name, options):
    ours, reference = started(name, options)
    steps, streams = schedule(RATES), [torch.cuda.Stream(), torch.cuda.Stream()]
    previous = torch.cuda.current_stream()
    for (grads, lr), turn in zip(steps, (0, 0, 1, 0, 1, 1), strict=True):
        streams[turn].wait_stream(previous)
        with torch.cuda.stream(previous := streams[turn]):
            stall()  # A launch on any other stream would read the last step's gradients.
            feed(ours, grads, lr, in_place=True)
            ours.step()
    torch.cuda.synchronize()
    reference.follow(steps).check(ours)


@both_kinds_of_lr
@every_case
def test_the_host_runs_many_steps_ahead(name, options, tensor_lr):
    ours, reference = started(name, options, tensor_lr=tensor_lr)
    steps = schedule(RATES * 3)  # These are few enough launches for the driver's queue.
    stalled = stall(4_000_000_000)
    for grads, lr in steps:
        feed(ours, grads, lr)
        ours.step()
    assert not stalled.query(), "the host waited for the card"
    reference.follow(steps).check(ours)


@both_ways_in
@every_case
def test_a_replay_reads_a_tensor_lr_anew(name, options, path):
    ours, reference = started(name, options, path, tensor_lr=True)
    graph, steps = captured(ours), schedule(RATES)
    started(name, options, path)  # Another optimizer takes any memory that the capture has let go.
    for grads, lr in steps:
        feed(ours, grads, lr, in_place=True)
        graph.replay()
    reference.follow(steps).check(ours)  # The capture itself was no step.


@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Adafactor"])
def test_a_replay_skips_counts_and_reports_the_norm(name):
    ours, reference = started(name, GUARDED, tensor_lr=True)
    graph, steps = captured(ours), schedule(RATES)
    for number, spoiler in ((1, torch.inf), (4, torch.nan)):
        grads, _ = steps[number]
        grads[0][5, 5] = spoiler
    for grads, lr in steps:
        feed(ours, grads, lr, in_place=True)
        graph.replay()
    reference.follow(steps).check(ours)
    assert ours.skipped_steps.item() == 2


@every_case
def test_replays_and_plain_steps_take_turns(name, options):
    ours, reference = started(name, options, tensor_lr=True)
    graph, steps = captured(ours), schedule(RATES)
    for (grads, lr), step in zip(steps, [ours.step, graph.replay] * 3, strict=True):
        feed(ours, grads, lr, in_place=True)
        step()
    reference.follow(steps).check(ours)


@both_ways_in
@pytest.mark.parametrize("case", ["clip", "skip", "Lamb"])
def test_replays_update_the_norm_after_a_plain_step(case, path):
    ours, reference = started(*CASES[case], path, tensor_lr=True)
    graph = captured(ours)
    norm, turns = ours.grad_norm, [graph.replay, ours.step, graph.replay] * 2
    for (grads, lr), step in zip(schedule(RATES), turns, strict=True):
        feed(ours, grads, lr, in_place=True)
        step()
        reference.follow([(grads, lr)]).check(ours)
    assert ours.grad_norm is norm


@both_kinds_of_lr
@pytest.mark.parametrize("is_one_function", [False, True], ids=["after a graph", "among ops"])
@pytest.mark.parametrize("case", ["AdamW", "clip", "Lamb"])
def test_reduce_overhead_follows_a_schedule(case, is_one_function, tensor_lr, graphs):
    ours, reference = started(*CASES[case], tensor_lr=tensor_lr)
    steps = schedule(RATES * 2)  # These go well past the warm-up and the recording.
    compiled = torch.compile(mode="reduce-overhead")

    @compiled
    def among_ops(x):
        before = x.sin()
        ours.step()
        return before.cos()

    ops_alone, step_alone = compiled(lambda x: x.sin().cos()), compiled(ours.step)

    def iterate():
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.rand(64, device=DEVICE)
        if is_one_function:
            result = among_ops(x)
        else:
            result = ops_alone(x)
            step_alone()
        torch.testing.assert_close(result, x.sin().cos())

    counts = []
    for grads, lr in steps[:-1]:
        feed(ours, grads, lr, in_place=True)
        iterate()
        counts.append(graphs())
    feed(ours, *steps[-1], in_place=True)
    with counting_replays() as replay:
        step_checked(ours, "gpu", iterate)
    assert replay.called, "the last iteration replayed no CUDA graph"
    assert graphs() == counts[1] > 0
    reference.follow(steps).check(ours)


@pytest.mark.parametrize("options", [{}, GUARDED], ids=["plain", "guarded"])
@both_kinds_of_lr
@pytest.mark.parametrize("name", RULES)
def test_no_rule_waits_for_the_card(name, tensor_lr, options):
    ours, reference = started(name, options, tensor_lr=tensor_lr)
    steps = schedule(RATES)
    with no_waiting():
        for grads, lr in steps:
            feed(ours, grads, lr)
            ours.step()
    reference.follow(steps).check(ours)


@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad", "SGD"])
def test_no_sparse_rule_waits_for_the_card(name):
    ours, stock = (getattr(torch.optim, name)(make_params([(50, 8)], device=DEVICE), lr=0.05) for _ in "ab")
    oc.compile(ours, strict=True)
    for number, entries in enumerate([20, 20, 33, 5]):
        rows, values = torch.randint(50, (1, entries)), torch.randn(entries, 8)
        grad = torch.sparse_coo_tensor(rows, values, (50, 8), check_invariants=True)
        for optimizer in (ours, stock):
            params_of(optimizer)[0].grad = grad.to(DEVICE, copy=True)
        if number == 0:
            step_checked(ours, "gpu")
        else:
            with no_waiting():
                ours.step()
        stock.step()
    assert_all_in_kernels(ours)
    torch.testing.assert_close(params_of(ours), params_of(stock))
