"""What only a card shows: streams, a host that runs ahead, CUDA graphs, and waiting."""

from contextlib import contextmanager

import pytest
import torch
from support import NAMES, assert_same, make_params, params_of, stateful, step_checked, with_options

import optim_compile as oc

pytestmark = pytest.mark.gpu

SHAPES = [(300, 70), (7,), (2, 3, 4)]  # whole blocks and masked ones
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


def twins(name, options, path="gpu", tensor_lr=False):
    """Two equal optimizers after their first step. The second will be stepped plainly."""
    both = []
    for _ in range(2):
        arguments = stateful(name) | ({"lr": torch.tensor(0.05, device="cuda")} if tensor_lr else {})
        optimizer = with_options(name, path, make_params(SHAPES, device="cuda"), arguments, **options)
        for param, grad in zip(params_of(optimizer), gradients(1)[0]):
            param.grad = grad
        step_checked(optimizer, path)
        both.append(optimizer)
    torch.cuda.synchronize()
    return both


def gradients(steps):
    generator = torch.Generator().manual_seed(steps)
    return [[torch.randn(shape, generator=generator).cuda() for shape in SHAPES] for _ in range(steps)]


def feed(optimizer, grads, lr, in_place=False):
    for param, grad in zip(params_of(optimizer), grads):
        param.grad = param.grad.copy_(grad) if in_place else grad.clone()
    group = optimizer.param_groups[0]
    group["lr"] = group["lr"].fill_(lr) if torch.is_tensor(group["lr"]) else lr


def step_plainly(optimizer, grads, rates):
    for own, lr in zip(grads, rates, strict=True):
        feed(optimizer, own, lr)
        optimizer.step()
        torch.cuda.synchronize()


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


@every_case
def test_a_step_runs_on_the_current_stream(name, options):
    ours, plain = twins(name, options)
    grads, streams = gradients(len(RATES)), [torch.cuda.Stream(), torch.cuda.Stream()]
    previous = torch.cuda.current_stream()
    for own, lr, turn in zip(grads, RATES, (0, 0, 1, 0, 1, 1)):
        streams[turn].wait_stream(previous)
        with torch.cuda.stream(previous := streams[turn]):
            stall()  # a launch on any other stream would read the last step's gradients
            feed(ours, own, lr, in_place=True)
            ours.step()
    torch.cuda.synchronize()
    step_plainly(plain, grads, RATES)
    assert_same(ours, plain, rtol=0, atol=0)


@pytest.mark.parametrize("tensor_lr", [False, True], ids=["float", "tensor"])
@every_case
def test_the_host_runs_many_steps_ahead(name, options, tensor_lr):
    ours, plain = twins(name, options, tensor_lr=tensor_lr)
    rates = RATES * 3  # few enough launches for the driver's queue
    grads = gradients(len(rates))
    step_plainly(plain, grads, rates)
    stalled = stall(4_000_000_000)
    for own, lr in zip(grads, rates):
        feed(ours, own, lr)
        ours.step()
    assert not stalled.query(), "the host waited for the card"
    assert_same(ours, plain, rtol=0, atol=0)


@both_ways_in
@every_case
def test_a_replay_reads_a_tensor_lr_anew(name, options, path):
    ours, plain = twins(name, options, path, tensor_lr=True)
    graph, grads = captured(ours), gradients(len(RATES))
    assert_same(ours, plain, rtol=0, atol=0)  # capturing takes no step
    step_plainly(plain, grads, RATES)  # first, so that it reuses any memory that the capture let go
    for own, lr in zip(grads, RATES):
        feed(ours, own, lr, in_place=True)
        graph.replay()
    assert_same(ours, plain, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["AdamW", "Lamb", "Adafactor"])
def test_a_replay_skips_counts_and_reports_the_norm(name):
    ours, plain = twins(name, GUARDED, tensor_lr=True)
    graph, grads = captured(ours), gradients(len(RATES))
    grads[1][0][5, 5], grads[4][1][0] = torch.inf, torch.nan
    for own, lr in zip(grads, RATES):
        feed(ours, own, lr, in_place=True)
        graph.replay()
    step_plainly(plain, grads, RATES)
    assert_same(ours, plain, rtol=0, atol=0)
    assert ours.skipped_steps.item() == 2
    torch.testing.assert_close(ours.grad_norm, torch.nn.utils.get_total_norm(grads[-1]))


@every_case
def test_replays_and_plain_steps_take_turns(name, options):
    ours, plain = twins(name, options, tensor_lr=True)
    graph, grads = captured(ours), gradients(len(RATES))
    for own, lr, step in zip(grads, RATES, [ours.step, graph.replay] * 3):
        feed(ours, own, lr, in_place=True)
        step()
    step_plainly(plain, grads, RATES)
    assert_same(ours, plain, rtol=0, atol=0)


@pytest.mark.parametrize("tensor_lr", [False, True], ids=["float", "tensor"])
@pytest.mark.parametrize("has_other_ops", [False, True], ids=["alone", "among ops"])
@pytest.mark.parametrize("case", ["AdamW", "clip", "Lamb"])
def test_reduce_overhead_follows_a_schedule(case, has_other_ops, tensor_lr, graphs):
    ours, plain = twins(*CASES[case], tensor_lr=tensor_lr)
    rates = RATES * 2  # well past the warm-up and the recording
    grads, x = gradients(len(rates)), torch.ones(64, device="cuda")

    def among_ops():
        before = x.sin()
        ours.step()
        return before.cos()

    step, counts = torch.compile(among_ops if has_other_ops else ours.step, mode="reduce-overhead"), []
    for own, lr in zip(grads, rates):
        torch.compiler.cudagraph_mark_step_begin()
        feed(ours, own, lr, in_place=True)
        step()
        counts.append(graphs())
    step_plainly(plain, grads, rates)
    assert_same(ours, plain)
    assert counts[-1] == counts[1] > 0


@pytest.mark.parametrize("options", [{}, GUARDED], ids=["plain", "guarded"])
@pytest.mark.parametrize("tensor_lr", [False, True], ids=["float", "tensor"])
@pytest.mark.parametrize("name", RULES)
def test_no_rule_waits_for_the_card(name, tensor_lr, options):
    ours, plain = twins(name, options, tensor_lr=tensor_lr)
    grads = gradients(len(RATES))
    with no_waiting():
        for own, lr in zip(grads, RATES):
            feed(ours, own, lr)
            ours.step()
    step_plainly(plain, grads, RATES)
    assert_same(ours, plain, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad", "SGD"])
def test_no_sparse_rule_waits_for_the_card(name):
    ours, stock = (getattr(torch.optim, name)(make_params([(50, 8)], device="cuda"), lr=0.05) for _ in "ab")
    oc.compile(ours, strict=True)
    for number, entries in enumerate([20, 20, 33, 5]):
        rows, values = torch.randint(50, (1, entries)), torch.randn(entries, 8)
        grad = torch.sparse_coo_tensor(rows, values, (50, 8), check_invariants=True)
        for optimizer in (ours, stock):
            params_of(optimizer)[0].grad = grad.cuda()
        if number == 0:
            ours.step()
        else:
            with no_waiting():
                ours.step()
        stock.step()
    torch.testing.assert_close(params_of(ours), params_of(stock))
