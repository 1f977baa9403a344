"""Finds the line of the user's own code behind a stack."""

import linecache
import re
import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import torch

from optim_compile import lowerings, polyfills

from .findings import Location

_FRAME = re.compile(r'File "(.+?)", line (\d+)')
_STANDARD_LIBRARY = Path(sysconfig.get_paths()["stdlib"])
_COMPILERS = [
    Path(torch.__file__).parent,
    Path(__file__).parents[2],
    *map(Path, (*lowerings.__path__, *polyfills.__path__)),
]


@cache
def is_users(file: str) -> bool:
    path = Path(file)
    if path.is_relative_to(_STANDARD_LIBRARY) and "site-packages" not in path.parts:
        return False
    return not any(map(path.is_relative_to, _COMPILERS))


def location_in(frames: Iterable[tuple[str, int]]) -> Location | None:
    """Returns the innermost frame that is the user's. `frames` start with the outermost."""
    for file, line in reversed(list(frames)):
        if is_users(file):
            return Location(file, line, linecache.getline(file, line).strip())
    return None


def frames_in(traceback: str) -> list[tuple[str, int]]:
    return [(file, int(line)) for file, line in _FRAME.findall(traceback)]


def location_of_guard(reason: str) -> Location | None:
    """A guard on a number names its line only in a comment, with the start of the path cut off."""
    if frames := frames_in(reason):
        return location_in(frames)
    match = re.search(r"  # (.*)  # (.+?):(\d+) in \S+", reason)
    if match is None:
        return None
    text, ending, line = match[1], match[2], int(match[3])
    modules = [module for module in list(sys.modules.values()) if hasattr(module, "__dict__")]
    files = [*linecache.cache, *(vars(module).get("__file__") for module in modules)]
    candidates = [file for file in files if isinstance(file, str) and file.endswith(ending)]
    matching = [file for file in candidates if linecache.getline(file, line).strip() == text.strip()]
    return location_in((file, line) for file in matching)
