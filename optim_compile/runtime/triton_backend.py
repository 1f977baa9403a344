"""Loads and launches Triton kernels: compiled for a GPU, or interpreted for CPU tensors."""

import struct
from array import array
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from importlib.util import find_spec
from itertools import accumulate, starmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from optim_compile.adapters import core
from optim_compile.errors import KernelUnavailable
from optim_compile.lowerings.ir.stages import Schedule
from optim_compile.lowerings.ir.table import Shape
from optim_compile.lowerings.triton import printer
from optim_compile.lowerings.triton.layout import Area, Launch, areas_of, shape_table

from .backend import ALL_STAGES, LAUNCH_RANGES, UPLOAD_RANGE, MakeLauncher, common_manifest, profiled
from .cache import Manifest

SUFFIX = ".py"
NUM_WARPS = 8
# Without fused multiply-adds an element gets the same bits in the aligned and the masked branch.
_BUILD_OPTIONS = {"num_warps": NUM_WARPS, "enable_fp_fusion": False}

_SCALAR = struct.Struct("dqq")
_EXAMPLE_ARGUMENTS = (
    torch.int64,
    2,
    torch.float64,
    torch.float32,
    torch.int64,
    torch.float64,
    torch.int32,
    torch.int64,
)


def toolchain() -> str:
    """The artifact is source text; Triton keeps its own cache of what it makes of that."""
    if find_spec("triton") is None:
        raise KernelUnavailable(
            "Triton is not installed. On Linux, a GPU build of torch brings its own, so reinstall that; "
            "for a CPU build, run `pip install triton`"
        )
    return "triton"


def build(schedule: Schedule, artifact: Path) -> Manifest:
    source, launches = printer.generate(schedule)
    artifact.write_text(source, encoding="utf-8")
    return common_manifest(schedule, source) | {
        "launches": launches,
        "areas": list(areas_of(schedule).values()),
    }


def _define(
    artifact: Path, manifest: Manifest, jit: Callable[..., Any], **stand_ins: object
) -> dict[Launch, Any]:
    namespace: dict[str, Any] = {"jit": jit, "__name__": f"optim_compile_{artifact.stem}"}
    exec(compile(manifest["source"], str(artifact), "exec"), namespace)  # Triton reads the file again
    namespace.update(stand_ins)
    return {launch: namespace[launch.name] for launch in starmap(Launch, manifest["launches"])}


def compile_for_gpu(artifact: Path, manifest: Manifest) -> tuple[dict[Launch, Any], dict[str, Any]]:
    """The launchable functions, and the binaries built for the current card."""
    import triton

    functions = _define(artifact, manifest, partial(triton.jit, do_not_specialize=["rows", "found_inf"]))
    binaries = {
        launch.name: function.warmup(*_EXAMPLE_ARGUMENTS, grid=(1,), **_BUILD_OPTIONS)
        for launch, function in functions.items()
    }
    return functions, binaries


def load(artifact: Path, manifest: Manifest, device: torch.device) -> MakeLauncher:
    # Every function is built now, so that a failure cannot come between the launches of a step.
    try:
        if device.type == "cpu":
            from triton.runtime.interpreter import InterpretedFunction

            from .interpreted_maths import libdevice

            functions = _define(artifact, manifest, InterpretedFunction, libdevice=libdevice)
        else:
            with torch.cuda.device(device):
                functions, binaries = compile_for_gpu(artifact, manifest)
                for binary in binaries.values():
                    binary[1, 1, 1]  # loads it onto the card, which Triton would leave to the first launch
    except Exception as error:  # Triton's errors share no base class
        raise KernelUnavailable(f"Triton failed: {error}") from error
    return partial(_Launcher, functions, manifest, device)


class _Resident(NamedTuple):
    """What stays on the device between steps."""

    slots: Tensor
    no_inf: Tensor
    shapes: Tensor
    scratch: Tensor
    grids: dict[Launch, tuple[int, Tensor, Tensor]]  # its programs, each one's row, each row's first


