"""Steps replicas of an optimizer, and writes down what happens."""

import io
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from optim_compile.adapters import core, dynamo, dynamo_records
from optim_compile.errors import FallbackWarning, first_line
from optim_compile.frontend.optimizer import stepper_of
from optim_compile.frontend.wrappers import unwrapped, unwrapped_scheduler

from .. import stock_inductor_adapter
from ..harness.parity import TOLERANCES, Value, first_difference
from ..harness.trial import Trial, params_of, recording_fallbacks, seeded
from . import schedules
from .breaks import breaks_of
from .costs import costs_of
from .diagnosis import Compilation, Mismatch
from .fallbacks import fallbacks_of
from .kernels import kernel_uses
from .observer import StepObserver, owners_by_address
from .recompiles import RecompileLog, values_of
from .replica import Replicator
from .report import Report

# These are enough for the tracer to give up on a step that recompiles each time.
STEPS = 10
# Rounding can decide the sign in an update that takes one, so this share of the elements may differ.
_OUTLIER_SHARE = 1e-5

_Place = tuple[int, str | None]  # A parameter's position, with a state key or None for the parameter itself.


def _names_of(optimizer: Optimizer) -> list[str]:
    return [
        str(group["param_names"][at])
        if len(group.get("param_names", ())) > at
        else f'param_groups[{index}]["params"][{at}]'
        for index, group in enumerate(optimizer.param_groups)
        for at in range(len(group["params"]))
    ]


