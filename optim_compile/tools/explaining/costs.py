"""Launches, bytes and time of one step."""

from collections import Counter
from contextlib import suppress

from optim_compile.adapters.traffic import ByteCounter
from optim_compile.errors import KernelUnavailable

from ..harness.trial import Trial
from ..measuring.floor import floor_of, traffic_of
from ..measuring.timing import medians
from .diagnosis import Cost
from .observer import StepObserver

_ROUNDS = 9


def _launches_of(trial: Trial) -> Cost:
    launches = trial.count_launches()
    return Cost(launches.total, torch_ops=dict(Counter(launches.aten).most_common()))


def _bytes_of_torch_ops(trial: Trial, is_compiled: bool) -> int:
    counter = ByteCounter()
    if is_compiled and trial.tracer and not trial.tracer.is_eager:
        # Dynamo steps aside for a dispatch mode, so a traced step is counted from inside its graph.
        with trial.next_step() as step, StepObserver(trial.optimizer, around_graph=counter).observing():
            step()
    else:
        with trial.next_step() as step, counter:
            step()
    return counter.bytes


def costs_of(ours: Trial, eager: Trial, kernel_bytes: int) -> dict[str, Cost]:
    costs = {"compiled": _launches_of(ours), "eager": _launches_of(eager)}
    steps = {"compiled": ours.bare_step, "eager": eager.bare_step}
    if not ours.needs_closure:  # A closure moves bytes of its own, and may run any number of times.
        costs["compiled"].bytes = kernel_bytes + _bytes_of_torch_ops(ours, is_compiled=True)
        costs["eager"].bytes = _bytes_of_torch_ops(eager, is_compiled=False)
        traffic = traffic_of(ours.optimizer)
        costs["memory floor"] = Cost(bytes=traffic.total)
        with suppress(KernelUnavailable):
            steps["memory floor"] = floor_of(traffic, ours.device)
    for label, seconds in medians(steps, ours.device, _ROUNDS, block_seconds=0).items():
        costs[label].seconds = seconds
    return costs
