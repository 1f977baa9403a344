"""Assertions for other projects' test suites."""

from collections.abc import Sequence
from typing import Literal

import torch

from .tools.harness.checks import References, compiled_trial, device_for
from .tools.harness.launches import Launches, count_launches
from .tools.harness.parity import outcome_of
from .tools.harness.problem import STEPS, MakeOptimizer, ToyProblem

__all__ = ["Launches", "assert_parity", "count_launches"]


def assert_parity(
    make_optimizer: MakeOptimizer,
    *,
    reference: MakeOptimizer | None = None,
    shapes: Sequence[Sequence[int]] = ToyProblem.shapes,
    dtype: torch.dtype = torch.float32,
    backend: Literal["cpp", "triton"] = "cpp",
    require_kernel: bool = True,
) -> None:
    """Asserts that `make_optimizer(params)`, compiled, trains as it does eagerly and as `reference` does.

    A step that falls back to eager would pass any comparison, so by default it fails.
    """
    __tracebackhide__ = True
    problem = ToyProblem(shapes, dtype=dtype, device=device_for(backend))
    makers = {"eager": make_optimizer} | ({"the reference": reference} if reference else {})
    trial = compiled_trial(make_optimizer, problem, backend).train(STEPS)
    problems = References(makers, problem).differences(outcome_of(trial))
    launches = trial.count_launches()
    if require_kernel and not launches.kernels:
        problems.append("no generated kernel ran, so the step was compared with itself")
    if problems:
        raise AssertionError("; ".join(problems))
