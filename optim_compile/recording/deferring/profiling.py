"""Keeps our own work from raising profiler events, each of which would take as long as a small op."""

import ctypes
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple


def _c_function(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


if sys.version_info >= (3, 12):
    _thread_state = _c_function("PyThreadState_Get", ctypes.c_void_p)
    _suspend = _c_function("PyThreadState_EnterTracing", None, ctypes.c_void_p)
    _resume = _c_function("PyThreadState_LeaveTracing", None, ctypes.c_void_p)


class Switches(NamedTuple):
    suspend: Callable[[], None]
    resume: Callable[[], None]


def switches_for(listener: Callable[..., None]) -> Switches:
    """They serve the present thread, whose profile function is `listener`."""
    if sys.version_info >= (3, 12):  # Here `sys.setprofile` rewrites the bytecode of all running functions.
        state = ctypes.c_void_p(_thread_state())
        return Switches(partial(_suspend, state), partial(_resume, state))
    return Switches(partial(sys.setprofile, None), partial(sys.setprofile, listener))
