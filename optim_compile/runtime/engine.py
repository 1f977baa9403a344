"""The kernel path of one optimizer."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import FallbackError, FallbackWarning
from ..rule import Rule
from ..work import Work
from .plan import Plan
from .spec import KernelSpec


@dataclass(frozen=True)
class Options:
    strict: bool = False
    backend: str | None = None  # None: C++ for CPU tensors, Triton for CUDA tensors


class Engine:
    def __init__(self, rule: Rule, options: Options) -> None:
        self._rule, self._options = rule, options
        self._plan: Plan | None = None
        self.kernels_used: set[KernelSpec] = set()
        self._warned: set[str] = set()

    def _report_fallback(self, work: Work, index: int, reason: str) -> None:
        if reason in self._warned:
            return
        subject = f"{type(work.optimizer).__name__}: {work.describe(index)}"
        if self._options.strict:
            raise FallbackError(f"{subject} cannot run in a kernel: {reason}")
        warnings.warn(f"{subject} and any like it run eagerly: {reason}", FallbackWarning, stacklevel=2)
        self._warned.add(reason)

    def step(self, work: Work) -> None:
        found_inf = work.found_inf
        # A flag on a device is left to the kernel, so that the host does not wait for it.
        if found_inf is not None and (not isinstance(found_inf, Tensor) or found_inf.is_cpu) and found_inf:
            return
        rule = self._rule
        variants = list(map(rule.variant_of, work.groups))
        # Dropped during the step, so that no tensor it holds outlives an error.
        plan, self._plan = self._plan, None
        if plan is None or not plan.next_step(rule, variants, work):
            if found_inf is not None and found_inf:  # a skipped step must not start any state
                return
            plan = Plan(variants, self._options.backend)
            with torch.no_grad():
                plan.first_step(rule, work, self._report_fallback)
            self.kernels_used.update(plan.specs)
        self._plan = plan
