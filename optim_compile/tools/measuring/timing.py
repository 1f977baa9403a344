"""Times contenders in turn, so that a noisy machine slows all of them alike."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

Step = Callable[[], object]


def medians(
    steps: Mapping[str, Step],
    device: torch.device,
    rounds: int,
    block_seconds: float = 0.02,
    before_each: Step = lambda: None,
) -> dict[str, float]:
    """Each round gives every contender one untimed step, to own the caches, and then a block of steps.

    On a card the time is the wall clock's, from an idle card until it is idle again.
    """
    samples: dict[str, list[float]] = {label: [] for label in steps}
    wait = (lambda: None) if device.type == "cpu" else (lambda: torch.accelerator.synchronize(device))
    for _ in range(rounds):
        for label, step in steps.items():
            before_each()
            step()
            spent = 0.0
            while spent <= block_seconds:
                before_each()
                wait()
                start = time.perf_counter()
                step()
                wait()
                samples[label].append(time.perf_counter() - start)
                spent += samples[label][-1]
    return {label: statistics.median(times) for label, times in samples.items()}
