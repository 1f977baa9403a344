"""Runs one config on one back end, and reports what it measured."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_compile.adapters import dynamo
from optim_compile.errors import first_line
from optim_compile.frontend.optimizer import stepper_of
from optim_compile.optimizers.compiling import compile, rule_of

from .. import stock_inductor_adapter
from .configs import Config
from .counts import Count
from .parity import Outcome, differences, outcome_of
from .problem import STEPS, MakeOptimizer, ToyProblem
from .trial import Trial, recording_fallbacks

# A traced step needs a graph to create its state, one to use it, and more to learn which numbers vary.
SETTLING_STEPS = 4


@dataclass
class CheckResult:
    config: str
    backend: str
    launches: Count | None = None
    expected: Count | None = None
    graph_breaks: int | None = None
    recompiles: int | None = None
    parity: bool | None = None  # It is None if it was not checked.
    seconds: float = 0.0
    problems: list[str] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)  # These say why anything ran eagerly.


def device_for(backend: str) -> str:
    return "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"


def _eagerly(make: MakeOptimizer) -> MakeOptimizer:
    def make_eager(params: list[Tensor]) -> Optimizer:
        optimizer = make(params)
        if (stepper := stepper_of(optimizer)) and stepper.is_compiled:
            raise ValueError("the optimizer is compiled already, so there is no eager run to compare it with")
        if rule_of(type(optimizer)):
            # These choose a path, not a result, and eager refuses `capturable` on a CPU.
            for group in optimizer.param_groups:
                group.update({key: False for key in ("capturable", "fused", "foreach") if key in group})
        return optimizer

    return make_eager


class References:
    """Eager runs, made once for all back ends. They run on the CPU."""

    def __init__(self, makers: dict[str, MakeOptimizer], problem: ToyProblem) -> None:
        self._makers = {label: _eagerly(make) for label, make in makers.items()}
        self._problem = replace(problem, device="cpu")

    @cached_property
    def _outcomes(self) -> tuple[dict[str, Outcome], Outcome]:
        eager = {label: self._problem.outcome(make) for label, make in self._makers.items()}
        return eager, self._problem.outcome([*self._makers.values()][-1], exact=True)

    def differences(self, outcome: Outcome) -> list[str]:
        return differences(outcome, *self._outcomes, self._problem.dtype)


def compiled_trial(make: MakeOptimizer, problem: ToyProblem, backend: str) -> Trial:
    chosen = cast(Literal["cpp", "triton"], backend)  # `compile` refuses any other.
    return problem.trial(lambda params: compile(make(params), backend=chosen))


class ConfigCheck:
    def __init__(self, config: Config, dtype: torch.dtype, stock: bool) -> None:
        self._config, self._stock, self._problem = config, stock, replace(config.problem, dtype=dtype)
        classes = {"eager": config.cls} | ({"torch.optim": config.stock} if config.stock else {})
        self._references = References(
            {label: self._maker(cls) for label, cls in classes.items()}, self._problem
        )

    def _maker(self, cls: Callable[..., Optimizer]) -> MakeOptimizer:
        def make(params: list[Tensor]) -> Optimizer:
            return cls(params, **self._config.arguments(str(params[0].device), params[0].dtype))

        return make

    def _measure(self, result: CheckResult, trial: Trial, settling_steps: int, compares: bool = True) -> None:
        breaks = dynamo.graph_break_count()
        trial.train(settling_steps)
        compilations = dynamo.graph_count() + trial.kernel_count
        trial.train(STEPS - settling_steps)
        result.recompiles = dynamo.graph_count() + trial.kernel_count - compilations
        result.graph_breaks = dynamo.graph_break_count() - breaks
        if compares:
            found = self._references.differences(outcome_of(trial, self._problem.scratch_keys))
            result.problems += found
            result.parity = not found
        result.launches = trial.count_launches().count
        if result.graph_breaks:
            result.problems.append(f"graph breaks: expected 0, actual {result.graph_breaks}")
        if result.recompiles:
            result.problems.append(f"recompiles: expected 0, actual {result.recompiles}")

    def _check_ours(self, result: CheckResult) -> None:
        problem = replace(self._problem, device=device_for(result.backend))
        trial = compiled_trial(self._maker(self._config.cls), problem, result.backend)
        if not trial.tracer and not trial.needs_closure:
            trial.step_function = torch.compile(trial.optimizer.step)
        self._measure(result, trial, SETTLING_STEPS if trial.tracer else 1)

    def _check_stock(self, result: CheckResult) -> None:
        trial = self._problem.trial(self._maker(self._config.stock or self._config.cls))
        trial.step_function = torch.compile(trial.optimizer.step)
        is_triton = result.backend == "triton"
        with stock_inductor_adapter.recorded_triton() if is_triton else stock_inductor_adapter.recorded_cpp():
            self._measure(result, trial, SETTLING_STEPS, compares=not is_triton)

    def run(self, backend: str) -> CheckResult:
        result, start = CheckResult(self._config.name, backend), time.perf_counter()
        torch.compiler.reset()
        with recording_fallbacks() as caught:
            try:
                (self._check_stock if self._stock else self._check_ours)(result)
            except Exception as error:  # One config's crash must not hide the others.
                result.problems.append(first_line(error))
        result.fallbacks = [str(warning.message) for warning in caught]
        result.seconds = time.perf_counter() - start
        return result
