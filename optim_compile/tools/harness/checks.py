"""Runs one config on one back end, and reports what it measured."""

import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_compile.adapters import dynamo, dynamo_records
from optim_compile.errors import first_line
from optim_compile.frontend.optimizer import stepper_of
from optim_compile.optimizers.compiling import compile, rule_of

from .. import stock_inductor_adapter
from . import advice
from .configs import Config
from .counts import Count
from .findings import Finding, Findings, Mismatch
from .parity import Outcome, differences, outcome_of
from .probe import is_worth_probing, probe
from .problem import STEPS, MakeOptimizer, ToyProblem
from .recompiles import ENDLESS, RecompileLog, values_of
from .trial import Trial, recording_fallbacks
from .watch import Watch

# It needs a graph to create the state, one to use it, and more to learn which numbers vary.
_STOCK_SETTLING_STEPS = 4
_MOST_CAUSES = 3


@dataclass
class CheckResult:
    config: str
    backend: str
    launches: Count | None = None
    expected: Count | None = None
    uploads: int | None = None
    graph_breaks: int | None = None
    recompiles: int | None = None
    parity: bool | None = None  # It is None if it was not checked.
    seconds: float = 0.0
    faults: list[str] = field(default_factory=list)  # These are the kinds that `explain` has too.
    problems: list[str] = field(default_factory=list)  # Any of these fails the check.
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


def _told(what: str, finding: Finding) -> str:
    place = f" at {finding.location}" if finding.location else ""
    return f"{what}{place}. {finding.cause} {finding.rewrite or ''}".rstrip()


def _problems(kind: str, found: Findings, result: CheckResult) -> Iterator[str]:
    """Names the causes of one kind of fault."""
    if kind == "break":
        for finding in found.breaks:
            yield _told(f"graph breaks: expected 0, actual {result.graph_breaks}: {finding.detail}", finding)
    elif kind == "recompile":
        for recompile in found.endless:
            cause = f"{'Dynamo: ' * (recompile.by == 'dynamo')}{recompile.value}, {recompile.change}"
            yield _told(f"recompiles: expected 0, actual {result.recompiles}: {cause}", recompile)
    elif kind == "fallback":
        for fallback in found.fallbacks:
            yield _told(f"runs eagerly: {fallback.detail}", fallback)


def _train(trial: Trial, watch: Watch, settling_steps: int, endless: int) -> Findings:
    """Whatever Dynamo does here, it does because the trial's step is under `torch.compile`."""
    log = RecompileLog("dynamo", endless)
    breaks, before = dynamo_records.graph_breaks(), values_of(trial.optimizer)
    for number in range(1, STEPS + 1):
        with trial.next_step() as step, watch.step(number):
            now, graphs = values_of(trial.optimizer), dynamo.graph_count()
            with dynamo_records.recording_guard_failures() as guards:
                step()
        for _ in range(dynamo.graph_count() - graphs if number > settling_steps else 0):
            log.add_guard(number, guards[0] if guards else "a function that it had not traced", before, now)
        before = now
    reasons = (dynamo_records.graph_breaks() - breaks).elements()
    return Findings(
        breaks=[advice.on_break(reason.partition("\n")[0], reason, None) for reason in reasons],
        recompiles=log.findings(),
    )


class ConfigCheck:
    def __init__(
        self,
        config: Config,
        dtype: torch.dtype,
        stock: bool,
        fail_on: Collection[str] = ("break", "recompile"),
    ) -> None:
        self._fail_on = fail_on
        self._config, self._stock, self._dtype = config, stock, dtype

    @cached_property
    def _problem(self) -> ToyProblem:
        config, problem = self._config, self._config.problem
        if problem.dtype is torch.float32 or self._dtype is not torch.float32:  # Some need half precision.
            problem = replace(problem, dtype=self._dtype)
        return problem if rule_of(config.cls) or config.stock else problem.suited_to(self._maker(config.cls))

    @cached_property
    def _references(self) -> References:
        classes = {"eager": self._config.cls, "torch.optim": self._config.stock}
        return References({label: self._maker(cls) for label, cls in classes.items() if cls}, self._problem)

    def _maker(self, cls: Callable[..., Optimizer]) -> MakeOptimizer:
        def make(params: list[Tensor]) -> Optimizer:
            return cls(params, **self._config.arguments(str(params[0].device), params[0].dtype))

        return make

    @cached_property
    def _probed(self) -> Findings:
        """It is the same for every back end."""
        return probe(lambda: self._problem.trial(self._maker(self._config.cls)))

    def _judge(
        self, result: CheckResult, trial: Trial, watch: Watch, found: Findings, compares: bool = True
    ) -> None:
        if compares:
            result.problems += self._references.differences(outcome_of(trial, self._problem.scratch_keys))
            result.parity = not result.problems
            found.mismatch = Mismatch(STEPS, None, None, result.problems[0]) if result.problems else None
        watch.settle(trial)
        found.recompiles, found.fallbacks = watch.recompiles() + found.recompiles, watch.fallbacks()
        launches = trial.count_launches()
        result.launches, result.uploads = launches.count, None if self._stock else launches.uploads
        result.faults, result.graph_breaks = found.faults, len(found.breaks)
        result.recompiles = sum(len(recompile.steps) for recompile in found.endless)
        for kind in found.faults:
            if kind in self._fail_on:
                result.problems += list(dict.fromkeys(_problems(kind, found, result)))[:_MOST_CAUSES]

    def _check_ours(self, result: CheckResult) -> None:
        problem = replace(self._problem, device=device_for(result.backend))
        trial = compiled_trial(self._maker(self._config.cls), problem, result.backend)
        if not trial.has_no_rule and not trial.needs_closure:
            trial.step_function = torch.compile(trial.optimizer.step)
        # Our own classes promise more than to settle: they compile once.
        endless = 1 if self._config.cls.__module__.partition(".")[0] == "optim_compile" else ENDLESS
        watch = Watch(trial.optimizer, endless)
        found = _train(trial, watch, settling_steps=1, endless=endless)
        self._judge(
            result, trial, watch, replace(self._probed) if is_worth_probing(trial.optimizer) else found
        )

    def _check_stock(self, result: CheckResult) -> None:
        trial = self._problem.trial(self._maker(self._config.stock or self._config.cls))
        trial.step_function = torch.compile(trial.optimizer.step)
        is_triton = result.backend == "triton"
        with stock_inductor_adapter.recorded_triton() if is_triton else stock_inductor_adapter.recorded_cpp():
            watch = Watch(trial.optimizer)
            found = _train(trial, watch, _STOCK_SETTLING_STEPS, endless=1)
            self._judge(result, trial, watch, found, compares=not is_triton)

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
