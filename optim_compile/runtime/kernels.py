"""From a program's source to a loaded kernel: out of memory, off the disk, or freshly built."""

import hashlib
from pathlib import Path

import torch

from ..errors import KernelUnavailable
from ..lowerings.program import LoweringError
from ..lowerings.stages import Schedule
from . import cache, cpp_backend, triton_backend
from .backend import COMPILE_RANGE, Backend, Kernel, Source, profiled
from .fingerprint import package_digest

BACKENDS: dict[str, Backend] = {"cpp": cpp_backend, "triton": triton_backend}


def backend_for(device: torch.device, chosen: str | None) -> str | None:
    usable = {"cpu": ("cpp", "triton"), "cuda": ("triton",)}.get(device.type, ())
    return next((name for name in usable if chosen in (None, name)), None)


def locate(source: Source, backend_name: str) -> tuple[Path, cache.Manifest]:
    backend = BACKENDS[backend_name]
    shaped_by = package_digest(), getattr(source, "cache_key", source), backend.toolchain()

    def build(artifact: Path) -> cache.Manifest:
        return profiled(COMPILE_RANGE, lambda: backend.build(Schedule(source.lower()), artifact))

    return cache.fetch(hashlib.sha256(repr(shaped_by).encode()).hexdigest()[:32] + backend.SUFFIX, build)


_loaded: dict[tuple[Source, str, torch.device], Kernel | str] = {}


def load_kernel(source: Source, backend_name: str, device: torch.device) -> Kernel | str:
    """The kernel, or the reason that there is none."""
    key = source, backend_name, device
    if key not in _loaded:
        try:
            artifact, manifest = locate(source, backend_name)
            _loaded[key] = Kernel(
                manifest, BACKENDS[backend_name].load(artifact, manifest, device), backend_name, source
            )
        except LoweringError as error:
            _loaded[key] = f"the update cannot become a kernel: {error}"
        except (KernelUnavailable, OSError) as error:
            _loaded[key] = str(error)
    return _loaded[key]
