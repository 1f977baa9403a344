"""An emulated sm_90 card, so that tests can run Triton's real compiler, launcher and PTX on a CPU.

    with EmulatedGpu(memory_of(y, read_only=[x])) as gpu:
        kernel[grid](x, y)

A test must skip if `obstacle()` gives a reason.

How it works
------------
Triton compiles as it would for an H100, and its C launcher links against a stand-in `libcuda.so.1`
(driver.py, native/libcuda.c). The stand-in hands each launch to Python, which puts it in the order of the
stream (gpu.py, streams.py). At its first launch, a kernel's PTX is parsed and translated to a table of
instructions (parsing.py, instructions/, assembling.py, kernels.py). An interpreter in C runs that table
directly on the memory of CPU tensors (native/). It is built once, so no kernel needs the C compiler.
The commonest instructions have faster forms, which share their definitions (native/shortcuts.c).

Programs run one after another. In a program, each warp runs in turn as far as the next barrier. The lanes of
a warp run in step, part at a branch, and meet again before they store or exchange anything. Shared and local
memory start each program as a poison that is a NaN in every float type, and registers start each launch so.

Faults
------
A fault stops the launch before the access, and raises `GpuFault` from the call that ran the launch. What the
launch stored earlier stays stored. `GpuFault.kind` is one of `layout.FAULT_KINDS`, "wrong stream" or "invalid
launch". PTX that the emulator does not know raises `UnsupportedPtx`; `Kernel(ptx)` checks that alone.

Shadow memory finds a race in whichever order its two sides run. A race is two accesses to one byte, of which
at least one is a store, by two programs of a launch, or by two warps of a program with no barrier between.

- Warps of one program may store the same value to a byte, and each of them may read it back. Triton emits
  that when several warps hold copies of a tile. Two programs may not, whatever they store.
- Every warp loads a scalar, or a tile that is smaller than the program, and only one stores it. Updating one
  in place is therefore a race, even if the other warps drop what they load. It needs `tl.debug_barrier()`
  between the load and the store, or a single warp.

What it does not emulate
------------------------
- SASS. ptxas must accept the PTX, but its output is not run. It may fuse a `mul` and an `add` that name no
  rounding mode, and here they stay apart. Counts of registers and spills read 0.
- The bits of `.approx` and `.full` instructions. They are inexact within the documented error, but not in the
  way that a card is, and `sin`, `cos`, `lg2` and `tanh` are more accurate than on a card.
- Speed, caches and the weak memory model. Cache and eviction modifiers are accepted and change nothing.
- Races between the lanes of one warp, and programs that wait for each other.
- Atomics, fences, votes, tensor cores, asynchronous copies, tensor descriptors, clusters, named barriers,
  8-bit floats, printing and device assertions. All of these raise.
- Streams that run side by side. There is one queue, whichever handle is current.
- `torch.cuda`, which goes on seeing no card, and so pinned memory and the caching allocator. Any CPU address
  passes for a device address, and only the regions limit what a launch can touch.
"""

from .driver import obstacle
from .errors import GpuFault, UnsupportedPtx
from .gpu import EmulatedGpu
from .kernels import Kernel
from .regions import memory_of

__all__ = ["EmulatedGpu", "GpuFault", "Kernel", "UnsupportedPtx", "memory_of", "obstacle"]
