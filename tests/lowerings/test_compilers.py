"""Kernels give the same bits with every compiler, and on 64-bit Arm under an emulator.

A test skips if its tool is missing. `.ci/run` installs them all.
"""

import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
from array import array
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
from support import command_of

from optim_compile.lowerings.cpp import layout, printer
from optim_compile.lowerings.ir import table
from optim_compile.lowerings.ir.program import Input, Kind
from optim_compile.lowerings.ir.rounding import round_stochastically
from optim_compile.lowerings.ir.stages import Schedule
from optim_compile.lowerings.ir.table import Shape
from optim_compile.lowerings.ir.tracing import lower_update
from optim_compile.runtime import cpp_backend, cpp_compiler

IS_X86 = platform.machine() == "x86_64"
ARM_GCC, ARM_ROOT = "aarch64-linux-gnu-g++", "/usr/aarch64-linux-gnu"


def momentum(grad, param, average, count, lr):
    count = count + 1
    average = (0.9 * average + 0.1 * grad).clamp(-0.5, 0.5)
    param = param - lr / (1 - 0.9**count) * average / (grad.abs().sqrt() + 1)
    return grad, param, average, count, lr


def noisy(grad, param, average, count, lr):
    grad, param, average, count, lr = momentum(grad, param, average, count, lr)
    return grad, round_stochastically(param, count, 0), average, count, lr


def factored(grad, param, average, count, lr):
    square = grad * grad
    average = grad / (square.mean(-1, keepdim=True) * square.mean(-2, keepdim=True) + 1).sqrt()
    return grad, param - lr * average / average.abs().max(), average, count + 1, lr, square.sum().double()


def casts(wide, half, widened, rounded):
    return wide, wide, half, wide.half().float()


def elements(*dtypes):
    return [Input("tensor", Kind.ELEMENTS, dtype) for dtype in dtypes]


def of_a_step(dtype, counter=torch.float32):
    return [*elements(dtype, dtype, dtype), Input("count", Kind.COUNTER, counter), Input("lr", Kind.SCALAR)]


PROGRAMS = {
    "float32": (momentum, of_a_step(torch.float32)),
    "float64": (momentum, of_a_step(torch.float64, counter=torch.float64)),
    "float16": (momentum, of_a_step(torch.float16, counter=torch.float16)),
    "bfloat16": (noisy, of_a_step(torch.bfloat16)),
    "factored": (factored, of_a_step(torch.float32)),
    "channels_last": (factored, of_a_step(torch.float16)),
    "casts": (casts, elements(torch.float32, torch.float16, torch.float32, torch.float32)),
}
STEPS = [name for name in PROGRAMS if name != "casts"]
SHAPES = [Shape(1, 130, 300), Shape(1, 5, 3), Shape(40, 3, 3, channels=8), Shape(1, 1, 77), Shape(2, 30, 33)]
RATES = [0.125, 0.03]


@cache
def schedule_of(name):
    function, inputs = PROGRAMS[name]
    program = lower_update(lambda tensors: function(*tensors), inputs)
    return Schedule(replace(program, is_channels_last=name == "channels_last"))


