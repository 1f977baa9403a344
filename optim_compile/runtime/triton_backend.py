"""Loads and launches Triton kernels: compiled for a GPU, or interpreted for CPU tensors."""

import struct
from array import array
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..adapters import core
from ..errors import KernelUnavailable
from ..lowerings import table as layout
from ..lowerings import triton as printer
from ..lowerings.program import Program
from .backend import LAUNCH_RANGES, UPLOAD_RANGE, Kernel, profiled
from .cache import Manifest

SUFFIX = ".py"
NUM_WARPS = 8
# Without fused multiply-adds an element gets the same bits in the aligned and the masked branch.
_BUILD_OPTIONS = {"num_warps": NUM_WARPS, "enable_fp_fusion": False}

_SCALAR = struct.Struct("dqq")
_SHARED_ARGUMENTS = (torch.int64, 2, torch.float64, torch.float32)
_EXAMPLE_ARGUMENTS = {"prepare": _SHARED_ARGUMENTS, "update": (*_SHARED_ARGUMENTS, torch.int32, torch.int64)}


def toolchain() -> str:
    """The artifact is source text; Triton keeps its own cache of what it makes of that."""
    if find_spec("triton") is None:
        raise KernelUnavailable("Triton is not installed")
    return "triton"


def build(program: Program, artifact: Path) -> Manifest:
    source = printer.generate(program)
    artifact.write_text(source, encoding="utf-8")
    return {"source": source, "hoisted": len(program.hoisted)}


def _define(artifact: Path, source: str, jit: Callable[..., Any]) -> dict[str, Any]:
    namespace: dict[str, Any] = {"jit": jit, "__name__": f"optim_compile_{artifact.stem}"}
    exec(compile(source, str(artifact), "exec"), namespace)  # Triton reads the text back from the file
    return {name: namespace[name] for name in _EXAMPLE_ARGUMENTS if name in namespace}


def compile_for_gpu(artifact: Path, source: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The launchable functions, and the binaries built for the current card."""
    import triton

    functions = _define(artifact, source, partial(triton.jit, do_not_specialize=["rows", "found_inf"]))
    binaries = {
        name: function.warmup(*_EXAMPLE_ARGUMENTS[name], grid=(1,), **_BUILD_OPTIONS)
        for name, function in functions.items()
    }
    return functions, binaries


def load(artifact: Path, manifest: Manifest, device: torch.device) -> Kernel:
    # Both kernels are built now, so that a failure cannot come between the two launches of a step.
    try:
        if device.type == "cpu":
            from triton.runtime.interpreter import InterpretedFunction

            functions = _define(artifact, manifest["source"], InterpretedFunction)
        else:
            with torch.cuda.device(device):
                functions, _ = compile_for_gpu(artifact, manifest["source"])
    except Exception as error:  # Triton's errors share no base class
        raise KernelUnavailable(f"Triton failed: {error}") from error
    return partial(_Launcher, functions, manifest["hoisted"], device)


class _Launcher:
    def __init__(
        self,
        functions: dict[str, Any],
        hoisted: int,
        device: torch.device,
        table: "array[int]",
        numels: Sequence[int],
    ) -> None:
        self._functions, self._hoisted_count, self._device = functions, hoisted, device
        self._table, self._rows = table, len(numels)
        self._block_counts = [-(-numel // layout.BLOCK_ELEMENTS) for numel in numels]
        self._stream: Any = None
        self._resident: tuple[Tensor, ...] = ()
        self._uploaded: tuple[bytes, Tensor] | None = None

    def _upload(self, words: Any, dtype: torch.dtype) -> Tensor:
        """Always into fresh memory: a launch that is still queued keeps the table it was given."""
        host = torch.frombuffer(bytearray(words), dtype=dtype)
        if self._device.type == "cpu":
            return host
        host = host.pin_memory()
        if core.is_capturing():
            _read_by_cuda_graphs.append(host)
        return host.to(self._device, non_blocking=True)

    def _make_resident(self) -> tuple[Tensor, ...]:
        block_rows = array("i")
        for row, count in enumerate(self._block_counts):
            block_rows += array("i", [row]) * count
        return (
            torch.empty(max(self._rows * self._hoisted_count, 1), dtype=torch.float64, device=self._device),
            self._upload(array("f", [0]), torch.float32),
            self._upload(block_rows or array("i", [0]), torch.int32),
            self._upload(array("q", accumulate(self._block_counts, initial=0)), torch.int64),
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
        self, scalars: Sequence[Any], found_inf: Tensor | None, keep: list[Tensor]
    ) -> tuple[Any, ...]:
        # Memory is ordered within one stream only, and what a CUDA graph uploads exists only on replay.
        on_gpu = self._device.type != "cpu"
        stream = torch.cuda.current_stream(self._device) if on_gpu else "host"
        capturing = on_gpu and core.is_capturing()
        if capturing or self._stream is None or stream != self._stream:
            self._resident, self._uploaded = self._make_resident(), None
            self._stream = None if capturing else stream
        hoisted, no_inf, block_rows, first_blocks = self._resident
        words = self._table.tobytes() + b"".join([self._pack(value, keep) for value in scalars])
        if self._uploaded is None or self._uploaded[0] != words:
            self._uploaded = words, self._upload(words, torch.int64)
        found_inf = no_inf if found_inf is None else found_inf.to(self._device, torch.float32)
        return self._uploaded[1], self._rows, hoisted, found_inf, block_rows, first_blocks

    def _launch(self, name: str, programs: int, arguments: Sequence[Any]) -> None:
        if name in self._functions and programs:
            profiled(
                LAUNCH_RANGES["triton"],
                partial(self._functions[name][(programs,)], **_BUILD_OPTIONS),
                *arguments,
            )

    def _context(self) -> AbstractContextManager[Any]:
        if self._device.type != "cpu":
            return torch.cuda.device(self._device)
        import numpy

        return numpy.errstate(all="ignore")  # masked lanes hold zeros, and get divided by

    def __call__(self, scalars: Sequence[Any], found_inf: Tensor | None) -> None:
        keep: list[Tensor] = []  # converted hyperparameters, until the launches are queued
        with self._context():
            arguments = profiled(UPLOAD_RANGE, self._arguments, scalars, found_inf, keep)
            self._launch("prepare", -(-self._rows // layout.PROLOGUE_ROWS), arguments[:4])
            self._launch("update", sum(self._block_counts), arguments)


# A replay copies from these again, and nothing tells us when its graph is gone.
_read_by_cuda_graphs: list[Tensor] = []
