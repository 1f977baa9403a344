"""Finds a C++ compiler, chooses its flags and runs it."""

import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from subprocess import PIPE, STDOUT

import torch

from optim_compile.errors import KernelUnavailable

# None of these changes a value. Without contraction an element gets the same bits in the vector loop
# and in its remainder, so results do not depend on how threads share the work.
_FLAGS = (
    "-std=c++17",
    "-O3",
    "-fno-exceptions",
    "-fno-math-errno",
    "-fno-trapping-math",
    "-ffp-contract=off",
)
# Every 64-bit Arm processor has vectors and float16 conversions, so only x86 must ask for them.
_X86_FLAGS = ("-march=native", "-mprefer-vector-width=512")
# Zig would first build its own C and C++ libraries. The few functions that we call are in the process.
_ZIG_ARGUMENTS = ("cc", "-nostdlib", "-s")


def zig_command() -> list[str] | None:
    """Returns the command of the compiler in the `ziglang` package, if that is installed."""
    spec = find_spec("ziglang")
    path = spec and spec.origin and shutil.which("zig", path=os.path.dirname(spec.origin))
    return [path, *_ZIG_ARGUMENTS] if path else None


def command() -> list[str]:
    """Returns `CXX` if that is set, else the system's compiler, else Zig's."""
    configured = shlex.split(os.environ.get("CXX", ""))
    for name in configured[:1] or ("g++", "c++", "clang++"):
        if path := shutil.which(name):
            return [path, *configured[1:]]
    if configured:
        raise KernelUnavailable(f"no C++ compiler was found (CXX is {configured[0]!r})")
    if zig := zig_command():
        return zig
    raise KernelUnavailable("no C++ compiler was found (install g++ or clang, or run `pip install ziglang`)")


def flags(machine: str) -> list[str]:
    """`machine` is a processor's name as `platform.machine()` gives it."""
    return [*_FLAGS, *(_X86_FLAGS if machine.lower() in ("x86_64", "amd64") else ())]


@cache
def _processor() -> str:
    features = {
        name: value for name, value in torch.cpu.get_capabilities().items() if not name.startswith("num")
    }
    return repr((sorted(features.items()), platform.libc_ver(), flags(platform.machine())))


def identity() -> str:
    """Describes all that shapes a library, apart from its source."""
    # The binary's size and date stand for its version: asking it would cost a warm start a process.
    words = command()
    programs = [os.stat(path) for path in map(shutil.which, words) if path]
    return repr((words, [(p.st_size, p.st_mtime_ns) for p in programs], _processor()))


def compile_library(source: str, library: Path, meanwhile: Callable[[], object] = tuple) -> None:
    """Builds a shared library for this machine. Zig's caches go beside it, so give it a temporary folder."""
    words = [*command(), *flags(platform.machine()), "-shared", "-fPIC", "-x", "c++", "-", "-o", str(library)]
    # A container's home folder, where Zig keeps them otherwise, is often missing or read-only.
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(library.parent))
    environment = caches | dict(os.environ)
    with tempfile.TemporaryFile(dir=library.parent) as file:
        file.write(source.encode())
        file.seek(0)
        try:
            compiler = subprocess.Popen(words, stdin=file, stdout=PIPE, stderr=STDOUT, env=environment)
        except OSError as error:
            raise KernelUnavailable(f"the C++ compiler {words[0]} does not start: {error}") from error
    with compiler:
        meanwhile()
        messages = compiler.communicate()[0].decode(errors="replace")
    if compiler.returncode:
        raise KernelUnavailable(f"the C++ compiler {words[0]} failed: {messages[-2000:]}")
