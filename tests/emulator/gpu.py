"""The emulated card, as a test sees it."""

import math
from contextlib import ExitStack, contextmanager
from functools import partial

from .driver import Card, LaunchConfig, kernel_of, obstacle, plugged_in
from .errors import GpuFault
from .streams import Event, Queue

_CAPTURE_STREAM = 0xCA9
_LARGEST_GRID = (2**31 - 1, 65535, 65535)


class EmulatedGpu:
    """While it is entered, this is Triton's active driver: device 0, an sm_90 card.

    `memory` returns the regions that a launch may touch, as `(start, end, is_writable)`. They may overlap or
    touch, and a byte is writable if any region says so. It is called when a launch is issued, and for a
    captured launch at each replay. The regions must stay allocated until the launch has run.

    These attributes can be set at any time:

    - `backwards` runs programs and warps from the last to the first.
    - `checks_races` can be turned off, to see what a kernel with a known race computes in either order.
    - `idle` makes the driver count each launch and return, wholly in C.
    - `stream` is the handle that Triton is told is current. A launch on any other is a fault.
    - `instruction_limit` is how many instructions the warps of one program may run before that is a fault.

    `launches` counts the launches that reached the driver, and `log` lists `(kernel name, programs)` for
    those that were not idle. Both tell what the host did, so a replay adds to neither.
    """

    def __init__(self, memory=tuple, backwards=False):
        self.memory = memory
        self.backwards = backwards
        self.checks_races = True
        self.stream = 0
        self.instruction_limit = 20_000_000
        self.log = []
        self._card = Card(self._on_launch)
        self._queue = Queue()
        self._entries = []

    def __enter__(self):
        if reason := obstacle():
            raise RuntimeError(reason)
        entry = ExitStack()
        entry.enter_context(plugged_in(self._card, lambda: self.stream))
        self._entries.append(entry)
        return self

    def __exit__(self, *exception):
        self._entries.pop().close()

    @property
    def idle(self):
        return self._card.idle

    @idle.setter
    def idle(self, value):
        self._card.idle = value

    @property
    def launches(self):
        return self._card.launches

    @launches.setter
    def launches(self, value):
        self._card.launches = value

    @property
    def is_capturing(self):
        return self._queue.graph is not None

    def enqueue(self, function):
        """Calls `function` in the order of the stream."""
        self._queue.submit(lambda: function)

    def new_event(self):
        return Event(self._queue)

    def stalled(self):
        """Holds all work until the block ends, as if the host ran far ahead of the card."""
        return self._queue.stalled()

    @contextmanager
    def capture(self):
        """Records work into a graph without running it. As in CUDA, that cannot happen on stream 0."""
        previous = self.stream
        with self._queue.capture() as graph:
            self.stream = previous or _CAPTURE_STREAM
            try:
                yield graph
            finally:
                self.stream = previous

    def _on_launch(self, handle, config_address, parameters_address):
        # The launcher's memory is gone once it returns, so all that the launch needs is copied now.
        kernel, config = kernel_of(handle), LaunchConfig.from_address(config_address)
        grid, threads = tuple(config.grid), math.prod(config.block)
        if config.stream != self.stream:
            details = f"in kernel {kernel.name}. It is {config.stream}, and the current one is {self.stream}."
            raise GpuFault("wrong stream", details)
        fits = all(0 < size <= most for size, most in zip(grid, _LARGEST_GRID)) and math.prod(grid) < 2**32
        if not fits or threads not in range(32, 1025, 32):
            raise GpuFault("invalid launch", f"of kernel {kernel.name}: grid {grid}, {threads} threads.")
        self.log.append((kernel.name, math.prod(grid)))
        arguments = kernel.read_arguments(parameters_address)
        shape = {"grid": grid, "threads": threads, "shared_bytes": config.shared_bytes}
        self._queue.submit(lambda: partial(self._run, kernel, list(self.memory()), arguments, shape))

    def _run(self, kernel, regions, arguments, shape):
        settings = {name: getattr(self, name) for name in ("backwards", "checks_races", "instruction_limit")}
        kernel.run(regions, arguments, **shape, **settings)
