"""Arguments that several commands take."""

import argparse
import ast
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from optim_compile.errors import first_line

if TYPE_CHECKING:
    from rich.console import Console
    from torch.optim import Optimizer

T = TypeVar("T")

STANDARD_OUTPUT = "-"
DTYPES = ["float64", "float32", "bfloat16", "float16"]
_ENDLESS_WIDTH = 10_000


class UsageError(Exception):
    """Ends the command with exit status 2."""


def add_filter(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-k",
        dest="patterns",
        action="append",
        default=[],
        metavar="PATTERN",
        help="only names that contain this; * and ? are wildcards; may be repeated",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    description = "report as JSON; default: standard output"
    parser.add_argument("--json", nargs="?", const=STANDARD_OUTPUT, metavar="FILE", help=description)


def add_fail_on(parser: argparse.ArgumentParser, known: Sequence[str], default: Sequence[str] = ()) -> None:
    def kinds_in(text: str) -> list[str]:
        kinds = [kind.strip() for kind in text.split(",")]
        if unknown := set(kinds).difference(known):
            raise argparse.ArgumentTypeError(f"{min(unknown)!r} is not one of {', '.join(known)}")
        return kinds

    description = f"exit 1 on these: {','.join(known)}; default: {','.join(default) or 'none'}"
    parser.add_argument("--fail-on", type=kinds_in, default=default, metavar="KINDS", help=description)


def matches(name: str, patterns: Sequence[str]) -> bool:
    return not patterns or any(fnmatchcase(name.lower(), f"*{pattern.lower()}*") for pattern in patterns)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def keyword(text: str) -> tuple[str, object]:
    name, _, value = text.partition("=")
    if value.startswith("torch.") and value.removeprefix("torch.") in (*DTYPES, "int8"):
        return name, pkgutil.resolve_name(value)
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError) as error:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not NAME=VALUE with a Python literal or a dtype"
        ) from error


def optimizer_class(reference: str) -> type["Optimizer"]:
    from torch.optim import Optimizer

    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = pkgutil.resolve_name(reference)
    except Exception as error:  # Importing runs the user's code.
        raise UsageError(f"cannot import {reference}: {first_line(error)}") from error
    if not (isinstance(found, type) and issubclass(found, Optimizer)):
        raise UsageError(f"{reference} is not an Optimizer class; write it as pkg.mod:Class")
    return found


def constructed(what: str, construct: Callable[[], T]) -> T:
    try:
        return construct()
    except Exception as error:  # The constructor or its arguments are the user's.
        raise UsageError(f"cannot construct {what}: {first_line(error)}") from error


def require_writable(destination: str | Path | None) -> None:
    """Called before the work, so that a typo does not cost its results."""
    if destination is None or destination == STANDARD_OUTPUT:
        return
    path = Path(destination).resolve()
    is_permitted = os.access(path if path.exists() else path.parent, os.W_OK)
    if path.is_dir() or not path.parent.is_dir() or not is_permitted:
        raise UsageError(f"cannot write to {destination}")


def report_console(stderr: bool) -> "Console":
    from rich.console import Console

    console = Console(stderr=stderr)
    if not console.is_terminal:
        console.width = _ENDLESS_WIDTH  # In a log, a name or a path that is folded cannot be searched for.
    return console


def emit(text: str, destination: str) -> None:
    if destination == STANDARD_OUTPUT:
        sys.stdout.write(text)
    else:
        Path(destination).write_text(text, encoding="utf-8")
