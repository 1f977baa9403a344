"""Reads the bytecode of each supported Python as one small set of instructions."""

import dis
import sys
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

VERSION = sys.version_info[:2]
IS_SUPPORTED = sys.implementation.name == "cpython" and VERSION <= (3, 14)


class Instruction(NamedTuple):
    name: str
    argument: Any
    line: int


def _table(text: str) -> dict[str, str]:
    return {opname: row.split()[0] for row in text.strip().splitlines() for opname in row.split()[1:]}


# Any exception ends a trace, so the instructions that prepare for one do nothing.
_NOTHING = "NOP RESUME PRECALL EXTENDED_ARG COPY_FREE_VARS RETURN_GENERATOR NOT_TAKEN CACHE"
# These take the argument as `dis` resolves it.
_BY_VALUE = _table("""
    constant LOAD_CONST LOAD_SMALL_INT
    load LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_BORROW
    store STORE_FAST
    load_cell LOAD_DEREF
    store_cell STORE_DEREF
    delete DELETE_FAST DELETE_DEREF
    make_cell MAKE_CELL
    load_variable LOAD_CLOSURE
    set_aside LOAD_FAST_AND_CLEAR
    store_attribute STORE_ATTR
    pop POP_TOP POP_ITER GEN_START
    copy COPY
    swap SWAP
    rotate ROT_N
    subscript BINARY_SUBSCR
    store_subscript STORE_SUBSCR
    delete_subscript DELETE_SUBSCR
    compare COMPARE_OP
    identical IS_OP
    contains CONTAINS_OP
    negate UNARY_NOT
    build_tuple BUILD_TUPLE
    build_list BUILD_LIST
    build_set BUILD_SET
    build_dict BUILD_MAP
    build_keyed_dict BUILD_CONST_KEY_MAP
    build_slice BUILD_SLICE
    build_string BUILD_STRING
    format FORMAT_WITH_SPEC
    list_append LIST_APPEND
    list_extend LIST_EXTEND
    set_update SET_UPDATE
    dict_add MAP_ADD
    dict_update DICT_UPDATE
    dict_merge DICT_MERGE
    list_to_tuple LIST_TO_TUPLE
    unpack UNPACK_SEQUENCE
    unpack_starred UNPACK_EX
    get_iterator GET_ITER
    push_null PUSH_NULL
    call CALL CALL_METHOD
    enter BEFORE_WITH SETUP_WITH
    return RETURN_VALUE
    yield YIELD_VALUE
    raise RAISE_VARARGS LOAD_ASSERTION_ERROR
    jump JUMP_FORWARD JUMP_BACKWARD JUMP_ABSOLUTE JUMP_BACKWARD_NO_INTERRUPT
    iterate FOR_ITER
    begin_try SETUP_FINALLY
    end_block POP_BLOCK
""")
_SYMBOLS = {
    **{"ADD": "+", "SUBTRACT": "-", "MULTIPLY": "*", "TRUE_DIVIDE": "/", "FLOOR_DIVIDE": "//", "MODULO": "%"},
    **{
        "POWER": "**",
        "MATRIX_MULTIPLY": "@",
        "AND": "&",
        "OR": "|",
        "XOR": "^",
        "LSHIFT": "<<",
        "RSHIFT": ">>",
    },
}
_FIXED: dict[str, list[tuple[str, Any]]] = {
    **{f"BINARY_{name}": [("binary", symbol)] for name, symbol in _SYMBOLS.items()},
    **{f"INPLACE_{name}": [("binary", f"{symbol}=")] for name, symbol in _SYMBOLS.items()},
    **{name: [("rotate", count)] for name, count in (("ROT_TWO", 2), ("ROT_THREE", 3), ("ROT_FOUR", 4))},
    **{name: [] for name in _NOTHING.split()},
    "UNARY_NEGATIVE": [("unary", "-")],
    "UNARY_POSITIVE": [("unary", "+")],
    "UNARY_INVERT": [("unary", "~")],
    "INTRINSIC_UNARY_POSITIVE": [("unary", "+")],
    "INTRINSIC_LIST_TO_TUPLE": [("list_to_tuple", None)],
    "TO_BOOL": [("negate", None), ("negate", None)],
    "FORMAT_SIMPLE": [("constant", ""), ("format", None)],
    "DUP_TOP": [("copy", 1)],
    "DUP_TOP_TWO": [("copy", 2), ("copy", 2)],
    "BINARY_SLICE": [("build_slice", 2), ("subscript", None)],
    "STORE_SLICE": [("build_slice", 2), ("store_subscript", None)],
}
JUMPS = ("jump", "iterate", "jump_if", "jump_unless", "jump_if_or_pop", "jump_unless_or_pop")
# After a loop's last iteration, Python skips this many instructions at the jump's target.
_LOOP_ENDS = 0 if VERSION < (3, 12) else 1 if VERSION == (3, 12) else 2


