"""Changes to torch that several callers can hold at once, and that the last of them undoes."""

from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from threading import RLock
from typing import Any

_MISSING = object()


class SharedPatch:
    """A context manager that is in force while anyone is inside it, whatever order they leave in."""

    def __init__(self, apply: Callable[[], AbstractContextManager[Any]]) -> None:
        self._apply = apply
        self._undo = ExitStack()
        self._holders = 0
        self._lock = RLock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._holders:
                self._undo.enter_context(self._apply())
            self._holders += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._holders -= 1
            if not self._holders:
                self._undo.close()


@contextmanager
def replaced_item(table: MutableMapping[Any, Any], key: object, value: object) -> Iterator[None]:
    original = table.get(key, _MISSING)
    table[key] = value
    try:
        yield
    finally:
        if original is _MISSING:
            del table[key]
        else:
            table[key] = original
