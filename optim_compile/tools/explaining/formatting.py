"""Numbers and lists, as a report says them."""

import re
from itertools import groupby

_POSITION = re.compile(r'(param_groups\[\d+\]\["params"\])\[(\d+)\]')
_MOST_NAMES = 8


def count_of(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def _cut_short(items: list[str]) -> str:
    return ", ".join(items[:_MOST_NAMES] + ["…"] * (len(items) > _MOST_NAMES))


def _slices(positions: list[int]) -> list[str]:
    runs = (
        [position for _, position in run] for _, run in groupby(enumerate(positions), lambda x: x[1] - x[0])
    )
    return [f"{run[0]}:{run[-1] + 1}" if run[1:] else str(run[0]) for run in runs]


def listed(names: list[str]) -> str:
    """Parameters that have only a position are gathered by group."""
    positions: dict[str, list[int]] = {}
    for name in names:
        match = _POSITION.fullmatch(name)
        positions.setdefault(match[1] if match else name, []).extend([int(match[2])] if match else [])
    return _cut_short(
        [f"{name}[{_cut_short(_slices(own))}]" if own else name for name, own in positions.items()]
    )
