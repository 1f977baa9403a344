"""Launches, bytes and time of one step."""

from collections import Counter
from contextlib import nullcontext, suppress
from typing import Any

from optim_compile.adapters.traffic import ByteCounter
from optim_compile.errors import KernelUnavailable
from optim_compile.frontend.optimizer import stepper_of
from optim_compile.recording.traced_stepper import TracedStepper

from ..harness.launches import count_launches
from ..measuring.floor import floor_of, traffic_of
from ..measuring.timing import Step, medians
from .replica import Replica
from .report import Cost
from .watching import Watcher

_ROUNDS = 9


def launches_of(replica: Replica) -> Cost:
    with replica.next_step() as call, count_launches() as launches:
        call()
    return Cost(launches.total, torch_ops=dict(Counter(launches.aten).most_common()))


def _bytes_of_torch_ops(replica: Replica, watcher: Watcher | None = None) -> int:
    """Dynamo steps aside for a dispatch mode, so a traced step is counted from inside its graph."""
    counter, stepper = ByteCounter(), stepper_of(replica.optimizer)
    around: Any = counter
    if watcher and isinstance(stepper, TracedStepper) and not stepper.tracer.is_eager:
        watcher.counter_in_graph, around = counter, nullcontext()
    with replica.next_step() as call, watcher.watching() if watcher else nullcontext(), around:
        call()
    if watcher:
        watcher.counter_in_graph = None
    return counter.bytes


def costs_of(ours: Replica, eager: Replica, watcher: Watcher, kernel_bytes: int) -> dict[str, Cost]:
    costs = {"compiled": launches_of(ours), "eager": launches_of(eager)}
    steps: dict[str, Step] = {"compiled": ours.call, "eager": eager.call}
    if not ours.needs_closure:  # or the closure's work would be counted, and there is no one least amount
        costs["compiled"].bytes = kernel_bytes + _bytes_of_torch_ops(ours, watcher)
        costs["eager"].bytes = _bytes_of_torch_ops(eager)
        traffic = traffic_of(ours.optimizer)
        costs["memory floor"] = Cost(bytes=traffic.total)
        with suppress(KernelUnavailable):
            steps["memory floor"] = floor_of(traffic, ours.device)
    for label, seconds in medians(steps, ours.device, _ROUNDS, block_seconds=0).items():
        costs[label].seconds = seconds
    return costs
