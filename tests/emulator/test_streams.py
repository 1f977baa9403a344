"""The order of work: stalls, events, and graphs."""

import pytest
import torch

from . import GpuFault, memory_of

triton = pytest.importorskip("triton", reason="The GPU emulator needs Triton.")
tl = triton.language


@triton.jit(do_not_specialize=["digit"])
def append_digit(number, digit):
    tl.store(number, 10 * tl.load(number) + digit)


@pytest.fixture
def number(gpu):
    """Its digits tell which launches have run, and in what order."""
    number = torch.tensor(0)
    gpu.memory = memory_of(number)
    return number


def append(number, digit):
    append_digit[(1,)](number, digit, num_warps=1)


def test_a_stall_holds_launches_and_other_work_in_order(gpu, number):
    with gpu.stalled():
        append(number, 1)
        with gpu.stalled():
            gpu.enqueue(lambda: number.mul_(2))
            append(number, 3)
        assert (number, gpu.launches) == (0, 2)
    assert number == 23


def test_a_held_launch_has_the_regions_of_its_issue_and_the_contents_of_its_run(gpu, number):
    with gpu.stalled():
        append(number, 1)
        gpu.memory = memory_of()
        number.fill_(7)
    assert number == 71


def test_a_fault_in_a_stall_raises_at_its_end_and_drops_the_rest(gpu, number):
    with pytest.raises(GpuFault, match="load out of bounds"), gpu.stalled():
        append(number, 1)
        append(torch.tensor(0), 2)
        append(number, 3)
    assert gpu.launches == 3
    append(number, 4)
    assert number == 14


def test_an_event_is_reached_when_the_work_before_it_has_run(gpu, number):
    event = gpu.new_event()
    with gpu.stalled():
        append(number, 1)
        assert event.query()
        event.record()
        append(number, 2)
        assert not event.query()
        event.synchronize()
        assert (number, event.query()) == (1, True)
        event.record()
        assert not event.query()
    assert (number, event.query()) == (12, True)


def test_a_graph_runs_only_on_replay_and_keeps_its_arguments(gpu, number):
    with gpu.capture() as graph:
        assert gpu.is_capturing and gpu.stream != 0
        append(number, 1)
        gpu.enqueue(lambda: number.add_(1))
    assert (number, gpu.is_capturing, gpu.stream) == (0, False, 0)
    graph.replay()
    append(number, 5)
    with gpu.stalled():
        graph.replay()
        assert number == 25
    assert (number, gpu.launches, len(gpu.log)) == (252, 2, 2)


def test_a_replay_faults_on_memory_that_has_gone(gpu, number):
    with gpu.capture() as graph:
        append(number, 1)
    gpu.memory = memory_of()
    with pytest.raises(GpuFault, match="load out of bounds"):
        graph.replay()


def test_a_capture_refuses_what_would_wait_or_nest(gpu):
    event = gpu.new_event()
    with gpu.capture() as graph:
        for refused in (event.query, event.synchronize, graph.replay, gpu.capture().__enter__):
            with pytest.raises(RuntimeError, match="when stream is capturing"):
                refused()
        event.record()
    with pytest.raises(RuntimeError, match="last recorded in a capture"):
        event.query()
    event.record()
    assert event.query()
