"""An Inductor ops handler that writes down the ops it is given."""

from collections.abc import Callable
from typing import Any

import torch

from .program import LoweringError, Value

_PREDICATES = ("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf")
_DTYPES = (torch.bool, torch.int64, torch.float32, torch.float64)


class Recorder:
    def __init__(self) -> None:
        self._values: dict[tuple[Any, ...], Value] = {}

    @property
    def values(self) -> tuple[Value, ...]:
        return tuple(self._values.values())

    def record(self, op: str, args: tuple[Value, ...], dtype: torch.dtype, literal: float = 0) -> Value:
        if dtype not in _DTYPES:
            raise LoweringError(f"it computes in {dtype}")
        # repr tells 0.0 from -0.0.
        return self._values.setdefault((op, args, dtype, repr(literal)), Value(op, args, dtype, literal))

    def placeholder(self, value: Value) -> Value:
        return value

    def constant(self, value: float, dtype: torch.dtype) -> Value:
        return self.record("constant", (), dtype, float(value) if dtype.is_floating_point else int(value))

    def to_dtype(self, x: Value, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Value:
        if dtype in (torch.bfloat16, torch.float16):  # held in a float32
            return self.record(
                f"round_to_{str(dtype).removeprefix('torch.')}",
                (self.to_dtype(x, torch.float32),),
                torch.float32,
            )
        return x if x.dtype == dtype else self.record("to_dtype", (x,), dtype)

    def __getattr__(self, op: str) -> Callable[..., Value]:
        def record_op(*args: Any) -> Value:
            if not args or not all(isinstance(arg, Value) for arg in args):
                raise LoweringError(f"Inductor's `{op}` has no form in a multi-tensor kernel")
            name = op.replace("bitwise_", "logical_") if args[0].dtype == torch.bool else op
            is_predicate = name in _PREDICATES or name.startswith("logical_")
            return self.record(name, args, torch.bool if is_predicate else args[-1].dtype)

        return record_op
