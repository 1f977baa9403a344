"""Steps replicas of an optimizer, and writes down what happens."""

import io
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import torch
from torch.optim import Optimizer

from optim_compile.adapters import core, dynamo, dynamo_records
from optim_compile.errors import FallbackWarning, first_line
from optim_compile.frontend.optimizer import stepper_of
from optim_compile.frontend.wrappers import unwrapped, unwrapped_scheduler
from optim_compile.recording.traced_stepper import TracedStepper

from .. import stock_inductor_adapter
from ..harness.trial import seeded
from . import schedules
from .breaks import breaks_of
from .costs import costs_of, launches_of
from .fallbacks import fallbacks_of
from .kernels import kernel_uses
from .parity import ParityCheck
from .recompiles import RecompileLog, values_of
from .replica import Replica, Schedule, params_of, replicator
from .report import Compilation, Mismatch, Report
from .watching import Watcher, owners_by_address

# Enough for a step that recompiles each time to be given up on.
STEPS = 10


def _names_of(optimizer: Optimizer) -> list[str]:
    return [
        str(group["param_names"][at])
        if len(group.get("param_names", ())) > at
        else f'param_groups[{index}]["params"][{at}]'
        for index, group in enumerate(optimizer.param_groups)
        for at in range(len(group["params"]))
    ]


@contextmanager
def _apart_from_the_user(device: torch.device) -> Iterator[list[warnings.WarningMessage]]:
    """The replicas' prints, warnings, random numbers and graphs must not reach the user's run."""
    with (
        warnings.catch_warnings(record=True) as caught,
        redirect_stdout(io.StringIO()),
        seeded(0, device.type),
        core.without_global_step_hooks(),
        dynamo_records.forgetting_new_frames(),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", FallbackWarning)
        yield caught


def _extra_seconds(durations: list[float]) -> float:
    """What the steps took beyond the quickest of them."""
    return sum(durations) - len(durations) * min(durations, default=0)


def _stock_compilation(replica: Replica, steps: int) -> Compilation:
    graphs, breaks, durations = dynamo.graph_count(), dynamo.graph_break_count(), []
    launches = error = None
    replica.step_function = torch.compile(replica.optimizer.step)
    try:
        with stock_inductor_adapter.recorded_cpp(), stock_inductor_adapter.recorded_gpu_launches():
            for _ in range(steps):
                start = time.perf_counter()
                replica.step()
                durations.append(time.perf_counter() - start)
            launches = launches_of(replica).launches
    except Exception as raised:  # that is a finding too
        error = first_line(raised)
    graphs, breaks = dynamo.graph_count() - graphs, dynamo.graph_break_count() - breaks
    return Compilation(graphs, breaks, launches, _extra_seconds(durations), error)


class _Examination:
    def __init__(self, replicate: Callable[[], Replica], report: Report) -> None:
        self.replicate, self.report = replicate, report
        self.ours, self.eager = replicate().compiled(), replicate().eager()
        self.names, self.watcher = _names_of(self.ours.optimizer), Watcher(self.ours.optimizer)
        self.stepper = stepper_of(self.ours.optimizer)
        self.tracer = self.stepper.tracer if isinstance(self.stepper, TracedStepper) else None

    def _kernel_count(self) -> int:
        return self.stepper.kernel_count if self.stepper else 0

    def train(self) -> bool:
        """False if the compiled step raised where the eager one did not."""
        ours, report, log, durations = self.ours, self.report, RecompileLog(), []
        parity = ParityCheck(ours, self.eager, lambda: self.replicate().eager().widened(), self.names)
        before = values_of(ours.optimizer)
        for step in range(1, report.steps + 1):
            self.eager.step()
            with (
                ours.next_step() as call,
                self.watcher.watching(),
                dynamo_records.recording_guard_failures() as guards,
            ):
                now, kernels, start = values_of(ours.optimizer), self._kernel_count(), time.perf_counter()
                try:
                    call()
                except Exception as error:
                    report.mismatch = Mismatch(step, None, None, f"raises {first_line(error)}")
                    return False
                durations.append(time.perf_counter() - start)
            if guards and self.tracer:
                log.add_guard(step, guards[0], before, now)
            elif step > 1 and self._kernel_count() > kernels:
                rule = ours.optimizer._stepper.rule
                log.add_flags(step, ["maximize", *rule.flags, *rule.terms], before, now)
            before, report.mismatch = now, report.mismatch or parity.first_mismatch()
        report.recompiles = log.findings(gave_up=bool(self.tracer and self.tracer.keeps_recompiling))
        if self.tracer and self.tracer.first_break:
            report.breaks = breaks_of(self.tracer.first_break, self.replicate().compiled())
        graphs = self.tracer.graphs if self.tracer else 1
        report.compilations["ours"] = Compilation(graphs, len(report.breaks), None, _extra_seconds(durations))
        return True

    def _general_reason(self, warned: list[warnings.WarningMessage]) -> str | None:
        if self.report.breaks:
            return "the step has a graph break"
        if self.stepper:
            return self.stepper.eager_reason
        return next(
            (str(found.message).partition(": ")[2] for found in warned if found.category is FallbackWarning),
            None,
        )

    def describe(self, warned: list[warnings.WarningMessage], with_code: bool) -> None:
        ours, report = self.ours, self.report
        owners = owners_by_address(ours.optimizer)
        report.kernels, updated = kernel_uses(self.watcher.launches, owners, self.names, with_code)
        eager = {
            at for at, param in enumerate(ours.params) if param.grad is not None and param.numel()
        } - updated
        report.fallbacks = fallbacks_of(
            ours.optimizer, self.watcher, eager, self.names, self._general_reason(warned)
        )
        report.costs = costs_of(
            ours, self.eager, self.watcher, sum(kernel.bytes for kernel in report.kernels)
        )
        report.compilations["ours"].launches = report.costs["compiled"].launches


def examine(
    optimizer: Optimizer, schedule: Schedule, setup: str, steps: int, stock: bool, code: bool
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
    with _apart_from_the_user(params[0].device) as warned:
        replicate = replicator(optimizer, schedule)
        examination = _Examination(replicate, report)
        if examination.train():
            examination.describe(warned, code)
        del examination  # its replicas are as large as the model
        if stock:
            report.compilations["stock"] = _stock_compilation(replicate(), steps)
    return report


def explain(
    optimizer: Optimizer,
    *,
    scheduler: Any = None,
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
    scheduler = unwrapped_scheduler(scheduler)
    if unwrapped(getattr(scheduler, "optimizer", None)) is not optimizer:
        raise ValueError("`scheduler` must be a scheduler of this optimizer")
    return examine(
        optimizer, schedules.copy_of(scheduler), f"under {type(scheduler).__name__}", steps, stock, code
    )
