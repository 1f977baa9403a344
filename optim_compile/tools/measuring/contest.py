"""Times one cell: builds each path, checks that it is what it claims, and runs them in turn."""

import platform
import warnings
from collections.abc import Collection
from pathlib import Path

import torch
from torch.optim import Optimizer

from optim_compile.errors import FallbackWarning, KernelUnavailable, first_line

from ..harness.launches import count_launches
from .cells import FLOOR, KERNEL_PATHS, PATHS, Cell
from .contenders import Subject
from .floor import copy_bandwidth, floor_of, traffic_of
from .results import Result, Run
from .timing import Step
from .workloads import workload_of

_BLOCK_SECONDS = 0.01
_WARM_STEPS, _WARM_STEPS_IF_TRACED = 3, 8  # a traced step takes a few graphs to settle


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def new_run(device: torch.device) -> Run:
    if device.type == "cpu":
        return Run(str(torch.__version__), _processor())
    return Run(str(torch.__version__), torch.cuda.get_device_name(device), copy_bandwidth(device))


class Contest:
    """Making one does all the compiling, so that `measure` is quick. It sets torch's thread count."""

    def __init__(self, subject: Subject, cell: Cell, paths: Collection[str], device: torch.device) -> None:
        self._subject, self._steps = subject, dict[str, Step]()
        self._result = result = Result(cell, library=subject.library, inapplicable=subject.objection(cell))
        if result.inapplicable:
            return
        torch.compiler.reset()
        torch.set_num_threads(cell.threads)
        dtype = getattr(torch, cell.dtype)
        self._workload = workload_of(cell.params, dtype, device, cell.layout, subject.takes_only_matrices)
        entered = [found for path in PATHS if path in paths and (found := self._enter(path))]
        if entered:
            self._enter_floor(entered[0])
        elif not result.failures:
            result.inapplicable = "it has none of the chosen paths"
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
        contender = self._subject.contender(path, self._result.cell, self._workload.params)
        if contender is None:
            return None
        optimizer, step = contender
        self._workload.warm(step, _WARM_STEPS if self._subject.ours else _WARM_STEPS_IF_TRACED)
        if path in KERNEL_PATHS:
            with count_launches() as launches:
                step()
            if not launches.kernels:
                self._result.failures[path] = "it ran no kernel"
                return None
        self._steps[path] = step
        return optimizer

    def _enter_floor(self, optimizer: Optimizer) -> None:
        self._workload.swap()  # some steps drop their gradients
        traffic = traffic_of(optimizer)
        self._result.bytes_moved = traffic.total
        try:
            self._steps[FLOOR] = floor_of(traffic, self._workload.device)
        except KernelUnavailable as error:
            self._result.failures[FLOOR] = first_line(error)

    def measure(self, rounds: int) -> Result:
        if self._steps:
            self._result.seconds = self._workload.medians(self._steps, rounds, _BLOCK_SECONDS)
        return self._result
