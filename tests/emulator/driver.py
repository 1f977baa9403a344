"""Connects Triton to the stand-in libcuda."""

import ctypes
import functools
import os
import shutil
import sys
import sysconfig
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from .building import libcuda_path
from .kernels import Kernel


class Card(ctypes.Structure):
    """The structure of that name in native/libcuda.c."""

    _fields_ = (("on_launch", ctypes.py_object), ("launches", ctypes.c_uint64), ("idle", ctypes.c_bool))


class LaunchConfig(ctypes.Structure):
    """The start of CUDA's `CUlaunchConfig`."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_uint64),
    )


def _refuse_launch(*_):
    raise RuntimeError("This kernel was loaded on an EmulatedGpu, and none is active now.")


_NO_CARD = Card(_refuse_launch)
# A function's handle is its position here, plus one. Handles last as long as the process does.
_loaded_ptx = []


@functools.cache
def kernel_of(handle):
    """Translation waits for the first launch, so a kernel that only runs idle costs nothing."""
    if not 0 < handle <= len(_loaded_ptx):
        raise ValueError(f"{handle} is not the handle of a loaded kernel.")
    return Kernel(_loaded_ptx[handle - 1])


@functools.cache
def obstacle():
    """Why the emulator cannot run in this process, or None if it can."""
    if sys.platform != "linux":
        return "The GPU emulator needs Linux."
    if not find_spec("triton"):
        return "The GPU emulator needs Triton."
    if not find_spec("triton.backends.nvidia"):
        return "The GPU emulator needs a Triton that can compile for NVIDIA's cards."
    if os.environ.get("TRITON_INTERPRET", "0") != "0":
        return "The GPU emulator needs Triton's compiler, and TRITON_INTERPRET turns that off."
    if not shutil.which("cc"):
        return "The GPU emulator needs a C compiler named cc."
    if not Path(sysconfig.get_config_var("INCLUDEPY"), "Python.h").exists():
        return "The GPU emulator needs Python's C headers, for Triton's launcher."
    import torch

    # Torch keeps its first answer, so asking before the stand-in is loaded also keeps that answer False.
    if torch.cuda.is_available() or _has_real_libcuda():
        return "The GPU emulator cannot stand in for libcuda on a machine that has a real GPU driver."
    return None


def _has_real_libcuda():
    try:
        return not hasattr(ctypes.CDLL("libcuda.so.1"), "announce_kernel")
    except OSError:
        return False


@functools.cache
def _libcuda():
    from triton.compiler import CompiledKernel

    # Once it is loaded, the dynamic linker gives it to all who ask for libcuda.so.1.
    library = ctypes.CDLL(str(libcuda_path()))
    ctypes.c_void_p.in_dll(library, "active_card").value = ctypes.addressof(_NO_CARD)
    # A dying kernel asks the active driver to unload it, and by then there may be none.
    if "__del__" in vars(CompiledKernel):
        del CompiledKernel.__del__
    return library


def _announce(module, function, name, files, hash):
    (path,) = (path for file, path in files.items() if file.endswith(".ptx"))
    _loaded_ptx.append(Path(path).read_text())
    _libcuda().announce_kernel(ctypes.c_void_p(len(_loaded_ptx)))


def _new_triton_driver(current_stream):
    """Triton's own CUDA driver, with answers to the questions that it would put to torch."""
    from triton.backends.nvidia.driver import CudaDriver

    driver = CudaDriver()
    driver.get_current_device = lambda: 0
    driver.set_current_device = lambda device: None
    driver.get_device_capability = lambda device=None: (9, 0)
    driver.get_current_stream = lambda device=None: current_stream()
    return driver


@contextmanager
def plugged_in(card, current_stream):
    """Sends Triton's launches to `card`."""
    from triton import knobs
    from triton.runtime import driver

    slot = ctypes.c_void_p.in_dll(_libcuda(), "active_card")
    hooks = knobs.runtime.kernel_load_start_hook
    # `driver.active` raises where there is no card, so the previous state is read from behind it.
    previous_card, previous_driver = slot.value, driver._active
    with knobs.nvidia.scope():
        knobs.nvidia.libcuda_path = str(libcuda_path().parent)
        driver.set_active(_new_triton_driver(current_stream))
        slot.value = ctypes.addressof(card)
        hooks.add(_announce)
        try:
            yield
        finally:
            if previous_card == ctypes.addressof(_NO_CARD):
                hooks.remove(_announce)
            slot.value = previous_card
            driver.set_active(previous_driver)