class _Launcher:
    def __init__(
        self,
        functions: dict[Launch, Any],
        manifest: Manifest,
        device: torch.device,
        table: "array[int]",
        shapes: Sequence[Shape],
    ) -> None:
        self._functions, self._manifest, self._device = functions, manifest, device
        self._table, self._shapes, self._rows = table, shapes, len(shapes)
        self._stream: Any = None
        self._resident: _Resident
        self._uploaded: tuple[bytes, Tensor] | None = None

    @property
    def slots(self) -> Tensor:
        return self._resident.slots

    def sum_of_results(self) -> Tensor:
        return self._resident.slots[0].sum()

    def _upload(self, words: Any, dtype: torch.dtype) -> Tensor:
        """Always into fresh memory: a launch that is still queued keeps the table it was given."""
        host = torch.frombuffer(bytearray(words), dtype=dtype)
        if self._device.type == "cpu":
            return host
        host = host.pin_memory()
        if core.is_capturing():
            _read_by_cuda_graphs.append(host)
        return host.to(self._device, non_blocking=True)

    def _block_tables(self, launch: Launch) -> tuple[int, Tensor, Tensor]:
        counts = list(map(launch.programs, self._shapes)) if launch.block else []
        block_rows = array("i")
        for row, count in enumerate(counts):
            block_rows += array("i", [row]) * count
        first_blocks = self._upload(array("q", accumulate(counts, initial=0)), torch.int64)
        return len(block_rows), self._upload(block_rows or array("i", [0]), torch.int32), first_blocks

    def _make_resident(self) -> _Resident:
        shapes, words = shape_table(self._shapes, list(starmap(Area, self._manifest["areas"])))
        tables, grids = {}, {}
        for launch in self._functions:
            if (key := (launch.domain, launch.block)) not in tables:
                tables[key] = self._block_tables(launch)
            programs = tables[key][0] if launch.block else -(-self._rows // launch.rows_per_program)
            grids[launch] = programs, *tables[key][1:]
        empty = partial(torch.empty, dtype=torch.float64, device=self._device)
        return _Resident(
            empty(max(self._manifest["slots"], 1), self._rows),
            self._upload(array("f", [0]), torch.float32),
            self._upload(shapes, torch.int64),
            empty(max(words, 1)),
            grids,
        )

    def _pack(self, value: Any, keep: list[Tensor]) -> bytes:
        if not isinstance(value, Tensor) or (value.is_cpu and self._device.type != "cpu"):
            return _SCALAR.pack(float(value), 0, 0)
        if value.numel() != 1:
            raise ValueError(f"a hyperparameter must be one number, not a tensor of {value.numel()}")
        dtype = torch.float32 if value.dtype == torch.float32 else torch.float64
        keep.append(value.to(self._device, dtype).resolve_neg())
        address = keep[-1].data_ptr()
        return _SCALAR.pack(0, address, 0) if dtype == torch.float32 else _SCALAR.pack(0, 0, address)

    def _arguments(
        self, scalars: Sequence[object], found_inf: Tensor | None, keep: list[Tensor], is_first_stage: bool
    ) -> tuple[object, ...]:
        # Memory is ordered within one stream only, and what a CUDA graph uploads exists only on replay.
        on_gpu = self._device.type != "cpu"
        stream = torch.cuda.current_stream(self._device) if on_gpu else "host"
        capturing = on_gpu and core.is_capturing()
        if is_first_stage and (capturing or self._stream is None or stream != self._stream):
            self._resident, self._uploaded = self._make_resident(), None
            self._stream = None if capturing else stream
        slots, no_inf, shapes, scratch, _ = self._resident
        words = self._table.tobytes() + b"".join([self._pack(value, keep) for value in scalars])
        if self._uploaded is None or self._uploaded[0] != words:
            self._uploaded = words, self._upload(words, torch.int64)
        found_inf = no_inf if found_inf is None else found_inf.to(self._device, torch.float32)
        return self._uploaded[1], self._rows, slots, found_inf, shapes, scratch

    def _context(self) -> AbstractContextManager[Any]:
        if self._device.type != "cpu":
            return torch.cuda.device(self._device)
        return numpy.errstate(all="ignore")  # masked lanes hold zeros, and get divided by

    def __call__(self, scalars: Sequence[object], found_inf: Tensor | None, stage: int = ALL_STAGES) -> None:
        keep: list[Tensor] = []  # converted hyperparameters, until the launches are queued
        with self._context():
            arguments = profiled(UPLOAD_RANGE, self._arguments, scalars, found_inf, keep, stage <= 0)
            for launch, function in self._functions.items():
                programs, *blocks = self._resident.grids[launch]
                if programs and stage in (ALL_STAGES, launch.stage):
                    run = partial(function[(programs,)], **_BUILD_OPTIONS)
                    profiled(LAUNCH_RANGES["triton"], run, *arguments, *blocks)


# A replay copies from these again, and nothing tells us when its graph is gone.
_read_by_cuda_graphs: list[Tensor] = []
