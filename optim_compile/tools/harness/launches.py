"""Counts launches as they happen, from the profiler's record."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch.autograd import profiler, profiler_legacy
from torch.autograd.profiler_util import FunctionEvent

from optim_compile.adapters.distributed import is_initialized
from optim_compile.runtime.backend import COMPILE_RANGE, LAUNCH_RANGES, UPLOAD_RANGE

from .counts import EAGER, Count

CLOSURE_RANGE = "optim_compile::closure"  # This marks the model's work, which is not counted.
_BACKEND_OF = {name: backend for backend, name in LAUNCH_RANGES.items()}

# These allocate or describe memory, or read one number on the host; no kernel runs.
_FREE_OP_NAMES = """
    empty empty_like empty_strided new_empty lift_fresh detach detach_ alias set_ result_type
    view view_as_real view_as_complex as_strided select slice expand squeeze unsqueeze unbind
    split split_with_sizes t mT transpose permute resolve_conj resolve_neg _indices _values
    item _local_scalar_dense is_nonzero
"""
_FREE_OPS = {f"aten::{name}" for name in _FREE_OP_NAMES.split()}
# These are free only if they call nothing that is not.
_MAYBE_FREE_OPS = {"aten::to", "aten::reshape", "aten::contiguous", "aten::flatten"}


@dataclass
class Launches:
    kernels: int = 0  # These are the generated ones.
    aten: list[str] = field(default_factory=list)  # Torch ran these ops itself.
    uploads: int = 0  # These are copies of tables to a card, and no part of the total.
    backends: set[str] = field(default_factory=set)

    @property
    def total(self) -> int:
        return self.kernels + len(self.aten)

    @property
    def count(self) -> Count:
        """The value that a table of launch counts holds."""
        return self.total if self.kernels else EAGER


def _count_event(event: FunctionEvent, launches: Launches) -> None:
    if event.name in _BACKEND_OF:
        launches.kernels += 1
        launches.backends.add(_BACKEND_OF[event.name])
    elif event.name == UPLOAD_RANGE:
        launches.uploads += 1
    elif event.name in _FREE_OPS or event.name in (COMPILE_RANGE, CLOSURE_RANGE):
        pass
    elif event.name.startswith("aten::") and event.name not in _MAYBE_FREE_OPS:
        launches.aten.append(event.name)
    else:
        for child in event.cpu_children:
            _count_event(child, launches)


@contextmanager
def count_launches() -> Iterator[Launches]:
    """The result is filled in when the block ends."""
    launches = Launches()
    # The newer profiler writes to stderr at each start and stop, but only it can follow a collective.
    profile: Any = (profiler if is_initialized() else profiler_legacy).profile()
    with profile:
        yield launches
    for event in profile.function_events:
        if event.cpu_parent is None:
            _count_event(event, launches)
