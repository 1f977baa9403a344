"""Chooses the route of each step without a rule: a replay, deferred ops, or the step as written."""

import sys
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_compile.adapters import dispatching
from optim_compile.errors import FallbackError, FallbackWarning
from optim_compile.runtime.lists import row_obstacle
from optim_compile.runtime.observing import OBSERVER
from optim_compile.step.stepper import CompileSettings

from . import costs
from .account import Account, Cause, Route
from .closures import closure_in, with_closure
from .deferring.mode import Deferral
from .deferring.pending import Plans
from .replay.interpreter import ClosureResult
from .replay.replayer import Replayer
from .replay.trace import Attempt
from .replay.tracing import Settings, StepCall

_STEPS_BEFORE_WARNING = 3  # A step that only creates its state as written is not worth one.
_MOST_LOSSES = 2
_LONGEST_REST = 4096
_GIVES_ADDRESS = Cause("it hands a tensor's address to code that torch knows nothing of")


class _Replayed(BaseException):
    """Ends the real step inside its closure, once a replay has done the rest."""


def _with_closure(call: StepCall, closure: Callable[..., Any]) -> StepCall:
    return StepCall(call.step, call.optimizer, *with_closure(call.args, call.kwargs, closure))


def _as_written(call: StepCall) -> Any:
    return call.step(call.optimizer, *call.args, **call.kwargs)


class Tracer:
    def __init__(self, name: str, step: Callable[..., Any], settings: CompileSettings) -> None:
        self._step, self._name, self._settings = step, name, settings
        self._is_forced = settings.strict or settings.backend is not None
        self._replayer = Replayer(name, Settings(settings.backend, self._is_forced))
        self._plans: Plans | None = None
        self._idle_steps = self._refused_steps = self._losses = self._steps_until_deferring = 0
        self._has_given_address = False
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
        if (args or kwargs) and (closure := closure_in(call.args, call.kwargs)):
            return self._step_with_closure(call, closure)
        replay = self._replayer.prepare(call)
        return self._without_replay(call) if replay is None else self._run(replay)

    def _run(self, replay: Attempt) -> Any:
        account = self.account = replay.trace.account
        self._refused_steps = 0
        if account.eager_parameters:
            self._report("part of the step", next(iter(account.eager_parameters.values())))
        return replay.run()

    def _step_with_closure(self, call: StepCall, closure: Callable[[], Any]) -> Any:
        """Python runs the step up to its closure. If it has only read until then, a replay can take over."""
        result, replayer, grad_mode = ClosureResult(), self._replayer, torch.is_grad_enabled()
        traced, is_first_call = _with_closure(call, result), True
        before = replayer.read_prologue(traced)
        if before is None:
            return self._without_replay(call)

        def evaluate_and_replay(*args: object, **kwargs: object) -> Any:
            nonlocal is_first_call
            was_first, is_first_call = is_first_call, False
            loss = closure(*args, **kwargs)
            if was_first and replayer.has_same_prologue(traced, before):
                result.loss = loss
                with torch.set_grad_enabled(grad_mode):
                    if replay := replayer.prepare(traced):
                        raise _Replayed(self._run(replay))
            return loss

        try:
            return self._without_replay(_with_closure(call, evaluate_and_replay), may_be_replayed=True)
        except _Replayed as replayed:
            return replayed.args[0]

    def _least_deferred_size(self, call: StepCall) -> int | None:
        """None if deferring cannot pay in this step."""
        if self._has_given_address or sys.getprofile() is not None:
            return None
        if self._is_forced:
            return 0
        if self._steps_until_deferring:
            self._steps_until_deferring -= 1
            return None
        sizes = costs.LEAST_DEFERRED_SIZE
        large = [x for x in call.params if x.device.type in sizes and x.numel() >= sizes[x.device.type]]
        if not large:
            self._steps_until_deferring = _LONGEST_REST
        return sizes[large[0].device.type] if large else None

    def _without_replay(self, call: StepCall, may_be_replayed: bool = False) -> Any:
        failure = self._replayer.failure
        is_hopeless = failure.would_lose or (may_be_replayed and self.account.route is not Route.DEFERRED)
        least_size = None if is_hopeless and not self._is_forced else self._least_deferred_size(call)
        if least_size is not None:
            return self._deferred(call, least_size)
        cause = _GIVES_ADDRESS if self._has_given_address else failure.refusal
        if self._settings.strict and cause:
            self._report("the step", cause)
        result = _as_written(call)
        failure = self._replayer.failure
        self.account = replace(failure, would_lose=not (self._has_given_address or self._is_forced))
        if cause := _GIVES_ADDRESS if self._has_given_address else failure.refusal:
            self._refused_steps += 1
            if self._refused_steps >= _STEPS_BEFORE_WARNING:
                self._report("the step", cause)
        if not self._is_forced and (not cause or self.reason) and (not cause or self._steps_until_deferring):
            self._idle_steps = self._replayer.idle_steps()
            self._steps_until_deferring = max(self._steps_until_deferring - self._idle_steps, 0)
        return result

    def _check_parameters(self, params: list[Tensor]) -> None:
        for param in params:
            if param.grad is not None and (
                reason := row_obstacle([param, param.grad], self._settings.backend)
            ):
                return self._report("part of the step", Cause(reason))

    def _deferred(self, call: StepCall, least_size: int) -> Any:
        if self._plans is None or self._settings.strict:
            self._check_parameters(call.params)
            self._plans = self._plans or Plans(self._settings.backend)
        if self._plans.obstacle:
            self._report("the step", Cause(self._plans.obstacle))
        deferral = Deferral(self._name, self._plans, least_size)
        if closure := closure_in(call.args, call.kwargs):
            call = _with_closure(call, deferral.paused()(closure))
        result = deferral.run(partial(_as_written, call))
        self.account, self._refused_steps = replace(self._replayer.failure, route=Route.DEFERRED), 0
        self._has_given_address = deferral.has_given_address
        self._losses = 0 if deferral.tally.pays else self._losses + 1
        if self._losses >= _MOST_LOSSES:
            self._steps_until_deferring = min(16 << self._losses, _LONGEST_REST)
        return result
