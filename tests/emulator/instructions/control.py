"""Branches, barriers and calls.

Nothing that Triton emits is recursive, so each function has one set of registers and one place in local
memory. A call copies its arguments there, leaves the address to return to in a register, and jumps.
"""

from ..assembling import Place
from ..errors import UnsupportedPtx
from ..layout import LOCAL, NEEDS_WHOLE_WARP, U32, UNSIGNED, Type
from ..parsing import items_of
from .moves import require_whole_warp

ENTRY = "the entry"


def branch(assembler, statement):
    statement.take("uni")
    (target,) = assembler.operands(1)
    assembler.emit("jump", [], [assembler.label(target)], steers=True)


def leave(assembler, statement):
    statement.take("uni")
    if statement.opcode == "exit" or assembler.function.is_kernel:
        assembler.emit("finish", steers=True)
    else:
        assembler.emit("jump", [], [("caller", assembler.function.name)], steers=True)


def trap(assembler, statement):
    assembler.emit("trap")


def barrier(assembler, statement):
    (operand,) = assembler.operands(1)
    if statement.take("warp"):
        require_whole_warp(statement, operand)
        assembler.emit("meet", patience=NEEDS_WHOLE_WARP)
        return
    statement.require("sync")
    statement.take("cta")
    statement.take("aligned")
    if operand != "0":
        raise UnsupportedPtx("Only barrier 0 is supported")
    assembler.emit("barrier", steers=True, patience=NEEDS_WHOLE_WARP)


def call(assembler, statement):
    statement.take("uni")
    operands = statement.operands
    results, name, *arguments = operands if operands[0].startswith("(") else ["()", *operands]
    if name not in assembler.functions or len(arguments) > 1:
        raise UnsupportedPtx(f"The module does not define {name}")
    assembler.calls.add((assembler.function.name, name))
    result_places, parameter_places = assembler.functions[name]
    for argument, place in zip(items_of("".join(arguments)), parameter_places, strict=True):
        _copy(assembler, _place_of(assembler, argument), place)
    back = assembler.label(f"after call {len(assembler.texts)}")
    assembler.compute("copy", ("caller", name), U32, [back], [U32])
    assembler.emit("jump", [], [assembler.label(ENTRY, name)], steers=True)
    assembler.mark(back)
    for result, place in zip(items_of(results), result_places, strict=True):
        _copy(assembler, place, _place_of(assembler, result))


def _place_of(assembler, name):
    if not isinstance(place := assembler.scope.get(name), Place):
        raise UnsupportedPtx(f"{name} is not a .param variable")
    return place


def _copy(assembler, source, target):
    width = next(n for n in (8, 4, 2, 1) if not (source.address | target.address | source.size) % n)
    for offset in range(0, source.size, width):
        fields = {"space": LOCAL, "offset": offset, "result_type": Type(8 * width, UNSIGNED)}
        assembler.emit("load", ["in transit"], [assembler.constant(source.address)], **fields)
        assembler.emit("store", [], [assembler.constant(target.address), "in transit"], **fields)


OPCODES = {
    "bra": branch,
    "ret": leave,
    "exit": leave,
    "trap": trap,
    "bar": barrier,
    "barrier": barrier,
    "call": call,
}
