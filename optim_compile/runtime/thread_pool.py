"""Lends torch's threads to C++ code, and keeps them working across a fork.

On Linux they are GNU OpenMP's, which keeps a pool for each thread that starts parallel loops. A forked
child inherits the record of that pool but not its threads, and waits for ever in its first parallel loop.
"""

import ctypes
import os
from functools import cache
from pathlib import Path
from threading import local

from optim_compile.adapters.c_exports import torch_library
from optim_compile.errors import KernelUnavailable

_FORKED_WITHOUT_EXEC = 0x40  # This is a bit in Linux's flags of a process.
_OMP_PAUSE_SOFT = 1


class _Threads(ctypes.Structure):
    """The `Threads` of `lowerings.cpp.library`."""

    _fields_ = (
        ("parallel_for", ctypes.c_void_p),
        ("get_count", ctypes.c_void_p),
        ("may_be_broken", ctypes.c_bool),
    )


def _was_forked() -> bool:
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
    except (OSError, IndexError, ValueError):
        return False


# A fork from before this module was imported has not been prepared for.
_threads = _Threads(may_be_broken=_was_forked())
_forking = local()


@cache
def address() -> int:
    """Returns the address of the process's one `Threads`, which C++ code takes as an argument."""
    try:
        functions = torch_library().torch_parallel_for, torch_library().torch_get_num_threads
    except (OSError, AttributeError) as error:
        raise KernelUnavailable(f"torch's threads cannot be reached from C++ ({error})") from error
    _threads.parallel_for, _threads.get_count = (ctypes.cast(f, ctypes.c_void_p) for f in functions)
    return ctypes.addressof(_threads)


def _end_pool() -> bool:
    """Ends this thread's pool, which its next parallel loop starts again. Returns False on failure."""
    try:
        return torch_library().omp_pause_resource_all(_OMP_PAUSE_SOFT) == 0
    except (OSError, AttributeError):
        return False


def _before_fork() -> None:
    # Ending a broken pool would wait for its threads too.
    _forking.has_ended_pool = not _threads.may_be_broken and _end_pool()


def _in_child() -> None:
    _threads.may_be_broken = not vars(_forking).pop("has_ended_pool", False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)
