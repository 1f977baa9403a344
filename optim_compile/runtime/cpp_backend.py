"""Builds, loads and launches C++ kernels."""

import ctypes
import os
import platform
import shlex
import shutil
import subprocess
from array import array
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import KernelUnavailable
from ..lowerings import cpp
from ..lowerings.program import Program
from .backend import LAUNCH_RANGES, Kernel, profiled
from .cache import Manifest

SUFFIX = ".so"
_RANGE = LAUNCH_RANGES["cpp"]

# None of these changes a value. Without contraction an element gets the same bits in the vector loop
# and in its remainder, so results do not depend on how threads share the work.
_FLAGS = ["-std=c++17", "-O3", "-fopenmp", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off"]
_HOST_FLAGS = ["-march=native", "-mprefer-vector-width=512"] if platform.machine() == "x86_64" else []


def _compiler() -> list[str]:
    configured = shlex.split(os.environ.get("CXX", ""))
    for name in configured[:1] or ("g++", "c++", "clang++"):
        if path := shutil.which(name):
            return [path, *configured[1:]]
    tried = f"CXX is {configured[0]!r}" if configured else "install g++ or set CXX"
    raise KernelUnavailable(f"no C++ compiler was found ({tried})")


@cache
def _processor() -> str:
    features = {
        name: value for name, value in torch.cpu.get_capabilities().items() if not name.startswith("num")
    }
    return repr((sorted(features.items()), platform.libc_ver()))


def toolchain() -> str:
    # The binary's size and date stand for its version: asking it would cost a warm start a process.
    command = _compiler()
    programs = [os.stat(path) for path in map(shutil.which, command) if path]
    return repr((command, [(p.st_size, p.st_mtime_ns) for p in programs], _processor()))


def build(program: Program, artifact: Path) -> Manifest:
    source = cpp.generate(program)
    command = [*_compiler(), *_FLAGS, *_HOST_FLAGS, "-shared", "-fPIC", "-x", "c++", "-", "-o", str(artifact)]
    try:
        subprocess.run(command, input=source, capture_output=True, check=True, text=True, errors="replace")
    except subprocess.CalledProcessError as error:
        raise KernelUnavailable(f"the C++ compiler {command[0]} failed: {error.stderr[-2000:]}") from error
    except OSError as error:
        raise KernelUnavailable(f"the C++ compiler {command[0]} does not start: {error}") from error
    return {"source": source, "hoisted": len(program.hoisted)}


class _Launcher:
    def __init__(self, function: Any, hoisted: int, table: "array[int]", numels: Sequence[int]) -> None:
        rows = len(numels)
        self._arrays = table, array("q", [0]) * (rows + 1), array("d", [0]) * (rows * hoisted)
        # Converted once: for a small model, ctypes takes as long as the kernel.
        addresses = (ctypes.c_void_p(words.buffer_info()[0]) for words in self._arrays)
        self._function = partial(function, *addresses, ctypes.c_int64(rows))

    def __call__(self, scalars: Sequence[Any], found_inf: Tensor | None) -> None:
        if found_inf is None or not found_inf:
            profiled(_RANGE, self._function, array("d", scalars).tobytes(), torch.get_num_threads())


def load(artifact: Path, manifest: Manifest, device: torch.device) -> Kernel:
    function = getattr(ctypes.CDLL(str(artifact)), cpp.ENTRY_POINT)  # CDLL releases the GIL for a call
    function.restype = None
    return partial(_Launcher, function, manifest["hoisted"])
