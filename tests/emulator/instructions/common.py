"""What several families of instructions need."""

from ..layout import DOWN, EQUAL, GREATER, LESS, NEAREST, PREDICATE, TOWARD_ZERO, TYPES, U32, UP
from ..parsing import items_of

INTEGERS = [f"{letter}{bits}" for letter in "sub" for bits in (16, 32, 64)]
FLOATS = ["f32", "f64", "f16", "bf16"]
ROUNDINGS = {"rn": NEAREST, "rz": TOWARD_ZERO, "rm": DOWN, "rp": UP}
ORDERINGS = {
    "eq": EQUAL,
    "ne": LESS | GREATER,
    "lt": LESS,
    "le": LESS | EQUAL,
    "gt": GREATER,
    "ge": GREATER | EQUAL,
}


def take_type(statement, names=TYPES):
    return TYPES[statement.require(*names)]


def take_type_or_pair(statement, names):
    """The type, and whether each register holds two values of it."""
    name = statement.require(*names, *(f"{name}x2" for name in names if name.endswith("16")))
    return TYPES[name.removesuffix("x2")], name.endswith("x2")


def compare(assembler, scalar, type, is_packed, **fields):
    if not is_packed:
        assembler.apply(scalar, PREDICATE, [type, type], **fields)
        return
    results, *operands = assembler.operands(3)
    values = [assembler.value(operand) for operand in operands]
    assembler.compute(scalar, "outcomes", U32, values, [type, type], is_packed=True, **fields)
    split(assembler, "outcomes", items_of(results), TYPES["b16"])


def split(assembler, whole, names, part_type):
    """Gives each of the named registers the next part of `whole`, from its lowest bits upwards."""
    for index, name in enumerate(names):
        operands = [whole, assembler.constant(index * part_type.bits)]
        assembler.compute("integer_shr", assembler.register(name), part_type, operands, [TYPES["b64"], U32])
