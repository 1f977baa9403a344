"""The Triton functions that read and write the formats of `ir/packing.py`."""

from ..ir.packing import BLOCK, DROPPED_BITS

SOURCE = f"""

@jit
def with_remainder(narrow, rest):
    whole = (narrow.to(tl.uint32, bitcast=True) + rest).to(tl.float32, bitcast=True)
    return tl.where(whole != whole, narrow, whole)


@jit
def load_codes(codes, scales, offsets, inside, top: tl.constexpr):
    code = tl.load(codes, mask=inside, other=0).to(tl.int32)
    scale = tl.load(scales + offsets // {BLOCK}, mask=inside, other=0).to(tl.int32)
    size = code & top
    bits = (size + scale) << {DROPPED_BITS}
    if top == 127:
        bits = tl.where(size == 0, 0, bits) | ((code - size) << 24)
    return bits.to(tl.float32, bitcast=True)


@jit
def store_codes(codes, scales, x, start, count, inside, top: tl.constexpr, tile: tl.constexpr):
    bits = x.to(tl.int32, bitcast=True)
    level = tl.where(inside, (bits & 0x7FFFFFFF) >> {DROPPED_BITS}, 0)
    in_blocks = tl.reshape(level, [tile // {BLOCK}, {BLOCK}])
    scale = tl.maximum(tl.reduce(in_blocks, 1, tl.standard._elementwise_max) - top, 0)
    code = tl.reshape(tl.maximum(in_blocks - scale[:, None], 0), [tile])
    if top == 127:
        code = code | ((bits >> 24) & 0x80)
    tl.store(codes, code.to(tl.uint8), mask=inside)
    blocks = tl.arange(0, tile // {BLOCK})
    tl.store(scales + start // {BLOCK} + blocks, scale.to(tl.int16), mask=blocks * {BLOCK} < count)
"""
