"""Makes `backend="triton"` run CPU tensors on the emulator, through the code that serves a real card.

Only the calls into `torch.cuda` are replaced. A launch may touch the operands that its tables are bound to,
the numbers whose addresses it was given, and its own memory. It may write no table, and no gradient that it
does not unscale.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from itertools import cycle
from types import SimpleNamespace
from unittest import mock
from weakref import WeakSet

import pytest
import torch
from emulator import EmulatedGpu, memory_of, obstacle

from optim_compile.adapters import core
from optim_compile.runtime import cards, triton_backend, triton_launcher
from optim_compile.runtime.launch import Launch
from optim_compile.runtime.triton_launcher import TritonLauncher
from optim_compile.step import whole_step

ORDERS = ["forwards", "backwards"]
CPU = torch.device("cpu")
_ALWAYS_REACHED = SimpleNamespace(record=lambda stream: None, query=lambda: True)


def _operands_of(launch):
    table = launch.table
    if table.written_spans:
        return [(span.start, span.end, span.is_written) for span in table.spans()]
    # A traced step marks no column as written, since it bumps the versions itself.
    columns, stores = cycle(range(len(table.signature.columns))), launch.kernels[0].manifest["stores"]
    edges = zip(table.read_spans[::2], table.read_spans[1::2], columns)
    return [(start, end, column in stores) for start, end, column in edges if start < end]


class EmulatedCard(cards.Gpu):
    def __init__(self):
        super().__init__(CPU)
        self.gpu = EmulatedGpu(self._regions)
        self._launches = WeakSet()
        self.reset()

    def reset(self):
        vars(self).pop("_driver", None)  # Each entry of the emulator makes a new one.
        self._stagings.clear()
        self._read_by_graphs.clear()
        self.pinned_buffers = 0
        self._of_launch, self._of_graphs, self._numbers, self._kept = None, [], [], []
        self.gpu.idle, self.gpu.stream, self.gpu.log = False, 0, []

    def _regions(self):
        return self._of_graphs if self._of_launch is None else self._of_launch()

    def allocate(self, size):
        # A card frees memory in the order of its stream, and here that may be stalled or captured.
        self._kept.append(memory := super().allocate(size))
        memory.numpy().fill(0xFF)  # What a kernel reads before it has written is NaN.
        return memory

    def _selected(self):
        return nullcontext()

    def _pinned(self, size):
        self.pinned_buffers += 1
        with torch.inference_mode(False):
            return torch.empty(size, dtype=torch.uint8, device=CPU)

    def _copy(self, target, source):
        if self.gpu.idle:
            super()._copy(target, source)
        else:
            self.gpu.enqueue(lambda: target.copy_(source))

    def _new_event(self):
        return _ALWAYS_REACHED if self.gpu.idle else self.gpu.new_event()

    def _stream_object(self):
        return None

    def watching(self):
        """The patches through which it learns what each launch may touch."""
        start, launch, address = Launch.__init__, TritonLauncher._launch, triton_launcher.tagged_address

        def noting_table(new, *arguments, **options):
            start(new, *arguments, **options)
            self._launches.add(new)

        def noting_number(number):
            self._numbers.append(number)
            return address(number)

        def noting_launch(launcher, scalars, found_inf, stage, outputs):
            tables = set(map(id, launcher._tables))
            bound = (x for x in self._launches if id(getattr(x.table, "words", None)) in tables)
            operands = [region for x in bound for region in _operands_of(x)]
            written = {number.data_ptr() for number in self._numbers}  # These are the step's readings.
            clocks = scalars if outputs[-1] else ()
            written |= {x.data_ptr() for x in clocks if isinstance(x, torch.Tensor)}

            def regions():
                own = memory_of(launcher._working, read_only=[launcher._all_tables])()
                numbers = [(x.data_ptr(), x.data_ptr() + x.nbytes) for x in self._numbers]
                return [
                    *own,
                    *operands,
                    *((start, end, start in written) for start, end in numbers),
                ]

            self._of_launch = regions
            try:
                launch(launcher, scalars, found_inf, stage, outputs)
                if self.gpu.is_capturing:
                    self._of_graphs += regions()
            finally:
                self._kept += self._numbers
                self._of_launch, self._numbers = None, []

        return [
            mock.patch.object(Launch, "__init__", noting_table),
            mock.patch.object(TritonLauncher, "_launch", noting_launch),
            mock.patch.object(triton_launcher, "tagged_address", noting_number),
            mock.patch.object(whole_step, "tagged_address", noting_number),
            mock.patch.object(core, "is_capturing", lambda: self.gpu.is_capturing),
        ]


@cache
def _the_card():
    """Binaries are kept for each card, so all tests share one."""
    return EmulatedCard()


@contextmanager
def emulated_card(order="forwards", is_watched=True):
    """Unless it `is_watched`, no launch may touch anything, and so the card must be idle."""
    if reason := obstacle():
        pytest.skip(reason)
    card = _the_card()
    card.gpu.backwards = order == "backwards"
    if triton_backend.CARDS.get(CPU) is card:
        yield card
        return
    with ExitStack() as stack:
        stack.callback(card.reset)
        for context in (card.gpu, mock.patch.dict(triton_backend.CARDS, {CPU: card})):
            stack.enter_context(context)
        for patch in card.watching() if is_watched else ():
            stack.enter_context(patch)
        yield card
