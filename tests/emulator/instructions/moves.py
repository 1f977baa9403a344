"""Moves between registers, within a lane or across a warp."""

from ..errors import UnsupportedPtx
from ..layout import NEEDS_WHOLE_WARP, PREDICATE, UNSIGNED, Type
from ..parsing import items_of, literal
from .common import split, take_type


def move(assembler, statement):
    type = take_type(statement)
    results, operands = map(items_of, assembler.operands(2))
    part = Type(type.bits // max(len(results), len(operands)), UNSIGNED)
    if len(results) > 1:
        split(assembler, assembler.value(operands[0], type), results, part)
    elif len(operands) == 1:
        value = assembler.value(operands[0], type)
        assembler.compute("copy", assembler.register(results[0]), type, [value], [type])
    else:
        values = [assembler.value(text, part) for text in operands]
        assembler.compute("concatenate", assembler.register(results[0]), type, values, [part] * len(values))


def select(assembler, statement):
    type = take_type(statement)
    assembler.apply("choose", type, [type, type, PREDICATE])


def require_whole_warp(statement, members):
    statement.require("sync")
    if literal(members) % 2**32 != 2**32 - 1:
        raise UnsupportedPtx("Only a mask of the whole warp is supported")


def shuffle(assembler, statement):
    mode, type = statement.require("idx", "up", "down", "bfly"), take_type(statement, ["b32"])
    results, *operands, members = assembler.operands(5)
    require_whole_warp(statement, members)
    registers = [assembler.register(name) for name in items_of(results)]
    values = [assembler.value(text, type) for text in operands]
    assembler.emit(f"shuffle_{mode}", registers, values, patience=NEEDS_WHOLE_WARP)


def reduce_lanes(assembler, statement):
    scalar = "integer_" + statement.require("add", "min", "max", "and", "or", "xor")
    type = take_type(statement, ["s32", "u32", "b32"])
    statement.require("sync")
    result, *operands = assembler.operands(3)
    values = [assembler.value(text) for text in operands]
    fields = {"result_type": type, "types": (type, type), "patience": NEEDS_WHOLE_WARP}
    assembler.emit("reduce_lanes", [assembler.register(result)], values, scalar, **fields)


OPCODES = {"mov": move, "selp": select, "shfl": shuffle, "redux": reduce_lanes}
