"""Launches, bytes and time of one step."""

import statistics
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from optim_compile.adapters.traffic import ByteCounter
from optim_compile.errors import KernelUnavailable

from ..harness.trial import Trial
from ..measuring.floor import floor_of, traffic_of
from ..measuring.results import KERNEL_SLACK
from ..measuring.timing import medians, time_step
from .diagnosis import Cost
from .observer import StepObserver
from .replica import with_stale_gradients

_ROUNDS = 9
# A step that seems slower gets this many rounds in all. To lose four in five of them by chance is unlikely.
_ROUNDS_IN_DOUBT, _SHARE_LOST = 30, 0.8


class _Round(NamedTuple):
    """Each has the times of two steps in a row. The first fills the caches for the second."""

    compiled: list[float]
    eager: list[float]


def _launches_of(trial: Trial) -> Cost:
    launches = trial.count_launches()
    return Cost(launches.total, torch_ops=dict(Counter(launches.aten).most_common()))


def _bytes_of_torch_ops(trial: Trial) -> int:
    # Unless it is observed, a step runs as written under a dispatch mode.
    with trial.next_step() as step, StepObserver().observing(), ByteCounter() as counter:
        step()
    return counter.bytes


def _race(ours: Trial, eager: Trial, rounds: int) -> list[_Round]:
    """Both follow their course, since a step may be slow only when its settings or gradients change."""
    return [_Round(*([time_step(trial), time_step(trial)] for trial in (ours, eager))) for _ in range(rounds)]


def _share_lost(rounds: list[_Round]) -> float:
    return statistics.mean(sum(ours) > KERNEL_SLACK * sum(eager) for ours, eager in rounds)


def costs_of(ours: Trial, eager: Trial, kernel_bytes: int, judges: bool) -> tuple[dict[str, Cost], bool]:
    """Also returns whether the compiled step is slower than the eager one, if it `judges` that."""
    costs = {"compiled": _launches_of(ours), "eager": _launches_of(eager)}
    if not ours.needs_closure:  # A closure moves bytes of its own, and may run any number of times.
        costs["compiled"].bytes = kernel_bytes + _bytes_of_torch_ops(ours)
        costs["eager"].bytes = _bytes_of_torch_ops(eager)
        traffic = traffic_of(ours.optimizer)
        floor = costs["memory floor"] = Cost(bytes=traffic.total)
        with suppress(KernelUnavailable):
            (floor.seconds,) = medians({"": floor_of(traffic, ours.device)}, ours.device, _ROUNDS, 0).values()
    times = _race(with_stale_gradients(ours), with_stale_gradients(eager), _ROUNDS)
    if judges and _share_lost(times) > 0.5:
        times += _race(ours, eager, _ROUNDS_IN_DOUBT - _ROUNDS)
    for label, pairs in zip(_Round._fields, zip(*times)):
        costs[label].seconds = statistics.median(warm for _, warm in pairs)
    return costs, judges and _share_lost(times) >= _SHARE_LOST
