"""Prints, caches and builds Triton modules."""

from array import array
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import starmap
from pathlib import Path
from typing import Any

import torch

from optim_compile.errors import KernelUnavailable
from optim_compile.lowerings.ir.stages import Schedule
from optim_compile.lowerings.ir.table import Shape
from optim_compile.lowerings.triton import printer
from optim_compile.lowerings.triton.layout import Column, Count, Grid
from optim_compile.lowerings.triton.step_totals import Links

from .backend import COMPILE_RANGE, common_manifest, profiled
from .cache import Manifest
from .cards import Binary, Card, Gpu
from .triton_launcher import TritonLauncher

SUFFIX = ".py"
CARDS: dict[torch.device, Card] = {}


def _interpreter(device: torch.device) -> Card:
    try:
        from .interpreter import Interpreter
    except ImportError as error:
        raise KernelUnavailable(f"Triton failed: {error}") from error
    return Interpreter(device)


def card_of(device: torch.device) -> Card:
    if device not in CARDS:
        CARDS.setdefault(device, _interpreter(device) if device.type == "cpu" else Gpu(device))
    return CARDS[device]


def toolchain() -> str:
    """The artifact is source text; Triton keeps its own cache of what it makes of that."""
    if find_spec("triton") is None:
        raise KernelUnavailable(
            "Triton is not installed. On Linux, a GPU build of torch brings its own, so reinstall that; "
            "for a CPU build, run `pip install triton`"
        )
    return "triton"


def build_joint(parts: Sequence[Sequence[Schedule]], links: Links | None, artifact: Path) -> Manifest:
    module = printer.generate(parts, links)
    artifact.write_text(module.source, encoding="utf-8")
    return module._asdict()


def build(schedule: Schedule, artifact: Path) -> Manifest:
    manifest = build_joint([[schedule]], None, artifact)
    return common_manifest(schedule, manifest["source"]) | manifest


def _grid(blocks: Sequence[Any] | None, rows: int) -> Grid:
    return Grid(Count(*blocks) if blocks else None, rows)


def module_of(manifest: Manifest) -> printer.Module:
    """JSON has made lists of its tuples."""
    launches = [
        printer.Launch(
            name,
            stage,
            [(kernel, _grid(*grid)) for kernel, grid in grids],
            list(starmap(printer.Argument, arguments)),
        )
        for name, stage, grids, arguments in manifest["launches"]
    ]
    kernels = [
        printer.KernelMemory(
            slots, [Column(Count(*items), size) for items, size in columns], _grid(*terms) if terms else None
        )
        for slots, columns, terms in manifest["kernels"]
    ]
    return printer.Module(manifest["source"], launches, kernels)


class LoadedModule:
    """Its binaries are built on demand, since a rule's kernel may only ever run in a joint module."""

    def __init__(self, artifact: Path, manifest: Manifest, device: torch.device) -> None:
        self._artifact, self._module, self._device = artifact, module_of(manifest), device
        self._built: dict[Card, list[Binary] | str] = {}
        card_of(device)  # If that fails, it must do so while the step can still run eagerly.

    def _binaries(self) -> list[Binary] | str:
        if (card := card_of(self._device)) not in self._built:
            source, launches, _ = self._module
            try:
                self._built[card] = profiled(COMPILE_RANGE, card.build, source, self._artifact, launches)
            except Exception as error:  # Triton's errors share no base class.
                self._built[card] = f"Triton failed: {error}"
        return self._built[card]

    def build(self) -> str | None:
        """Returns why it cannot be built. A step asks before any launch, so that it never stops half way."""
        return built if isinstance(built := self._binaries(), str) else None

    def launcher(self, tables: Sequence["array[int]"], shapes: Sequence[Sequence[Shape]]) -> TritonLauncher:
        if isinstance(binaries := self._binaries(), str):
            raise KernelUnavailable(binaries)
        return TritonLauncher(self._module, binaries, card_of(self._device), tables, shapes)

    def __call__(self, table: "array[int]", shapes: Sequence[Shape]) -> TritonLauncher:
        """For a module of one kernel."""
        return self.launcher([table], [shapes])


load = LoadedModule
