"""What became of a step without a rule. Warnings and the tools are written from this."""

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

Frames = tuple[tuple[str, int], ...]  # These are files and lines, from the outermost frame.


class Route(Enum):
    REPLAYED = "replayed"  # A trace stood in for the step's Python.
    DEFERRED = "deferred"  # Python ran the step, and its tensor ops were held back and fused.
    AS_WRITTEN = "as written"


class Cause(NamedTuple):
    reason: str  # This is a clause, such as "it reads a tensor's value".
    frames: Frames = ()

    def __str__(self) -> str:
        return self.reason + (" at {}:{}".format(*self.frames[-1]) if self.frames else "")


@dataclass
class Account:
    """Of the latest step."""

    route: Route = Route.AS_WRITTEN
    refusal: Cause | None = None  # This says why no trace could stand in.
    would_lose: bool = False  # If so, it ran as written because kernels would have been slower.
    # A replayed step lists the parameters that it changed without a kernel, by position in the optimizer.
    eager_parameters: dict[int, Cause] = field(default_factory=dict)
    torch_ops: tuple[Cause, ...] = ()  # A replayed step left these to torch, between its kernels.
