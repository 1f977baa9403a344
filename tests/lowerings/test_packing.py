"""The packed formats in eager, against plain Python. The kernels are held to these in tests/rules."""

import math
import struct

import pytest
import torch

from optim_compile.lowerings.ir import packing
from optim_compile.lowerings.ir.rounding import round_to_level

every_code = pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=str)


def round_trip(values, dtype):
    codes = torch.empty_like(values, dtype=dtype)
    scales = torch.empty(packing.block_count(values.numel()), dtype=torch.int16)
    packing.encode(values, codes, scales)
    return packing.decode(codes, scales).float()


def in_python(block, dtype):
    """Four significant bits, as far below the largest value as the codes reach."""

    def level(x):
        mantissa, exponent = math.frexp(abs(x))
        return 8 * exponent + math.floor(16 * mantissa + 0.5) - 8

    def value(level):
        return math.ldexp(8 + level % 8, level // 8 - 4)

    lowest = max(map(level, block)) - packing.TOP_CODES[dtype]
    if dtype is torch.uint8:
        return [value(max(level(x), lowest)) for x in block]
    return [math.copysign(value(level(x)), x) if level(x) > lowest else 0.0 for x in block]


@every_code
@pytest.mark.parametrize("scale", [1e-20, 1.0, 1e20])
def test_a_code_has_four_significant_bits_over_its_span(scale, dtype):
    values = scale * torch.randn(300) * 10 ** (-12 * torch.rand(300))
    values = values.abs() if dtype is torch.uint8 else values
    expected = [x for block in values.split(packing.BLOCK) for x in in_python(block.tolist(), dtype)]
    assert round_trip(values, dtype).tolist() == expected


@every_code
def test_decoded_values_come_back_unchanged(dtype):
    bits = torch.randint(-(1 << 31), 1 << 31, (64, 64)).int() >> torch.arange(64)[:, None] % 16
    edges = torch.tensor([0.0, -0.0, 1e-44, math.inf, math.nan, 3.4e38]).repeat_interleave(70)
    once = round_trip(torch.cat([bits.view(torch.float32).flatten(), edges]), dtype)
    assert round_trip(once, dtype).view(torch.int32).equal(once.view(torch.int32))
    assert once[-140:-70].isnan().all() and once[-210:-140].isinf().all() and not once[-420:-300].any()


def test_blocks_follow_the_order_in_memory():
    values = torch.randn(6, 40, 3, 3).to(memory_format=torch.channels_last) * 10 ** (
        8 * torch.rand(6, 1, 3, 3)
    )
    as_stored = round_trip(values.permute(0, 2, 3, 1).contiguous(), torch.int8).permute(0, 3, 1, 2)
    assert round_trip(values, torch.int8).equal(as_stored)


def test_rounding_to_a_level_is_unbiased_over_elements_and_over_steps():
    values = torch.full((1000,), 1.001)  # It lies at a 125th of the way to the next level.
    rounded = torch.stack([round_to_level(values, torch.tensor(float(step))) for step in range(4000)])
    assert set(rounded.unique().tolist()) == {1.0, 1.125}
    assert (rounded.mean(1) - 1.001).abs().max() < 3e-4 and (rounded.mean(0) - 1.001).abs().max() < 9e-4


def test_a_bfloat16_and_its_remainder_hold_any_float32():
    ties = (torch.arange(1 << 16) << 16 | 0x8000).int()
    whole = torch.cat([ties - 1, ties, ties + 1, ties - 0x8000]).view(torch.float32)
    narrow, rest = whole.bfloat16().zero_(), torch.empty_like(whole, dtype=torch.int16)
    packing.split(whole, narrow, rest)
    back, is_number = packing.joined(narrow, rest), ~whole.isnan()
    assert back.view(torch.int32)[is_number].equal(whole.view(torch.int32)[is_number])
    assert back[~is_number].isnan().all() and narrow[~is_number].isnan().all()
    for part in (0, 2, 3):  # Only a tie may differ from torch's own rounding.
        own = slice(part << 16, (part + 1) << 16)
        torch.testing.assert_close(narrow[own], whole[own].bfloat16(), rtol=0, atol=0, equal_nan=True)
    assert struct.pack("f", narrow[(1 << 16) + 0x3F80]) == struct.pack("I", 0x3F810000)
