"""What the tools ask of Dynamo: its breaks and its failed guards. Uses private torch APIs."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch._dynamo import convert_frame, guards
from torch._dynamo.exc import TorchDynamoException, Unsupported, UserError
from torch._dynamo.utils import counters
from torch._dynamo.variables import UserFunctionVariable

from .dynamo import Break as Break
from .dynamo import compile_whole as compile_whole


def graph_breaks() -> Counter[str]:
    """How often `torch.compile` has broken a graph in this process, for each of its reasons."""
    return Counter(counters["graph_break"])


def _stop(*args: object) -> NoReturn:
    raise RuntimeError("only the trace was wanted")


def first_break(function: Callable[..., Any], *args: object) -> Break | None:
    """Traces the call, and does not run its graph."""
    try:
        compile_whole(function, _stop)(*args)
    except (Unsupported, UserError) as error:
        return Break.of(error) if "Observed exception" not in str(error) else None
    except TorchDynamoException:
        pass
    return None


@contextmanager
def substituting(substitute: Callable[[CodeType], CodeType]) -> Iterator[None]:
    """Dynamo reads other code for the functions that it inlines. The functions stay as they are."""
    get_code = UserFunctionVariable.get_code
    with patch.object(UserFunctionVariable, "get_code", lambda self: substitute(get_code(self))):
        yield


@contextmanager
def recording_guard_failures() -> Iterator[list[str]]:
    """At a recompile, why each graph so far would not do; the one used last comes first."""
    reasons, find = [], guards.get_guard_fail_reason

    def record(*args: Any, **kwargs: Any) -> str:
        reasons.append(find(*args, **kwargs))
        return reasons[-1]

    with patch.object(guards, "get_guard_fail_reason", record):
        yield reasons


@contextmanager
def forgetting_new_frames() -> Iterator[None]:
    """Dynamo counts recompiles for each code object, and gives up on it for good at a limit."""
    add, codes = convert_frame.input_codes.add, set()

    def note(code: Any) -> None:
        codes.add(code)
        add(code)

    try:
        with patch.object(convert_frame.input_codes, "add", note):
            yield
    finally:
        for code in codes:
            torch._dynamo.reset_code(code)
