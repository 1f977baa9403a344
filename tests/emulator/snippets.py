"""Runs a few lines of PTX without Triton, so that a test chooses the instructions and is quick."""

import numpy

from .kernels import Kernel

_MODULE = """
.version 8.0
.target sm_90
.address_size 64
.extern .shared .align 16 .b8 tile[];
{outside}
.visible .entry snippet({parameters}) {{
  .reg .pred %p<2>;
  .reg .b16 %h<4>;
  .reg .b32 %r<8>, %thread;
  .reg .b64 %rd<4>, %at;
  mov.u32 %thread, %tid.x;
  {body}
  ret;
}}
"""
TILE_BYTES = 512


def ptx_of(body, outside="", parameters=""):
    """The body may use the registers that `_MODULE` declares, and the shared memory `tile`."""
    return _MODULE.format(body=body, outside=outside, parameters=parameters)


def evaluate(body, dtype, *operands, outside="", backwards=False):
    """Each thread gets one item of each operand in `%a`, `%b` and `%c`, and leaves its result in `%d`."""
    count = len(operands[0])
    threads = -(-count // 32) * 32
    columns = {name: numpy.resize(operand, threads) for name, operand in zip("abc", operands)}
    columns["d"] = numpy.zeros(threads, dtype)
    before = []
    for name, column in columns.items():
        before.append(f".reg .b{8 * column.itemsize} %{name};")
        if name != "d":
            before.append(f"{_address(name, column)} ld.global.b{8 * column.itemsize} %{name}, [%at];")
    after = f"{_address('d', columns['d'])} st.global.b{8 * columns['d'].itemsize} [%at], %d;"
    parameters = ", ".join(f".param .u64 column_{name}" for name in columns)
    Kernel(ptx_of("\n".join([*before, body, after]), outside, parameters)).run(
        [(column.ctypes.data, column.ctypes.data + column.nbytes, True) for column in columns.values()],
        numpy.array([column.ctypes.data for column in columns.values()], numpy.uint64).tobytes(),
        grid=(1, 1, 1),
        threads=threads,
        shared_bytes=TILE_BYTES,
        instruction_limit=100_000,
        backwards=backwards,
        checks_races=True,
    )
    return columns["d"][:count]


def _address(name, column):
    return f"ld.param.u64 %at, [column_{name}]; mad.wide.u32 %at, %thread, {column.itemsize}, %at;"
