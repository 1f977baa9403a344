"""A rule's variant with the dtypes of one launch, and its program."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..adapters import core
from ..lowerings.program import Input, Kind, LoweringError, Program
from ..polyfills.mode import PolyfillMode
from ..rule import Variant
from .backend import Kernel
from .fingerprint import function_digest
from .kernels import load_kernel

GRAD_POSITION = 0
_KINDS = {"element": Kind.ELEMENTS, "row": Kind.ROWS, "column": Kind.COLUMNS}


class KernelSpec(NamedTuple):
    """Everything that the parameters of one launch have in common."""

    variant: Variant
    backend: str
    device: torch.device
    dtype: torch.dtype  # complex only if the state's dtypes depend on that
    counter_dtypes: tuple[torch.dtype, ...]
    unscales: bool
    is_sparse: bool = False
    shards: tuple[str, ...] | None = None  # for DTensors, the process groups that divide them
    is_channels_last: bool = False  # set only if the kernel for other layouts will not do
    total: str | None = None  # the kernel gives this total of the rule, and updates nothing

    def inputs(self) -> list[Input]:
        """The gradient, then `Slot.written()`, then a row of `scalar_rows`."""
        variant, dtype = self.variant, self.dtype
        counters = zip(variant.counter_keys, self.counter_dtypes)
        return [
            Input("grad", Kind.ENTRIES if self.is_sparse else Kind.ELEMENTS, dtype.to_real()),
            Input("param", Kind.ELEMENTS, dtype.to_real()),
            *(Input(key, Kind.COUNTER, dtype) for key, dtype in counters),
            *(Input(item.key, _KINDS[item.per], item.dtype_for(dtype).to_real()) for item in variant.buffers),
            *(Input(name, Kind.SCALAR) for name in (*variant.rule.scalar_names, "is_new", "grad_scale")),
        ]

    @property
    def title(self) -> str:
        flags = (name for name, value in self.variant.flags.items() if value)
        parts = (
            self.total or "update",
            str(self.dtype).removeprefix("torch."),
            *["sparse"] * self.is_sparse,
            *["channels_last"] * self.is_channels_last,
        )
        return ", ".join((*parts, *(() if self.total else flags)))

    @property
    def cache_key(self) -> tuple[Any, ...]:
        rule = self.variant.rule
        code = rule.totals[self.total] if self.total else (rule.update, rule.finish)
        form = self.dtype, self.unscales, self.is_channels_last
        return function_digest(code), rule.pairs, self.variant.flags, self.inputs(), form

    def _run(self, tensors: list[Tensor]) -> list[Tensor]:
        variant, keys = self.variant, self.variant.state_keys
        grad, param, *rest = tensors
        *scalars, is_new, grad_scale = rest[len(keys) :]
        state = SimpleNamespace(is_new=is_new != 0, param_dtype=self.dtype, **dict(zip(keys, rest)))
        if self.unscales:
            grad = grad / grad_scale if self.total else grad.div_(grad_scale)
        with PolyfillMode():
            if self.total:
                return [*tensors, variant.total(self.total, param, grad, state, variant.hypers(scalars))]
            variant.apply(param, grad, state, variant.hypers(scalars))
        for key, stored in zip(keys, rest):
            if getattr(state, key) is not stored:
                stored.copy_(getattr(state, key))
        return tensors

    @core.never_traced
    def lower(self) -> Program:
        from ..lowerings.tracing import lower_update  # imports Inductor, which a warm start does without

        program = lower_update(self._run, self.inputs())
        if self.total and program.stores:
            raise LoweringError(f"its total {self.total!r} writes to a tensor")
        if GRAD_POSITION in program.stores and not self.unscales:
            raise LoweringError("it writes to the gradient")
        return replace(program, is_channels_last=self.is_channels_last)


class RuleKernels(NamedTuple):
    """They all read one pointer table."""

    update: Kernel
    totals: dict[str, Kernel]

    def obstacle(self, param: Tensor) -> str | None:
        return next(
            filter(None, (kernel.obstacle(param) for kernel in (self.update, *self.totals.values()))), None
        )


def load_kernels(spec: KernelSpec) -> RuleKernels | str:
    """Or the reason that there are none."""
    kernels = {}
    for name in (None, *spec.variant.rule.totals):
        kernel = load_kernel(spec._replace(total=name, shards=None), spec.backend, spec.device)
        if isinstance(kernel, str):
            return kernel
        kernels[name] = kernel
    return RuleKernels(kernels.pop(None), kernels)  # type: ignore[arg-type]
