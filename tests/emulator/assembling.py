"""Turns the names in PTX into registers and addresses, and collects the machine's instructions."""

import ctypes
import re
from collections import ChainMap
from typing import NamedTuple

from .building import address_of, machine
from .errors import UnsupportedPtx
from .layout import FIXED_REGISTERS, GLOBAL, LOCAL, SHARED, U64, Instruction
from .parsing import literal

# Triton's programs are one-dimensional, and each is a cluster of its own.
_KNOWN_SPECIALS = {"%tid.y": 0, "%tid.z": 0, "%ntid.y": 1, "%ntid.z": 1, "%cluster_ctarank": 0}
_ADDRESS = re.compile(r"\[([^+\]]+)(?:\+(-?\w+))?\]")
_WIDEST_ACCESS = 16


class Place(NamedTuple):
    """Where a variable lies in the memory of its space."""

    address: int
    size: int


class Constant(NamedTuple):
    """A register that never changes. Its key is its value, or a label whose position is known later."""

    key: object


class Assembler:
    """A register is a `Constant`, the name of a fixed one, or any other hashable value for a variable."""

    def __init__(self):
        self.scope = ChainMap()
        self.functions = {}  # Each maps to the places of its results and of its parameters.
        self.calls = set()
        self.labels = {}
        self.function = self.statement = None
        self.local_bytes = 0
        self.grains = {GLOBAL: _WIDEST_ACCESS, SHARED: _WIDEST_ACCESS}
        self.tables, self.table_regions = [], []
        self.texts = []
        self._pending = []

    def declare(self, variable):
        name, space, size, alignment, contents = variable
        if space == "reg":
            # `%r<9>` declares a family, whose members get their registers as they are used.
            self.scope[re.sub(r"<\d+>", "<>", name)] = object()
        elif space in ("local", "param"):
            address = _round_up(self.local_bytes, alignment)
            self.local_bytes = address + size
            self.scope[name] = Place(address, size)
        elif space in ("global", "const"):
            self.tables.append(table := ctypes.create_string_buffer(size + alignment))
            address = _round_up(ctypes.addressof(table), alignment)
            ctypes.memmove(address, contents, min(size, len(contents)))
            self.table_regions.append((address, address + size, False))
            self.scope[name] = Place(address, size)
        elif space == "shared" and not size:
            self.scope[name] = Place(0, 0)  # The launch gives its size.
        else:
            raise UnsupportedPtx(f"The {space} variable {name} is not supported.")
        return self.scope.get(name)

    def register(self, name):
        """The register that a result goes to."""
        if name == "_":
            return "discarded"
        owner = self.scope.get(name.rstrip("0123456789") + "<>") or self.scope.get(name)
        if owner is None or isinstance(owner, Place):
            raise UnsupportedPtx(f"Unknown register {name}")
        return owner, name

    def value(self, text, type=U64):
        """The register that holds an operand, which may be a number or the address of a variable."""
        if text[0] in "-0123456789":
            float_bits = {"0f": 32, "0d": 64}.get(text[:2].lower())
            if (float_bits or type.is_float) and float_bits != type.bits and literal(text):
                raise UnsupportedPtx(f"The number {text} would have to be converted")
            return self.constant(literal(text))
        if text[0] == "%":
            if text in FIXED_REGISTERS:
                return text
            if text in _KNOWN_SPECIALS:
                return self.constant(_KNOWN_SPECIALS[text])
        elif isinstance(place := self.scope.get(text), Place):
            return self.constant(place.address)
        return self.register(text)

    def constant(self, value):
        return Constant(value % 2**64)

    def address(self, text):
        """The register and the offset of `[base+offset]`."""
        if not (match := _ADDRESS.fullmatch(text)):
            raise UnsupportedPtx(f"Cannot parse the address {text}")
        return self.value(match[1]), literal(match[2] or "0")

    def label(self, name, function=None):
        return Constant((function or self.function.name, name))

    def mark(self, label):
        if label in self.labels:
            raise UnsupportedPtx(f"The label {label.key[1]} occurs twice.")
        self.labels[label] = len(self._pending)

    def note_store(self, space, size):
        if space != LOCAL:
            for reached in [space] if space in self.grains else self.grains:
                self.grains[reached] = min(self.grains[reached], size)

    def emit(self, execute, results=(), operands=(), scalar=None, **fields):
        """Adds an instruction under the present statement's guard. The names are those of C functions."""
        statement = self.statement
        guard = self.register(statement.guard) if statement.guard else "always"
        instruction = Instruction(
            execute=address_of(execute),
            scalar=scalar and address_of(scalar),
            result_count=len(results),
            operand_count=len(operands),
            guard_is_negated=statement.guard_is_negated,
            **fields,
        )
        self._pending.append((instruction, guard, results, operands))
        self.texts.append(statement.text)

    def compute(self, scalar, result, result_type, operands, types, **fields):
        """Makes each lane apply `scalar` to registers."""
        self.emit(
            "each_lane", [result], operands, scalar, result_type=result_type, types=tuple(types), **fields
        )

    def apply(self, scalar, result_type, types, **fields):
        """Translates a statement that is `scalar` of its operands, which have these types."""
        result, *operands = self.operands(1 + len(types))
        values = list(map(self.value, operands, types))
        self.compute(scalar, self.register(result), result_type, values, types, **fields)

    def operands(self, count):
        if len(self.statement.operands) != count:
            raise UnsupportedPtx(f"Only the form with {count} operands is supported")
        return self.statement.operands

    def link(self):
        """The code, the values of the first registers, and the number of registers."""
        used = dict.fromkeys(
            r for _, guard, results, operands in self._pending for r in (guard, *results, *operands)
        )
        constants = [register for register in used if isinstance(register, Constant)]
        numbers = {
            register: n for n, register in enumerate(dict.fromkeys([*FIXED_REGISTERS, *constants, *used]))
        }
        for instruction, guard, results, operands in self._pending:
            instruction.guard = numbers[guard]
            instruction.results = tuple(numbers[register] for register in results)
            instruction.operands = tuple(numbers[register] for register in operands)
        values = [self.labels.get(constant, constant.key) for constant in constants]
        if missing := [value for value in values if not isinstance(value, int)]:
            raise UnsupportedPtx(f"Unknown label {missing[0][1]}.")
        code = (Instruction * len(self._pending))(*(instruction for instruction, *_ in self._pending))
        machine().take_shortcuts(code, len(code))
        return bytes(code), [0] * len(FIXED_REGISTERS) + values, len(numbers)


def _round_up(number, multiple):
    return -(-number // multiple) * multiple
