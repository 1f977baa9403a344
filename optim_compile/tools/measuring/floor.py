"""The memory floor: a loop that moves as many bytes as a step must, and computes next to nothing."""

import ctypes
from collections.abc import Callable
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_compile.adapters import core
from optim_compile.runtime import cpp_backend

from . import timing

_MOST_STREAMS = 8
_COPIED_BYTES = 1 << 30  # far beyond any cache
_SOURCE = """
extern "C" void touch(const unsigned* read, unsigned* written, long words, long threads, unsigned zero) {
#pragma omp parallel for simd num_threads(threads) if (parallel : threads > 1)
  for (long i = 0; i < words; ++i) {
#pragma GCC unroll 8
    for (int k = 0; k < STREAMS; ++k) written[k * words + i] ^= read[i] & zero;
  }
}
"""


class Traffic(NamedTuple):
    """The least that a step can do: read each gradient, and read and write each parameter and its state."""

    read: int
    rewritten: int

    @property
    def total(self) -> int:
        return self.read + 2 * self.rewritten


def traffic_of(optimizer: Optimizer) -> Traffic:
    """For the gradients and state that it has right now."""
    read = rewritten = 0
    for param in (p for group in optimizer.param_groups for p in group["params"] if p.grad is not None):
        state = optimizer.state.get(param, {}).values()
        own = sum(core.stored_bytes(x) for x in (param, *state) if isinstance(x, Tensor))
        touched = (
            core.stored_bytes(param.grad.coalesce()) / core.stored_bytes(param) if param.grad.is_sparse else 1
        )
        read, rewritten = read + core.stored_bytes(param.grad), rewritten + round(own * touched)
    return Traffic(read, rewritten)


def floor_of(traffic: Traffic, device: torch.device) -> Callable[[], object]:
    """It has memory of its own. Two sets of gradients take turns, as they do in `workloads.Workload`."""
    if device.type != "cpu":
        source, target = torch.zeros(2, traffic.total // 2, dtype=torch.uint8, device=device)
        return lambda: target.copy_(source)
    streams = min(max(round(traffic.rewritten / max(traffic.read, 1)), 1), _MOST_STREAMS)
    words = (
        traffic.total // (4 + 8 * streams) // 16 | 1
    ) * 16  # an odd number of lines, to spread cache sets
    touch = cpp_backend.library_of(f"#define STREAMS {streams}\n{_SOURCE}").touch
    memory = torch.zeros(2 + streams, words, dtype=torch.int32, device="cpu")
    threads = torch.get_num_threads() if words > 32768 else 1
    rows = ((memory[turn].data_ptr(), memory[2].data_ptr(), words, threads, 0) for turn in range(2))
    turns = cycle([list(map(ctypes.c_long, row)) for row in rows])

    def run(keep: Tensor = memory) -> None:
        touch(*next(turns))

    return run


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written in a second by one large copy."""
    source, target = torch.zeros(2, _COPIED_BYTES, dtype=torch.uint8, device=device)
    return 2 * _COPIED_BYTES / timing.medians({"copy": lambda: target.copy_(source)}, device, 3)["copy"]
