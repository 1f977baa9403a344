"""Estimates whether kernels beat the step as written.

It counts and never times, so that every run and every rank of a job makes the same choice, and so rounds
alike. Only the ratios of the constants matter. They are microseconds on a Zen 2.
`benchmarks/sweep.py` shows whether they still keep every class level with eager.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from .fusion.effects import Effect
from .fusion.forms import NumberSlot
from .fusion.layout import Layout
from .fusion.planning import KernelStage, Plan

_EAGER_OP, _NEW_TENSOR, ALLOCATION = 3.2, 1.5, 3.0
# Eager is taken to find its tensors in cache, so that the gain is not overestimated.
_BYTES_PER_MICROSECOND = {"cpu": 40_000, "cuda": 2_000_000}
# On smaller tensors, holding an op back costs more than it can save.
LEAST_DEFERRED_SIZE = {"cpu": 1 << 17, "cuda": 1 << 23}

# A replay's fixed cost is given less that of torch's wrapper around `step`, which compiling saves.
_REPLAY, _KIND, _MEMBER, _LINE, LAUNCH, TORCH_RUN = 6.0, 6.0, 0.3, 0.03, 15.0, 12.0
LEVEL = 1.02  # A replay that takes this share of eager's time counts as level with it, and is preferred.
INSTRUCTION = 0.03  # Eager runs each instruction that the trace has followed, at least once.
PROBE, PROBED_MEMBER = 60.0, 4.5
_SEEN_CALL, _BUILTIN_CALL, _DEFERRED_OP, _RUN, _FLUSH, _DEFERRAL = 12.0, 1.0, 18.0, 10.0, 45.0, 110.0


def traffic(layouts: Iterable[Layout]) -> float:
    """The time to read or write each of these once."""
    return sum([x.size * x.dtype.itemsize / _BYTES_PER_MICROSECOND[x.device.type] for x in layouts])


def eager_traffic(effect: Effect) -> float:
    is_view = not effect.written and all(result.source is not None for result in effect.results)
    return 0.0 if is_view else traffic((*effect.form.layouts, *(result.layout for result in effect.results)))


def eager_call(effect: Effect) -> float:
    """Torch makes a tensor for each result, and one for a number that is an operand."""
    operands = effect.call.args if effect.call else ()
    made = sum(not x.is_source for x in effect.results) + sum(isinstance(x, NumberSlot) for x in operands)
    return _EAGER_OP + _NEW_TENSOR * made


def eager_time(effect: Effect) -> float:
    return eager_call(effect) + eager_traffic(effect)


def replay_overhead(lines: int, kinds: int, members: int) -> float:
    return _REPLAY + _LINE * lines + _KIND * kinds + _MEMBER * members


@dataclass
class Tally:
    """What one deferred step did."""

    calls: int = 0
    builtin_calls: int = 0
    ops: int = 0
    runs: int = 0
    launches: int = 0
    saved: float = 0.0

    def add_op(self, effect: Effect) -> None:
        self.ops += 1
        self.saved += eager_time(effect)

    def add_run(self, plan: Plan) -> None:
        self.runs += 1
        for stage in plan.stages:
            if isinstance(stage, KernelStage):
                self.saved -= traffic(stage.moved)
            else:
                self.saved -= 2 * sum(eager_time(op.effect) for op in stage.ops)

    @property
    def pays(self) -> bool:
        overhead = _SEEN_CALL * self.calls + _BUILTIN_CALL * self.builtin_calls + _DEFERRED_OP * self.ops
        overhead += _RUN * self.runs + _FLUSH * self.launches + _DEFERRAL
        return self.saved > 2 * overhead  # Python runs slower between ops that have emptied the caches.
