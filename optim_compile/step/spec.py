"""A rule's variant with the dtypes of one launch, and its program."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from optim_compile.adapters import core
from optim_compile.lowerings.ir.program import Input, Kind, LoweringError, Program
from optim_compile.polyfills.mode import PolyfillMode
from optim_compile.rules.eager_semantics import DRAWS, EagerSemantics
from optim_compile.rules.generators import Watch, rewound
from optim_compile.rules.rule import Variant
from optim_compile.rules.scalars import Scalar, is_number
from optim_compile.rules.state import store
from optim_compile.runtime.backend import Kernel
from optim_compile.runtime.eligibility import ANY_DIMS, Column, Extent, Order, Signature
from optim_compile.runtime.kernels import find_kernel, find_traced_kernel

GRAD_POSITION, _PARAM_POSITION = 0, 1
_EXTENTS = {"element": Extent.ELEMENTS, "row": Extent.ROWS, "column": Extent.COLUMNS, "block": Extent.BLOCKS}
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
    grad_dtype: torch.dtype | None = None  # set only if it is not the parameter's

    def inputs(self) -> list[Input]:
        """The gradient, then `Slot.written()`, then a row of `scalar_rows`."""
        variant, dtype = self.variant, self.dtype
        counters = zip(variant.counter_keys, self.counter_dtypes)
        inputs = [
            Input(
                "grad", Kind.ENTRIES if self.is_sparse else Kind.ELEMENTS, self.grad_dtype or dtype.to_real()
            ),
            Input("param", Kind.ELEMENTS, dtype.to_real()),
            *(Input(key, Kind.COUNTER, dtype) for key, dtype in counters),
        ]
        for item in variant.buffers:
            stored = item.dtype_for(dtype).to_real()
            if item.per == "block":  # Scales follow their codes.
                inputs.append(Input(item.key, Kind.SCALES, stored, owner=len(inputs) - 1))
            elif item.key not in variant.unpacked.buffer_keys:
                inputs.append(Input(item.key, Kind.REST, stored, owner=_PARAM_POSITION))
            else:
                inputs.append(Input(item.key, _KINDS[item.per], stored))
        return inputs + [
            Input(name, Kind.SCALAR) for name in (*variant.rule.scalar_names, "is_new", "grad_scale")
        ]

    def signature(self, kernels: Sequence[Kernel], is_gathered: bool = False) -> Signature:
        """The columns come from the step's gradients, parameters and states, or each from its own list."""
        variant, rule, real = self.variant, self.variant.rule, self.dtype.to_real()
        grad_extent = Extent.ANY_SHAPE if self.is_sparse else Extent.ELEMENTS
        columns = [
            Column(grad_extent, self.grad_dtype or real, self.unscales, 0),
            Column(Extent.ELEMENTS, real, True, 1),
        ]
        for key, dtype in zip(variant.counter_keys, self.counter_dtypes):
            columns.append(Column(Extent.COUNTER, dtype, True, 2, key))
        for item in variant.buffers:
            stored = item.dtype_for(self.dtype).to_real()
            columns.append(Column(_EXTENTS[item.per], stored, True, 2, item.key, rule.packing is not None))
        order = Order.DENSE
        if self.is_sparse:  # These two hold the sorted indices, and the entry that belongs to each.
            columns, order = columns + [Column(Extent.ANY_SHAPE, torch.int64, False, 0)] * 2, Order.CONTIGUOUS
        if is_gathered:
            columns = [column._replace(source=at, key=None) for at, column in enumerate(columns)]
        if any([kernel.manifest["uses_axes"] for kernel in kernels]):
            order = Order.CHANNELS_LAST if self.is_channels_last else Order.MATRICES
        dims = (
            range(2) if variant.flags.get("is_vector") else ANY_DIMS[2 * variant.flags.get("is_matrix", 0) :]
        )
        shares_kernel = rule.takes_complex and not rule.tells_complex_from_real and not self.is_sparse
        is_complex = self.dtype.is_complex
        return Signature(
            tuple(columns), self.device, order, dims, not is_complex, is_complex or shares_kernel
        )

    @property
    def sort_key(self) -> str:
        return repr((self.variant.rule.name, self.variant.flags, self[1:]))

    @property
    def title(self) -> str:
        flags = (name for name, value in self.variant.flags.items() if value)
        packing = self.variant.rule.packing
        parts = (
            self.total or "update",
            str(self.dtype).removeprefix("torch."),
            *([f"{self.grad_dtype} gradients".removeprefix("torch.")] if self.grad_dtype else ()),
            *["8-bit state"] * bool(packing and packing.coded),
            *["master weights"] * bool(packing and packing.master),
            *["sparse"] * self.is_sparse,
            *["channels_last"] * self.is_channels_last,
        )
        return ", ".join((*parts, *(() if self.total else flags)))

    @property
    def cache_key(self) -> tuple[object, ...]:
        """Only for a rule with a name."""
        form = self.total, self.dtype, self.unscales, self.is_channels_last
        return self.variant.rule.name, self.variant.flags, self.inputs(), form

    def _unpacked(self) -> "KernelSpec":
        """What the rule itself sees."""
        packing, variant = self.variant.rule.packing, self.variant.unpacked
        if packing is None or packing.master is None:
            return self._replace(variant=variant)
        return self._replace(variant=variant, dtype=torch.float32, grad_dtype=self.grad_dtype or self.dtype)

    def _run(self, tensors: list[Tensor], watch: Watch) -> list[Tensor]:
        variant, keys = self.variant, self.variant.state_keys
        grad, param, *rest = tensors
        *scalars, is_new, grad_scale = rest[len(keys) :]
        stored = dict(zip(keys, rest))
        values = stored | {key: Scalar(stored[key]) for key in variant.counter_keys}
        is_first = is_new != 0
        state, hypers = variant.state(Scalar(is_first, bool), self.dtype, values), variant.hypers(scalars)
        if self.unscales:
            grad = grad / grad_scale if self.total else grad.div_(grad_scale)
        with PolyfillMode(), ExitStack() as guards:
            # The package's own rules ask nothing of a tensor, and are more exact for rounding only once.
            if variant.rule.name is None:
                inputs = zip([grad, *tensors[1:]], self.inputs())
                dtypes = [(x, item.dtype if item.domain else x.dtype) for x, item in inputs]
                dtypes.append((is_first, torch.bool))
                guards.enter_context(EagerSemantics(dtypes, self.device, self.is_sparse).applied())
                guards.enter_context(watch.watching())
            if self.total:
                total = variant.total(self.total, param, grad, state, hypers)
            else:
                variant.apply(param, grad, state, hypers)
        if not self.total:
            store(state, stored)
            return tensors
        total = total.held if isinstance(total, Scalar) else total
        return [*tensors, torch.full_like(is_new, total) if is_number(total) else total.double()]

    @core.never_traced
    def lower(self) -> Program:
        from optim_compile.lowerings.ir.tracing import lower_update

        with rewound() as watch:
            program = lower_update(lambda tensors: self._unpacked()._run(tensors, watch), self.inputs())
        if watch.has_drawn:
            raise LoweringError(DRAWS)
        if self.total and program.stores:
            raise LoweringError(f"its total {self.total!r} writes to a tensor")
        if GRAD_POSITION in program.stores and not self.unscales:
            raise LoweringError("it writes to the gradient")
        return replace(program, is_channels_last=self.is_channels_last)


def load_kernels(spec: KernelSpec) -> list[Kernel] | str:
    """The update and then each total, or the reason that there are none. They all read one table."""
    kernels, rule = [], spec.variant.rule
    for name in (None, *rule.totals):
        source = spec._replace(total=name, shards=None)
        if rule.name:
            kernel = find_kernel(source, spec.backend, spec.device)
        elif source in rule.kernels:
            kernel = rule.kernels[source]
        else:
            kernel = rule.kernels[source] = find_traced_kernel(source, spec.backend, spec.device)
        if isinstance(kernel, str):
            return kernel
        kernels.append(kernel)
    return kernels
