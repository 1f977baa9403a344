"""Loads, stores and addresses."""

from ..errors import UnsupportedPtx
from ..layout import GENERIC, GLOBAL, GOES_AHEAD, LOCAL, NEEDS_WHOLE_WARP, PREFERS_COMPANY, SHARED
from ..parsing import items_of
from .common import take_type

# Parameters are kept in each thread's local memory, and constant tables in global memory.
_SPACES = {
    **dict.fromkeys(["global", "const"], GLOBAL),
    **dict.fromkeys(["shared", "shared::cta"], SHARED),
    **dict.fromkeys(["local", "param", "param::entry", "param::func"], LOCAL),
}
_PRIORITIES = ["evict_normal", "evict_unchanged", "evict_first", "evict_last"]
# There is no cache here, so these change nothing. A volatile access gets no pardon for a race.
_CACHE_HINTS = [
    *("ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "volatile", "weak"),
    *("L1::no_allocate", "L2::64B", "L2::128B", "L2::256B"),
    *(f"{level}::{priority}" for level in ("L1", "L2") for priority in _PRIORITIES),
]


def _take_space(statement):
    return _SPACES.get(statement.take(*_SPACES), GENERIC)


def _items(operand, count):
    if len(items := items_of(operand)) != count:
        raise UnsupportedPtx(f"Expected {count} registers in {operand}")
    return items


def _access(assembler, statement):
    """The space, the type, the number of items and the two main operands of a load or store."""
    while statement.take(*_CACHE_HINTS):
        pass
    first, second, *_ = assembler.operands(3 if statement.take("L2::cache_hint") else 2)
    count = int((statement.take("v2", "v4", "v8") or "v1")[1:])
    return _take_space(statement), take_type(statement), count, first, second


def load(assembler, statement):
    space, type, count, results, address = _access(assembler, statement)
    base, offset = assembler.address(address)
    registers = [assembler.register(name) for name in _items(results, count)]
    assembler.emit("load", registers, [base], space=space, offset=offset, result_type=type)


def store(assembler, statement):
    space, type, count, address, operands = _access(assembler, statement)
    base, offset = assembler.address(address)
    values = [assembler.value(text, type) for text in _items(operands, count)]
    assembler.note_store(space, count * type.bits // 8)
    patience = GOES_AHEAD if space == LOCAL else PREFERS_COMPANY
    assembler.emit(
        "store", [], [base, *values], space=space, offset=offset, result_type=type, patience=patience
    )


def move_matrices(assembler, statement):
    for modifier in ("sync", "aligned", "m8n8", "b16"):
        statement.require(modifier)
    count = int(statement.require("x1", "x2", "x4")[1:])
    suffix = "_transposed" if statement.take("trans") else ""
    is_load = statement.opcode == "ldmatrix"
    names, address = assembler.operands(2)[:: 1 if is_load else -1]
    base, offset = assembler.address(address)
    fields = {"space": _take_space(statement), "offset": offset, "patience": NEEDS_WHOLE_WARP}
    if is_load:
        registers = [assembler.register(name) for name in _items(names, count)]
        assembler.emit(f"load_matrices{suffix}", registers, [base], **fields)
    else:
        values = [assembler.value(text) for text in _items(names, count)]
        assembler.emit(f"store_matrices{suffix}", [], [base, *values], **fields)


def convert_address(assembler, statement):
    scalar = "from_generic" if statement.take("to") else "to_generic"
    space, type = _SPACES[statement.require(*_SPACES)], take_type(statement, ["u64"])
    assembler.apply(scalar, type, [type], space=space)


def create_policy(assembler, statement):
    """A policy only ever goes to a cache hint, so its register keeps whatever it holds."""
    statement.require("fractional")
    statement.require("b64")
    while statement.take(*(f"L2::{priority}" for priority in _PRIORITIES)):
        pass


OPCODES = {
    "ld": load,
    "st": store,
    "ldmatrix": move_matrices,
    "stmatrix": move_matrices,
    "cvta": convert_address,
    "createpolicy": create_policy,
}
