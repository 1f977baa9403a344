"""Makes the launches of stock Inductor visible to `count_launches`. Uses private torch APIs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import CppPythonBindingsCodeCache, PyCodeCache
from torch._inductor.runtime.triton_heuristics import CachingAutotuner

from optim_compile.runtime.backend import LAUNCH_RANGES, profiled


@contextmanager
def _own_modules() -> Iterator[None]:
    """A loaded module keeps the kernels that it was given, so none may cross in either direction."""
    PyCodeCache.cache_clear()
    try:
        yield
    finally:
        PyCodeCache.cache_clear()


@contextmanager
def recorded_cpp() -> Iterator[None]:
    load = CppPythonBindingsCodeCache.load_pybinding_async

    def load_recorded(*args: Any, **kwargs: Any) -> Callable[[], object]:
        wait = load(*args, **kwargs)
        return lambda: partial(profiled, LAUNCH_RANGES["cpp"], wait())

    with _own_modules(), patch.object(CppPythonBindingsCodeCache, "load_pybinding_async", load_recorded):
        yield


def recorded_gpu_launches() -> AbstractContextManager[object]:
    run = CachingAutotuner.run

    def run_recorded(*args: Any, **kwargs: Any) -> object:
        return profiled(LAUNCH_RANGES["triton"], partial(run, *args, **kwargs))

    return patch.object(CachingAutotuner, "run", run_recorded)


@contextmanager
def recorded_triton() -> Iterator[None]:
    """Inductor writes its Triton for CPU tensors. The kernels are counted, but compute nothing."""

    def launch(*args: object, **kwargs: object) -> None:
        profiled(LAUNCH_RANGES["triton"], lambda: None)

    with (
        _own_modules(),
        config.patch(cpu_backend="triton"),
        torch.compiler.config.patch(force_disable_caches=True),  # type: ignore[attr-defined]
        patch("torch.utils._triton.triton_hash_with_backend", lambda: "recorded"),
        patch.object(AsyncCompile, "triton", lambda *args, **kwargs: SimpleNamespace(run=launch)),
    ):
        yield
