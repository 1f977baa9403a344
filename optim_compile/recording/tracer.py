"""Chooses the route of each step without a rule: a replay, deferred ops, or the step as written."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from optim_compile.adapters import core, dispatching
from optim_compile.errors import FallbackError, FallbackWarning
from optim_compile.runtime.lists import require_kernels, row_obstacle
from optim_compile.runtime.observing import OBSERVER
from optim_compile.step.stepper import Closure, CompileSettings

from .account import Account, Cause, Route
from .closures import closure_in, with_closure
from .deferrer import Deferrer
from .replay.replayer import Replayer
from .replay.trace import Attempt
from .replay.tracing import Settings, StepCall
from .replay.values import ClosureResult

_STEPS_BEFORE_WARNING = 3  # A step that only creates its state as written is not worth one.
_CAPTURED = Cause("a CUDA graph is being captured, and no earlier step has left a trace that fits")


class _Replayed(BaseException):
    """Ends the real step inside its closure, once a replay has done the rest. It carries the result."""


def _with_closure(call: StepCall, closure: Closure) -> StepCall:
    return StepCall(call.step, call.optimizer, *with_closure(call.args, call.kwargs, closure))


def _as_written(call: StepCall) -> Any:
    return call.step(call.optimizer, *call.args, **call.kwargs)


class Tracer:
    def __init__(self, name: str, step: Callable[..., Any], settings: CompileSettings) -> None:
        self._step, self._name, self._settings = step, name, settings
        is_forced = settings.strict or settings.backend is not None
        self._replayer = Replayer(name, Settings(settings.backend, is_forced))
        self._deferrer = Deferrer(name, settings.backend, is_forced)
        self._idle_steps = self._refused_steps = 0
        self.account = Account()
        self.reason: str | None = None  # This says why some or all of the step runs eagerly.

    @property
    def traces(self) -> int:
        return self._replayer.trace_count

    def _report(self, extent: str, cause: Cause) -> None:
        message = f"{self._name}: {extent} runs eagerly: {cause}"
        if self._settings.strict:
            raise FallbackError(message)
        if self.reason is None:
            warnings.warn(message, FallbackWarning, stacklevel=2)
        self.reason = str(cause)

    def step(self, optimizer: Optimizer, args: tuple[object, ...], kwargs: dict[str, Any]) -> Any:
        if self._idle_steps:
            self._idle_steps -= 1
            return self._step(optimizer, *args, **kwargs)
        call = StepCall(self._step, optimizer, args, kwargs)
        if dispatching.is_watched(allows_dispatch_mode=OBSERVER.get() is not None):
            self.account = Account()
            return _as_written(call)
        self._replayer.count_step()
        if (args or kwargs) and (closure := closure_in(args, kwargs)):
            return self._step_with_closure(call, closure)
        attempt = self._replayer.prepare(call)
        return self._without_replay(call) if attempt is None else self._replay(attempt)

    def _replay(self, attempt: Attempt) -> Any:
        account = self.account = attempt.trace.account
        self._refused_steps = 0
        if account.eager_parameters:
            self._report("part of the step", next(iter(account.eager_parameters.values())))
        return attempt.run()

    def _step_with_closure(self, call: StepCall, closure: Closure) -> Any:
        """Python runs the step up to its closure. If it has only read until then, a replay can take over."""
        result, replayer, grad_mode = ClosureResult(), self._replayer, torch.is_grad_enabled()
        traced, is_first_call = _with_closure(call, result), True
        if (before := replayer.read_prologue(traced)) is None:
            return self._without_replay(call)

        def evaluate_and_replay(*args: object, **kwargs: object) -> Any:
            nonlocal is_first_call
            was_first, is_first_call = is_first_call, False
            result.loss = closure(*args, **kwargs)
            with torch.set_grad_enabled(grad_mode):
                is_unchanged = was_first and replayer.has_same_prologue(traced, before)
                if is_unchanged and (attempt := replayer.prepare(traced)):
                    raise _Replayed(self._replay(attempt))
            return result.loss

        call = _with_closure(call, evaluate_and_replay)
        try:
            # Whether a replay will take over shows only after the closure, so the last step has to tell.
            was_refused = self.account.refusal is not None or self._settings.strict
            return self._without_replay(call) if was_refused else self._noted(_as_written(call))
        except _Replayed as replayed:
            return replayed.args[0]
        finally:
            is_first_call = False  # The step may have kept the closure.

    def _without_replay(self, call: StepCall) -> Any:
        deferrer = self._deferrer
        if core.is_capturing():  # Deferring tries ops on scratch tensors, as tracing does.
            if self._settings.strict or self.account.route is not Route.AS_WRITTEN:
                self._report("the step", _CAPTURED)
            return _as_written(call)
        if self._settings.strict:
            self._require_kernels(call)
        if not self._replayer.failure.would_lose and (deferral := deferrer.deferral(lambda: call.params)):
            if closure := closure_in(call.args, call.kwargs):
                call = _with_closure(call, deferral.paused()(closure))
            result = deferrer.run(deferral, partial(_as_written, call))
            self.account, self._refused_steps = replace(self._replayer.failure, route=Route.DEFERRED), 0
            return result
        return self._noted(_as_written(call))

    def _require_kernels(self, call: StepCall) -> None:
        """A deferred step finds its obstacles only as it runs, and by then it is too late to raise."""
        backend, params = self._settings.backend, call.params
        if obstacle := self._deferrer.obstacle:
            self._report("the step", obstacle)
        if self._deferrer.steps >= _STEPS_BEFORE_WARNING and not (self._deferrer.launches or self.traces):
            self._report("the step", Cause("none of its ops is one that a kernel can take"))
        for param in params:
            if param.grad is not None and (reason := row_obstacle([param, param.grad], backend)):
                self._report("part of the step", Cause(reason))
        require_kernels(self._name, backend, params)

    def _noted(self, result: Any) -> Any:
        """Follows a step that has run as written, and passes its result on."""
        refusal, deferrer = self._replayer.failure.refusal, self._deferrer
        obstacle = refusal and deferrer.obstacle
        self.account = Account(refusal=obstacle or refusal, would_lose=not obstacle)
        if refusal:
            self._refused_steps += 1
            if self._refused_steps < _STEPS_BEFORE_WARNING:
                return result
            self._report("the step", obstacle or refusal)
        if not refusal or deferrer.rest:
            self._idle_steps = self._replayer.skip_idle_steps(deferrer.rest if refusal else None)
            deferrer.rest = max(deferrer.rest - self._idle_steps, 0)
        return result
