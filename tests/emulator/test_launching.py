"""Triton's compiler and launcher, on the stand-in driver."""

import ctypes
import os

import pytest
import torch

from . import EmulatedGpu, GpuFault, driver, memory_of, obstacle

triton = pytest.importorskip("triton", reason="The GPU emulator needs Triton.")
tl = triton.language


@triton.jit
def scale(source, target, count, factor):
    offsets = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(target + offsets, tl.load(source + offsets, mask=offsets < count) * factor, mask=offsets < count)


@triton.jit
def note_programs(narrow, address, wide):
    program = tl.program_id(0) + tl.num_programs(0) * (
        tl.program_id(1) + tl.num_programs(1) * tl.program_id(2)
    )
    tl.store(address.to(tl.pointer_type(tl.int64)) + program, wide + narrow * program)


@pytest.fixture
def binary(gpu):
    signature = {"narrow": "i32", "address": "i64", "wide": "i64"}
    return triton.compile(triton.compiler.ASTSource(note_programs, signature), options={"num_warps": 8})


def launch(binary, grid, *arguments, stream=None):
    if stream is None:
        stream = triton.runtime.driver.active.get_current_stream(0)
    binary.run(*grid, stream, binary.function, binary.packed_metadata, None, None, None, *arguments)


def test_the_jit_compiles_for_an_h100_and_launches(gpu, either_order):
    x, y = torch.randn(2500), torch.zeros(2500)
    gpu.memory = memory_of(y, read_only=[x])
    compiled = scale[(3,)](x, y, 2500, 0.3)
    assert ".target sm_90" in compiled.asm["ptx"]
    assert torch.equal(y, x * 0.3)
    assert (gpu.launches, gpu.log) == (1, [("scale", 3)])


def test_a_binary_takes_addresses_as_integers_on_a_grid_of_three_axes(gpu, binary):
    notes = torch.zeros(24, dtype=torch.int64)
    gpu.memory = memory_of(notes)
    launch(binary, (2, 3, 4), -7, notes.data_ptr(), 2**40)
    assert notes.tolist() == [2**40 - 7 * program for program in range(24)]


def test_an_idle_card_only_counts(gpu, binary):
    gpu.idle = True
    for _ in range(3):
        launch(binary, (1, 1, 1), 0, 0, 0)
    assert (gpu.launches, gpu.log) == (3, [])
    gpu.idle = False
    with pytest.raises(GpuFault, match="store out of bounds"):
        launch(binary, (1, 1, 1), 0, 0, 0)


def test_a_launch_on_another_stream_is_a_fault(gpu, binary):
    notes = torch.zeros(1, dtype=torch.int64)
    gpu.memory, gpu.stream = memory_of(notes), 5
    with pytest.raises(GpuFault, match="wrong stream"):
        launch(binary, (1, 1, 1), 0, notes.data_ptr(), 1, stream=0)
    assert notes.item() == 0
    launch(binary, (1, 1, 1), 0, notes.data_ptr(), 1)
    assert notes.item() == 1


def test_a_grid_that_a_card_refuses_is_a_fault(binary):
    with pytest.raises(GpuFault, match="invalid launch"):
        launch(binary, (1, 65536, 1), 0, 0, 0)


def test_a_binary_runs_on_the_innermost_card(gpu, binary):
    notes = torch.zeros(2, dtype=torch.int64)
    gpu.memory = memory_of(notes)
    with EmulatedGpu(memory_of(notes)) as inner:
        launch(binary, (2, 1, 1), 0, notes.data_ptr(), 1)
    launch(binary, (1, 1, 1), 0, notes.data_ptr(), 2)
    assert (inner.log, gpu.log) == ([("note_programs", 2)], [("note_programs", 1)])
    assert notes.tolist() == [2, 1]


def test_a_card_leaves_triton_and_torch_as_it_found_them():
    def state():
        hooks = triton.knobs.runtime.kernel_load_start_hook.calls
        return triton.runtime.driver._active, list(hooks), dict(os.environ)

    before = state()
    with EmulatedGpu():
        assert state() != before
        assert not torch.cuda.is_available()
    assert state() == before


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "reason"),
    [
        (torch.cuda, "is_available", lambda: True, "real GPU driver"),
        (ctypes, "CDLL", lambda name: object(), "real GPU driver"),
        (driver.shutil, "which", lambda name: None, "C compiler"),
        (driver, "find_spec", lambda name: None, "needs Triton"),
    ],
    ids=["a card", "a driver", "no compiler", "no Triton"],
)
def test_an_obstacle_keeps_the_card_out(request, monkeypatch, owner, name, replacement, reason):
    request.addfinalizer(obstacle.cache_clear)
    obstacle.cache_clear()
    before = triton.runtime.driver._active
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, replacement)
        with pytest.raises(RuntimeError, match=reason):
            EmulatedGpu().__enter__()
    assert triton.runtime.driver._active is before
