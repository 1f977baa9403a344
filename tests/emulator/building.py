"""Builds the two C libraries, once for all the processes that share Triton's cache."""

import ctypes
import functools
import hashlib
import os
import platform
import subprocess
import tempfile
from pathlib import Path

SOURCES = Path(__file__).with_name("native")
MACHINE_PARTS = ["machine.c", "memory.c", "races.c", "exchanges.c", "integers.c", "floats.c", "shortcuts.c"]
# The machine sets the rounding mode, and fuses nothing unasked. Its short names must bind within itself.
MACHINE_FLAGS = [
    "-O2",
    "-frounding-math",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-semantic-interposition",
    "-Wl,-Bsymbolic",
    "-lm",
]


@functools.cache
def machine():
    return ctypes.CDLL(str(_build("machine.so", MACHINE_PARTS, MACHINE_FLAGS)))


@functools.cache
def address_of(function):
    return ctypes.cast(machine()[function], ctypes.c_void_p).value


@functools.cache
def libcuda_path():
    return _build("libcuda.so.1", ["libcuda.c"], ["-O1", "-Wl,-soname,libcuda.so.1"])


@functools.cache
def _temporary_folder():
    return tempfile.TemporaryDirectory(prefix="gpu_emulator_")


def _build(name, parts, flags):
    digest = hashlib.sha256(repr((platform.machine(), parts, flags)).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    root = os.environ.get("TRITON_CACHE_DIR") or _temporary_folder().name
    library = Path(root, "gpu_emulator", digest.hexdigest()[:16], name).absolute()
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        # Two workers may both build it. The rename ensures that neither sees half a file.
        with tempfile.TemporaryDirectory(dir=library.parent) as drafts:
            draft = Path(drafts, name)
            subprocess.run(
                ["cc", "-shared", "-fPIC", f"-I{SOURCES}", "-o", draft, "-x", "c", "-", *flags],
                input="".join(f'#include "{part}"\n' for part in parts),  # One unit reads the headers once.
                text=True,
                check=True,
            )
            draft.replace(library)
    return library
