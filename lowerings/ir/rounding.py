"""Stochastic rounding to bfloat16, as one op that eager torch and both back ends compute alike.

The noise is a hash of a counter and of the element's place in memory. So it needs no generator, and
depends on neither the thread count nor the device.
"""

import torch
from torch import Tensor

# A 32-bit mixer, as (shift, multiplier) rounds and a last shift. Chris Wellons found the constants.
ROUNDS = ((16, 0x21F0AAAD), (15, 0x735A2D97))
LAST_SHIFT = 15
STREAM_STRIDE = 0x3C6EF372
# What the back ends call it. The value is a bfloat16 already, so storing it needs no more rounding.
OPS = ("round_by_low_bits", "round_by_high_bits")


def _shifted(bits: Tensor, shift: int) -> Tensor:
    """Torch has no uint32 arithmetic, so the sign bits that a shift brings in are masked off."""
    return (bits >> shift).bitwise_and_((1 << 32 - shift) - 1)


def mixed(bits: Tensor) -> Tensor:
    """Overwrites an int32 tensor with its hash."""
    for shift, multiplier in ROUNDS:
        bits.bitwise_xor_(_shifted(bits, shift)).mul_(multiplier)
    return bits.bitwise_xor_(_shifted(bits, LAST_SHIFT))


def _round_stochastically(x: Tensor, counter: Tensor, stream: int) -> Tensor:
    if x.is_sparse:
        result = x.coalesce().clone()
        result.values().copy_(_round_stochastically(result.values(), counter, stream))
        return result
    result = x.clone()  # dense, in the order of x
    key = mixed((counter.long() + stream // 2 * STREAM_STRIDE).int())
    noise = mixed(torch.arange(x.numel(), device=x.device).int().add_(key))
    noise = _shifted(noise, 16) if stream % 2 else noise.bitwise_and_(0xFFFF)
    result.view(torch.int32).add_(noise.as_strided(x.shape, result.stride())).bitwise_and_(-0x10000)
    return torch.where(x.isnan(), x, result, out=result)


_library = torch.library.Library("optim_compile", "FRAGMENT")
_library.define("round_stochastically(Tensor x, Tensor counter, int stream) -> Tensor")
torch.library.register_fake(
    "optim_compile::round_stochastically", lambda x, counter, stream: torch.empty_like(x), lib=_library
)
_library.impl("round_stochastically", _round_stochastically, "CompositeExplicitAutograd")

# A float32 to one of its two bfloat16 neighbours, without bias. Each stream has noise of its own.
round_stochastically = torch.ops.optim_compile.round_stochastically.default
