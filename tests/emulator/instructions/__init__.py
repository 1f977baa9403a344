"""Translates PTX statements to the machine's instructions. Each module handles one family."""

from ..errors import UnsupportedPtx
from . import control, conversions, floats, integers, memory, moves

_ANY_TYPE = control.OPCODES | conversions.OPCODES | memory.OPCODES | moves.OPCODES


def translate_statement(assembler, statement):
    assembler.statement = statement
    is_float = any(modifier.startswith(("f16", "f32", "f64", "bf16")) for modifier in statement.modifiers)
    arithmetic = floats.OPCODES if is_float else integers.OPCODES
    try:
        translate = _ANY_TYPE.get(statement.opcode) or arithmetic.get(statement.opcode)
        if not translate:
            raise UnsupportedPtx("Unknown instruction")
        translate(assembler, statement)
        if statement.modifiers:
            raise UnsupportedPtx(f"Unknown modifier .{statement.modifiers[0]}")
    except UnsupportedPtx as error:
        raise UnsupportedPtx(f"{error}, at `{statement.text}` in {assembler.function.name}.") from None
