"""The memory floor: a loop that reads and writes the same bytes as a step, and computes next to nothing."""

import ctypes
import subprocess
import tempfile
from array import array
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

_SHARE = 1 << 18
_SOURCE = """
extern "C" void touch(const long* table, long shares, long threads, unsigned zero) {
#pragma omp parallel for schedule(dynamic, 4) num_threads(threads) if (threads > 1)
  for (long share = 0; share < shares; ++share) {
    const long* row = table + share * (WRITTEN + 2);
    const long words = row[0];
    const unsigned* grad = (const unsigned*)row[1];
    unsigned* written[WRITTEN];
    for (int k = 0; k < WRITTEN; ++k) written[k] = (unsigned*)row[2 + k];
#pragma omp simd
    for (long i = 0; i < words; ++i) {
#pragma GCC unroll 8
      for (int k = 0; k < WRITTEN; ++k) written[k][i] ^= grad[i] & zero;
    }
  }
}
"""


@cache
def _loop(written: int) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        flags = f"-O3 -march=native -mprefer-vector-width=512 -fopenmp -shared -fPIC -DWRITTEN={written}"
        command = ["g++", *flags.split(), "-x", "c++", "-", "-o", f"{folder}/floor.so"]
        subprocess.run(command, input=_SOURCE, text=True, check=True)
        return ctypes.CDLL(f"{folder}/floor.so").touch


def floor_of(optimizer: torch.optim.Optimizer) -> Callable[[], None]:
    """For the gradients and state that the optimizer has right now. It leaves their values alone."""
    table, elements = array("q"), 0
    for param in optimizer.param_groups[0]["params"]:
        state = optimizer.state.get(param, {}).values()
        tensors = [
            param.grad,
            param,
            *(value for value in state if getattr(value, "shape", None) == param.shape),
        ]
        words, elements = param.nbytes // 4, elements + param.numel()
        for start in range(0, words, _SHARE):
            table.extend([min(_SHARE, words - start), *(tensor.data_ptr() + 4 * start for tensor in tensors)])
    loop, threads = _loop(len(tensors) - 1), torch.get_num_threads() if elements > 32768 else 1
    numbers = (table.buffer_info()[0], len(table) // (len(tensors) + 1), threads, 0)
    arguments = [ctypes.c_long(number) for number in numbers]
    return lambda keep=table: loop(*arguments)
