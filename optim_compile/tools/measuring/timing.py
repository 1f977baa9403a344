"""Times several things in turn, so that a noisy machine slows all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial

import torch

from ..harness.trial import Step, Trial

BLOCK_SECONDS = 0.01
QUEUED_CALLS = 20

Timer = Callable[[], list[float]]  # Takes one turn, and returns its samples in seconds.


def seconds_of(call: Step, device: torch.device) -> float:
    """On a card this is the wall clock's time, from an idle card until it is idle again."""
    is_on_card = device.type != "cpu"
    if is_on_card:
        torch.accelerator.synchronize(device)
    start = time.perf_counter()
    call()
    if is_on_card:
        torch.accelerator.synchronize(device)
    return time.perf_counter() - start


def time_step(trial: Trial) -> float:
    with trial.next_step() as step:
        return seconds_of(step, trial.device)


def block_timer(sample: Callable[[], float], block_seconds: float) -> Timer:
    """A turn discards one step, which fills the caches, and then samples steps for `block_seconds`."""

    def turn() -> list[float]:
        sample()
        samples, spent = [], 0.0
        while spent <= block_seconds:
            samples.append(sample())
            spent += samples[-1]
        return samples

    return turn


def queued_timer(call: Step, device: torch.device) -> Timer:
    """A turn makes many calls back to back, and gives their mean."""
    return lambda: [seconds_of(lambda: [call() for _ in range(QUEUED_CALLS)], device) / QUEUED_CALLS]


def interleaved_medians(timers: Mapping[str, Timer], rounds: int) -> dict[str, float]:
    """Each round gives every timer one turn."""
    samples: dict[str, list[float]] = {label: [] for label in timers}
    for _ in range(rounds):
        for label, timer in timers.items():
            samples[label] += timer()
    return {label: statistics.median(times) for label, times in samples.items()}


def medians(
    steps: Mapping[str, Step], device: torch.device, rounds: int, block_seconds: float = 0.02
) -> dict[str, float]:
    """Times calls that need nothing done between them."""
    timers = {
        label: block_timer(partial(seconds_of, step, device), block_seconds) for label, step in steps.items()
    }
    return interleaved_medians(timers, rounds)
