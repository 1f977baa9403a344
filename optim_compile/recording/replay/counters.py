"""Lets a step read a counter on the CPU, although the op that advances it has not run yet."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ..fusion.forms import SPELLINGS
from ..fusion.tape import Cell, Op
from .script import Script
from .values import Stage, TensorValue

_OPERATORS = {name: getattr(operator, name) for name in ("add", "sub", "eq", "ne", "lt", "le", "gt", "ge")}
_REMAINDERS = (torch.Tensor.__mod__, torch.Tensor.remainder, torch.remainder)


def _is_exact(number: Any, limit: int) -> bool:
    return bool(number % 1 == 0 and -limit <= number <= limit)


def _itself(value: Any) -> Any:
    return value


class _Inexact(Exception):
    pass


class Counters:
    """It follows only whole numbers that the dtype holds exactly, on which Python and torch agree."""

    def __init__(self, script: Script) -> None:
        self._script, self._values = script, dict[Cell, Callable[[], Any]]()

    def add_input(self, tensor: TensorValue) -> None:
        def read() -> Any:
            tensor.is_read = True
            item = self._script.expression("{}.item()", tensor)
            stage = Stage.LOAD if tensor.scope is self._script.whole else Stage.READ
            return self._script.result(item._replace(stage=stage), tensor.real.item())

        layout = tensor.cell.layout
        if layout.size == 1 and layout.device.type == "cpu" and not layout.dtype.is_complex:
            self._values[tensor.cell] = read

    def remember(self, cell: Cell, value: Any) -> None:
        if cell.viewed is None:
            self._values[cell] = lambda: value

    def value_of(self, cell: Cell) -> Any:
        """None if only running the ops can tell."""
        try:
            return self._values[cell]() if cell in self._values else None
        except _Inexact:
            return None

    def _exact(self, value: Any, dtype: torch.dtype) -> Any:
        if dtype != torch.bool:
            limit = (
                int(2 / torch.finfo(dtype).eps) if dtype.is_floating_point else torch.iinfo(dtype).max // 2
            )
            if dtype == torch.uint8 or not self._script.compute(_is_exact, value, limit):
                raise _Inexact
        return value

    def follow(self, op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Call it for each op, in order."""
        function, values = op.effect.form.function, self._values
        name = SPELLINGS[function].name if function in SPELLINGS else ""
        apply = operator.mod if function in _REMAINDERS else _OPERATORS.get(name)
        readers = [values.get(x.cell) if isinstance(x, TensorValue) else partial(_itself, x) for x in args]
        for cell in op.written:
            values.pop(cell.base, None)
        if len(op.results) != 1 or (result := op.results[0]).viewed or result.layout.size != 1:
            return
        dtypes = [cell.layout.dtype for cell in (*op.operands, result)]
        if name in ("tensor", "scalar_tensor") and not op.operands and op.numbers:
            apply, readers = operator.pos, readers[:1]
        elif name in ("zeros", "zeros_like", "new_zeros", "zero"):
            apply, readers = int, []
        elif apply is None or len(args) != 2 or kwargs not in ({}, {"alpha": 1}) or None in readers:
            return

        def compute() -> Any:
            operands = [read() for read in readers if read]
            value = self._script.compute(apply, *operands)
            for dtype in dtypes:
                for number in (*operands, value):
                    self._exact(number, dtype)
            kind = bool if dtypes[-1] == torch.bool else float if dtypes[-1].is_floating_point else int
            return self._script.compute(kind, value)

        if not any(dtype.is_complex for dtype in dtypes) and torch.bool not in dtypes[:-1]:
            values[result] = compute
