"""A GPU as a launcher sees it: it builds binaries, has a current stream, and takes uploads."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from optim_compile.adapters import core
from optim_compile.lowerings.triton.layout import THREADS
from optim_compile.lowerings.triton.printer import STEP_ARGUMENTS, Argument, Launch

BUILD_OPTIONS = {
    "enable_fp_fusion": False,  # So an element gets the same bits in the aligned and the unaligned loop.
    "enable_reflect_ftz": False,  # Otherwise libdevice takes a subnormal float32 for zero.
    "maxnreg": 255,  # This is no limit. Without it, ptxas may spill to fit more programs on a processor.
}

# Given a number of programs and a stream, it returns the function that takes a launch's arguments.
Binary = Callable[[int, int], Callable[..., object]]


def define(source: str, artifact: Path, jit: Callable[..., Any], **stand_ins: object) -> dict[str, Any]:
    namespace: dict[str, Any] = {"jit": jit, "__name__": f"optim_compile_{artifact.stem}"}
    exec(compile(source, str(artifact), "exec"), namespace)  # Triton reads the file again.
    namespace.update(stand_ins)
    return namespace


def compile_for(target: Any, source: str, artifact: Path, launches: Sequence[Launch]) -> list[Any]:
    """Triton's compiled kernel for each launch. It needs no card."""
    import triton
    from triton.compiler import ASTSource

    options = BUILD_OPTIONS | {"num_warps": THREADS // target.warp_size}
    functions, compiled = define(source, artifact, triton.jit), []
    for launch in launches:
        arguments = [*launch.arguments, *map(Argument, STEP_ARGUMENTS)]
        signature = {argument.name: argument.type for argument in arguments}
        compiled.append(triton.compile(ASTSource(functions[launch.name], signature), target, options))
    return compiled


class Card:
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def build(self, source: str, artifact: Path, launches: Sequence[Launch]) -> list[Binary]:
        raise NotImplementedError

    def context(self) -> AbstractContextManager[object] | None:
        """What must be entered around any other call but `build`."""
        raise NotImplementedError

    def stream(self) -> int:
        raise NotImplementedError

    def allocate(self, size: int) -> Tensor:
        """Bytes, which the current stream may use."""
        with torch.inference_mode(False):
            return torch.empty(size, dtype=torch.uint8, device=self.device)

    def upload(self, target: Tensor, data: bytes, stream: int) -> None:
        """Launches that were queued earlier still see the old bytes. The host does not wait for them."""
        raise NotImplementedError


def _direct(kernel: Any, programs: int, stream: int) -> Callable[..., object]:
    """Triton's usual call would look at every argument again, to choose among binaries."""
    return partial(
        kernel.run, programs, 1, 1, stream, kernel.function, kernel.packed_metadata, None, None, None
    )


class _Staging:
    """Pinned memory, from which a copy to the card can be queued. Its event follows the last such copy."""

    def __init__(self, memory: Tensor, event: Any) -> None:
        self.event, self._memory, self._bytes = event, memory, memory.numpy().data
        self._filled, self._size = memory, len(memory)

    def holding(self, data: bytes) -> Tensor:
        size = len(data)
        self._bytes[:size] = data
        if size != self._size:
            self._filled, self._size = self._memory[:size], size
        return self._filled


class Gpu(Card):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._index = device.index or 0
        self._stream_objects: dict[int, Any] = {}
        # For each power of two, the buffers of that size, from the one that has rested longest.
        self._stagings = defaultdict[int, deque[_Staging]](deque)
        # A replay copies from these again, and nothing tells us when its graph is gone.
        self._read_by_graphs: list[_Staging] = []

    @cached_property
    def _driver(self) -> Any:
        """Triton needs a C compiler to start it, so it may fail. That happens in the first `build`."""
        from triton.runtime import driver

        return driver.active

    def build(self, source: str, artifact: Path, launches: Sequence[Launch]) -> list[Binary]:
        with self._selected():
            kernels = compile_for(self._driver.get_current_target(), source, artifact, launches)
            for kernel in kernels:
                kernel[1, 1, 1]  # This loads it onto the card, which Triton would leave to the first launch.
        return [partial(_direct, kernel) for kernel in kernels]

    def context(self) -> AbstractContextManager[object] | None:
        return None if self._driver.get_current_device() == self._index else self._selected()

    def stream(self) -> int:
        return self._driver.get_current_stream(self._index)

    def upload(self, target: Tensor, data: bytes, stream: int) -> None:
        size = 1 << (len(data) - 1).bit_length()
        if is_captured(stream):
            self._read_by_graphs.append(staging := _Staging(self._pinned(size), None))
            self._copy(target, staging.holding(data))
            return
        resting = self._stagings[size]
        staging = _free_one_of(resting) or _Staging(self._pinned(size), self._new_event())
        self._copy(target, staging.holding(data))
        if stream not in self._stream_objects:  # Torch takes microseconds to make one.
            self._stream_objects[stream] = self._stream_object()
        staging.event.record(self._stream_objects[stream])
        resting.append(staging)

    # The rest is all that it asks of `torch.cuda`.

    def _selected(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.device)

    def _pinned(self, size: int) -> Tensor:
        with torch.inference_mode(False):
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def _copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def _new_event(self) -> Any:
        return torch.cuda.Event()

    def _stream_object(self) -> Any:
        return torch.cuda.current_stream(self.device)


def _free_one_of(resting: deque[_Staging]) -> _Staging | None:
    try:
        oldest = resting.popleft()  # It is taken before it is asked, since threads share the buffers.
    except IndexError:
        return None
    if oldest.event.query():
        return oldest
    resting.appendleft(oldest)
    return None


def is_captured(stream: int) -> bool:
    """Whether the current stream records a CUDA graph. The default stream never does."""
    return stream != 0 and core.is_capturing()
