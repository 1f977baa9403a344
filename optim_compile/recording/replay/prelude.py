"""Built-in functions that consume or make iterators, in Python. They are interpreted, and never called."""

from collections.abc import Iterator
from typing import Any


def collect(items: Any) -> list[Any]:
    found = []
    for item in items:
        found.append(item)
    return found


def any_of(items: Any) -> bool:
    for item in items:  # noqa: SIM110
        if item:
            return True
    return False


def all_of(items: Any) -> bool:
    for item in items:  # noqa: SIM110
        if not item:
            return False
    return True


def total_of(items: Any, total: Any) -> Any:
    for item in items:
        total = total + item
    return total


def extreme_of(best: Any, others: Any, is_max: bool) -> Any:
    for other in others:
        if other > best if is_max else other < best:
            best = other
    return best


def first_of(items: Any, default: Any) -> Any:
    for item in items:
        return item
    return default


def mapped_singly(function: Any, items: Any) -> Iterator[Any]:
    for item in items:
        yield function(item)


def mapped(function: Any, rows: Any) -> Iterator[Any]:
    for row in rows:
        yield function(*row)


def filtered(function: Any, items: Any) -> Iterator[Any]:
    for item in items:
        if item if function is None else function(item):
            yield item


def chained(sources: Any) -> Iterator[Any]:
    for source in sources:
        for item in source:  # noqa: UP028
            yield item


def numbered(items: Any, number: int) -> Iterator[tuple[int, Any]]:
    for item in items:
        yield number, item
        number += 1


def keys_of(mapping: Any) -> tuple[Any, ...]:
    """The interpreter answers this one itself."""
    return tuple(mapping)


def entries_of(mapping: Any, keys: Any, part: str) -> Iterator[Any]:
    for key in keys:
        if keys_of(mapping) != keys:
            raise RuntimeError
        yield key if part == "keys" else mapping[key] if part == "values" else (key, mapping[key])
    if keys_of(mapping) != keys:
        raise RuntimeError


def initialise(instance: object) -> None:
    """This is `object.__init__`."""
