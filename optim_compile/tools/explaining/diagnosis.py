"""What `explain` found."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..harness.findings import Finding, Findings, Recompile, Refusal
from .formatting import count_of, duration

_CLEAR_LOSS = 1.1  # Medians this far apart deny a step the word "cleanly", even if it wins some rounds.
_OPENING_STEPS = 2  # The first creates the state, and the second is the first to use it.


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


def _at(finding: Finding) -> str:
    place = finding.location
    return f" at {Path(place.file).name}:{place.line}" if place else ""


def _keeps_recompiling(recompile: Recompile) -> str:
    return f"keeps recompiling on {recompile.value}{_at(recompile)}"


@dataclass(repr=False)
class Diagnosis(Findings):
    optimizer: str
    parameters: int
    elements: int
    with_gradients: int
    steps: int
    setup: str
    inner: list[str] = field(default_factory=list)  # These are the steps that a wrapper's step calls.
    route: str | None = None  # For a step without a rule it is "replayed", "deferred" or "as written".
    would_lose: bool = False  # If so, it runs as written because kernels would be slower.
    refusal: Refusal | None = None
    left_to_torch: list[Finding] = field(default_factory=list)  # These run between its kernels.
    kernels: list[KernelUse] = field(default_factory=list)
    costs: dict[str, Cost] = field(default_factory=dict)  # The keys are "compiled", "eager", "memory floor".
    compilations: dict[str, Compilation] = field(default_factory=dict)  # The keys are "ours" and "stock".

    def _falls_back(self) -> str:
        first, eager = self.fallbacks[0], {name for found in self.fallbacks for name in found.parameters}
        extent = "partly " if all(fallback.is_partial for fallback in self.fallbacks) else ""
        # A script may give gradients to more parameters than its first step did, or add some.
        share = f"{len(eager)} of {max(len(eager), self.with_gradients)} parameters"
        when = f" at step {first.step}" if first.step > _OPENING_STEPS else ""
        return f"runs {share} {extent}eagerly{when}: {first.detail}{_at(first)}"

    def _with_kernels(self) -> str:
        ours, floor = self.costs["compiled"], self.costs.get("memory floor", Cost())
        launches = count_of(ours.launches or 0, "launch", "launches")
        work = f"{launches} for {count_of(self.with_gradients, 'parameter')}"
        why = f", since {self.refusal.detail}{_at(self.refusal)}" if self.refusal else ""
        own, eager = ours.seconds or 0, self.costs["eager"].seconds or 0
        if self.is_slower or own > _CLEAR_LOSS * eager:
            extent = "slower" if self.is_slower else "no quicker"
            return f"is {extent} compiled than eager, {duration(own)} against {duration(eager)}: {work}{why}"
        if ours.seconds and floor.seconds:
            work += f", at {ours.seconds / floor.seconds:.1f}x the memory floor"
        if self.refusal is None:
            return f"compiles cleanly: {work}"
        when = f" in {count_of(self.refusal.steps, 'step')}" if self.refusal.steps else ""
        return f"compiles to {work}, but runs its own Python{when}{why}"

    def _under_compile(self) -> str:
        if self.mismatch:
            return f"differs from eager at step {self.mismatch.step}"
        if endless := [recompile for recompile in self.endless if recompile.by == "compile"]:
            return _keeps_recompiling(endless[0])
        if self.fallbacks:
            return self._falls_back()
        if self.would_lose:
            return "runs as written, since kernels would be slower on these parameters"
        if not self.kernels:
            return "runs no kernel" + (f": {self.refusal.detail}{_at(self.refusal)}" if self.refusal else "")
        return self._with_kernels()

    def _under_dynamo(self) -> str | None:
        if self.breaks:
            first = ", the first" if len(self.breaks) > 1 else ""
            return f"has {count_of(len(self.breaks), 'graph break')}{first}{_at(self.breaks[0])}"
        return next((_keeps_recompiling(found) for found in self.endless if found.by == "dynamo"), None)

    @property
    def verdict(self) -> str:
        """What `compile` does with the step, and then any fault that Dynamo alone would find in it."""
        subject, dynamo = self.optimizer, self._under_dynamo()
        if self.inner and not self.mismatch:
            inner = self.inner[0] if len(self.inner) == 1 else f"a set of {len(self.inner)} inner steps"
            subject += f" is Python around {inner}, which"
        return f"{subject} {self._under_compile()}." + (f" Under Dynamo it {dynamo}." if dynamo else "")

    def to_dict(self) -> dict[str, Any]:
        return {"verdict": self.verdict, "faults": self.faults, **asdict(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)
