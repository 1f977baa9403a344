"""Finds the line that keeps a strand of a traced graph out of its kernel."""

from collections.abc import Iterator

from optim_compile.recording.account import Cause

from ..harness.findings import Location
from ..harness.locating import frames_in, location_in
from .observer import StepObserver


def _culprit(strand: object) -> Location | None:
    """The op that no kernel has, or else the first whose tensors do not fit the others."""
    ops = [op for op in strand.ops if op.call is None] or [
        op for op in strand.ops if None in map(strand.domain_of, (*op.reads, *op.writes))
    ]
    return location_in(frames_in(ops[0].node.meta.get("stack_trace") or "")) if ops else None


def eager_strands(observer: StepObserver) -> Iterator[tuple[Cause, int]]:
    if observer.runner is None:
        return
    eager = [strand for strand in observer.runner.strands if strand.obstacle and strand.touches_memory]
    places = [_culprit(strand) for strand in eager]
    # A strand that only shares a foreach call with a culprit has that one's obstacle, and gets its line.
    shared = {strand.obstacle: place for strand, place in zip(eager, places) if place}
    for strand, place in zip(eager, places):
        indices = (observer.runner.input_index.get(cell) for cell in strand.cells)
        for position in {observer.input_positions[i] for i in indices if i in observer.input_positions}:
            found = place or shared.get(strand.obstacle)
            yield Cause(str(strand.obstacle), ((found.file, found.line),) if found else ()), position
