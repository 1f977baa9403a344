"""Keeps an optimizer's traces, and decides when another is worth making."""

from collections import Counter
from collections.abc import Callable
from operator import is_
from typing import Any

from optim_compile.adapters import core
from optim_compile.runtime.checks import freed_error

from ..account import Account, Cause
from ..fusion.running import Runner
from . import sharing
from .tensors import FreedStorage
from .trace import Attempt, Trace
from .tracing import Settings, StepCall, WouldLose, trace_prologue, trace_step
from .values import Refusal

_MOST_TRACES = 16
_MOST_UNUSED = 10  # Beyond this many traces that have served only once, the step counts as ever changing.
_MOST_MISSES = 32
# A miss that shows only once the parameters are being sorted costs several times what a replay gains.
_WASTE_OF_MISS, _MOST_WASTE = 4, 32
_LONGEST_WAIT = 4096
_CHANGING = Cause("it takes a new path, or needs a number that has changed, at nearly every step")


class Replayer:
    def __init__(self, name: str, settings: Settings) -> None:
        self._name, self._settings, self._runner = name, settings, Runner()
        self._traces: list[Trace] = []  # The one used last comes first.
        self._prologue: Callable[..., Any] | None = None
        self._failures = Counter[Cause | None]()
        self._steps = self._next_try = self._unused = self._misses = self._waste = self.trace_count = 0
        self.failure = Account()  # This tells why the latest step got no replay.

    def count_step(self) -> None:
        self._steps += 1

    def skip_idle_steps(self, most: int | None) -> int:
        """Counts coming steps for which it will have nothing. The caller must not ask about those."""
        idle = 0 if self._traces else max(self._next_try - self._steps - 1, 0)
        idle = idle if most is None else min(idle, most)
        self._steps += idle
        return idle

    def _fail(self, cause: Cause | None) -> None:
        """Tracing takes milliseconds, so each repeat of a failure doubles the wait for the next try."""
        self.failure = Account(refusal=cause, would_lose=cause is None)
        self._failures[cause] += 1
        self._next_try = self._steps + min(1 << self._failures[cause] - 1, self._steps, _LONGEST_WAIT)

    def read_prologue(self, call: StepCall) -> tuple[object, ...] | None:
        """What the step reads before it calls its closure, or None if it does more than read."""
        is_due = self._steps >= self._next_try
        values = self._read_prologue(call) if is_due or self._traces else None
        if values is None and is_due:
            try:
                self._prologue = trace_prologue(call)
            except Refusal as refusal:
                self._fail(Cause(str(refusal), refusal.frames))
                return None
            values = self._read_prologue(call)
        return values

    def _read_prologue(self, call: StepCall) -> tuple[object, ...] | None:
        try:
            return self._prologue(*call[1:]) if self._prologue else None
        except Exception:
            return None

    def has_same_prologue(self, call: StepCall, before: tuple[object, ...]) -> bool:
        now = self._read_prologue(call)
        if now is not None and all(map(is_, before, now)):
            return True
        self.failure = Account(refusal=Cause("its closure changes what the step has read before"))
        return False

    def prepare(self, call: StepCall) -> Attempt | None:
        """Returns a step that has passed all checks, and has changed nothing yet."""
        has_sorted = False
        for trace in self._traces:
            attempt = trace.attempt(call[1], call[2], call[3], self._runner)
            if attempt is not None and attempt.commit:
                if trace is not self._traces[0]:
                    self._traces.remove(trace)
                    self._traces.insert(0, trace)
                if not trace.is_reused:
                    trace.is_reused, self._unused = True, self._unused - 1
                self._waste -= self._waste > 0
                return self._if_independent(attempt)
            has_sorted = has_sorted or attempt is not None
        self._count_miss()
        if has_sorted:
            self._waste = min(self._waste + _WASTE_OF_MISS, _MOST_WASTE)
            if self._waste == _MOST_WASTE:
                self._traces.clear()
                self._fail(self.failure.refusal or _CHANGING)
        # Tracing tries ops on scratch tensors, which must not end up in a CUDA graph.
        return self._trace(call) if self._steps >= self._next_try and not core.is_capturing() else None

    def _count_miss(self) -> None:
        self._misses += 1
        if self._misses > _MOST_MISSES:
            self._traces.clear()

    def _if_independent(self, attempt: Attempt) -> Attempt | None:
        if reason := attempt.obstacle():
            self.failure = Account(refusal=Cause(reason))
            self._count_miss()
            return None
        self._misses = 0
        return attempt

    def _borrowed(self, call: StepCall) -> Attempt | None:
        for trace in sharing.borrow(call, self._settings):
            attempt = trace.attempt(*call[1:], self._runner)
            if attempt is not None and attempt.commit and not attempt.obstacle():
                return attempt
        return None

    def _trace(self, call: StepCall) -> Attempt | None:
        try:
            if (attempt := self._borrowed(call)) is None:
                attempt = trace_step(call, self._settings, self._runner)
                sharing.offer(call, self._settings, attempt.trace)
        except FreedStorage:
            raise freed_error(self._name) from None
        except (Refusal, WouldLose) as failure:
            self._fail(Cause(str(failure), failure.frames) if isinstance(failure, Refusal) else None)
            return None
        self.trace_count, self._unused = self.trace_count + 1, self._unused + 1
        if self.failure.refusal != _CHANGING:
            self.failure = Account()
        if self._unused > _MOST_UNUSED:
            self._traces = [known for known in self._traces if known.is_reused]
            self._fail(_CHANGING)
        self._traces = [attempt.trace, *self._traces[: _MOST_TRACES - 1]]
        self._misses = 0
        return attempt
