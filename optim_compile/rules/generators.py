"""Notices a random number that Python code draws in a trace or a trial, and puts its generator back."""

import gc
import inspect
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from types import CodeType, FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

import torch
from numpy.random import BitGenerator, RandomState

from optim_compile.adapters.tracing import untraced

# How to read and how to set the state of each kind of generator.
_STATES: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    random.Random: (random.Random.getstate, random.Random.setstate),
    RandomState: (lambda generator: generator.get_state(legacy=False), RandomState.set_state),
    BitGenerator: (
        lambda generator: generator.state,
        lambda generator, old: setattr(generator, "state", old),
    ),
    torch.Generator: (
        lambda generator: generator.get_state().tolist(),
        lambda generator, old: generator.set_state(torch.tensor(old, dtype=torch.uint8, device="cpu")),
    ),
}
# Code is looked at when it runs, and the others lead nowhere.
_OPAQUE = (FunctionType, GeneratorType, FrameType, CodeType, torch.Tensor, str, bytes, int, float)
_OWN_PACKAGES = ("torch", __name__.partition(".")[0])


class Watch:
    """Saves the state of every generator that a frame can reach, before the frame runs.

    Torch's global generator is not its concern: an op that draws from that says so in its tags.
    """

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}
        self._namespaces: list[Any] = []  # modules and classes, which are followed only by name
        self._names: set[str] = set()
        self._saved: list[tuple[object, type, Any]] = []
        self.has_drawn = False

    def watching(self) -> AbstractContextManager[None]:
        return trace_function(self._on_call)

    def _on_call(self, frame: FrameType, event: str, argument: object) -> None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _OWN_PACKAGES:
            return
        code, variables = frame.f_code, frame.f_locals
        if frame.f_globals is vars(random) and isinstance(variables.get("self"), random.SystemRandom):
            self.has_drawn = True
        names = {*code.co_names, *(const for const in code.co_consts if isinstance(const, str))}
        found = [*variables.values(), *(frame.f_globals.get(name) for name in names)]
        found += (sys.modules.get(name) for name in names)  # the frame may import them itself
        if new_names := names - self._names:
            self._names |= new_names
            found += (vars(space).get(name) for space in self._namespaces for name in new_names)
        with untraced():
            self._follow(found)

    def _follow(self, things: list[Any]) -> None:
        while things:
            thing = things.pop()
            kind = type(thing)
            if issubclass(kind, _OPAQUE) or id(thing) in self._seen:
                continue
            self._seen[id(thing)] = thing
            if issubclass(kind, (ModuleType, type)):
                self._namespaces.append(thing)
                things += map(vars(thing).get, self._names)
                things += thing.__mro__ if inspect.isclass(thing) else ()
                continue
            for base, (read, _) in _STATES.items():
                if issubclass(kind, base):
                    try:
                        self._saved.append((thing, base, read(thing)))
                    except AttributeError:  # it is being constructed, and may seed itself
                        self.has_drawn = True
            things += kind, *gc.get_referents(thing)

    def rewind(self) -> None:
        for generator, kind, state in self._saved:
            read, restore = _STATES[kind]
            if pickle.dumps(read(generator)) != pickle.dumps(state):
                restore(generator, state)
                self.has_drawn = True


@contextmanager
def trace_function(function: Any) -> Iterator[None]:
    """Sets Python's trace function for this thread, or turns it off with None."""
    before = sys.gettrace()
    sys.settrace(function)
    try:
        yield
    finally:
        sys.settrace(before)


@contextmanager
def rewound() -> Iterator[Watch]:
    """Undoes the draws of the code that runs inside the watch's `watching`."""
    watch = Watch()
    try:
        yield watch
    finally:
        watch.rewind()
