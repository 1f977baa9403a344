"""The kernel path of one optimizer."""

import warnings
from dataclasses import dataclass

import torch

from optim_compile.errors import FallbackError, FallbackWarning
from optim_compile.ranks.agreement import Retry
from optim_compile.rules.options import NO_OPTIONS, StepOptions

from .plan import Plan
from .spec import KernelSpec
from .work import Work


@dataclass(frozen=True)
class Options:
    strict: bool = False
    backend: str | None = None  # None: C++ for CPU tensors, Triton for CUDA tensors
    step: StepOptions = NO_OPTIONS  # what a new instance of the compiled class starts with


class Fallbacks:
    """Tells the user of what runs eagerly, once for each cause."""

    def __init__(self, strict: bool) -> None:
        self._strict, self.warned = strict, set[str]()

    def report(self, subject: str, reason: str) -> None:
        if reason in self.warned:
            return
        if self._strict:
            raise FallbackError(f"{subject} cannot run in a kernel: {reason}")
        warnings.warn(f"{subject} and any like it run eagerly: {reason}", FallbackWarning, stacklevel=2)
        self.warned.add(reason)


class Engine:
    def __init__(self, options: Options) -> None:
        self._backend, self._fallbacks = options.backend, Fallbacks(options.strict)
        self._plan: Plan | None = None
        self.kernels_used: set[KernelSpec] = set()

    @property
    def placements(self) -> dict[int, KernelSpec | str]:
        """For each parameter of the latest plan, its kernels or why it runs eagerly."""
        return {} if self._plan is None else self._plan.placements

    def _report_fallback(self, work: Work, index: int, reason: str) -> None:
        if reason not in self._fallbacks.warned:
            self._fallbacks.report(f"{type(work.optimizer).__name__}: {work.describe(index)}", reason)

    def step(self, work: Work) -> None:
        if work.found_inf is not None and work.is_decided_alone() and work.must_skip(waits=False):
            return
        variants = work.variants()
        # Dropped during the step, so that no tensor it holds outlives an error.
        plan, self._plan = self._plan, None
        try:
            has_stepped = plan is not None and plan.next_step(variants, work)
        except Retry:
            self._plan = plan
            raise
        if not has_stepped:
            plan = Plan(variants, self._backend)
            with torch.no_grad():
                if not plan.first_step(work, self._report_fallback):
                    return
            self.kernels_used.update(plan.specs)
        self._plan = plan
