"""Integer arithmetic, logic, and operations on bits."""

from ..layout import PREDICATE, U32, UNSIGNED, Type
from .common import INTEGERS, ORDERINGS, compare, take_type, take_type_or_pair

_UNSIGNED_ORDERINGS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}


def plain(assembler, statement):
    type, is_packed = take_type_or_pair(statement, [*INTEGERS, "pred"])
    count = 1 if statement.opcode in ("neg", "abs", "not", "brev") else 2
    assembler.apply(f"integer_{statement.opcode}", type, [type] * count, is_packed=is_packed)


def _involves_the_carry(statement):
    return statement.opcode.endswith("c") or "cc" in statement.modifiers


def add_or_subtract(assembler, statement):
    if not _involves_the_carry(statement):
        plain(assembler, statement)
        return
    type = take_type(statement, INTEGERS)
    result, *operands = assembler.operands(3)
    _sum(
        assembler, statement, statement.opcode[:3], result, type, [assembler.value(text) for text in operands]
    )


def _sum(assembler, statement, operation, result, type, values):
    """Adds or subtracts. An opcode that ends in c reads the carry flag, and `.cc` writes it."""
    values = [*values, "carry" if statement.opcode.endswith("c") else assembler.constant(0)]
    types = [Type(type.bits, UNSIGNED)] * 2 + [PREDICATE]
    # The flag is worked out first and kept aside, since the result may overwrite an operand.
    if sets_carry := statement.take("cc"):
        assembler.compute(f"carry_of_{operation}", "next carry", PREDICATE, values, types)
    assembler.compute(f"{operation}_with_carry", assembler.register(result), type, values, types)
    if sets_carry:
        assembler.compute("copy", "carry", PREDICATE, ["next carry"], [PREDICATE])


def _product(statement):
    """The function that multiplies, the type of its result, and the types of its operands."""
    part, type = statement.require("lo", "hi", "wide"), take_type(statement, INTEGERS)
    result_type = Type(2 * type.bits, type.family) if part == "wide" else type
    return "integer_mul_high" if part == "hi" else "integer_mul", result_type, [type, type]


def multiply(assembler, statement):
    assembler.apply(*_product(statement))


def multiply_and_add(assembler, statement):
    scalar, result_type, types = _product(statement)
    result, *operands = assembler.operands(4)
    left, right, addend = map(assembler.value, operands)
    assembler.compute(scalar, "product", result_type, [left, right], types)
    terms = ["product", addend]
    if _involves_the_carry(statement):
        _sum(assembler, statement, "add", result, result_type, terms)
    else:
        assembler.compute("integer_add", assembler.register(result), result_type, terms, [result_type] * 2)


def set_predicate(assembler, statement):
    name = statement.require(*ORDERINGS, *_UNSIGNED_ORDERINGS)
    outcomes = ORDERINGS[_UNSIGNED_ORDERINGS.get(name, name)]
    compare(assembler, "integer_compare", take_type(statement, INTEGERS), False, outcomes=outcomes)


def shift(assembler, statement):
    type = take_type(statement, INTEGERS)
    assembler.apply(f"integer_{statement.opcode}", type, [type, U32])


def funnel_shift(assembler, statement):
    direction, clamps = statement.require("l", "r"), statement.require("wrap", "clamp") == "clamp"
    assembler.apply(f"funnel_{direction}", take_type(statement, ["b32"]), [U32] * 3, saturates=clamps)


def count_bits(assembler, statement):
    assembler.apply(f"integer_{statement.opcode}", U32, [take_type(statement, ["b32", "b64"])])


def extract_field(assembler, statement):
    type = take_type(statement, INTEGERS)
    assembler.apply("extract_field", type, [type, U32, U32])


def insert_field(assembler, statement):
    type = take_type(statement, INTEGERS)
    assembler.apply("insert_field", type, [type, type, U32, U32])


def permute_bytes(assembler, statement):
    assembler.apply("permute_bytes", take_type(statement, ["b32"]), [U32] * 3)


def look_up_bits(assembler, statement):
    assembler.apply("look_up_bits", take_type(statement, ["b32"]), [U32] * 4)


OPCODES = {
    **dict.fromkeys(["div", "rem", "min", "max", "neg", "abs", "and", "or", "xor", "not", "brev"], plain),
    **dict.fromkeys(["add", "sub", "addc", "subc"], add_or_subtract),
    **dict.fromkeys(["mad", "madc"], multiply_and_add),
    **dict.fromkeys(["shl", "shr"], shift),
    **dict.fromkeys(["clz", "popc"], count_bits),
    "mul": multiply,
    "setp": set_predicate,
    "shf": funnel_shift,
    "bfe": extract_field,
    "bfi": insert_field,
    "prmt": permute_bytes,
    "lop3": look_up_bits,
}
