"""Lets `explain` see what a step does. With no observer, it costs a step nothing."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from array import array

    from optim_compile.lowerings.ir.table import Shape
    from optim_compile.recording.graph_runner import GraphRunner

    from .backend import Kernel, Launcher


class Observer(Protocol):
    def bound(
        self, launcher: "Launcher", kernel: "Kernel", table: "array[int]", shapes: Sequence["Shape"]
    ) -> "Launcher":
        """Returns the launcher to use."""

    def running(self, runner: "GraphRunner", inputs: Sequence[Any]) -> AbstractContextManager[Any]:
        """Is entered around each run of a traced graph."""


OBSERVER: ContextVar[Observer | None] = ContextVar("optim_compile_observer", default=None)
