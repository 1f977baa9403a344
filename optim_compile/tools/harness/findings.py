"""What can be wrong with a step, and what counts as a fault. `check` and `explain` both judge by this."""

from dataclasses import dataclass, field
from typing import Literal

FAULT_KINDS = ("break", "recompile", "fallback", "parity", "slow")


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


Compiler = Literal["dynamo", "compile"]


@dataclass
class Recompile(Finding):
    value: str
    change: str
    parameters: int  # This many hold such a value. It is 0 for a value of a group or the optimizer.
    steps: list[int]
    settles: bool
    by: Compiler


@dataclass
class Fallback(Finding):
    parameters: list[str]
    is_partial: bool  # If so, a kernel does the rest of their update.
    step: int  # This is the first at which it happened.


@dataclass
class Refusal(Finding):
    """Why no trace can stand in for a step's Python. It is no fault, unless that makes the step eager."""

    steps: int | None  # This many steps met it. It is None if the usual step does.


@dataclass
class Mismatch:
    step: int
    parameter: str | None
    key: str | None  # It is None for the parameter itself.
    problem: str


@dataclass(repr=False, kw_only=True)
class Findings:
    breaks: list[Finding] = field(default_factory=list)  # These are Dynamo's.
    recompiles: list[Recompile] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    mismatch: Mismatch | None = None
    is_slower: bool = False  # If so, its kernels lost to the eager step by more than noise.

    @property
    def endless(self) -> list[Recompile]:
        return [recompile for recompile in self.recompiles if not recompile.settles]

    @property
    def faults(self) -> list[str]:
        """Which of `FAULT_KINDS` it has. A recompile that settles is none."""
        found = (self.breaks, self.endless, self.fallbacks, self.mismatch, self.is_slower)
        return [kind for kind, present in zip(FAULT_KINDS, found) if present]
