"""What `explain` found."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .formatting import count_of

FAULT_KINDS = ("break", "recompile", "fallback", "parity")


@dataclass(frozen=True)
class Location:
    file: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass
class Finding:
    location: Location | None
    cause: str
    rewrite: str | None
    detail: str  # This is in the compiler's own words.


@dataclass
class Recompile(Finding):
    value: str
    change: str
    parameters: int  # This many hold such a value. It is 0 for a value of a group or the optimizer.
    steps: list[int]
    settles: bool


@dataclass
class Fallback(Finding):
    parameters: list[str]
    is_partial: bool  # If so, a kernel does the rest of their update.


@dataclass
class LoopSummary:
    stage: int
    over: str
    reads: list[str]
    writes: list[str]
    reduces: list[str]
    bytes: int


@dataclass
class KernelUse:
    name: str
    backend: str
    parameters: list[str]
    loops: list[LoopSummary]
    # On request, it has the keys "graph", "cpp" and "triton".
    code: dict[str, str] = field(default_factory=dict)

    @property
    def bytes(self) -> int:
        return sum(loop.bytes for loop in self.loops)


@dataclass
class Cost:
    """What one step costs. A figure that cannot be measured is None."""

    launches: int | None = None
    bytes: int | None = None
    seconds: float | None = None
    torch_ops: dict[str, int] = field(default_factory=dict)  # These launches are not generated kernels.


@dataclass
class Compilation:
    graphs: int
    breaks: int
    launches: int | None
    seconds: float
    error: str | None = None


@dataclass
class Mismatch:
    step: int
    parameter: str | None
    key: str | None  # It is None for the parameter itself.
    problem: str


@dataclass(repr=False)
class Diagnosis:
    optimizer: str
    parameters: int
    elements: int
    with_gradients: int
    steps: int
    setup: str
    breaks: list[Finding] = field(default_factory=list)
    recompiles: list[Recompile] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    kernels: list[KernelUse] = field(default_factory=list)
    costs: dict[str, Cost] = field(default_factory=dict)  # The keys are "compiled", "eager", "memory floor".
    compilations: dict[str, Compilation] = field(default_factory=dict)  # The keys are "ours" and "stock".
    mismatch: Mismatch | None = None

    @property
    def faults(self) -> list[str]:
        """Which of `FAULT_KINDS` it has. A recompile that settles is none."""
        endless = [recompile for recompile in self.recompiles if not recompile.settles]
        found = (self.breaks, endless, self.fallbacks, self.mismatch)
        return [kind for kind, present in zip(FAULT_KINDS, found) if present]

    def _summary(self) -> str:
        def at(finding: Finding) -> str:
            place = finding.location
            return f" at {Path(place.file).name}:{place.line}" if place else ""

        if self.mismatch:
            return f"differs from eager at step {self.mismatch.step}"
        if self.breaks:
            first = ", the first" if len(self.breaks) > 1 else ""
            return f"runs eagerly: {count_of(len(self.breaks), 'graph break')}{first}{at(self.breaks[0])}"
        for recompile in self.recompiles:
            if not recompile.settles:
                return f"keeps recompiling on {recompile.value}{at(recompile)}"
        if self.fallbacks:
            eager = {name for fallback in self.fallbacks for name in fallback.parameters}
            extent = "partly " if all(fallback.is_partial for fallback in self.fallbacks) else ""
            share = f"{len(eager)} of {self.with_gradients} parameters"
            return f"runs {share} {extent}eagerly: {self.fallbacks[0].detail}{at(self.fallbacks[0])}"
        ours, floor = self.costs["compiled"], self.costs.get("memory floor", Cost())
        speed = ""
        if ours.seconds and floor.seconds:
            speed = f", at {ours.seconds / floor.seconds:.1f}x the memory floor"
        launches = count_of(ours.launches or 0, "launch", "launches")
        return f"compiles cleanly: {launches} for {count_of(self.with_gradients, 'parameter')}{speed}"

    @property
    def verdict(self) -> str:
        return f"{self.optimizer} {self._summary()}."

    def to_dict(self) -> dict[str, Any]:
        return {"verdict": self.verdict, "faults": self.faults, **asdict(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)
