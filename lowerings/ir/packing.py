"""The formats in which numbers take fewer bytes, as eager torch reads and writes them.

**Codes.** A *level* is a float32 without its sign, cut to its exponent and three bits of its mantissa. A code
of 8 bits counts levels above the *scale* of its block, which puts the block's largest value at the top code.
So a signed code spans 16 octaves, and an unsigned one 32. Below that span a signed value becomes zero. An
unsigned one stays at the scale instead, since it is usually divided by. A block is adjacent in memory.

**Remainders.** The bits of a float32 are those of its nearest bfloat16, plus a signed remainder of 16 bits.
A tie goes away from zero, since an even bfloat16 would otherwise need one remainder too many.
"""

import torch
from torch import Tensor

BLOCK = 64
DROPPED_BITS = 20  # A float32 has this many more than a level.
TOP_CODES = {torch.int8: 127, torch.uint8: 255}  # A signed code has its sign in the highest bit.
SCALE_DTYPE = REMAINDER_DTYPE = torch.int16

_PLAIN_NAN = 0x7FC00000


def block_count(elements: int) -> int:
    return -(-elements // BLOCK)


def _order_of(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


def _blocks(tensor: Tensor, order: list[int], dtype: torch.dtype) -> Tensor:
    """A copy with a row for each block, filled up with zeros."""
    blocks = tensor.new_zeros(block_count(tensor.numel()), BLOCK, dtype=dtype)
    _elements(blocks, tensor, order).copy_(tensor.permute(order))
    return blocks


def _elements(blocks: Tensor, like: Tensor, order: list[int]) -> Tensor:
    return blocks.view(-1)[: like.numel()].view([like.size(dim) for dim in order])


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    """As bfloat16, which holds each value exactly."""
    order = _order_of(codes)
    wide = _blocks(codes, order, torch.int16)
    size = wide & TOP_CODES[codes.dtype]
    bits = torch.add(size, scales[:, None]).bitwise_left_shift_(DROPPED_BITS - 16)
    if codes.dtype is torch.int8:
        bits.mul_(size.clamp_max_(1)).bitwise_or_(wide.bitwise_and_(-0x8000))
    values = torch.empty_like(codes, dtype=torch.bfloat16)
    values.permute(order).copy_(_elements(bits.view(torch.bfloat16), codes, order))
    return values


def encode(values: Tensor, codes: Tensor, scales: Tensor) -> None:
    """Writes each value's nearest level. What `decode` has given comes back unchanged."""
    order = _order_of(codes)
    blocks = _blocks(values, order, torch.float32)
    is_negative, is_nan = blocks.signbit(), blocks.isnan()
    bits = blocks.abs_().view(torch.int32).masked_fill_(is_nan, _PLAIN_NAN)
    levels = bits.add_(1 << DROPPED_BITS - 1).bitwise_right_shift_(DROPPED_BITS).to(torch.int16)
    scales.copy_(levels.amax(1).sub_(TOP_CODES[codes.dtype]).clamp_min_(0))
    levels.sub_(scales[:, None]).clamp_min_(0)
    if codes.dtype is torch.int8:
        levels.add_(is_negative, alpha=-0x80)
    codes.permute(order).copy_(_elements(levels, codes, order))


def joined(narrow: Tensor, rest: Tensor) -> Tensor:
    """The float32 that a weight stands for, given its remainder or its float32 copy.

    The weight may have been overwritten since. The result then still rounds to the new weight.
    """
    wide = narrow.float()
    if rest.dtype is not REMAINDER_DTYPE:
        return torch.where(rest.to(narrow.dtype) == narrow, rest, wide)
    whole = torch.add(wide.view(torch.int32), rest).view(torch.float32)
    return torch.where(whole.isnan(), wide, whole)  # Zero less a remainder has the bits of a NaN.


def split(whole: Tensor, narrow: Tensor, rest: Tensor) -> None:
    """Writes what `joined` reads."""
    if rest.dtype is not REMAINDER_DTYPE:
        narrow.copy_(whole)
        rest.copy_(whole)
        return
    bits = whole.view(torch.int32)
    rest.copy_(bits)
    narrow.copy_(
        bits.masked_fill(whole.isnan(), _PLAIN_NAN).add_(0x8000).bitwise_and_(-0x10000).view(whole.dtype)
    )
