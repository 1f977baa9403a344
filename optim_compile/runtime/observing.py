"""Lets `explain` see what a step does. With no observer, it costs a step nothing."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Protocol

from optim_compile.lowerings.ir.table import Shape

from .backend import Kernel


class Observer(Protocol):
    def launched(self, kernel: Kernel, table: Sequence[int], shapes: Sequence[Shape]) -> None: ...


OBSERVER: ContextVar[Observer | None] = ContextVar("optim_compile_observer", default=None)
