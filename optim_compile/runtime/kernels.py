"""From a rule's variant to a loaded kernel: out of memory, off the disk, or freshly built."""

import hashlib
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from ..adapters import core
from ..errors import KernelUnavailable
from ..lowerings.program import Input, Kind, LoweringError, Program
from ..polyfills.mode import PolyfillMode
from ..rule import Variant
from . import cache, cpp_backend, triton_backend
from .backend import COMPILE_RANGE, Backend, Kernel, profiled
from .fingerprint import function_digest, package_digest

BACKENDS: dict[str, Backend] = {"cpp": cpp_backend, "triton": triton_backend}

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
        """The gradient, then `Slot.written()`, then a row of `scalar_row`."""
        variant = self.variant
        counters = zip(variant.counter_keys, self.counter_dtypes)
        return [
            *(Input(name, Kind.ELEMENTS, self.dtype) for name in ("grad", "param")),
            *(Input(key, Kind.COUNTER, dtype) for key, dtype in counters),
            *(Input(key, Kind.ELEMENTS, self.dtype) for key in variant.buffer_keys),
            *(Input(name, Kind.SCALAR) for name in (*variant.rule.scalar_names, "is_new", "grad_scale")),
        ]


@core.never_traced
def lower(spec: KernelSpec) -> Program:
    from ..lowerings.tracing import lower_update  # imports Inductor, which a warm start does without

    variant, keys = spec.variant, spec.variant.state_keys

    def update(tensors: list[Tensor]) -> list[Tensor]:
        grad, param, *rest = tensors
        *scalars, is_new, grad_scale = rest[len(keys) :]
        state = SimpleNamespace(is_new=is_new != 0, **dict(zip(keys, rest)))
        if spec.unscales:
            grad.div_(grad_scale)
        with PolyfillMode():
            variant.apply(param, grad, state, variant.hypers(scalars))
        for key, stored in zip(keys, rest):
            if getattr(state, key) is not stored:
                stored.copy_(getattr(state, key))
        return tensors

    program = lower_update(update, spec.inputs())
    if GRAD_POSITION in program.stores and not spec.unscales:
        raise LoweringError("it writes to the gradient")
    return program


def locate(spec: KernelSpec) -> tuple[Path, cache.Manifest]:
    backend, variant = BACKENDS[spec.backend], spec.variant
    rule = variant.rule
    shaped_by = (package_digest(), function_digest(rule.update), rule.pairs, variant.flags, spec.inputs())
    key = hashlib.sha256(repr((shaped_by, spec.unscales, backend.toolchain())).encode()).hexdigest()[:32]

    def build(artifact: Path) -> cache.Manifest:
        return profiled(COMPILE_RANGE, lambda: backend.build(lower(spec), artifact))

    return cache.fetch(key + backend.SUFFIX, build)


_loaded: dict[KernelSpec, Kernel | str] = {}


def kernel_for(spec: KernelSpec) -> Kernel | str:
    """The kernel, or the reason that there is none."""
    if spec not in _loaded:
        try:
            _loaded[spec] = BACKENDS[spec.backend].load(*locate(spec), spec.device)
        except LoweringError as error:
            _loaded[spec] = f"the rule cannot become a kernel: {error}"
        except (KernelUnavailable, OSError) as error:
            _loaded[spec] = str(error)
    return _loaded[spec]
