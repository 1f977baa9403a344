"""What the tools ask of Dynamo: its breaks and its failed guards. Uses private torch APIs."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from types import CodeType, FunctionType
from typing import Any, NamedTuple, NoReturn
from unittest.mock import patch

import torch
from torch._dynamo import config, convert_frame, guards, optimize
from torch._dynamo.exc import TorchDynamoException, Unsupported, UserError
from torch._dynamo.utils import counters
from torch._dynamo.variables import UserFunctionVariable

from optim_compile.polyfills.dynamo_adapter import scalar_maths

_copies = count()
_SETTINGS = {
    "enable_dynamo_decompositions": False,
    "capture_scalar_outputs": True,
    "use_numpy_random_stream": True,  # or NumPy's random numbers would come from torch's generator
    "recompile_limit": 64,
    "suppress_errors": False,
}


def graph_breaks() -> Counter[str]:
    """How often `torch.compile` has broken a graph in this process, for each of its reasons."""
    return Counter(counters["graph_break"])


class Break(NamedTuple):
    """Why Dynamo stopped. It holds no frame, and so no tensor."""

    kind: str
    explanation: str
    frames: list[tuple[str, int]]  # the user's, from the outermost
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "Break":
        message = str(error).strip() or type(error).__name__
        kind = message.partition("\n")[0].removeprefix(
            "Consider annotating your code using torch._check*(). "
        )
        explanation = re.search(r"Explanation: (.*)", message)
        frames = [(frame.filename, frame.lineno) for frame in getattr(error, "real_stack", None) or ()]
        return cls(kind.partition(" (unhinted")[0], explanation[1] if explanation else "", frames, message)


@contextmanager
def _quietly() -> Iterator[None]:
    """Dynamo's warnings would seem to be about the user's own run."""
    logger = logging.getLogger("torch._dynamo")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def compile_whole(function: Any, backend: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as one graph or an error, with a cache of its own and ops as they were written."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_copies)}")
    compiled = optimize(backend, nopython=True)(FunctionType(code, function.__globals__))

    def call(*args: object) -> Any:
        # The lock keeps other threads from tracing with these settings.
        with convert_frame.compile_lock, config.patch(_SETTINGS), scalar_maths(), _quietly():
            return compiled(*args)

    return call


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
