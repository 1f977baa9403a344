"""Prints a `Program` for people to read."""

from .program import Domain, Program, Value


def _expression(program: Program, value: Value) -> str:
    if value.op == "constant":
        return repr(value.literal)
    if value.op == "load":
        return f"load({str(program.inputs[int(value.literal)].dtype).removeprefix('torch.')})"
    op = f"to_{str(value.dtype).removeprefix('torch.')}" if value.op == "to_dtype" else value.op
    return f"{op}({', '.join(program.names[arg] for arg in value.args)})"


def generate(program: Program) -> str:
    lines = []
    for value in program.live:
        statement = f"{program.names[value]} = {_expression(program, value)}"
        lines.append(
            statement
            if value.domain is Domain.TENSOR
            else f"{statement:56}  # each {value.domain.name.lower()}"
        )
    lines += [
        f"store({program.identifier(p)}, {program.names[value]})" for p, value in program.stores.items()
    ]
    return "\n".join(lines + [f"result({program.names[value]})" for value in program.results])
