"""Numbers and lists, as a report says them."""

import re
from itertools import groupby

_POSITION = re.compile(r'(param_groups\[\d+\]\["params"\])\[(\d+)\]')
_MOST_NAMES = 6


def count_of(count: int, singular: str, plural: str | None = None) -> str:
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms") if seconds < 1 else (1, "s")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def listed(parameters: list[str]) -> str:
    """Neighbours become a slice, and a long list is cut short."""

    def run_of(numbered: tuple[int, str]) -> tuple[str, int]:
        match = _POSITION.fullmatch(numbered[1])
        return (match[1], int(match[2]) - numbered[0]) if match else (numbered[1], numbered[0])

    names = []
    for (prefix, offset), members in groupby(enumerate(parameters), run_of):
        run = list(members)
        names.append(f"{prefix}[{run[0][0] + offset}:{run[-1][0] + offset + 1}]" if run[1:] else run[0][1])
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more
