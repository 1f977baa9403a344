"""Builds, loads and launches C++ kernels."""

import ctypes
import hashlib
from array import array
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy
import torch
from torch import Tensor

from optim_compile.adapters.core import profiler_is_on
from optim_compile.lowerings.cpp import layout, library, printer
from optim_compile.lowerings.ir.stages import Schedule
from optim_compile.lowerings.ir.table import Shape

from . import cpp_compiler, thread_pool
from .backend import ALL_STAGES, LAUNCH_RANGES, MakeLauncher, common_manifest, profiled
from .cache import Manifest, fetch

SUFFIX = ".so"
_RANGE = LAUNCH_RANGES["cpp"]
_ZERO = array("d", [0])


def toolchain() -> str:
    return cpp_compiler.identity()


def build_library(source: str, meanwhile: Callable[[], object] = tuple) -> Path:
    """Builds code that is no kernel. It may use neither headers, exceptions nor the C++ library.

    If the compiler has to run, `meanwhile` is called while it does.
    """
    from optim_compile.adapters.dynamo import compile_lock

    def build(artifact: Path) -> Manifest:
        cpp_compiler.compile_library(source, artifact, meanwhile)
        return {}

    name = hashlib.sha256(repr((source, toolchain())).encode()).hexdigest()[:32] + ".library"
    with compile_lock:
        return fetch(name, build)[0]


def build(schedule: Schedule, artifact: Path) -> Manifest:
    source = printer.generate(schedule)
    cpp_compiler.compile_library(source, artifact)
    areas = list(layout.areas_of(schedule).values())
    return common_manifest(schedule, source) | {"areas": areas, "is_batched": layout.is_batched(schedule)}


class _Launcher:
    """Keeps the arguments that never change in one block, so that a launch passes only its address."""

    def __init__(
        self,
        function: Callable[[int, "array[float]", int], None],
        manifest: Manifest,
        areas: tuple[layout.Area, ...],
        table: "array[int]",
        shapes: Sequence[Shape],
    ) -> None:
        rows, shapes_at, scratch_at = len(shapes), 0, 0
        # An elementwise kernel takes its sizes from the pointer table alone, where they may change.
        if not manifest["is_elementwise"]:
            self._shape_table, words = layout.shape_table(shapes, areas, manifest["is_batched"])
            self._scratch = numpy.empty(words + 8)
            shapes_at = self._shape_table.buffer_info()[0]
            scratch_at = (self._scratch.ctypes.data + 63) & -64
        # This holds the slots, then `starts` and the sum. No mode or default of torch's has a say in it.
        self._slot_count, self._rows = manifest["slots"], rows
        self._memory = _ZERO * ((self._slot_count + 1) * rows + 2)
        slots_at = self._memory.buffer_info()[0]
        starts_at = slots_at + 8 * self._slot_count * rows
        threads_at, table_at, sum_at = thread_pool.address(), table.buffer_info()[0], starts_at + 8 * rows + 8
        self._arguments = array(
            "q",
            layout.Arguments(threads_at, table_at, shapes_at, slots_at, scratch_at, rows, starts_at, sum_at),
        )
        self._function, self._address, self._table = function, self._arguments.buffer_info()[0], table

    @cached_property
    def slots(self) -> Tensor:
        slots = numpy.frombuffer(self._memory)[: self._slot_count * self._rows]
        return torch.from_numpy(slots.reshape(self._slot_count, self._rows))

    def sum_of_results(self) -> float:
        return self._memory[-1]

    def __call__(self, scalars: Sequence[Any], found_inf: Tensor | None, stage: int = ALL_STAGES) -> None:
        if found_inf is not None and found_inf:
            return
        if type(scalars) is not array or scalars.typecode != "d":
            scalars = array("d", scalars)
        if profiler_is_on():
            profiled(_RANGE, self._function, self._address, scalars, stage)
        else:
            self._function(self._address, scalars, stage)


def load(artifact: Path, manifest: Manifest, device: torch.device) -> MakeLauncher:
    thread_pool.address()  # If this fails, it must do so while the step can still run eagerly.
    functions = [ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p) for name in library.PYTHON_FUNCTIONS]
    make_launch = ctypes.PyDLL(str(artifact)).make_launch
    make_launch.restype = ctypes.py_object
    function = make_launch((ctypes.c_void_p * len(functions))(*functions))
    return partial(_Launcher, function, manifest, tuple(layout.Area(*area) for area in manifest["areas"]))