@contextmanager
def _isolated(device: torch.device) -> Iterator[list[warnings.WarningMessage]]:
    """The replicas' prints, warnings, random numbers and graphs must not reach the user's run."""
    with (
        recording_fallbacks() as caught,
        redirect_stdout(io.StringIO()),
        seeded(0, device.type),
        core.without_global_step_hooks(),
        dynamo_records.forgetting_new_frames(),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield caught


def _extra_seconds(durations: list[float]) -> float:
    """What the steps took beyond the quickest of them."""
    return sum(durations) - len(durations) * min(durations, default=0)


def _stock_compilation(trial: Trial, steps: int) -> Compilation:
    graphs, breaks, durations = dynamo.graph_count(), dynamo.graph_break_count(), []
    launches = error = None
    trial.step_function = torch.compile(trial.optimizer.step)
    try:
        with stock_inductor_adapter.recorded_cpp(), stock_inductor_adapter.recorded_gpu_launches():
            for _ in range(steps):
                start = time.perf_counter()
                trial.train(1)
                durations.append(time.perf_counter() - start)
            launches = trial.count_launches().total
    except Exception as raised:  # That is a finding too.
        error = first_line(raised)
    graphs, breaks = dynamo.graph_count() - graphs, dynamo.graph_break_count() - breaks
    return Compilation(graphs, breaks, launches, _extra_seconds(durations), error)


def _compared_values(trial: Trial) -> dict[_Place, Value]:
    """State comes before its parameter, since a wrong state is what makes a parameter wrong."""
    values: dict[_Place, Value] = {}
    for position, param in enumerate(trial.params):
        if not torch.nn.parameter.is_lazy(param):
            for key, value in trial.saved_state(param).items():
                if isinstance(value, (Tensor, int, float, str)):
                    values[position, str(key)] = value
            values[position, None] = param.detach()
    return values


class _Explainer:
    """Fills in a report, from a compiled replica and an eager one that step side by side."""

    def __init__(self, replicator: Replicator, report: Report) -> None:
        self.replicator, self.report = replicator, report
        self.ours, self.eager = replicator.compiled(), replicator.eager()
        self.exact = cache(replicator.exact)  # It is made only once a difference needs it.
        self.names, self.observer = _names_of(self.ours.optimizer), StepObserver(self.ours.optimizer)
        self.stepper = stepper_of(self.ours.optimizer)

    def _exact_values(self) -> dict[_Place, Value]:
        try:
            return _compared_values(self.exact().train(self.eager.steps - self.exact().steps))
        except (RuntimeError, TypeError):  # The optimizer does not take doubles.
            return {}

    def _first_mismatch(self) -> Mismatch | None:
        ours, eager = _compared_values(self.ours), _compared_values(self.eager)
        for position, key in (*ours, *eager):
            if (position, key) not in ours or (position, key) not in eager:
                run = "compiled" if (position, key) in ours else "eager"
                return Mismatch(self.ours.steps, self.names[position], key, f"exists only in the {run} run")
        # The narrowest dtype in a parameter's update limits the precision of all that it writes.
        loosest = [0.0] * len(self.names)
        for (position, _), value in ours.items():
            if isinstance(value, Tensor):
                loosest[position] = max(loosest[position], TOLERANCES.get(value.dtype, 0.0))

        def tolerance(place: _Place) -> float | None:
            if isinstance(eager[place], (int, str)):
                return None
            return loosest[place[0]] or TOLERANCES[torch.float32]

        outliers = _OUTLIER_SHARE * sum(p.numel() for p in self.ours.params if p.grad is not None)
        found = first_difference(ours, eager, cache(self._exact_values), tolerance, outliers=outliers)
        if found is None:
            return None
        (position, key), error, allowed = found
        problem = f"differs by {error:.2g} of its largest entry; {allowed:.2g} is allowed"
        return Mismatch(self.ours.steps, self.names[position], key, problem)

    def train(self) -> bool:
        """Returns False if the compiled step raised where the eager one did not."""
        ours, report, log, durations = self.ours, self.report, RecompileLog(), []
        tracer, before = ours.tracer, values_of(ours.optimizer)
        for step in range(1, report.steps + 1):
            self.eager.train(1)
            with (
                ours.next_step() as call,
                self.observer.observing(),
                dynamo_records.recording_guard_failures() as guards,
            ):
                now, kernels, start = values_of(ours.optimizer), ours.kernel_count, time.perf_counter()
                try:
                    call()
                except Exception as error:
                    report.mismatch = Mismatch(step, None, None, f"raises {first_line(error)}")
                    return False
                durations.append(time.perf_counter() - start)
            if guards and tracer:
                log.add_guard(step, guards[0], before, now)
            elif step > 1 and ours.kernel_count > kernels and self.stepper and (rule := self.stepper.rule):
                log.add_flags(step, ["maximize", *rule.flags, *rule.terms], before, now)
            before = now
            report.mismatch = report.mismatch or self._first_mismatch()
        report.recompiles = log.findings(gave_up=bool(tracer and tracer.keeps_recompiling))
        if tracer and tracer.first_break:
            report.breaks = breaks_of(tracer.first_break, self.replicator.compiled())
        graphs = tracer.graphs if tracer else 1
        report.compilations["ours"] = Compilation(graphs, len(report.breaks), None, _extra_seconds(durations))
        return True

    def _general_reason(self, warned: list[warnings.WarningMessage]) -> str | None:
        if self.report.breaks:
            return "the step has a graph break"
        if self.stepper:
            return self.stepper.eager_reason
        messages = [str(warning.message) for warning in warned if warning.category is FallbackWarning]
        return messages[0].partition(": ")[2] if messages else None

    def describe(self, warned: list[warnings.WarningMessage], with_code: bool) -> None:
        ours, report = self.ours, self.report
        owners = owners_by_address(ours.optimizer)
        report.kernels, updated = kernel_uses(self.observer.launches, owners, self.names, with_code)
        stepped = {at for at, param in enumerate(ours.params) if param.grad is not None and param.numel()}
        reason = self._general_reason(warned)
        report.fallbacks = fallbacks_of(ours.optimizer, self.observer, stepped - updated, self.names, reason)
        report.costs = costs_of(ours, self.eager, sum(kernel.bytes for kernel in report.kernels))
        report.compilations["ours"].launches = report.costs["compiled"].launches


def examine(
    optimizer: Optimizer, schedule: schedules.MakeSchedule, setup: str, steps: int, stock: bool, code: bool
) -> Report:
    params = params_of(optimizer)
    sized = [param for param in params if not torch.nn.parameter.is_lazy(param)]
    has_gradients = any(param.grad is not None for param in params)
    active = sum(param.grad is not None if has_gradients else param.requires_grad for param in sized)
    if not active:
        raise ValueError(f"{type(optimizer).__name__} has no parameter that has or requires a gradient")
    report = Report(
        type(optimizer).__name__, len(params), sum(p.numel() for p in sized), active, steps, setup
    )
    with _isolated(params[0].device) as warned:
        replicator = Replicator(optimizer, schedule)
        explainer = _Explainer(replicator, report)
        if explainer.train():
            explainer.describe(warned, code)
        del explainer  # Its replicas are as large as the model.
        if stock:
            report.compilations["stock"] = _stock_compilation(replicator.uncompiled(), steps)
    return report


def explain(
    optimizer: Optimizer,
    *,
    scheduler: LRScheduler | None = None,
    steps: int = STEPS,
    stock: bool = False,
    code: bool = False,
) -> Report:
    """Reports what `compile` does with this optimizer. It steps copies, and changes nothing of yours.

    `scheduler` is copied and stepped along; without one, the learning rate shrinks a little each step.
    `stock` adds plain `torch.compile` for comparison, which can take minutes. `code` adds each kernel's
    graph, C++ and Triton.
    """
    optimizer = unwrapped(optimizer)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"explain() takes a torch.optim.Optimizer instance, not {optimizer!r}")
    if type(steps) is not int or steps < 1:
        raise ValueError(f"steps must be a whole number above 0, not {steps!r}")
    if scheduler is None:
        return examine(optimizer, schedules.decaying, "with a shrinking learning rate", steps, stock, code)
    inner = unwrapped_scheduler(scheduler)
    if unwrapped(getattr(inner, "optimizer", None)) is not optimizer:
        raise ValueError("`scheduler` must be a scheduler of this optimizer")
    return examine(optimizer, schedules.copy_of(inner), f"under {type(inner).__name__}", steps, stock, code)
