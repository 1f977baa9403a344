"""Keeps C++ kernels working across a fork.

GNU OpenMP keeps a pool of threads for each thread that starts parallel loops. A forked child inherits
the record of that pool but not its threads, and waits for them for ever in its first parallel loop.
"""

import ctypes
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from threading import local

import torch

from optim_compile.lowerings.ir.table import Shape

_TORCH_GRAIN = 32768  # Torch runs an op on one thread up to this many elements.
_FORKED_WITHOUT_EXEC = 0x40  # This is a bit in Linux's flags of a process.
_OMP_PAUSE_SOFT = 1


def _was_forked() -> bool:
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        return bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
    except (OSError, IndexError, ValueError):
        return False


# A fork from before this module was imported has not been prepared for.
_may_be_broken = _was_forked()
_forking = local()


def _end_pool() -> bool:
    """Ends this thread's pool, which its next parallel loop starts again. Returns False on failure."""
    statuses = []
    # A kernel binds to the runtime that torch has made global, or else to the compiler's own.
    for name in (None, "libgomp.so.1"):
        with suppress(OSError, AttributeError):
            statuses.append(ctypes.CDLL(name, os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_SOFT))
    return 0 in statuses


def _before_fork() -> None:
    # Ending a broken pool would wait for its threads too.
    _forking.has_ended_pool = not _may_be_broken and _end_pool()


def _in_child() -> None:
    global _may_be_broken
    _may_be_broken = not vars(_forking).pop("has_ended_pool", False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)


def needs_no_threads(shapes: Sequence[Shape]) -> bool:
    """Whether eager would update tensors of these shapes without a parallel loop."""
    return all(shape.size() <= _TORCH_GRAIN for shape in shapes)


def thread_count(is_small: bool) -> int:
    """A pool that may be broken is used only where eager would use it too."""
    return 1 if _may_be_broken and is_small else torch.get_num_threads()
