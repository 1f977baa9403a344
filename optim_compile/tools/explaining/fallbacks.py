"""Says which parameters ran eagerly, and why."""

from collections import defaultdict
from collections.abc import Iterator

from torch.optim import Optimizer

from optim_compile.frontend.optimizer import stepper_of
from optim_compile.recording.strands import Strand

from . import advice
from .diagnosis import Fallback, Location
from .locating import frames_in, location_in
from .observer import StepObserver

_Cause = tuple[str, Location | None]


def _culprit(strand: Strand) -> Location | None:
    """The op that no kernel has, or else the first whose tensors do not fit the others."""
    ops = [op for op in strand.ops if op.call is None] or [
        op for op in strand.ops if None in map(strand.domain_of, (*op.reads, *op.writes))
    ]
    return location_in(frames_in(ops[0].node.meta.get("stack_trace") or "")) if ops else None


def _of_strands(observer: StepObserver) -> Iterator[tuple[_Cause, int]]:
    if observer.runner is None:
        return
    eager = [strand for strand in observer.runner.strands if strand.obstacle and strand.touches_memory]
    places = [_culprit(strand) for strand in eager]
    # A strand that only shares a foreach call with a culprit has that one's obstacle, and gets its line.
    shared = {strand.obstacle: place for strand, place in zip(eager, places) if place}
    for strand, place in zip(eager, places):
        indices = (observer.runner.input_index.get(cell) for cell in strand.cells)
        for position in {observer.input_positions[i] for i in indices if i in observer.input_positions}:
            yield (str(strand.obstacle), place or shared.get(strand.obstacle)), position


def fallbacks_of(
    optimizer: Optimizer,
    observer: StepObserver,
    eager: set[int],
    names: list[str],
    general_reason: str | None,
) -> list[Fallback]:
    """`eager` have a gradient and were written by no kernel. `general_reason` is the default for them."""
    positions: dict[_Cause, set[int]] = defaultdict(set)
    stepper = stepper_of(optimizer)
    if stepper:
        for position, reason in stepper.eager_parameters.items():
            positions[reason, None].add(position)
    for cause, position in _of_strands(observer):
        positions[cause].add(position)
    if general_reason and (rest := eager.difference(*positions.values())):
        positions[general_reason, None] = rest
    return [
        Fallback(
            **vars(advice.on_fallback(*cause)),
            parameters=[names[p] for p in sorted(own)],
            is_partial=own.isdisjoint(eager),
        )
        for cause, own in positions.items()
    ]
