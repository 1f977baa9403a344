"""From a program's source to a loaded kernel: out of memory, off the disk, or freshly built."""

import hashlib
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from optim_compile.errors import KernelUnavailable
from optim_compile.lowerings.ir.program import LoweringError, Program
from optim_compile.lowerings.ir.stages import Schedule

from . import cache, cpp_backend, triton_backend
from .backend import COMPILE_RANGE, Backend, Kernel, Source, profiled
from .fingerprint import package_digest

BACKENDS: dict[str, Backend] = {"cpp": cpp_backend, "triton": triton_backend}


def backend_for(device: torch.device, chosen: str | None) -> str | None:
    """By default, CPU tensors get C++ and CUDA tensors get Triton."""
    usable = {"cpu": ("cpp", "triton"), "cuda": ("triton",)}.get(device.type, ())
    return next((name for name in usable if chosen in (None, name)), None)


def no_backend(device: torch.device) -> str:
    return f"there is no back end for {device.type} tensors"


def locate(source: Source, backend_name: str) -> tuple[Path, cache.Manifest]:
    backend = BACKENDS[backend_name]
    shaped_by = package_digest(), getattr(source, "cache_key", source), backend.toolchain()

    def build(artifact: Path) -> cache.Manifest:
        return profiled(COMPILE_RANGE, lambda: backend.build(Schedule(source.lower()), artifact))

    return cache.fetch(hashlib.sha256(repr(shaped_by).encode()).hexdigest()[:32] + backend.SUFFIX, build)


NO_KERNEL = "the update cannot become a kernel"
_loaded: dict[tuple[Source, str, torch.device], Kernel | str] = {}


def _turn() -> AbstractContextManager[object]:
    """Tracing patches torch for the whole process, so threads take turns, also with `torch.compile`."""
    from optim_compile.adapters.dynamo import compile_lock

    return compile_lock


def load_kernel(source: Source, backend_name: str, device: torch.device) -> Kernel | str:
    """The kernel, or the reason that there is none."""
    key = source, backend_name, device
    if key not in _loaded:
        # Taken before the cache's file lock, in the order that a back end of Dynamo's takes them.
        with _turn():
            if key not in _loaded:
                _loaded[key] = _load(*key)
    return _loaded[key]


def _load(source: Source, backend_name: str, device: torch.device) -> Kernel | str:
    try:
        artifact, manifest = locate(source, backend_name)
        return Kernel(manifest, BACKENDS[backend_name].load(artifact, manifest, device), backend_name, source)
    except LoweringError as error:
        return f"{NO_KERNEL}: {error}"
    except (KernelUnavailable, OSError) as error:
        return str(error)


@dataclass(frozen=True)
class _Traced:
    """A source that is known by what it computes."""

    title: str
    cache_key: str
    program: Program = field(compare=False)

    def lower(self) -> Program:
        return self.program


def load_traced_kernel(source: Source, backend_name: str, device: torch.device) -> Kernel | str:
    """For a user's code, of which only running it tells what it computes."""
    try:
        with _turn():
            program, again = source.lower(), source.lower()
    except LoweringError as error:
        return f"{NO_KERNEL}: {error}"
    if program.digest != again.digest:
        return f"{NO_KERNEL}: it computes something else at each call, as if it read a clock or counted calls"
    return load_kernel(_Traced(source.title, program.digest, program), backend_name, device)
