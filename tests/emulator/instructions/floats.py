"""Floating-point arithmetic, exact and approximate."""

from ..layout import EQUAL, GREATER, LESS, PREDICATE, UNORDERED
from .common import FLOATS, ORDERINGS, ROUNDINGS, compare, take_type, take_type_or_pair

_OPERAND_COUNTS = {"add": 2, "sub": 2, "mul": 2, "div": 2, "fma": 3, "rcp": 1, "sqrt": 1}
_COMPARISONS = {
    **ORDERINGS,
    **{f"{name}u": outcomes | UNORDERED for name, outcomes in ORDERINGS.items()},
    "num": LESS | EQUAL | GREATER,
    "nan": UNORDERED,
}


def _apply(assembler, statement, scalar, count, types=FLOATS, **fields):
    type, is_packed = take_type_or_pair(statement, types)
    flushes = bool(statement.take("ftz"))
    assembler.apply(scalar, type, [type] * count, is_packed=is_packed, flushes=flushes, **fields)


def arithmetic(assembler, statement):
    opcode = statement.opcode
    if "approx" in statement.modifiers:
        approximate(assembler, statement)
    elif opcode == "div" and statement.take("full"):
        _apply(assembler, statement, "full_div", 2, ["f32"])
    else:
        # Only float32 and float64 have directed roundings.
        is_wide = {"f32", "f64"} & set(statement.modifiers)
        rounding = ROUNDINGS[statement.take(*ROUNDINGS if is_wide else ["rn"]) or "rn"]
        fields = {"rounding": rounding, "saturates": bool(statement.take("sat"))}
        _apply(assembler, statement, f"float_{opcode}", _OPERAND_COUNTS[opcode], **fields)


def approximate(assembler, statement):
    opcode = statement.opcode
    statement.require("approx")
    if "f64" in statement.modifiers and opcode in ("rcp", "rsqrt"):
        is_coarse = opcode == "rcp" or "ftz" in statement.modifiers
        _apply(assembler, statement, f"coarse_{opcode}" if is_coarse else "double_rsqrt", 1, ["f64"])
    else:
        _apply(assembler, statement, f"rough_{opcode}", _OPERAND_COUNTS.get(opcode, 1), ["f32"])


def change_sign(assembler, statement):
    _apply(assembler, statement, f"float_{statement.opcode}", 2 if statement.opcode == "copysign" else 1)


def extreme(assembler, statement):
    scalar = f"float_{statement.opcode}"
    if statement.take("xorsign"):
        statement.require("abs")
        scalar += "_xorsign"
    _apply(assembler, statement, scalar, 2, keeps_nan=bool(statement.take("NaN")))


def set_predicate(assembler, statement):
    outcomes, flushes = _COMPARISONS[statement.require(*_COMPARISONS)], bool(statement.take("ftz"))
    compare(
        assembler, "float_compare", *take_type_or_pair(statement, FLOATS), outcomes=outcomes, flushes=flushes
    )


def classify(assembler, statement):
    kind = statement.require("finite", "infinite", "number", "notanumber")
    assembler.apply(f"test_{kind}", PREDICATE, [take_type(statement, ["f32", "f64"])])


OPCODES = {
    **dict.fromkeys(_OPERAND_COUNTS, arithmetic),
    **dict.fromkeys(["rsqrt", "ex2", "lg2", "sin", "cos", "tanh"], approximate),
    **dict.fromkeys(["neg", "abs", "copysign"], change_sign),
    **dict.fromkeys(["min", "max"], extreme),
    "setp": set_predicate,
    "testp": classify,
}