class Work:
    """Tensors for a program, as a column for each input. Some neighbours share a rate or a count."""

    def __init__(self, name, shapes=SHAPES):
        self.name, self.shapes, generator = name, shapes, torch.Generator().manual_seed(0)
        self.scalar_rows = [row // 3 % 2 for row in range(len(shapes))]
        self.columns = [
            [
                torch.randn(shape.size(), generator=generator).to(item.dtype)
                if item.domain
                else torch.tensor([row // 2], dtype=item.dtype)
                for row, shape in enumerate(shapes)
            ]
            for item in PROGRAMS[name][1]
            if item.kind is not Kind.SCALAR
        ]

    @property
    def tensors(self):
        return [tensor for column in self.columns for tensor in column]

    def table(self, addresses=None):
        addresses = addresses or [tensor.data_ptr() for tensor in self.tensors]
        return array("q", [*(shape.size() for shape in self.shapes), *self.scalar_rows, *addresses])

    def bits(self):
        return [tensor.view(torch.uint8).numpy().tobytes() for tensor in self.tensors]


@cache
def kernel(name, compiler=None):
    """Returns the function that binds a launcher. The compiler is by default the package's own choice."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        if compiler:
            patch.setenv("CXX", shlex.join(command_of(compiler)))
        artifact = Path(folder, "kernel.so")
        return cpp_backend.load(artifact, cpp_backend.build(schedule_of(name), artifact), torch.device("cpu"))


def run_here(work, compiler=None):
    launcher = kernel(work.name, compiler)(work.table(), work.shapes)
    launcher(RATES, None)
    return launcher.sum_of_results()


def cross_compile(name, compiler, machine, library):
    command = [*command_of(compiler), *cpp_compiler.flags(machine), "-shared", "-fPIC", "-x", "c++", "-"]
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(library.parent))
    source, env = printer.generate(schedule_of(name)), os.environ | caches
    result = subprocess.run([*command, "-o", library], input=source, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stderr


# It reads an image of memory, turns the listed offsets into addresses, launches, and writes the image back.
# It stands in for Python's functions, and plays three threads one after the other.
DRIVER = """
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
static int parallel_for(long begin, long end, long, void (*run)(long, long, void*), void* context) {
  for (long n = end - begin, t = 3; t--;) run(begin + n * t / 3, begin + n * (t + 1) / 3, context);
  return 0;
}
static int get_count(unsigned* count) { return *count = 3, 0; }
static int get_buffer(long object, long* buffer) { return *buffer = object, 0; }
static long same(long object) { return object; }
struct Method { const char* name; void (*call)(long, long*, long); };
alignas(64) static long image[1 << 21];
int main(int count, char** words) {
  void* library = dlopen(words[1], RTLD_NOW);
  if (!library) return fputs(dlerror(), stderr), 1;
  const long size = fread(image, 8, sizeof image / 8, stdin);
  for (int i = 2; i < count; ++i) image[atol(words[i])] += (long)image;
  image[0] = (long)parallel_for, image[1] = (long)get_count;
  long python[7] = {(long)get_buffer};
  for (int i = 1; i < 7; ++i) python[i] = (long)same;
  ((Method* (*)(long*))dlsym(library, "make_launch"))(python)->call(0, image + 3, 3);
  fwrite(image, 8, size, stdout);
}
"""


@pytest.fixture(scope="module")
def run_on_arm(tmp_path_factory):
    """Gives a function like `run_here`, which builds with the flags that the package chooses on Arm."""
    folder, emulator = tmp_path_factory.mktemp("arm"), [*command_of("qemu-aarch64"), "-L", ARM_ROOT]
    # Python has the maths library loaded too, which Zig's kernels count on.
    build = [*command_of(ARM_GCC), "-x", "c++", "-", "-Wl,--no-as-needed", "-lm", "-o", folder / "driver"]
    subprocess.run(build, input=DRIVER, text=True, check=True)

    def run(work, compiler):
        cross_compile(work.name, compiler, "aarch64", folder / "kernel.so")
        schedule, rows, image = schedule_of(work.name), len(work.shapes), bytearray(64)

        def place(data):
            offset = len(image)
            image.extend(bytes(data))
            image.extend(bytes(-len(image) % 64))
            return offset

        offsets = [place(bits) for bits in work.bits()]
        areas = tuple(layout.areas_of(schedule).values())
        shapes, words = layout.shape_table(work.shapes, areas, layout.is_batched(schedule))
        arguments = layout.Arguments(
            threads=0,
            pointers=place(work.table(offsets)),
            shapes=place(shapes),
            slots=place(8 * rows * (len(schedule.slots) + len(schedule.program.results))),
            scratch=place(8 * words),
            rows=rows,
            starts=place(8 * rows + 8),
            sum=place(8),
        )
        block, first = place(array("q", arguments)) // 8, arguments.pointers // 8 + table.FIRST_ADDRESS * rows
        # The image starts with the three words of `Threads`, and then what Python would pass.
        image[24:48] = array("q", [8 * block, place(array("d", RATES)), -1]).tobytes()
        addresses = [3, 4, *(block + i for i, name in enumerate(arguments._fields) if name != "rows")]
        addresses += range(first, first + len(offsets))
        command = [*emulator, folder / "driver", folder / "kernel.so", *map(str, addresses)]
        image = bytearray(subprocess.run(command, input=image, stdout=subprocess.PIPE, check=True).stdout)
        for tensor, offset in zip(work.tensors, offsets):
            tensor.copy_(torch.frombuffer(image, dtype=tensor.dtype, count=len(tensor), offset=offset))
        return array("d", image[arguments.sum : arguments.sum + 8])[0]

    return run


def assert_same_bits(name, run, compiler):
    actual, expected = Work(name), Work(name)
    assert run(actual, compiler) == run_here(expected)
    assert actual.bits() == expected.bits()


def assert_exact_casts(run, compiler):
    """Tries every float16, each tie between two of them, the floats beside those, and some at random."""
    halves = torch.arange(-(1 << 15), 1 << 15).short().view(torch.float16)
    ladder = torch.cat([halves[halves.isfinite()].float().sort().values, torch.tensor([65536.0])])
    ties = (ladder[1:] + ladder[:-1]) / 2
    beside = [(ties.view(torch.int32) + step).view(torch.float32) for step in (-1, 0, 1)]
    at_random = torch.randint(-(1 << 31), 1 << 31, (9999,)).int().view(torch.float32)
    wide = torch.cat([halves.float(), *beside, at_random])
    half = halves.repeat(5)[: len(wide)]
    # The short rows send values of every kind through the remainders of loops.
    parts = [slice(None), *(slice(start, None, 40001) for start in range(0, 40001, 613))]
    work = Work("casts", [Shape(len(wide[part])) for part in parts])
    work.columns[:2] = ([values[part].clone() for part in parts] for values in (wide, half))
    run(work, compiler)
    for column, expected in zip(work.columns[1:], (wide.half(), half.float(), wide.half().float())):
        actual, expected = torch.cat(column), torch.cat([expected[part] for part in parts])
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
        assert (actual.signbit() == expected.signbit())[~expected.isnan()].all()


@pytest.mark.parametrize("name", ["float32", "float64", "float16", "factored"])
def test_the_reference_kernel_agrees_with_eager(name):
    work, before = Work(name), Work(name)
    total, expected_total = run_here(work), 0
    for row, shape in enumerate(work.shapes):
        *tensors, count = (column[row].double() for column in before.columns)
        tensors = [tensor.view(shape.box(table.Domain.ELEMENT)) for tensor in tensors]
        outputs = PROGRAMS[name][0](*tensors, count, RATES[work.scalar_rows[row]])
        for column, expected in zip(work.columns, outputs):
            torch.testing.assert_close(column[row], expected.flatten().to(column[row].dtype))
        expected_total += float(sum(outputs[5:]))
    assert total == pytest.approx(expected_total)


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("compiler", ["clang++", "zig"])
def test_another_compiler_gives_the_same_bits(compiler, name):
    assert_same_bits(name, run_here, compiler)


ARM_COMPILERS = [ARM_GCC, "clang++ --target=aarch64-linux-gnu", "zig -target aarch64-linux-gnu"]
ARM_CASES = [
    pytest.param(compiler, name, marks=[] if compiler == ARM_GCC or name == "float16" else pytest.mark.slow)
    for compiler in ARM_COMPILERS
    for name in STEPS
]


@pytest.mark.parametrize(("compiler", "name"), ARM_CASES)
def test_arm_gives_the_same_bits(compiler, name, run_on_arm):
    assert_same_bits(name, run_on_arm, compiler)


@pytest.mark.parametrize("compiler", ["g++", "clang++", "zig", *["g++ -mno-f16c"] * IS_X86])
def test_float16_casts_are_exact(compiler):
    assert_exact_casts(run_here, compiler)


def test_float16_casts_are_exact_on_arm(run_on_arm):
    assert_exact_casts(run_on_arm, ARM_GCC)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "factored"])
def test_clang_vectorises_every_loop(name, tmp_path):
    compiler = "clang++ -Rpass=loop-vectorize -Werror=pass-failed"
    report = cross_compile(name, compiler, platform.machine(), tmp_path / "kernel.so")
    lines = printer.generate(schedule_of(name)).splitlines()
    loops = {number + 1 for number, line in enumerate(lines, 1) if line.strip() == "VECTORISE"}
    assert len(loops) >= len(schedule_of(name).loops)
    assert loops <= set(map(int, re.findall(r":(\d+):\d+: remark: vectorized loop", report)))


@pytest.mark.skipif(not IS_X86, reason="needs a compiler for x86")
@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_float16_builds_for_avx512(compiler, tmp_path):
    cross_compile("casts", f"{compiler} -march=skylake-avx512", "any", tmp_path / "kernel.so")


def test_a_kernel_builds_for_apple_silicon(tmp_path):
    cross_compile("channels_last", "zig -target aarch64-macos -c", "arm64", tmp_path / "kernel.o")


@pytest.mark.parametrize("name", ["bfloat16", "factored"])
def test_the_bits_do_not_depend_on_the_thread_count(name):
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            work = Work(name)
            results.append((run_here(work), work.bits()))
    finally:
        torch.set_num_threads(before)
    assert results[0] == results[1] == results[2]


def test_rows_that_share_scalar_maths_get_the_bits_that_they_get_alone():
    together, alone = Work("float32"), Work("float32")
    run_here(together)
    for row in range(len(SHAPES)):
        words = alone.table()
        for other in set(range(len(SHAPES))) - {row}:
            words[other] = table.ABSENT
        kernel("float32")(words, SHAPES)(RATES, None)
    assert together.bits() == alone.bits()


@pytest.mark.parametrize(
    "scalars", [array("d", RATES), array("f", [0.125, 0.25]), [torch.tensor([0.125]), 0.5]], ids=repr
)
def test_an_elementwise_launch_takes_its_sizes_from_the_table(scalars):
    actual, expected = Work("float32"), Work("float32")
    kernel("float32")(expected.table(), SHAPES)([float(number) for number in scalars], None)
    words = array("q", [table.ABSENT]) * len(actual.table())
    launcher = kernel("float32")(words, [None] * len(SHAPES))
    launcher(scalars, None)
    words[:] = actual.table()
    launcher(scalars, None)
    assert actual.bits() == expected.bits()


WITHOUT_A_SYSTEM_COMPILER = """
import warnings
import torch
import optim_compile as oc
from optim_compile.runtime import cpp_compiler
from optim_compile.testing import count_launches

warnings.simplefilter("error", oc.FallbackWarning)
assert cpp_compiler.command() == cpp_compiler.zig_command()
ours, theirs = (torch.nn.Parameter(torch.ones(100_000)) for _ in range(2))
ours.grad = theirs.grad = torch.randn(100_000)
with count_launches() as launches:
    oc.compile(torch.optim.AdamW([ours])).step()
torch.optim.AdamW([theirs]).step()
assert launches.kernels == 1
torch.testing.assert_close(ours, theirs)
"""


@pytest.mark.slow
def test_pip_alone_is_enough(tmp_path):
    command_of("zig")
    env = {"PATH": str(tmp_path), "OPTIM_COMPILE_CACHE": str(tmp_path)}
    subprocess.run([sys.executable, "-c", WITHOUT_A_SYSTEM_COMPILER], env=env, check=True, timeout=600)


def test_zig_serves_only_where_no_other_compiler_is_named_or_found(monkeypatch, tmp_path):
    zig = command_of("zig")
    monkeypatch.delenv("CXX", raising=False)
    command_of("g++")
    assert cpp_compiler.command() != zig
    monkeypatch.setenv("PATH", str(tmp_path))
    assert cpp_compiler.command() == zig
    monkeypatch.setenv("CXX", "g++")
    with pytest.raises(cpp_compiler.KernelUnavailable, match="CXX is 'g"):
        cpp_compiler.command()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("compiler", ["clang++", "zig"])
def test_every_config_runs_as_a_kernel_and_agrees_with_eager(compiler, dtype, tmp_path):
    env, counts = os.environ | {"CXX": shlex.join(command_of(compiler))}, tmp_path / "counts.json"
    check = [sys.executable, "-m", "optim_compile", "check", "--backend", "cpp", "--dtype", dtype]
    if dtype == "bfloat16":  # L-BFGS strays too far from float64 there, with GCC too.
        check += [f"-k{part}" for part in ("ada", "sgd", "prop", "lamb", "lion", "muon")]
    # The shipped counts are those of float32, and no compiler has a say in them.
    subprocess.run([*check, "--counts", counts, "--update"], env=env, check=True, timeout=3600)
    assert '"cpp"' in counts.read_text() and '"eager"' not in counts.read_text()
