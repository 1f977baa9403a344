"""The `one_in` marker, which leaves most of a redundant cross product to `make test-slow`.

`one_in(4)` keeps a quarter of a test's cases. `one_in(4, "triton")` keeps a quarter of those that have this
argument, and all others. More are kept until each value of each parameter appears. GPU cases all stay.
"""

import zlib
from collections import Counter, defaultdict

import pytest


def chosen(cases, share, covered=(), offset=0):
    """The positions of the cases to keep. A case is a set of values, and `covered` ones run anyway."""
    missing, uses, kept = set().union(*cases).difference(covered), Counter(), []
    # Ties go to every `share`-th case, so that a list of configs is sampled over its whole length.
    left = sorted(range(len(cases)), key=lambda at: (at + offset) % share)
    while missing or len(kept) * share < len(cases):
        best = min(left, key=lambda at: (-len(cases[at] & missing), sum(uses[value] for value in cases[at])))
        left.remove(best)
        kept.append(best)
        missing -= cases[best]
        uses.update(cases[best])
    return kept


def _values_of(item):
    return {
        (name, value if isinstance(value, str | int | float) else id(value))
        for name, value in item.callspec.params.items()
    }


def mark_the_rest_slow(items):
    functions = defaultdict(list)
    for item in items:
        marks = {mark.name for mark in item.iter_markers()}
        if "one_in" in marks and not marks & {"gpu", "slow"}:
            functions[item.function].append(item)
    for function, cases in functions.items():
        share, *arguments = cases[0].get_closest_marker("one_in").args
        sampled, covered = [], set()
        for item in cases:
            if not arguments or any(value in arguments for _, value in _values_of(item)):
                sampled.append(item)
            else:
                covered |= _values_of(item)
        # Tests with the same parameters keep different cases.
        offset = zlib.crc32(function.__name__.encode())
        kept = set(chosen(list(map(_values_of, sampled)), share, covered, offset))
        for at, item in enumerate(sampled):
            if at not in kept:
                item.add_marker(pytest.mark.slow)
