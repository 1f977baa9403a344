"""Faults that are planted in Triton kernels. Each kernel also runs cleanly, with other arguments."""

from contextlib import contextmanager

import pytest
import torch

from . import GpuFault, memory_of

triton = pytest.importorskip("triton", reason="The GPU emulator needs Triton.")
tl = triton.language

THREADS = tl.constexpr(128)


@contextmanager
def fault(kind):
    with pytest.raises(GpuFault) as caught:
        yield caught
    assert caught.value.kind == kind


@triton.jit(do_not_specialize=["start", "step"])
def copy(source, target, start, step):
    """It claims that its source is aligned, so each thread loads 16 bytes at once."""
    offsets = tl.arange(0, 4 * THREADS)
    values = tl.load(tl.multiple_of(source + start, 16) + offsets)
    tl.store(target + tl.program_id(0) * step + offsets, values)


def test_a_misaligned_vector_load(gpu):
    x, y = torch.randn(516), torch.zeros(512)
    gpu.memory = memory_of(x, y)
    copy[(1,)](x, y, 4, 0)
    assert torch.equal(y, x[4:])
    with fault("misaligned access") as caught:
        copy[(1,)](x, y, 1, 0)
    caught.match(rf"kernel copy, program 0, thread 0, at `ld.global.v4.*address is {x[1:].data_ptr():#x}")


def test_a_load_past_the_end(gpu):
    x, y = torch.randn(512), torch.zeros(512)
    gpu.memory = memory_of(x[:-1], y)
    with fault("load out of bounds") as caught:
        copy[(1,)](x, y, 0, 0)
    caught.match("thread 127")


@pytest.mark.parametrize("outside", [0, 511])
def test_a_store_out_of_bounds_is_stopped(gpu, either_order, outside):
    x, y = torch.ones(512), torch.zeros(512)
    gpu.memory = memory_of(x, y[:outside], y[outside + 1 :])
    with fault("store out of bounds"):
        copy[(1,)](x, y, 0, 0)
    assert y[outside] == 0


def test_a_store_to_read_only_memory_is_stopped(gpu):
    x, y = torch.ones(512), torch.zeros(512)
    gpu.memory = memory_of(read_only=[x, y])
    with fault("store to read-only memory"):
        copy[(1,)](x, y, 0, 0)
    assert not y.any()


def test_regions_may_touch_and_overlap(gpu):
    x, y = torch.randn(512), torch.zeros(512)
    gpu.memory = memory_of(y[:300], y[200:], read_only=[x[:1], x[1:], y])
    copy[(1,)](x, y, 0, 0)
    assert torch.equal(y, x)


def test_two_programs_store_one_element(gpu, either_order):
    x, y = torch.ones(512), torch.zeros(1024)
    gpu.memory = memory_of(x, y)
    copy[(2,)](x, y, 0, 512)
    with fault("race between programs") as caught:
        copy[(2,)](x, y, 0, 511)
    first, second = (1, 0) if gpu.backwards else (0, 1)
    caught.match(f"copy, program {second}, .* other access is by program {first}, ")


def test_one_program_stores_what_another_loads(gpu, either_order):
    x = torch.ones(2048)
    gpu.memory = memory_of(x)
    copy[(2,)](x, x, 1024, 512)
    with fault("race between programs"):
        copy[(2,)](x, x, 1020, 512)


@triton.jit
def mirror(values, waits: tl.constexpr):
    """The last warp stores where the first one loads."""
    offsets = tl.arange(0, THREADS)
    loaded = tl.load(values + offsets)
    if waits:
        tl.debug_barrier()
    tl.store(values + THREADS - 1 - offsets, loaded)


def test_two_warps_race_unless_a_barrier_parts_them(gpu, either_order):
    x = torch.arange(128.0)
    gpu.memory = memory_of(x)
    mirror[(1,)](x, waits=True)
    assert torch.equal(x, torch.arange(128.0).flip(0))
    with fault("race between warps"):
        mirror[(1,)](x, waits=False)


def test_an_unchecked_race_shows_the_order_of_the_warps(gpu, either_order):
    x = torch.arange(128.0)
    gpu.memory, gpu.checks_races = memory_of(x), False
    mirror[(1,)](x, waits=False)
    survivors = range(64, 128) if gpu.backwards else range(64)
    assert set(x.tolist()) == set(survivors)


@triton.jit
def count_down(counter):
    left = tl.load(counter)
    turns = 0
    while left != 0:
        left -= 2
        turns += 1
    tl.debug_barrier()
    tl.store(counter, turns)


def test_a_loop_that_misses_its_end(gpu):
    counter = torch.tensor(10)
    gpu.memory, gpu.instruction_limit = memory_of(counter), 10_000
    count_down[(1,)](counter)
    assert counter == 5
    with fault("runaway loop"):
        count_down[(1,)](counter)
