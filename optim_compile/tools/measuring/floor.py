"""The memory floor: a loop that moves as many bytes as a step must, and computes next to nothing."""

import ctypes
from collections.abc import Callable
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_compile.adapters import core
from optim_compile.lowerings.cpp import library
from optim_compile.runtime import cpp_backend, thread_pool

from . import timing

_MOST_STREAMS = 8
_COPIED_BYTES = 1 << 30  # far beyond any cache
_SOURCE = """
static void touch_part(const unsigned* read, unsigned* written, i64 words, unsigned zero, i64 from, i64 to) {
  VECTORISE for (i64 i = from; i < to; ++i) {
#pragma GCC unroll 8
    for (int k = 0; k < STREAMS; ++k) written[k * words + i] ^= read[i] & zero;
  }
}
extern "C" void touch(const Threads& threads, const unsigned* read, unsigned* written, i64 words, i64 zero) {
  const i64 LINE = 16, SERIAL_UP_TO = 32768;
  const auto run = [=](i64 from, i64 to) { touch_part(read, written, words, zero, from * LINE, to * LINE); };
  if (words > SERIAL_UP_TO) threads.split(words / LINE, run); else run(0, words / LINE);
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
    built = cpp_backend.build_library(f"#define STREAMS {streams}\n{library.LOOPS}{_SOURCE}")
    touch, threads = ctypes.CDLL(str(built)).touch, thread_pool.address()
    memory = torch.zeros(2 + streams, words, dtype=torch.int32, device="cpu")
    rows = ((threads, memory[turn].data_ptr(), memory[2].data_ptr(), words, 0) for turn in range(2))
    turns = cycle([list(map(ctypes.c_int64, row)) for row in rows])

    def run(keep: Tensor = memory) -> None:
        touch(*next(turns))

    return run


def copy_bandwidth(device: torch.device) -> float:
    """Bytes read and written in a second by large copies that are queued back to back."""
    source, target = torch.zeros(2, _COPIED_BYTES, dtype=torch.uint8, device=device)
    timer = timing.queued_timer(lambda: target.copy_(source), device)
    return 2 * _COPIED_BYTES / timing.interleaved_medians({"copy": timer}, 3)["copy"]