def _translate(code: CodeType, found: dis.Instruction) -> Iterator[tuple[str, Any]]:
    name, value, flags = found.opname, found.argval, found.arg or 0
    name = found.argrepr if name == "CALL_INTRINSIC_1" else name
    if name in _FIXED:
        yield from _FIXED[name]
    elif name in _BY_VALUE:
        yield _BY_VALUE[name], value
        if name == "COMPARE_OP" and found.argrepr.startswith("bool("):
            yield from _FIXED["TO_BOOL"]
    elif name == "BINARY_OP":
        yield ("subscript", None) if found.argrepr == "[]" else ("binary", found.argrepr)
    elif name.startswith("POP_JUMP"):
        if name.endswith("NONE"):
            yield from (("constant", None), ("identical", name.endswith("NOT_NONE")))
        yield "jump_unless" if name.endswith("FALSE") else "jump_if", value
    elif name in ("JUMP_IF_TRUE_OR_POP", "JUMP_IF_FALSE_OR_POP"):
        yield "jump_if_or_pop" if "TRUE" in name else "jump_unless_or_pop", value
    elif name.count("_FAST") == 2:  # This is two loads or stores in one.
        first, second = name.replace("_BORROW", "").split("_FAST")[:2]
        yield from ((first.lower(), value[0]), (second.lower().strip("_"), value[1]))
    elif name == "LOAD_GLOBAL":
        steps = [("push_null", None)] * (VERSION >= (3, 11) and flags & 1) + [("load_global", value)]
        yield from reversed(steps) if VERSION >= (3, 13) else steps
    elif name in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
        if name == "LOAD_SUPER_ATTR":
            yield from (("push_null", None), ("rotate", 4), ("call", 2))
        yield "attribute", value
        if name == "LOAD_METHOD" or (VERSION >= (3, 12) and flags & 1):
            yield "push_null", None
    elif name == "LOAD_SPECIAL":
        yield from (("manager_method", found.argrepr), ("push_null", None))
    elif name == "LOAD_COMMON_CONSTANT":
        yield "constant", (AssertionError, NotImplementedError, tuple, all, any)[flags]
    elif name == "FORMAT_VALUE" and not flags & 3:
        yield from _FIXED["FORMAT_SIMPLE"][bool(flags & 4) :]
    elif name == "RETURN_CONST":
        yield from (("constant", value), ("return", None))
    elif name in ("KW_NAMES", "CALL_KW", "CALL_FUNCTION_KW", "CALL_FUNCTION"):
        if name == "KW_NAMES":
            yield "constant", code.co_consts[flags]
        if "KW" in name:
            yield "name_keywords", None
        if VERSION == (3, 10):
            yield from (("push_null", None), ("rotate", flags + 1))
        if name != "KW_NAMES":
            yield "call", flags
    elif name == "CALL_FUNCTION_EX":
        if VERSION < (3, 14) and not flags & 1:
            yield "push_null", None
        if VERSION == (3, 10):
            yield from (("push_null", None), ("rotate", 3))
        yield "call_unpacked", None
    elif name in ("MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE"):
        if name == "MAKE_FUNCTION":
            yield from [("pop", None)] * (VERSION == (3, 10)) + [("make_function", None)]
        yield from (("set_function_part", bit) for bit in (16, 8, 4, 2, 1) if flags & bit)
    else:
        yield "unknown", name


class Bytecode(NamedTuple):
    instructions: list[Instruction]
    tried: frozenset[int]  # These instructions are inside a `try`. Python 3.10 marks that with instructions.
    has_handlers: bool


def _is_tried(offset: int, entries: list[Any], names: list[tuple[int, str]]) -> bool:
    """Follows an exception through its handlers. Those of `with` and of the compiler's own do not count."""
    while entry := next((entry for entry in entries if entry.start <= offset < entry.end), None):
        offset = entry.target
        first, second, *_ = [*(name for at, name in names if at >= offset), ""]
        if first == "PUSH_EXC_INFO" and second != "WITH_EXCEPT_START":
            return True
    return False


@lru_cache(maxsize=1024)
def _read(code: CodeType, file: str, first_line: int) -> Bytecode:
    listing, line = dis.Bytecode(code), first_line
    lines = {offset: number for offset, number in dis.findlinestarts(code) if number}
    instructions, starts, call_offsets = list[Instruction](), dict[int, int](), dict[int, int]()
    names = [(found.offset, found.opname) for found in listing]
    for found in listing:
        starts[found.offset], line = len(instructions), lines.get(found.offset, line)
        instructions += [Instruction(*step, line) for step in _translate(code, found)]
        if found.opname.startswith("CALL"):
            call_offsets[len(instructions) - 1] = found.offset
    offsets = list(starts)
    for at, (name, target, line) in enumerate(instructions):
        if name in JUMPS:
            target = offsets[offsets.index(target) + _LOOP_ENDS] if name == "iterate" else target
            instructions[at] = Instruction(name, starts[target], line)
    entries = list(getattr(listing, "exception_entries", ()))
    tried = frozenset(at for at, offset in call_offsets.items() if _is_tried(offset, entries, names))
    has_handlers = any(name in ("PUSH_EXC_INFO", "SETUP_FINALLY", "SETUP_WITH") for _, name in names)
    return Bytecode(instructions, tried, has_handlers)


def bytecode_of(code: CodeType) -> Bytecode:
    return _read(code, code.co_filename, code.co_firstlineno)
