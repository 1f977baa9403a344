"""Numbers and lists, as a report says them."""

import re

_POSITION = re.compile(r'(param_groups\[\d+\]\["params"\])\[(\d+)\]')
_MOST_NAMES = 8


def count_of(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def _cut_short(items: list[str]) -> str:
    return ", ".join(items if len(items) <= _MOST_NAMES else [*items[:_MOST_NAMES], "…"])


def _slices(positions: list[int]) -> list[str]:
    """Writes each run of consecutive positions as a slice."""
    present = set(positions)
    starts = [position for position in positions if position - 1 not in present]
    ends = [position for position in positions if position + 1 not in present]
    return [str(start) if start == end else f"{start}:{end + 1}" for start, end in zip(starts, ends)]


def listed(names: list[str]) -> str:
    """Parameters that have only a position are gathered by group."""
    positions: dict[str, list[int]] = {}
    for name in names:
        if match := _POSITION.fullmatch(name):
            positions.setdefault(match[1], []).append(int(match[2]))
        else:
            positions.setdefault(name, [])
    items = [f"{name}[{_cut_short(_slices(own))}]" if own else name for name, own in positions.items()]
    return _cut_short(items)
