"""Runs a training script, and keeps a copy of each optimizer that it steps."""

import copy
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_compile.adapters import core

from ..harness.trial import params_of
from .replica import replicate
from .schedules import replaying


class _StopScript(BaseException):
    """Not an `Exception`, which a script might catch."""


def _settings(optimizer: Optimizer) -> list[dict[str, object]]:
    plain = (int, float, str, tuple, Tensor, type(None))
    return [
        {key: copy.deepcopy(value) for key, value in group.items() if isinstance(value, plain)}
        for group in optimizer.param_groups
    ]


def _differs(old: Any, new: object) -> bool:
    return repr(old) != repr(new) or (isinstance(new, Tensor) and not torch.equal(old, new))


class CapturedOptimizer:
    """One optimizer as it was at its first step, and what the script changed in it between later ones."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.original = optimizer  # It is kept alive, so that no other optimizer takes its id.
        self.copy = replicate(optimizer, {})
        self.steps, self.is_inside = 0, False
        self._history: list[list[dict[str, object]]] = []
        self._after_last: list[dict[str, object]] = []
        self.schedule = replaying(self._history)

    def enter(self, kept_steps: int) -> None:
        if 0 < self.steps < kept_steps and not self.is_inside:
            pairs = zip(self._after_last, _settings(self.original))
            self._history.append(
                [{k: v for k, v in new.items() if k not in old or _differs(old[k], v)} for old, new in pairs]
            )
        if not self.is_inside:  # A subclass's step may call its parent's, which runs the hooks again.
            self.steps += 1
        self.is_inside = True

    def leave(self, kept_steps: int) -> None:
        self.is_inside = False
        if self.steps < kept_steps:
            self._after_last = _settings(self.original)


def capture_optimizers(
    path: Path, arguments: Sequence[str], kept_steps: int, stop_after: int | None
) -> list[CapturedOptimizer]:
    """The script runs as `python path arguments` would run it, but with `torch.compile` off."""
    captured: dict[int, CapturedOptimizer] = {}

    def before(optimizer: Optimizer, args: object, kwargs: object) -> None:
        if id(optimizer) not in captured and params_of(optimizer):
            captured[id(optimizer)] = CapturedOptimizer(optimizer)
        if found := captured.get(id(optimizer)):
            if found.steps == stop_after and not found.is_inside:
                raise _StopScript
            found.enter(kept_steps)

    def after(optimizer: Optimizer, args: object, kwargs: object) -> None:
        if found := captured.get(id(optimizer)):
            found.leave(kept_steps)

    with (
        patch.object(sys, "argv", [str(path), *arguments]),
        patch.object(sys, "path", [str(path.resolve().parent), *sys.path]),
        torch.compiler.set_stance("force_eager"),
        core.global_step_hooks(before, after),
    ):
        try:
            runpy.run_path(str(path), run_name="__main__")
        except _StopScript:
            pass
        except SystemExit as ending:
            if ending.code not in (None, 0):
                raise RuntimeError(f"it exited with {ending.code!r}") from ending
    return list(captured.values())
