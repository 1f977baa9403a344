"""What concerns a whole step: sums over all tensors, the choice to skip, and the groups' clocks.

The kernels of a total leave *terms* in one array, for all parts. One small task adds those and keeps the sum
in `totals`. The scalar maths that comes next adds them too, in the same order, and so need not wait for it.
"""

from collections.abc import Hashable
from typing import NamedTuple

from .layout import THREADS, Grid
from .tasks import Task, block

CLOCKS = "clocks"


class Links(NamedTuple):
    """Ties a module's kernels together. A place is an index into a row of hyperparameters."""

    totals: tuple[int, ...] = ()  # Each part has a kernel for each of these places, and then its update.
    has_norm: bool = False  # The first total is the square of the gradient norm, which may skip the step.
    clock: int | None = None  # This place holds a count of the steps that a group has taken.


class Reading(NamedTuple):
    """An expression, the lines that must come before it, and what they read."""

    expression: str
    lines: list[str]
    reads: set[Hashable]


def terms_of(total: int, part: int) -> Hashable:
    return "terms", total, part


class StepTotals:
    def __init__(self, links: Links, parts: int) -> None:
        self.links, self._parts = links, parts
        self._flag = f"totals + {len(links.totals)}"

    def total(self, number: int, adds_terms: bool) -> Reading:
        name = f"total{number}"
        if not adds_terms:
            return Reading(name, [f"{name} = tl.load(totals + {number})"], {("total", number)})
        reads = {terms_of(number, part) for part in range(self._parts)}
        return Reading(name, [f"{name} = sum_of(terms{number}, term_count{number})"], reads)

    def skips(self, adds_terms: bool = False) -> Reading:
        """An integer, since the interpreter cannot broadcast the result of comparing two floats."""
        if not self.links.has_norm:
            return Reading("is_flagged(found_inf)", [], set())
        if not adds_terms:
            return Reading(f"tl.load(({self._flag}).to(tl.pointer_type(tl.int64)))", [], {("total", 0)})
        square = self.total(0, adds_terms=True)
        return square._replace(expression=f"must_skip({square.expression}, found_inf, skipped_steps)")

    def keep(self, number: int) -> Task:
        total = self.total(number, adds_terms=True)
        lines = [*total.lines, f"tl.store(totals + {number}, {total.expression})"]
        if number == 0 and self.links.has_norm:
            lines += [
                f"skips = {self.skips(adds_terms=True).expression}.to(tl.int64)",
                f"tl.store(({self._flag}).to(tl.pointer_type(tl.int64)), skips)",
                f"store_number(grad_norm, tl.sqrt({total.expression}))",
                "count = skipped_steps.to(tl.pointer_type(tl.int64))",
                "before = tl.load(count, mask=skipped_steps != 0, other=0)",
                "tl.debug_barrier()",
                "tl.store(count, before + skips, mask=skipped_steps != 0)",
            ]
        return Task(f"total{number}", 0, 0, Grid(), lines, total.reads, {("total", number)})

    def advance_clocks(self, scalar_count: int) -> Task:
        """The host says how many groups have a clock that the kernel can write."""
        skips = self.skips()
        advance = [
            f"group = done + tl.arange(0, {THREADS})",
            f"place = group * {scalar_count} + {self.links.clock}",
            "clock = tl.load(addresses + place, mask=group < clocks, other=0)",
            "before = load_number(clock)",
            "tl.debug_barrier()",
            "store_number(clock, before + 1)",
            f"done += {THREADS}",
        ]
        lines = [
            f"done = tl.where({skips.expression} == 0, 0, clocks)",
            *block("while done < clocks", advance),
        ]
        return Task("advance_clocks", 0, 0, Grid(), lines, skips.reads, {CLOCKS})
