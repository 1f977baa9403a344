"""What the runtime asks of a back end."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from optim_compile.adapters import core
from optim_compile.lowerings.ir.program import Program
from optim_compile.lowerings.ir.stages import Schedule
from optim_compile.lowerings.ir.table import Shape

from .cache import Manifest

# Profiler ranges. A launch is counted by its range; an upload copies a table to the device.
LAUNCH_RANGES = {"cpp": "optim_compile::launch_cpp", "triton": "optim_compile::launch_triton"}
COMPILE_RANGE = "optim_compile::compile"
UPLOAD_RANGE = "optim_compile::upload"

ALL_STAGES = -1


class Launcher(Protocol):
    """A kernel bound to one pointer table, which the caller may edit between launches."""

    def __call__(self, scalars: Sequence[Any], found_inf: Tensor | None, stage: int = ALL_STAGES) -> None: ...

    def sum_of_results(self) -> float | Tensor:
        """Of the first result, over the rows. A tensor if the host must not wait for it."""

    @property
    def slots(self) -> Tensor:
        """As float64 [slot, row]. The first are the last launch's results: zero for an absent row."""


MakeLauncher = Callable[["array[int]", Sequence[Shape]], Launcher]


class Source(Protocol):
    """Its `repr` must hold all that shapes its program, unless it has a `cache_key`."""

    @property
    def title(self) -> str: ...

    def lower(self) -> Program: ...

    def __hash__(self) -> int: ...


@dataclass(frozen=True, eq=False)
class Kernel:
    manifest: Manifest
    launcher: MakeLauncher
    backend: str
    source: Source

    @property
    def needs_shapes(self) -> bool:
        """False if the pointer table tells it all, so that its launcher outlasts a change of shapes."""
        return self.backend != "cpp" or not self.manifest["is_elementwise"]


class Backend(Protocol):
    SUFFIX: str

    def toolchain(self) -> str:
        """Everything outside the program that shapes the artifact. It must be quick to find."""

    def build(self, schedule: Schedule, artifact: Path) -> Manifest: ...

    def load(self, artifact: Path, manifest: Manifest, device: torch.device) -> MakeLauncher: ...


def common_manifest(schedule: Schedule, source: str) -> Manifest:
    program = schedule.program
    return {
        "source": source,
        "results": len(program.results),
        "slots": len(program.results) + len(schedule.slots),
        "stages": len(schedule.stages),
        "totals": [(loop.stage, schedule.slots[v], v.op) for loop in schedule.loops for v in loop.totals],
        "stores": sorted(program.stores),
        "is_channels_last": program.is_channels_last,
        "uses_axes": program.uses_axes,
        "is_elementwise": not program.uses_axes
        and not program.is_sparse
        and not any(value.is_reduction or value.op == "extent" for value in program.live),
    }


def profiled(name: str, function: Callable[..., Any], *args: object) -> Any:
    if not core.profiler_is_on():
        return function(*args)
    with torch.profiler.record_function(name):
        return function(*args)
