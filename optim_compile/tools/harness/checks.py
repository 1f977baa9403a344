"""Runs one config on one back end, and reports what it measured."""

import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_compile.adapters import dynamo
from optim_compile.errors import FallbackWarning, first_line
from optim_compile.frontend.optimizer import stepper_of
from optim_compile.optimizers.compiling import compile, rule_of
from optim_compile.recording.traced_stepper import TracedStepper

from .. import stock_inductor_adapter
from .configs import Config
from .counts import Count
from .launches import count_launches
from .parity import differences
from .trial import STEPS, MakeOptimizer, Outcome, Problem, Trial

# A traced step needs a graph to create its state, one to use it, and more to learn which numbers vary.
SETTLING_STEPS = 4


@dataclass
class Result:
    config: str
    backend: str
    launches: Count | None = None
    expected: Count | None = None
    graph_breaks: int | None = None
    recompiles: int | None = None
    parity: bool | None = None  # None: not checked
    seconds: float = 0.0
    problems: list[str] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)  # why anything ran eagerly


def device_for(backend: str) -> str:
    return "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"


def _eagerly(make: MakeOptimizer) -> MakeOptimizer:
    def make_eager(params: list[Tensor]) -> Optimizer:
        optimizer = make(params)
        if (stepper := stepper_of(optimizer)) and stepper.is_compiled:
            raise ValueError("the optimizer is compiled already, so there is no eager run to compare it with")
        for group in optimizer.param_groups if rule_of(type(optimizer)) else ():
            # These choose a path, not a result, and eager refuses `capturable` on a CPU.
            group.update({key: False for key in ("capturable", "fused", "foreach") if key in group})
        return optimizer

    return make_eager


class References:
    """Eager runs, made once for all back ends. They run on the CPU."""

    def __init__(self, makers: dict[str, MakeOptimizer], problem: Problem) -> None:
        self._makers = {label: _eagerly(make) for label, make in makers.items()}
        self._problem = replace(problem, device="cpu")

    @cached_property
    def _outcomes(self) -> tuple[dict[str, Outcome], Outcome]:
        eager = {label: Trial(make, self._problem).train().outcome() for label, make in self._makers.items()}
        return eager, Trial([*self._makers.values()][-1], self._problem, exact=True).train().outcome()

    def differences(self, outcome: Outcome) -> list[str]:
        return differences(outcome, *self._outcomes, self._problem.dtype)


def _compilations(optimizer: Optimizer) -> int:
    stepper = stepper_of(optimizer)
    return dynamo.graph_count() + (stepper.kernel_count if stepper else 0)


def measure(result: Result, trial: Trial, references: References | None, settling_steps: int) -> None:
    breaks = dynamo.graph_break_count()
    trial.train(settling_steps)
    compilations = _compilations(trial.optimizer)
    trial.train(STEPS - settling_steps)
    result.recompiles = _compilations(trial.optimizer) - compilations
    result.graph_breaks = dynamo.graph_break_count() - breaks
    if references is not None:
        result.problems += (found := references.differences(trial.outcome()))
        result.parity = not found
    with trial.next_step() as step, count_launches() as launches:
        step()
    result.launches = launches.count


def _require_one_graph(result: Result) -> None:
    if result.graph_breaks:
        result.problems.append(f"graph breaks: expected 0, actual {result.graph_breaks}")
    if result.recompiles:
        result.problems.append(f"recompiles: expected 0, actual {result.recompiles}")


def compiled_trial(make: MakeOptimizer, problem: Problem, backend: Any) -> Trial:
    return Trial(lambda params: compile(make(params), backend=backend), problem)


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

    def _ours(self, result: Result) -> None:
        problem = replace(self._problem, device=device_for(result.backend))
        trial = compiled_trial(self._maker(self._config.cls), problem, result.backend)
        is_traced = isinstance(stepper_of(trial.optimizer), TracedStepper)
        if not is_traced and problem.gradients != "closure":
            trial.step_function = torch.compile(trial.optimizer.step)
        measure(result, trial, self._references, SETTLING_STEPS if is_traced else 1)
        _require_one_graph(result)

    def _plain_torch_compile(self, result: Result) -> None:
        trial = Trial(self._maker(self._config.stock or self._config.cls), self._problem)
        trial.step_function = torch.compile(trial.optimizer.step)
        is_triton = result.backend == "triton"
        with stock_inductor_adapter.recorded_triton() if is_triton else stock_inductor_adapter.recorded_cpp():
            measure(result, trial, None if is_triton else self._references, SETTLING_STEPS)
        _require_one_graph(result)

    def run(self, backend: str) -> Result:
        result, start = Result(self._config.name, backend), time.perf_counter()
        torch.compiler.reset()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", FallbackWarning)
            try:
                (self._plain_torch_compile if self._stock else self._ours)(result)
            except Exception as error:  # one config's crash must not hide the others
                result.problems.append(first_line(error))
        result.fallbacks = [str(warning.message) for warning in caught]
        result.seconds = time.perf_counter() - start
        return result
