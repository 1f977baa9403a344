"""Tasks, and the launches that they share.

Programs of one launch cannot wait for each other. So a task joins the first launch after the last one
that touches what it writes, or writes what it reads.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from .layout import Grid


@dataclass
class Task:
    """The body of a function that each of some programs runs. Its variable `program` counts from zero."""

    name: str
    kernel: int
    stage: int
    grid: Grid
    lines: list[str]
    reads: set[Hashable] = field(default_factory=set)
    writes: set[Hashable] = field(default_factory=set)

    def follows(self, earlier: "Task") -> bool:
        return bool(earlier.writes & (self.reads | self.writes) or earlier.reads & self.writes)


def block(header: str, lines: Iterable[str]) -> list[str]:
    return [f"{header}:", *(f"    {line}" for line in lines)]


def launches_of(tasks: Iterable[Task], in_stages: bool) -> list[list[Task]]:
    """With `in_stages`, no launch mixes two stages, so that the host can work between them."""
    launches: list[list[Task]] = []
    for task in tasks:
        first = len(launches)
        while first and not any(
            task.follows(other) or (in_stages and other.stage != task.stage) for other in launches[first - 1]
        ):
            first -= 1
        if first == len(launches):
            launches.append([])
        launches[first].append(task)
    # A task with few programs is slow for its size, so it starts first.
    return [sorted(launch, key=lambda task: task.grid.blocks is not None) for launch in launches]
