"""Triton's ways to move values between threads. They hold the emulator to another reading of PTX."""

import pytest
import torch

from . import memory_of

triton = pytest.importorskip("triton", reason="The GPU emulator needs Triton.")
tl = triton.language


@triton.jit
def rearrange(source, transposed, columns, rows, running):
    down, across = tl.arange(0, 64), tl.arange(0, 32)
    tile = tl.load(source + down[:, None] * 32 + across)
    tl.store(transposed + across[:, None] * 64 + down, tl.trans(tile))
    tl.store(columns + across, tl.sum(tile.to(tl.int32), 0))
    tl.store(rows + down, tl.max(tile, 1))
    tl.store(running + down[:, None] * 32 + across, tl.cumsum(tile.to(tl.int32), 1))


@pytest.mark.parametrize("dtype", [torch.int8, torch.float16, torch.float32, torch.float64], ids=str)
def test_transposes_reductions_and_scans_agree_with_torch(gpu, either_order, dtype):
    x = torch.randint(-100, 100, (64, 32)).to(dtype)
    expected = [x.T.contiguous(), x.int().sum(0), x.amax(1), x.int().cumsum(1)]
    actual = [torch.zeros_like(tensor) for tensor in expected]
    gpu.memory = memory_of(*actual, read_only=[x])
    rearrange[(1,)](x, *actual, num_warps=8)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
