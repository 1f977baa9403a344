"""An Inductor ops handler that writes down the ops it is given."""

from collections.abc import Callable
from functools import reduce
from operator import or_
from typing import Any

import torch

from .program import Domain, Input, LoweringError, Value
from .rounding import LEVEL_STREAM

_PREDICATES = ("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf")
_DTYPES = (torch.bool, torch.int64, torch.uint32, torch.float32, torch.float64)
# Each gives one of its arguments, or its negative.
_SELECTIONS = ("neg", "abs", "where", "maximum", "minimum")


def _rounding_to(dtype: torch.dtype) -> str:
    return f"round_to_{str(dtype).removeprefix('torch.')}"


class Recorder:
    def __init__(self) -> None:
        self._values: dict[tuple[object, ...], Value] = {}
        self._stored_dtypes: dict[Value, torch.dtype] = {}
        self.labels: dict[Value, str] = {}

    @property
    def values(self) -> tuple[Value, ...]:
        return tuple(self._values.values())

    def record(
        self,
        op: str,
        args: tuple[Value, ...],
        dtype: torch.dtype,
        literal: float = 0,
        axes: int | None = None,
    ) -> Value:
        if dtype not in _DTYPES:
            raise LoweringError(f"it computes in {dtype}")
        domain = Domain(reduce(or_, (arg.domain for arg in args), 0) if axes is None else axes)
        # repr tells 0.0 from -0.0.
        key = op, args, dtype, repr(literal), domain
        return self._values.setdefault(key, Value(op, args, dtype, literal, domain))

    def record_load(self, item: Input, position: int) -> Value:
        value = self.record("load", (), item.compute_dtype, position, item.domain)
        self._stored_dtypes[value] = item.dtype
        return value

    def record_reduction(self, op: str, x: Value, axes: int, dtype: torch.dtype) -> Value:
        """Along `axes`. Where `x` does not vary along one of them, no loop is needed for it."""
        along, repeated = axes & x.domain, axes & ~x.domain
        x = self.to_dtype(x, dtype if dtype.is_floating_point else torch.float64)
        if x.domain is Domain.ELEMENT and x.domain & ~along == Domain.MATRIX:
            x = self.record(op, (x,), x.dtype, axes=Domain.ROW)
        if along:
            remaining = x.domain & ~along
            x = self.record(op, (x,), x.dtype if remaining else torch.float64, axes=remaining)
        if repeated and op == "sum":
            x = self.mul(x, self.to_dtype(self.record("extent", (), torch.float64, repeated), x.dtype))
        return self.to_dtype(x, dtype)

    def _noise_key(self, counter: Value, stream: int) -> Value:
        return self.record("noise_key", (counter, self.constant(stream // 2, torch.uint32)), torch.uint32)

    def record_stochastic_rounding(self, axes: int, x: Value, counter: Value, stream: int) -> Value:
        noise = self.record("noise", (self._noise_key(counter, stream),), torch.uint32, axes=axes)
        return self.record("round_by_high_bits" if stream % 2 else "round_by_low_bits", (x, noise), x.dtype)

    def record_rounding_to_level(self, axes: int, x: Value, counter: Value) -> Value:
        noise = self.record("even_noise", (self._noise_key(counter, LEVEL_STREAM),), torch.uint32, axes=axes)
        return self.record("round_to_level", (x, noise), x.dtype)

    def record_join(self, narrow: Value, rest: Value) -> Value:
        """As `packing.joined`."""
        if rest.dtype == torch.uint32:
            return self.record("with_remainder", (narrow, rest), torch.float32)
        return self.where(self.eq(self.to_dtype(rest, self._stored_dtypes[narrow]), narrow), rest, narrow)

    def record_split(self, whole: Value, rest: Value) -> tuple[Value, Value]:
        """As `packing.split`. `rest` is the value that the second result replaces."""
        if rest.dtype != torch.uint32:
            return whole, whole
        return self.record("upper_half", (whole,), torch.float32), self.record("bits", (whole,), torch.uint32)

    def placeholder(self, value: Value) -> Value:
        return value

    def constant(self, value: float, dtype: torch.dtype) -> Value:
        return self.record("constant", (), dtype, float(value) if dtype.is_floating_point else int(value))

    def _is_exactly(self, x: Value, dtype: torch.dtype) -> bool:
        """Whether rounding to this half-precision dtype would change nothing."""
        if x.dtype != torch.float32:
            return False
        if x.op in _SELECTIONS:
            return all(self._is_exactly(arg, dtype) for arg in x.args if arg.dtype != torch.bool)
        return x.op == _rounding_to(dtype) or self._stored_dtypes.get(x) == dtype

    def to_dtype(self, x: Value, dtype: torch.dtype, *args: object, **kwargs: object) -> Value:
        if dtype in (torch.bfloat16, torch.float16):  # held in a float32
            if self._is_exactly(x, dtype):
                return x
            return self.record(_rounding_to(dtype), (self.to_dtype(x, torch.float32),), torch.float32)
        return x if x.dtype == dtype else self.record("to_dtype", (x,), dtype)

    def __getattr__(self, op: str) -> Callable[..., Value]:
        def record_op(*args: Any) -> Value:
            if not args or not all(isinstance(arg, Value) for arg in args):
                raise LoweringError(f"Inductor's `{op}` has no form in a multi-tensor kernel")
            name = op.replace("bitwise_", "logical_") if args[0].dtype == torch.bool else op
            is_predicate = name in _PREDICATES or name.startswith("logical_")
            return self.record(name, args, torch.bool if is_predicate else args[-1].dtype)

        return record_op
