"""Steps replicas of an optimizer, and writes down what happens."""

import io
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from itertools import compress

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from optim_compile.adapters import core, dynamo, dynamo_records
from optim_compile.errors import FallbackWarning, first_line
from optim_compile.frontend.optimizer import stepper_of
from optim_compile.frontend.wrappers import unwrapped, unwrapped_scheduler
from optim_compile.recording.account import Cause
from optim_compile.step.stepper import optimizer_of

from .. import stock_inductor_adapter
from ..harness.findings import Mismatch
from ..harness.parity import TOLERANCES, Value, first_difference
from ..harness.probe import STEPS, is_worth_probing, probe
from ..harness.recompiles import Values, values_of
from ..harness.trial import Trial, innermost_steppers, names_of, params_of, recording_fallbacks, seeded
from ..harness.watch import Watch
from . import schedules
from .costs import costs_of
from .diagnosis import Compilation
from .kernels import kernel_uses
from .observer import StepObserver, owners_by_address
from .replica import Replicator, usual_gradients
from .report import Report
from .sample import on_a_sample
from .schedules import Course

# Rounding can decide the sign in an update that takes one, so this share of the elements may differ.
_OUTLIER_SHARE = 1e-5

_Place = tuple[int, str | None]  # A parameter's position, with a state key or None for the parameter itself.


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
    graphs, breaks, durations = dynamo.graph_count(), dynamo_records.graph_breaks().total(), []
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
    graphs, breaks = dynamo.graph_count() - graphs, dynamo_records.graph_breaks().total() - breaks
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
        self.names, self.observer = names_of(self.ours.optimizer), StepObserver()
        self.watch = Watch(self.ours.optimizer)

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
        ours, report, durations = self.ours, self.report, []
        for step in range(1, report.steps + 1):
            self.eager.train(1)
            with ours.next_step() as call, self.observer.observing(), self.watch.step(step):
                start = time.perf_counter()
                try:
                    call()
                except Exception as error:
                    report.mismatch = Mismatch(step, None, None, f"raises {first_line(error)}")
                    return False
                durations.append(time.perf_counter() - start)
            report.mismatch = report.mismatch or self._first_mismatch()
        report.compilations["ours"] = Compilation(self.watch.traces or 1, 0, None, _extra_seconds(durations))
        return True

    def follow(self, steps: int) -> None:
        """Goes on to the end of a script's course, and then to a usual step, without comparing."""
        for step in range(self.ours.steps + 1, steps + 1):
            with self.ours.next_step() as call, self.observer.observing(), self.watch.step(step):
                call()
        self.watch.settle(self.ours, self.observer.observing)
        self.eager.train(self.ours.steps - self.eager.steps)  # The two are timed on the same steps.

    def describe(
        self, warned: list[warnings.WarningMessage], real_run: Watch | None, with_code: bool
    ) -> None:
        ours, report, watch = self.ours, self.report, self.watch
        owners = owners_by_address(ours.optimizer)
        report.kernels, updated = kernel_uses(self.observer.launches, owners, self.names, with_code)
        if (
            stepper_of(ours.optimizer) is None
        ):  # Then `compile` has refused it, and only its warning says why.
            reasons = (str(w.message).partition(": ")[2] for w in warned if w.category is FallbackWarning)
            watch.note(1, Cause(next(reasons)), ours.optimizer)
        report.fallbacks = watch.fallbacks({self.names[position] for position in updated})
        report.recompiles, report.left_to_torch = watch.recompiles(), watch.left_to_torch()
        _add_route(report, watch)
        own = stepper_of(ours.optimizer)
        inner = (optimizer_of(stepper.handle) for stepper in innermost_steppers(own) if stepper is not own)
        report.inner = ["super().step()" if x is ours.optimizer else type(x).__name__ for x in inner]
        if real_run:
            _add_real_run(report, real_run)
        # Triton's interpreter is for tests, and its time says nothing.
        is_interpreted = ours.device.type == "cpu" and any(k.backend == "triton" for k in report.kernels)
        kernel_bytes, judges = (
            sum(k.bytes for k in report.kernels),
            bool(report.kernels) and not is_interpreted,
        )
        report.costs, report.is_slower = costs_of(ours, self.eager, kernel_bytes, judges)
        report.compilations["ours"].launches = report.costs["compiled"].launches


def _add_route(report: Report, watch: Watch) -> None:
    report.refusal = watch.refusal()
    if accounts := watch.accounts:
        report.route = accounts[0].route.value
        # Another inner step of a wrapper may still have kernels.
        report.would_lose = sum(account.would_lose for account in accounts) >= max(len(report.inner), 1)


def _add_real_run(report: Report, watch: Watch) -> None:
    """What the script's own optimizer did comes first. The copy adds what only its first step shows."""
    fallbacks, recompiles = watch.fallbacks(), watch.recompiles()
    reasons, values = {found.detail for found in fallbacks}, {found.value for found in recompiles}
    report.fallbacks = fallbacks + [found for found in report.fallbacks if found.detail not in reasons]
    report.recompiles = recompiles + [found for found in report.recompiles if found.value not in values]
    if watch.steps >= report.steps:  # A shorter run may have ended before it settled.
        _add_route(report, watch)


def _add_dynamo(report: Report, replicator: Replicator, holders: Values) -> None:
    """`holders` are the values of the whole optimizer, of which Dynamo may see only a sample."""
    found = probe(on_a_sample(replicator.uncompiled), report.steps)
    for recompile in found.recompiles:
        if recompile.parameters:
            recompile.parameters = len(holders.get(recompile.value, ())) or recompile.parameters
    report.breaks = found.breaks
    report.recompiles += found.recompiles


def examine(optimizer: Optimizer, course: Course, steps: int, stock: bool, code: bool) -> Report:
    params = params_of(optimizer)
    is_sized = [not torch.nn.parameter.is_lazy(param) for param in params]
    active = sum(map(any, compress(zip(*(course.gradients or [usual_gradients(params)])), is_sized)))
    if not active:
        raise ValueError(f"{type(optimizer).__name__} has no parameter that has or requires a gradient")
    elements = sum(param.numel() for param in compress(params, is_sized))
    report = Report(type(optimizer).__name__, len(params), elements, active, steps, course.description)
    with _isolated(params[0].device) as warned:
        replicator = Replicator(optimizer, course)
        explainer = _Explainer(replicator, report)
        if explainer.train():
            explainer.follow(0 if course.real_run else len(course.gradients))
            explainer.describe(warned, course.real_run, code)
        probes, holders = is_worth_probing(explainer.ours.optimizer), values_of(explainer.eager.optimizer)
        del explainer  # Its replicas are as large as the model.
        if probes:
            _add_dynamo(report, replicator, holders)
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
        return examine(
            optimizer, Course("with a shrinking learning rate", schedules.decaying), steps, stock, code
        )
    inner = unwrapped_scheduler(scheduler)
    if unwrapped(getattr(inner, "optimizer", None)) is not optimizer:
        raise ValueError("`scheduler` must be a scheduler of this optimizer")
    return examine(
        optimizer, Course(f"under {type(inner).__name__}", schedules.copy_of(inner)), steps, stock, code
    )
