"""Runs a training script, and follows each optimizer that it steps."""

import copy
import runpy
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy
import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_compile.adapters import core
from optim_compile.errors import FallbackWarning
from optim_compile.frontend.optimizer import stepper_of
from optim_compile.optimizers.compiling import compile
from optim_compile.step.stepper import Stepper

from ..harness.trial import innermost_steppers, params_of
from ..harness.watch import Watch
from .formatting import count_of
from .replica import compile_settings, replicate
from .schedules import Course, replaying

_KEPT_STEPS = 1000


class _StopScript(BaseException):
    """Not an `Exception`, which a script might catch."""


def _is_plain(value: object) -> bool:
    if isinstance(value, list):  # A list of tensors may be as large as the model.
        return all(isinstance(item, (int, float, numpy.generic)) for item in value)
    return isinstance(value, (int, float, str, tuple, Tensor, type(None), numpy.generic, numpy.ndarray))


def _settings(optimizer: Optimizer) -> list[dict[str, object]]:
    return [
        {key: copy.deepcopy(value) for key, value in group.items() if key != "params" and _is_plain(value)}
        for group in optimizer.param_groups
    ]


def _differs(old: Any, new: object) -> bool:
    if repr(old) != repr(new):
        return True
    # An array's text is rounded.
    return isinstance(new, (Tensor, numpy.ndarray)) and bool((old != new).any())


class CapturedOptimizer:
    """One optimizer as it was at its first step, and what the script did with it from then on.

    No copy could be given all that a script may do, such as new groups, a checkpoint, a closure or a NaN.
    So the script's own optimizer is compiled after its first step, and watched to the end.
    """

    def __init__(
        self, optimizer: Optimizer, without_hooks: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._without_hooks = without_hooks
        self.original = optimizer  # It is kept alive, so that no other optimizer takes its id.
        self.copy, self._compiled_as = replicate(optimizer, {}), compile_settings(optimizer)
        self.steps, self.is_inside = 0, False
        self._size, self._watch = len(params_of(optimizer)), Watch(optimizer)
        self._watched: Stepper | None = None
        self._changes: list[list[dict[str, object]]] = []
        self._gradients: list[bytes] = []
        self._after_last: list[dict[str, object]] = []

    def _record(self) -> None:
        if self.steps:
            pairs = zip(self._after_last, _settings(self.original))
            self._changes.append(
                [{k: v for k, v in new.items() if k not in old or _differs(old[k], v)} for old, new in pairs]
            )
        present = bytes(param.grad is not None for param in params_of(self.original))
        if any(present):  # Otherwise a closure is about to make them.
            self._gradients.append(present[: self._size].ljust(self._size, b"\0"))

    def _follow(self, stepper: Stepper) -> None:
        """Hooks also run for a `step` that the script bound before `compile`, so they prove nothing."""
        self._watched, step = stepper, stepper.step

        def watched_step(*args: Any, **kwargs: Any) -> Any:
            # No trace could stand in for a step that calls its parent's, if that had our hooks around it.
            is_innermost = innermost_steppers(stepper) == [stepper]
            with self._watch.step(self.steps), self._without_hooks() if is_innermost else nullcontext():
                return step(*args, **kwargs)

        vars(stepper)["step"] = watched_step

    def enter(self) -> None:
        if not self.is_inside:  # A subclass's step may call its parent's, which runs the hooks again.
            if self.steps < _KEPT_STEPS:
                self._record()
            self.steps += 1
        self.is_inside = True
        stepper = stepper_of(self.original)
        if stepper and stepper.is_compiled and stepper is not self._watched:
            self._follow(stepper)

    def leave(self) -> None:
        self.is_inside = False
        if self.steps < _KEPT_STEPS:
            self._after_last = _settings(self.original)
        if self.steps == 1 and self._watched is None:
            stepper = stepper_of(self.original)
            if not (stepper and stepper.is_compiled):
                compile(self.original)

    def course(self) -> Course:
        is_watched = self._watch.steps > 0
        extent = "watched" if is_watched else "replayed"
        steps = count_of(self.steps if is_watched else max(len(self._gradients), 1), "step")
        description = f"with the script's own settings; {steps} of the script {extent}"
        return Course(
            description,
            replaying(self._changes),
            self._gradients,
            self._watch if is_watched else None,
            self._compiled_as,
        )


def capture_optimizers(
    path: Path, arguments: Sequence[str], stop_after: int | None
) -> list[CapturedOptimizer]:
    """The script runs as `python path arguments` would run it, but with `torch.compile` off."""
    captured: dict[int, CapturedOptimizer] = {}

    def before(optimizer: Optimizer, args: object, kwargs: object) -> None:
        if id(optimizer) not in captured and params_of(optimizer):
            captured[id(optimizer)] = CapturedOptimizer(optimizer, without_hooks)
        if found := captured.get(id(optimizer)):
            if found.steps == stop_after and not found.is_inside:
                raise _StopScript
            found.enter()

    def after(optimizer: Optimizer, args: object, kwargs: object) -> None:
        if found := captured.get(id(optimizer)):
            found.leave()

    hooks = ExitStack()

    @contextmanager
    def without_hooks() -> Iterator[None]:
        hooks.close()
        try:
            yield
        finally:
            hooks.enter_context(core.global_step_hooks(before, after))

    with (
        patch.object(sys, "argv", [str(path), *arguments]),
        patch.object(sys, "path", [str(path.resolve().parent), *sys.path]),
        torch.compiler.set_stance("force_eager"),
        hooks,
        warnings.catch_warnings(),
    ):
        hooks.enter_context(core.global_step_hooks(before, after))
        warnings.simplefilter("ignore", FallbackWarning)  # The report has them.
        try:
            runpy.run_path(str(path), run_name="__main__")
        except _StopScript:
            pass
        except SystemExit as ending:
            if ending.code not in (None, 0):
                raise RuntimeError(f"it exited with {ending.code!r}") from ending
    return list(captured.values())
