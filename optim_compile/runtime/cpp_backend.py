"""Builds, loads and launches C++ kernels."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from array import array
from collections.abc import Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from optim_compile.errors import KernelUnavailable
from optim_compile.lowerings.cpp import layout, printer
from optim_compile.lowerings.ir.stages import Schedule
from optim_compile.lowerings.ir.table import Shape

from . import thread_pool
from .backend import ALL_STAGES, LAUNCH_RANGES, MakeLauncher, common_manifest, profiled
from .cache import Manifest, fetch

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


def _compile(source: str, artifact: Path) -> Manifest:
    command = [*_compiler(), *_FLAGS, *_HOST_FLAGS, "-shared", "-fPIC", "-x", "c++", "-", "-o", str(artifact)]
    try:
        subprocess.run(command, input=source, capture_output=True, check=True, text=True, errors="replace")
    except subprocess.CalledProcessError as error:
        raise KernelUnavailable(f"the C++ compiler {command[0]} failed: {error.stderr[-2000:]}") from error
    except OSError as error:
        raise KernelUnavailable(f"the C++ compiler {command[0]} does not start: {error}") from error
    return {}


def build_library(source: str) -> Path:
    """For code that is no kernel."""
    from optim_compile.adapters.dynamo import compile_lock

    name = hashlib.sha256(repr((source, toolchain())).encode()).hexdigest()[:32] + ".library"
    with compile_lock:
        return fetch(name, partial(_compile, source))[0]


def library_of(source: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(build_library(source)))


def build(schedule: Schedule, artifact: Path) -> Manifest:
    source = printer.generate(schedule)
    _compile(source, artifact)
    areas = list(layout.areas_of(schedule).values())
    return common_manifest(schedule, source) | {"areas": areas, "is_batched": layout.is_batched(schedule)}


class _Launcher:
    def __init__(
        self, function: Any, manifest: Manifest, table: "array[int]", shapes: Sequence[Shape]
    ) -> None:
        rows, areas = len(shapes), [layout.Area(*area) for area in manifest["areas"]]
        shape_table, words = (
            (table, 0)
            if manifest["is_elementwise"]
            else layout.shape_table(shapes, areas, manifest["is_batched"])
        )
        # NumPy's memory, so that no mode or default of torch's has a say in it.
        slots, scratch = numpy.zeros((manifest["slots"], rows)), numpy.empty(words + 8)
        starts = array("q", [0]) * (rows + 1)
        self._slots, self._memory = slots, (table, shape_table, scratch, starts)
        self._is_small = thread_pool.needs_no_threads(shapes)
        addresses = (
            *(words.buffer_info()[0] for words in (table, shape_table)),
            slots.ctypes.data,
            (scratch.ctypes.data + 63) & -64,
            starts.buffer_info()[0],
        )
        # Converted once: for a small model, ctypes takes as long as the kernel.
        self._function = partial(function, *map(ctypes.c_void_p, addresses), ctypes.c_int64(rows))

    @cached_property
    def slots(self) -> Tensor:
        return torch.from_numpy(self._slots)

    def sum_of_results(self) -> float:
        return sum(self._slots[0].tolist())

    def __call__(self, scalars: Sequence[Any], found_inf: Tensor | None, stage: int = ALL_STAGES) -> None:
        if found_inf is None or not found_inf:
            threads = thread_pool.thread_count(self._is_small)
            profiled(_RANGE, self._function, array("d", scalars).tobytes(), threads, stage)


def load(artifact: Path, manifest: Manifest, device: torch.device) -> MakeLauncher:
    function = getattr(ctypes.CDLL(str(artifact)), printer.ENTRY_POINT)  # CDLL releases the GIL for a call
    function.restype = None
    return partial(_Launcher, function, manifest)
