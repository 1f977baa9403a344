"""The enumerations and structures of native/machine.h, as ctypes sees them."""

from ctypes import Structure, c_bool, c_char_p, c_int64, c_uint8, c_uint32, c_uint64, c_void_p
from typing import NamedTuple

UNSIGNED, SIGNED, FLOAT, BFLOAT = range(4)
NEAREST, TOWARD_ZERO, DOWN, UP = range(4)
GENERIC, GLOBAL, SHARED, LOCAL = range(4)
LESS, EQUAL, GREATER, UNORDERED = 1, 2, 4, 8
GOES_AHEAD, PREFERS_COMPANY, NEEDS_WHOLE_WARP = range(3)

FIXED_REGISTERS = [
    *("always", "%tid.x", "%laneid", "%warpid", "%ntid.x"),
    *("%ctaid.x", "%ctaid.y", "%ctaid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z"),
]

FAULT_KINDS = [
    None,
    "misaligned access",
    "load out of bounds",
    "store out of bounds",
    "store to read-only memory",
    "shared memory out of bounds",
    "local memory out of bounds",
    "race between programs",
    "race between warps",
    "runaway loop",
    "diverged warp",
    "trap",
    "host out of memory",
]


class Type(NamedTuple):
    bits: int
    family: int

    @property
    def is_float(self):
        return self.family in (FLOAT, BFLOAT)


TYPES = {
    **{f"{letter}{bits}": Type(bits, UNSIGNED) for letter in "bu" for bits in (8, 16, 32, 64)},
    **{f"s{bits}": Type(bits, SIGNED) for bits in (8, 16, 32, 64)},
    **{f"f{bits}": Type(bits, FLOAT) for bits in (16, 32, 64)},
    "bf16": Type(16, BFLOAT),
    "pred": Type(1, UNSIGNED),
}
PREDICATE, U32, U64 = TYPES["pred"], TYPES["u32"], TYPES["u64"]


def _fields(ctype, names):
    return [(name, ctype) for name in names.split()]


class Instruction(Structure):
    _fields_ = (
        *_fields(c_void_p, "execute scalar"),
        ("offset", c_int64),
        ("guard", c_uint32),
        ("results", c_uint32 * 8),
        ("operands", c_uint32 * 9),
        *_fields(c_uint8, "result_count operand_count"),
        ("result_type", c_uint8 * 2),
        ("types", c_uint8 * 2 * 4),
        *_fields(c_uint8, "rounding space patience outcomes"),
        *_fields(c_bool, "guard_is_negated steers is_packed flushes saturates keeps_nan"),
    )


class Spans(Structure):
    _fields_ = (("items", c_char_p), ("count", c_uint64))


class Access(Structure):
    _fields_ = (*_fields(c_uint32, "phase program"), ("thread", c_uint32, 10), ("instruction", c_uint32, 22))


class Fault(Structure):
    _fields_ = (
        *_fields(c_uint32, "kind program thread instruction"),
        ("address", c_uint64),
        ("rival", Access),
    )


class Launch(Structure):
    _fields_ = (
        *_fields(c_char_p, "code constants arguments"),
        *_fields(Spans, "readable writable"),
        ("instruction_limit", c_uint64),
        *_fields(c_uint32, "entry constant_count register_count argument_bytes local_bytes shared_bytes"),
        *_fields(c_uint32, "global_grain shared_grain"),
        ("grid", c_uint32 * 3),
        ("threads", c_uint32),
        *_fields(c_bool, "backwards checks_races"),
        ("fault", Fault),
    )
