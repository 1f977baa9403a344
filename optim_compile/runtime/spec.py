"""A rule's variant with the dtypes of one launch, and its program."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..adapters import core
from ..lowerings.program import Input, Kind, LoweringError, Program
from ..polyfills.mode import PolyfillMode
from ..rule import Variant
from .fingerprint import function_digest

GRAD_POSITION = 0


class KernelSpec(NamedTuple):
    """Everything that the parameters of one launch have in common."""

    variant: Variant
    backend: str
    device: torch.device
    dtype: torch.dtype  # real: a complex tensor is twice as many real elements
    counter_dtypes: tuple[torch.dtype, ...]
    unscales: bool

    def inputs(self) -> list[Input]:
        """The gradient, then `Slot.written()`, then a row of `scalar_rows`."""
        variant = self.variant
        counters = zip(variant.counter_keys, self.counter_dtypes)
        return [
            *(Input(name, Kind.ELEMENTS, self.dtype) for name in ("grad", "param")),
            *(Input(key, Kind.COUNTER, dtype) for key, dtype in counters),
            *(Input(key, Kind.ELEMENTS, self.dtype) for key in variant.buffer_keys),
            *(Input(name, Kind.SCALAR) for name in (*variant.rule.scalar_names, "is_new", "grad_scale")),
        ]

    @property
    def cache_key(self) -> tuple[Any, ...]:
        rule = self.variant.rule
        return function_digest(rule.update), rule.pairs, self.variant.flags, self.inputs(), self.unscales

    @core.never_traced
    def lower(self) -> Program:
        from ..lowerings.tracing import lower_update  # imports Inductor, which a warm start does without

        variant, keys = self.variant, self.variant.state_keys

        def update(tensors: list[Tensor]) -> list[Tensor]:
            grad, param, *rest = tensors
            *scalars, is_new, grad_scale = rest[len(keys) :]
            state = SimpleNamespace(is_new=is_new != 0, **dict(zip(keys, rest)))
            if self.unscales:
                grad.div_(grad_scale)
            with PolyfillMode():
                variant.apply(param, grad, state, variant.hypers(scalars))
            for key, stored in zip(keys, rest):
                if getattr(state, key) is not stored:
                    stored.copy_(getattr(state, key))
            return tensors

        program = lower_update(update, self.inputs())
        if GRAD_POSITION in program.stores and not self.unscales:
            raise LoweringError("it writes to the gradient")
        return program
