"""Times one cell: builds each path, checks that it is what it claims, and runs them in turn."""

import platform
from collections.abc import Collection
from functools import partial
from pathlib import Path

import torch
from torch.optim import Optimizer

from optim_compile.errors import KernelUnavailable, first_line
from optim_compile.frontend.optimizer import stepper_of
from optim_compile.recording.traced_stepper import TracedStepper

from ..harness.trial import Trial, innermost_steppers, recording_fallbacks
from .algorithms import Algorithm
from .cells import FLOOR, KERNEL_PATHS, PATHS, Cell
from .floor import copy_bandwidth, floor_of, traffic_of
from .results import CellResult, Run
from .timing import BLOCK_SECONDS, Timer, block_timer, interleaved_medians, queued_timer, seconds_of
from .workloads import ChangingWorkload, workload_of

_WARM_STEPS, _WARM_STEPS_IF_TRACED = 3, 12  # Work at every tenth step needs a trace of its own.
# These compile again for new shapes, gradients or optimizers, so no warming keeps that out of the time.
_RECOMPILING_PATHS = ("torch-compiled", "heavyball", "torchao")


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def new_run(device: torch.device) -> Run:
    if device.type == "cpu":
        return Run(str(torch.__version__), _processor())
    return Run(str(torch.__version__), torch.cuda.get_device_name(device), copy_bandwidth(device))


def _chose_no_kernel(optimizer: Optimizer) -> bool:
    accounts = [
        stepper.tracer.account if isinstance(stepper, TracedStepper) else None
        for stepper in innermost_steppers(stepper_of(optimizer))
    ]
    return bool(accounts) and all(x and x.would_lose and not x.refusal for x in accounts)


class CellBenchmark:
    """Making one does all the compiling, so that `measure` is quick. It sets torch's thread count."""

    def __init__(
        self, algorithm: Algorithm, cell: Cell, paths: Collection[str], device: torch.device
    ) -> None:
        self._algorithm, self._timers, self._trials = algorithm, dict[str, Timer](), dict[str, Trial]()
        self._result = result = CellResult(
            cell, library=algorithm.library, inapplicable=algorithm.why_inapplicable(cell)
        )
        if result.inapplicable:
            return
        torch.compiler.reset()
        torch.set_num_threads(cell.threads)
        dtype = getattr(torch, cell.dtype)
        self._workload = workload_of(cell.params, dtype, device, cell.layout, algorithm.takes_only_matrices)
        self._is_changing = isinstance(self._workload, ChangingWorkload)
        optimizers = [found for path in PATHS if path in paths and (found := self._add_path(path))]
        if optimizers:
            self._add_floor(optimizers[0])
        elif not result.failures:
            result.inapplicable = "; ".join(result.notes) or "it has none of the chosen paths"
        if algorithm.takes_only_matrices:
            self._note(f"only the set's {len(self._workload.params)} matrices")
        if algorithm.stock is None:
            self._note("no class of torch or timm was found to compare it with")

    def _note(self, text: str) -> None:
        if text not in self._result.notes:
            self._result.notes.append(text)

    def _add_path(self, path: str) -> Optimizer | None:
        """Returns the path's optimizer if the path will be timed."""
        with recording_fallbacks() as caught:
            try:
                optimizer = self._warm_up(path)
            except Exception as error:  # It may be anyone's optimizer, and the other paths still count.
                optimizer, self._result.failures[path] = None, first_line(error)
        for warning in caught:
            self._note(str(warning.message).partition("\n")[0])
        return optimizer

    def _warm_up(self, path: str) -> Optimizer | None:
        build = self._algorithm.builder(path, self._result.cell)
        if build is None:
            return None
        if self._is_changing and path in _RECOMPILING_PATHS:
            self._note(f"{self._result.label(path)} does not apply: it would compile while it is timed")
            return None
        trial, timer = self._workload.warm_up(
            build, _WARM_STEPS if self._algorithm.ours else _WARM_STEPS_IF_TRACED
        )
        if path in KERNEL_PATHS and not trial.count_launches().kernels:
            if not _chose_no_kernel(trial.optimizer):
                self._result.failures[path] = "it ran no kernel"
                return None
            self._note(f"{self._result.label(path)} runs as written, since kernels would be slower")
        self._timers[path], self._trials[path] = timer, trial
        return trial.optimizer

    def _add_floor(self, optimizer: Optimizer) -> None:
        if self._is_changing:
            self._note("the mean of a step; no memory floor applies, since the steps differ")
            return
        self._workload.swap()  # Some steps drop their gradients.
        traffic, device = traffic_of(optimizer), self._workload.device
        self._result.bytes_moved = traffic.total
        try:
            floor = floor_of(traffic, device)
        except KernelUnavailable as error:
            self._result.failures[FLOOR] = first_line(error)
        else:
            self._timers[FLOOR] = block_timer(partial(seconds_of, floor, device), BLOCK_SECONDS)

    def measure(self, rounds: int) -> CellResult:
        self._result.seconds = interleaved_medians(self._timers, rounds)
        return self._result

    def measure_queued(self, rounds: int) -> CellResult:
        """The host does not wait for the card between steps, as in training."""
        timers = {
            path: queued_timer(partial(trial.train, 1), trial.device) for path, trial in self._trials.items()
        }
        self._result.seconds = interleaved_medians(timers, rounds)
        return self._result
