"""Decides for which steps holding ops back is worth its cost, and runs those."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor

from . import costs
from .account import Cause
from .deferring.mode import Deferral
from .deferring.pending import Plans

_MOST_LOSSES = 2  # The first step also creates the state, so it says little about the later ones.
_LONGEST_REST = 4096
_GIVES_ADDRESS = Cause("it hands a tensor's address to code that torch knows nothing of")
_IS_PROFILED = Cause("no trace can stand in for it, and a Python profiler is running")


class Deferrer:
    def __init__(self, name: str, backend: str | None, is_forced: bool) -> None:
        self._name, self._plans, self._is_forced = name, Plans(backend), is_forced
        self._losses, self._has_given_address = 0, False
        self.steps = self.launches = 0
        self.rest = 0  # It will decline this many steps without a look.

    @property
    def obstacle(self) -> Cause | None:
        """Why no step can be deferred, however much that would gain."""
        if self._has_given_address or self._plans.obstacle:
            return Cause(self._plans.obstacle) if self._plans.obstacle else _GIVES_ADDRESS
        return None if sys.getprofile() is None else _IS_PROFILED

    def deferral(self, parameters: Callable[[], list[Tensor]]) -> Deferral | None:
        """Returns None if this step is better run as written."""
        if self.rest:
            self.rest -= 1
            return None
        if self.obstacle:
            return None
        if self._is_forced:
            return Deferral(self._name, self._plans, 0)
        for param in parameters():
            if (size := costs.LEAST_DEFERRED_SIZE.get(param.device.type)) and param.numel() >= size:
                return Deferral(self._name, self._plans, size)
        self.rest = _LONGEST_REST
        return None

    def run(self, deferral: Deferral, step: Callable[[], Any]) -> Any:
        result = deferral.run(step)
        self.steps, self.launches = self.steps + 1, self.launches + deferral.tally.launches
        self._has_given_address = deferral.has_given_address
        self._losses = 0 if self._is_forced or deferral.tally.pays else self._losses + 1
        if self._losses >= _MOST_LOSSES:
            self.rest = min(16 << self._losses, _LONGEST_REST)
        return result
