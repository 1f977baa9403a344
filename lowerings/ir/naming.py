"""Finds the variable that a traced op's result is about to be assigned to, so generated code can use it."""

import dis
import sys
from functools import lru_cache
from types import CodeType, FrameType

_PACKAGE = __name__.partition(".")[0]
_PLUMBING = (
    "lowerings",
    "polyfills",
    "step.spec",
    "runtime",
    "rules.scalars",
    "rules.ops",
    "rules.state",
    "rules.eager_semantics",
)
_LIBRARIES = ("torch", "contextlib", *(f"{_PACKAGE}.{name}" for name in _PLUMBING))


@lru_cache(maxsize=64)
def _instructions(code: CodeType) -> list[dis.Instruction]:
    # Python 3.11 may make a call from the PRECALL ahead of it, so there the CALL is left out.
    skipped = ("EXTENDED_ARG", "CALL") if "PRECALL" in dis.opmap else ("EXTENDED_ARG",)
    return [found for found in dis.get_instructions(code) if found.opname not in skipped]


def _is_library(frame: FrameType) -> bool:
    module = f"{frame.f_globals.get('__name__')}."
    return module.startswith(tuple(f"{library}." for library in _LIBRARIES))


def assignment() -> tuple[str, tuple[CodeType, int]] | None:
    """The variable, and what identifies this one assignment. Several ops may lead up to it."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not _is_library(frame):
            following = next(found for found in _instructions(frame.f_code) if found.offset > frame.f_lasti)
            if following.opname.startswith("STORE_FAST"):
                name = following.argval
                return name if isinstance(name, str) else name[0], (frame.f_code, frame.f_lasti)
            if following.opname != "RETURN_VALUE":
                return None
        frame = frame.f_back
    return None
