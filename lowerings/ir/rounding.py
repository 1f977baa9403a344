"""Stochastic rounding, as ops that eager torch and both back ends compute alike.

The noise is a hash of a counter and of the element's place in memory. So it needs no generator, and
depends on neither the thread count nor the device.
"""

import torch
from torch import Tensor

from .packing import DROPPED_BITS

# A 32-bit mixer, as (shift, multiplier) rounds and a last shift. Chris Wellons found the constants.
ROUNDS = ((16, 0x21F0AAAD), (15, 0x735A2D97))
LAST_SHIFT = 15
STREAM_STRIDE = 0x3C6EF372
LEVEL_STREAM = 1 << 10  # No rule has this many buffers in bfloat16.
GOLDEN_STEP = 0x61C88647  # Its multiples spread evenly over 32 bits, by the golden ratio.
# The values of these ops are bfloat16 already, so storing one needs no more rounding.
EXACT_IN_BFLOAT16 = ("round_by_low_bits", "round_by_high_bits", "round_to_bfloat16", "upper_half")


def _shifted(bits: Tensor, shift: int) -> Tensor:
    """Torch has no uint32 arithmetic, so the sign bits that a shift brings in are masked off."""
    return (bits >> shift).bitwise_and_((1 << 32 - shift) - 1)


def mixed(bits: Tensor) -> Tensor:
    """Overwrites an int32 tensor with its hash."""
    for shift, multiplier in ROUNDS:
        bits.bitwise_xor_(_shifted(bits, shift)).mul_(multiplier)
    return bits.bitwise_xor_(_shifted(bits, LAST_SHIFT))


def _key(counter: Tensor, stream: int) -> Tensor:
    """Two streams share the 32 bits of one hash."""
    return mixed((counter.long() + stream // 2 * STREAM_STRIDE).int())


def _places(x: Tensor) -> Tensor:
    return torch.arange(x.numel(), device=x.device).int()


def _round_by(x: Tensor, noise: Tensor, dropped_bits: int) -> Tensor:
    result = x.clone()  # dense, in the order of x
    result.view(torch.int32).add_(noise.as_strided(x.shape, result.stride())).bitwise_and_(-1 << dropped_bits)
    return torch.where(x.isnan(), x, result, out=result)


def _round_stochastically(x: Tensor, counter: Tensor, stream: int) -> Tensor:
    if x.is_sparse:
        result = x.coalesce().clone()
        result.values().copy_(_round_stochastically(result.values(), counter, stream))
        return result
    noise = mixed(_places(x).add_(_key(counter, stream)))
    return _round_by(x, _shifted(noise, 16) if stream % 2 else noise.bitwise_and_(0xFFFF), 16)


def _round_to_level(x: Tensor, counter: Tensor) -> Tensor:
    noise = _places(x).mul_(GOLDEN_STEP).add_(_key(counter, LEVEL_STREAM))
    return _round_by(x, _shifted(noise, 32 - DROPPED_BITS), DROPPED_BITS)


_library = torch.library.Library("optim_compile", "FRAGMENT")
for _function, _more_arguments in ((_round_stochastically, ", int stream"), (_round_to_level, "")):
    _name = _function.__name__.lstrip("_")
    _library.define(f"{_name}(Tensor x, Tensor counter{_more_arguments}) -> Tensor")
    torch.library.register_fake(f"optim_compile::{_name}", lambda x, *_: torch.empty_like(x), lib=_library)
    _library.impl(_name, _function, "CompositeExplicitAutograd")

# A float32 to one of its two bfloat16 neighbours, without bias. Each stream has noise of its own.
round_stochastically = torch.ops.optim_compile.round_stochastically.default
# A float32 to one of its two neighbouring levels; see `packing`. A hash for each element would cost as
# much as Adam does. Hashing only the step still makes an element's noise uniform and independent of its past.
round_to_level = torch.ops.optim_compile.round_to_level.default
