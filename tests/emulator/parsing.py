"""Splits PTX into variables, functions and statements. It knows the grammar, and no instruction."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from .errors import UnsupportedPtx
from .layout import TYPES

_NOISE = re.compile(r"//.*|^[ \t]*\.(?:loc|file|version|target|address_size|pragma)\s.*", re.MULTILINE)
_HEADER = re.compile(
    r"\s*(?:\.(?:visible|extern|weak)\s+)?\.(?P<kind>entry|func)\s*(?:\((?P<results>[^)]*)\))?"
    r"\s*(?P<name>[\w$]+)\s*(?:\((?P<parameters>[^)]*)\))?(?P<directives>[^;{]*)(?P<end>[;{])"
)
_PIECE = re.compile(r"\s*(?:(?P<brace>[{}])|(?P<label>[\w$]+):(?!:)|(?P<statement>[^;]*);)")
_DECLARATION = re.compile(
    r"(?P<attributes>(?:\.\w+\s*(?:\d+\s+)?)+)(?P<names>[^.\[=]+)(?:\[(?P<count>\d*)\])?\s*(?:=(?P<values>.*))?"
)
_INSTRUCTION = re.compile(r"(?:@(!?)(\S+) )?([\w.:]+)(.*)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,]+")


class Variable(NamedTuple):
    name: str
    space: str
    size: int
    alignment: int
    contents: bytes


class Label(NamedTuple):
    name: str


class Statement:
    """An instruction. Its translation takes the modifiers that it honours, and any other is an error."""

    def __init__(self, text):
        if not (match := _INSTRUCTION.fullmatch(text)):
            raise UnsupportedPtx(f"Cannot parse `{text}`.")
        negation, self.guard, name, operands = match.groups()
        self.text, self.guard_is_negated = text, bool(negation)
        self.opcode, *self.modifiers = name.split(".")
        self.operands = _OPERAND.findall(operands.replace(" ", ""))

    def take(self, *choices):
        """Removes and returns the first modifier that is one of `choices`, if there is one."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def require(self, *choices):
        if modifier := self.take(*choices):
            return modifier
        raise UnsupportedPtx(f"One of these modifiers is needed: {', '.join(choices)}")


@dataclass
class Function:
    name: str
    is_kernel: bool
    results: list
    parameters: list
    # It holds variables, labels and statements, and the braces of inner scopes as strings.
    body: list = field(default_factory=list)


def items_of(operand):
    """The items of `{a,b}`, `(a,b)` or `a|b`. A plain operand is its own only item."""
    return [item for item in re.split(r"[{}(),|]", operand) if item]


def parse(ptx):
    """The module's variables, and the functions that it defines."""
    text = _NOISE.sub("", re.split(r"\n\s*\.section\s", ptx, maxsplit=1)[0]).rstrip()
    variables, functions, position = [], [], 0
    while position < len(text):
        if header := _HEADER.match(text, position):
            position = header.end()
            if header["end"] == "{":
                functions.append(_function(header))
                position = _read_body(text, position, functions[-1].body)
        else:
            piece = _next_piece(text, position)
            variables += _variables(piece[0].rstrip(";"))
            position = piece.end()
    return variables, functions


def _function(header):
    # These only guide the allocation of registers, or repeat the size that Triton launches with.
    if unknown := set(re.findall(r"\.(\w+)", header["directives"])) - {"reqntid", "maxntid", "maxnreg"}:
        raise UnsupportedPtx(f"Unknown directive .{min(unknown)} on {header['name']}.")
    results, parameters = (
        [_variables(text)[0] for text in (header[group] or "").split(",") if text.strip()]
        for group in ("results", "parameters")
    )
    return Function(header["name"], header["kind"] == "entry", results, parameters)


def _next_piece(text, position):
    if piece := _PIECE.match(text, position):
        return piece
    raise UnsupportedPtx(f"Cannot parse `{text[position : position + 80].strip()}`.")


def _read_body(text, position, body):
    depth = 1
    while True:
        piece = _next_piece(text, position)
        position = piece.end()
        if piece["brace"]:
            depth += 1 if piece["brace"] == "{" else -1
            if not depth:
                return position
            body.append(piece["brace"])
        elif piece["label"]:
            body.append(Label(piece["label"]))
        elif statement := " ".join(piece["statement"].split()):
            body += _variables(statement) if statement[0] == "." else [Statement(statement)]


def _variables(text):
    text = " ".join(text.split())
    match = _DECLARATION.fullmatch(text)
    attributes = re.findall(r"\.(\w+)", match["attributes"]) if match else []
    words = [word for word in attributes if word not in ("extern", "visible", "weak", "align")]
    if "ptr" in words:  # What follows describes the memory that a parameter points to.
        words = words[: words.index("ptr")]
    if len(words) != 2 or words[1].removesuffix("x2") not in TYPES:
        raise UnsupportedPtx(f"Cannot parse the declaration `{text[:80]}`.")
    space, type_name = words
    width = 4 if type_name.endswith("x2") else TYPES[type_name].bits // 8
    size = width * int(1 if match["count"] is None else match["count"] or 0)
    stated = "ptr" not in attributes and re.search(r"\.align (\d+)", match["attributes"])
    values = items_of((match["values"] or "").replace(" ", ""))
    contents = b"".join((literal(value) % 256**width).to_bytes(width, "little") for value in values)
    alignment = int(stated[1]) if stated else width
    return [Variable(name.strip(), space, size, alignment, contents) for name in match["names"].split(",")]


def literal(text):
    """The value of an integer, or the bits of a float that is written in hexadecimal."""
    try:
        return int(text[2:], 16) if text[:2] in ("0f", "0F", "0d", "0D") else int(text.rstrip("U"), 0)
    except ValueError:
        raise UnsupportedPtx(f"Cannot parse the number {text}") from None
