"""From a program's source to a loaded kernel: out of memory, off the disk, or freshly built."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from optim_compile.errors import KernelUnavailable
from optim_compile.lowerings.ir.program import LoweringError, Program
from optim_compile.lowerings.ir.stages import Schedule
from optim_compile.lowerings.triton.step_totals import Links

from . import cache, cpp_backend, triton_backend
from .backend import COMPILE_RANGE, Backend, Kernel, Source, profiled
from .fingerprint import package_digest
from .triton_backend import LoadedModule

Loaded = TypeVar("Loaded")
BACKENDS: dict[str, Backend] = {"cpp": cpp_backend, "triton": triton_backend}


def backend_for(device: torch.device, chosen: str | None) -> str | None:
    """By default, CPU tensors get C++ and CUDA tensors get Triton."""
    usable = {"cpu": ("cpp", "triton"), "cuda": ("triton",)}.get(device.type, ())
    return next((name for name in usable if chosen in (None, name)), None)


def no_backend(device: torch.device) -> str:
    return f"there is no back end for {device.type} tensors"


@lru_cache(maxsize=64)
def _schedule_of(source: Source) -> Schedule:
    """A joint module asks for it again, and tracing is slow."""
    return Schedule(source.lower())


def _entry_name(backend: Backend, *shaped_by: object) -> str:
    described = repr((package_digest(), *shaped_by, backend.toolchain()))
    return hashlib.sha256(described.encode()).hexdigest()[:32] + backend.SUFFIX


def locate(source: Source, backend_name: str) -> tuple[Path, cache.Manifest]:
    backend = BACKENDS[backend_name]

    def build(artifact: Path) -> cache.Manifest:
        return profiled(COMPILE_RANGE, lambda: backend.build(_schedule_of(source), artifact))

    return cache.fetch(_entry_name(backend, getattr(source, "cache_key", source)), build)


def locate_joint(parts: Sequence[Sequence[Source]], links: Links) -> tuple[Path, cache.Manifest]:
    def build(artifact: Path) -> cache.Manifest:
        return triton_backend.build_joint([list(map(_schedule_of, part)) for part in parts], links, artifact)

    keys = [[getattr(source, "cache_key", source) for source in part] for part in parts]
    return cache.fetch(_entry_name(triton_backend, keys, links), partial(profiled, COMPILE_RANGE, build))


NO_KERNEL = "the update cannot become a kernel"
_loaded: dict[tuple[Source, str, torch.device], Kernel | str] = {}
_joint: dict[tuple[object, ...], LoadedModule | str] = {}


def _turn() -> AbstractContextManager[object]:
    """Tracing patches torch for the whole process, so threads take turns, also with `torch.compile`."""
    from optim_compile.adapters.dynamo import compile_lock

    return compile_lock


def _once(loaded: dict[Any, Loaded | str], load: Callable[..., Loaded], *key: object) -> Loaded | str:
    if key not in loaded:
        # Taken before the cache's file lock, in the order that a back end of Dynamo's takes them.
        with _turn():
            try:
                if key not in loaded:
                    loaded[key] = load(*key)
            except LoweringError as error:
                loaded[key] = f"{NO_KERNEL}: {error}"
            except (KernelUnavailable, OSError) as error:
                loaded[key] = str(error)
    return loaded[key]


def _load(source: Source, backend_name: str, device: torch.device) -> Kernel:
    artifact, manifest = locate(source, backend_name)
    return Kernel(manifest, BACKENDS[backend_name].load(artifact, manifest, device), backend_name, source)


def find_kernel(source: Source, backend_name: str, device: torch.device) -> Kernel | str:
    """The kernel, or the reason that there is none. It needs `finish` before it runs on its own."""
    return _once(_loaded, _load, source, backend_name, device)


def finish(kernel: Kernel) -> str | None:
    """Returns why that fails, if it does."""
    return kernel.launcher.build() if isinstance(kernel.launcher, LoadedModule) else None


def load_kernel(source: Source, backend_name: str, device: torch.device) -> Kernel | str:
    kernel = find_kernel(source, backend_name, device)
    return kernel if isinstance(kernel, str) else finish(kernel) or kernel


def _load_joint(parts: Sequence[Sequence[Kernel]], links: Links, device: torch.device) -> LoadedModule:
    return LoadedModule(*locate_joint([[kernel.source for kernel in part] for part in parts], links), device)


def load_joint(parts: Sequence[Sequence[Kernel]], links: Links, device: torch.device) -> LoadedModule | str:
    """Triton kernels as one module, or the reason that there is none. See `printer.generate`."""
    module = _once(_joint, _load_joint, tuple(map(tuple, parts)), links, device)
    return module if isinstance(module, str) else module.build() or module


@dataclass(frozen=True)
class _Traced:
    """A source that is known by what it computes."""

    title: str
    cache_key: str
    program: Program = field(compare=False)

    def lower(self) -> Program:
        return self.program


def find_traced_kernel(source: Source, backend_name: str, device: torch.device) -> Kernel | str:
    """For a user's code, of which only running it tells what it computes."""
    try:
        with _turn():
            program, again = source.lower(), source.lower()
    except LoweringError as error:
        return f"{NO_KERNEL}: {error}"
    if program.digest != again.digest:
        return f"{NO_KERNEL}: it computes something else at each call, as if it read a clock or counted calls"
    return find_kernel(_Traced(source.title, program.digest, program), backend_name, device)
