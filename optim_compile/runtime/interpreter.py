"""Stands for a card when `backend="triton"` gets CPU tensors. It runs the source in Triton's interpreter."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy
from torch import Tensor
from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

from optim_compile.lowerings.triton.printer import Launch

from .cards import Binary, Card, define
from .interpreted_maths import libdevice


class _Function(InterpretedFunction):
    def __call__(self, *args: object) -> Any:
        """Triton's own call patches the whole language again, although the launch has done so."""
        return self.rewrite()(*args)


def _on_programs(function: _Function, programs: int, stream: int) -> Any:
    return function[(programs,)]


class Interpreter(Card):
    def build(self, source: str, artifact: Path, launches: Sequence[Launch]) -> list[Binary]:
        functions = define(source, artifact, _Function, libdevice=libdevice)
        return [partial(_on_programs, functions[launch.name]) for launch in launches]

    @contextmanager
    def context(self) -> Iterator[None]:
        # It would work out whether each integer op overflows, only to drop the answer.
        options = interpreter_builder.options
        interpreter_builder.options = replace(options, sanitize_overflow=False)
        try:
            with numpy.errstate(all="ignore"):  # Masked lanes hold zeros, and get divided by.
                yield
        finally:
            interpreter_builder.options = options

    def stream(self) -> int:
        return 0

    def upload(self, target: Tensor, data: bytes, stream: int) -> None:
        target.numpy()[:] = numpy.frombuffer(data, numpy.uint8)
