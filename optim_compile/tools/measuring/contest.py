"""Times one cell: builds each path, checks that it is what it claims, and runs them in turn."""

import platform
import warnings
from collections.abc import Collection
from functools import partial
from pathlib import Path

import torch
from torch.optim import Optimizer

from optim_compile.errors import FallbackWarning, KernelUnavailable, first_line

from ..harness.launches import count_launches
from .cells import FLOOR, KERNEL_PATHS, PATHS, Cell
from .changing import CHANGING_WORKLOADS, ChangingWorkload
from .contenders import Builder, Subject
from .floor import copy_bandwidth, floor_of, traffic_of
from .results import Result, Run
from .timing import Step, Timer, block_timer, interleaved_medians, seconds_of
from .workloads import workload_of

_BLOCK_SECONDS = 0.01
_WARM_STEPS, _WARM_STEPS_IF_TRACED = 3, 8  # a traced step takes a few graphs to settle
# These compile again for new shapes, gradients or optimizers, so no warming keeps that out of the time.
_RECOMPILING_PATHS = ("torch-compiled", "heavyball")


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def new_run(device: torch.device) -> Run:
    if device.type == "cpu":
        return Run(str(torch.__version__), _processor())
    return Run(str(torch.__version__), torch.cuda.get_device_name(device), copy_bandwidth(device))


def _run_round(workload: ChangingWorkload, build: Builder) -> tuple[float, Optimizer, Step]:
    """Returns the mean time of a step, and the last optimizer with its step."""
    seconds, device, built = 0.0, workload.tensors.device, []
    for index in range(workload.optimizers):
        groups = workload.param_groups(index)
        construction = seconds_of(lambda: built.append(build(groups)), device)  # noqa: B023
        optimizer, step = built.pop()
        if workload.times_construction:
            seconds += construction
        for number in range(1, workload.untimed_steps + workload.timed_steps + 1):
            workload.set_gradients(optimizer, number)
            step_seconds = seconds_of(step, device)
            if number > workload.untimed_steps:
                seconds += step_seconds
    return seconds / (workload.optimizers * workload.timed_steps), optimizer, step


class Contest:
    """Making one does all the compiling, so that `measure` is quick. It sets torch's thread count."""

    def __init__(self, subject: Subject, cell: Cell, paths: Collection[str], device: torch.device) -> None:
        self._subject, self._timers = subject, dict[str, Timer]()
        self._result = result = Result(cell, library=subject.library, inapplicable=subject.objection(cell))
        if result.inapplicable:
            return
        torch.compiler.reset()
        torch.set_num_threads(cell.threads)
        dtype = getattr(torch, cell.dtype)
        self._workload = workload_of(cell.params, dtype, device, cell.layout, subject.takes_only_matrices)
        changing = CHANGING_WORKLOADS.get(cell.params)
        self._changing = changing(self._workload) if changing else None
        entered = [found for path in PATHS if path in paths and (found := self._enter(path))]
        if entered and self._changing:
            self._note("the mean of a step; no memory floor applies, since the steps differ")
        elif entered:
            self._enter_floor(entered[0])
        elif not result.failures:
            result.inapplicable = "; ".join(result.notes) or "it has none of the chosen paths"
        if subject.takes_only_matrices:
            self._note(f"only the set's {len(self._workload.params)} matrices")
        if subject.stock is None:
            self._note("no class of torch or timm was found to compare it with")

    def _note(self, text: str) -> None:
        if text not in self._result.notes:
            self._result.notes.append(text)

    def _enter(self, path: str) -> Optimizer | None:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", FallbackWarning)
            try:
                optimizer = self._warmed(path)
            except Exception as error:  # anyone's optimizer; the other paths still count
                optimizer, self._result.failures[path] = None, first_line(error)
        for warning in caught:
            if issubclass(warning.category, FallbackWarning):
                self._note(str(warning.message).partition("\n")[0])
        return optimizer

    def _warmed(self, path: str) -> Optimizer | None:
        build, changing = self._subject.builder(path, self._result.cell), self._changing
        if build is None:
            return None
        if changing and path in _RECOMPILING_PATHS:
            self._note(f"{self._result.label(path)} does not apply: it would compile while it is timed")
            return None
        if changing:
            _, optimizer, step = _run_round(changing, build)
            changing.set_gradients(optimizer, changing.untimed_steps + changing.timed_steps + 1)

            def timer() -> list[float]:
                return [_run_round(changing, build)[0]]
        else:
            optimizer, step = build(self._workload.params)
            self._workload.warm(step, _WARM_STEPS if self._subject.ours else _WARM_STEPS_IF_TRACED)
            timer = block_timer(partial(self._workload.time_step, step), _BLOCK_SECONDS)
        if path in KERNEL_PATHS:
            with count_launches() as launches:
                step()
            if not launches.kernels:
                self._result.failures[path] = "it ran no kernel"
                return None
        self._timers[path] = timer
        return optimizer

    def _enter_floor(self, optimizer: Optimizer) -> None:
        self._workload.swap()  # some steps drop their gradients
        traffic = traffic_of(optimizer)
        self._result.bytes_moved = traffic.total
        try:
            floor = floor_of(traffic, self._workload.device)
            self._timers[FLOOR] = block_timer(partial(self._workload.time_step, floor), _BLOCK_SECONDS)
        except KernelUnavailable as error:
            self._result.failures[FLOOR] = first_line(error)

    def measure(self, rounds: int) -> Result:
        self._result.seconds = interleaved_medians(self._timers, rounds)
        return self._result
