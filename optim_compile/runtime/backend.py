"""What the runtime asks of a back end."""

from array import array
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from ..adapters import core
from ..lowerings.program import Program
from .cache import Manifest

# Profiler ranges. A launch is counted by its range; an upload copies a table to the device.
LAUNCH_RANGES = {"cpp": "optim_compile::launch_cpp", "triton": "optim_compile::launch_triton"}
COMPILE_RANGE = "optim_compile::compile"
UPLOAD_RANGE = "optim_compile::upload"


class Launcher(Protocol):
    """A kernel bound to one table, which the caller may edit between launches."""

    def __call__(self, scalars: Sequence[Any], found_inf: Tensor | None) -> None: ...


Kernel = Callable[["array[int]", Sequence[int]], Launcher]  # of the table and each row's element count


class Backend(Protocol):
    SUFFIX: str

    def toolchain(self) -> str:
        """Everything outside the program that shapes the artifact. It must be quick to find."""

    def build(self, program: Program, artifact: Path) -> Manifest: ...

    def load(self, artifact: Path, manifest: Manifest, device: torch.device) -> Kernel: ...


def profiled(name: str, function: Callable[..., Any], *args: Any) -> Any:
    if not core.profiler_is_on():
        return function(*args)
    with torch.profiler.record_function(name):
        return function(*args)
