"""Conversions between types."""

from ..layout import TYPES, U32
from .common import ROUNDINGS, take_type

_WHOLE_ROUNDINGS = {f"{name}i": rounding for name, rounding in ROUNDINGS.items()}


def convert(assembler, statement):
    if pair := statement.take("f16x2", "bf16x2"):
        _convert_to_a_pair(assembler, statement, TYPES[pair.removesuffix("x2")])
        return
    target, source = take_type(statement), take_type(statement)
    fields = {"saturates": bool(statement.take("sat"))}
    if not (source.is_float or target.is_float):
        assembler.apply("integer_saturate" if fields["saturates"] else "copy", target, [source], **fields)
        return
    if not source.is_float:
        scalar, rounding = "integer_to_float", ROUNDINGS[statement.require(*ROUNDINGS)]
    elif not target.is_float:
        scalar, rounding = "float_to_integer", _WHOLE_ROUNDINGS[statement.require(*_WHOLE_ROUNDINGS)]
    elif source == target and (whole := statement.take(*_WHOLE_ROUNDINGS)):
        scalar, rounding = "float_to_whole_float", _WHOLE_ROUNDINGS[whole]
    else:
        scalar, rounding = "float_to_float", ROUNDINGS[statement.take(*ROUNDINGS) or "rn"]
    assembler.apply(
        scalar, target, [source], rounding=rounding, flushes=bool(statement.take("ftz")), **fields
    )


def _convert_to_a_pair(assembler, statement, half):
    source, rounding = take_type(statement, ["f32"]), ROUNDINGS[statement.require("rn", "rz")]
    result, upper, lower = assembler.operands(3)
    for register, text in (("upper half", upper), ("lower half", lower)):
        operands = [assembler.value(text, source)]
        assembler.compute("float_to_float", register, half, operands, [source], rounding=rounding)
    assembler.compute(
        "concatenate", assembler.register(result), U32, ["lower half", "upper half"], [half] * 2
    )


OPCODES = {"cvt": convert}
