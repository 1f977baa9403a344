"""A line search for the strong Wolfe conditions (Nocedal and Wright, algorithms 3.5 and 3.6).

Its safeguards have the constants of `torch.optim.LBFGS`, so that both try the same lengths.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

_SUFFICIENT_DECREASE, _CURVATURE = 1e-4, 0.9
_LEAST_GROWTH, _MOST_GROWTH = 0.01, 10
_MARGIN = 0.1  # of an interval's width
_SMALLEST_MOVE = 1e-9


class Point(NamedTuple):
    length: float
    loss: float
    slope: float
    gradient: Any = None  # the caller's; the search only hands it back


# Takes a length, and the one earlier point that the search may still return.
Evaluate = Callable[[float, Point], Point]


def _cubic_minimum(first: Point, second: Point, lowest: float, highest: float) -> float:
    """Of the cubic with both points' losses and slopes, within bounds. Their middle if it has none."""
    left, right = (first, second) if first.length <= second.length else (second, first)
    width = right.length - left.length
    try:
        bend = left.slope + right.slope - 3 * (right.loss - left.loss) / width
        root = math.sqrt(bend * bend - left.slope * right.slope)
        length = right.length - width * (right.slope + root - bend) / (right.slope - left.slope + 2 * root)
    except (ValueError, ZeroDivisionError):
        length = math.nan
    return (lowest + highest) / 2 if math.isnan(length) else min(max(length, lowest), highest)


def _by_loss(older: Point, newer: Point) -> tuple[Point, Point]:
    return (newer, older) if newer.loss < older.loss else (older, newer)


class StrongWolfe:
    """One search from `start`, which evaluates at most `retries` lengths after the first."""

    def __init__(self, evaluate: Evaluate, start: Point, retries: int) -> None:
        self._evaluate, self._start, self._retries = evaluate, start, retries

    def _descends(self, point: Point) -> bool:
        """False for a loss that is not a number, so the search backs away from it."""
        return point.loss <= self._start.loss + _SUFFICIENT_DECREASE * point.length * self._start.slope

    def _is_flat(self, point: Point) -> bool:
        return abs(point.slope) <= -_CURVATURE * self._start.slope

    def search(self, length: float, reach: float) -> Point:
        """`reach` is the most that any parameter moves for a length of 1."""
        previous, point = self._start, self._evaluate(length, self._start)
        for spent in range(self._retries):
            overshot = not self._descends(point) or (spent > 1 and point.loss >= previous.loss)
            if not overshot and self._is_flat(point):
                return point
            if overshot or point.slope >= 0:
                return self._zoom(*_by_loss(previous, point), self._retries - spent, reach)
            least = point.length + _LEAST_GROWTH * (point.length - previous.length)
            length = _cubic_minimum(previous, point, least, _MOST_GROWTH * point.length)
            previous, point = point, self._evaluate(length, point)
        return _by_loss(self._start, point)[0]

    def _zoom(self, best: Point, other: Point, retries: int, reach: float) -> Point:
        """Narrows an interval that holds an acceptable length."""
        was_near_an_end = False
        for _ in range(retries):
            left, right = sorted((best.length, other.length))
            if (right - left) * reach < _SMALLEST_MOVE:
                break
            length, margin = _cubic_minimum(best, other, left, right), _MARGIN * (right - left)
            clearance = min(length - left, right - length)
            # Lengths near an end barely narrow the interval, so two in a row are not allowed.
            if clearance < margin and (was_near_an_end or clearance <= 0):
                length, was_near_an_end = min(max(length, left + margin), right - margin), False
            else:
                was_near_an_end = clearance < margin

            point = self._evaluate(length, best)
            if not self._descends(point) or point.loss >= best.loss:
                best, other = _by_loss(best, point)
            elif self._is_flat(point):
                return point
            elif point.slope * (other.length - best.length) >= 0:
                best, other = point, best
            else:
                best = point
        return best
