"""Steps one optimizer through Dynamo, and knows when to stop trying."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from optim_compile.adapters import core, dynamo
from optim_compile.errors import FallbackError, FallbackWarning
from optim_compile.polyfills.dynamo_adapter import scalar_maths
from optim_compile.runtime.checks import freed_error
from optim_compile.runtime.observing import OBSERVER
from optim_compile.step.stepper import CompileSettings

from .account import Account
from .graph_runner import GraphRunner

# One to create state, two to learn which numbers vary, and a few for the step's own branches.
MOST_GRAPHS = 7
_LONG_STATE = 100


class _GiveUp(Exception):
    pass


@core.constant_while_tracing
def _is_first_thing_traced() -> bool:
    trace = dynamo.Trace()
    is_first = not trace.notes.get("closure") and not trace.count_ops()
    trace.notes["closure"] = True
    return is_first


class _Evaluated:
    """Stands for a closure that has just run."""

    def __init__(self, closure: Callable[[], Any], grad_mode: bool) -> None:
        with torch.set_grad_enabled(grad_mode):
            self.loss = closure()
        self._closure, self._is_used = closure, False

    def __call__(self) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if not _is_first_thing_traced():
                raise RuntimeError("the step evaluates its closure again")
            return self.loss
        was_used, self._is_used = self._is_used, True
        return self._closure() if was_used else self.loss


class _ClosureWatch(TorchFunctionMode):
    """Finds out whether a step calls its closure once, before it touches any tensor."""

    def __init__(self, closure: Callable[[], Any]) -> None:
        super().__init__()
        self._closure, self._has_touched = closure, False
        self.calls: list[bool | None] = []  # the grad mode, or None for a call that came late

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._has_touched = self._has_touched or any(
            isinstance(arg, (torch.Tensor, list, tuple)) for arg in args
        )
        return func(*args, **(kwargs or {}))

    def closure(self) -> Any:
        self.calls.append(None if self._has_touched else torch.is_grad_enabled())
        return self._closure()


def _call_step(step: Any, optimizer: Optimizer, args: tuple[object, ...], kwargs: dict[str, Any]) -> Any:
    # If Dynamo first meets a parameter as a key of `state`, it guards on the identity of its gradient.
    for group in optimizer.param_groups:
        for param in group["params"]:
            param.grad  # noqa: B018
    return step(optimizer, *args, **kwargs)


class Tracer:
    def __init__(self, name: str, step: Callable[..., Any], settings: CompileSettings) -> None:
        self._step, self._name, self._settings = step, name, settings
        self._compiled = dynamo.compile_whole(_call_step, self._backend, scalar_maths)
        self.graphs = self.traces = 0
        self.account = Account()
        self.reason: str | None = None  # why some or all of the step runs eagerly
        self.first_break: dynamo.Break | None = None
        self.is_eager = self._has_started = self._has_kernels = False
        self._closure_grad_mode: bool | None = None

    @property
    def keeps_recompiling(self) -> bool:
        return self.graphs > MOST_GRAPHS

    def _report(self, extent: str, reason: str) -> None:
        message = f"{self._name}: {extent} runs eagerly: {reason}"
        if self._settings.strict:
            raise FallbackError(message)
        if self.reason is None:
            warnings.warn(message, FallbackWarning, stacklevel=2)
        self.reason = reason

    def _backend(self, module: torch.fx.GraphModule, examples: Sequence[object]) -> Callable[..., Any]:
        self.graphs += 1
        if self.keeps_recompiling:
            raise _GiveUp
        runners: list[GraphRunner] = []

        def run(*inputs: object) -> Any:
            is_reused = bool(runners)
            if not is_reused:  # here, and not while Dynamo's tracing modes are on
                with dynamo.compile_lock:
                    runners.append(GraphRunner(module, inputs, self._settings.backend))
            runner = runners[0]
            self._has_kernels = self._has_kernels or runner.has_kernels
            spans = runner.spans_of(inputs)
            if spans is None and not dynamo.resizes_storage(module.graph):
                self._start()  # The eager step must not be tried, since it would read that memory.
                raise freed_error(self._name)
            can_launch = spans is not None and runner.can_launch(*spans)
            if not can_launch:
                self._report("the step", "its tensors share memory" if spans else "it allocates storage")
            elif runner.obstacle and runner.obstacle != self.reason:
                self._report("part of the step" if runner.has_kernels else "the step", runner.obstacle)
            # Settled, with nothing to fuse: the step as written is quicker than its graph.
            self.is_eager = is_reused and bool(runner.obstacle) and not self._has_kernels
            observer = OBSERVER.get()
            with nullcontext() if observer is None else observer.running(runner, inputs):
                return runner.run(inputs, can_launch, self._start)

        return run

    def _start(self) -> None:
        self._has_started = True

    def _watch_closure(self, optimizer: Optimizer, closure: Callable[[], Any], kwargs: dict[str, Any]) -> Any:
        """A closure cannot be traced, so it has to run ahead of the step. One eager step shows if it may."""
        with _ClosureWatch(closure) as watch:
            result = self._step(optimizer, watch.closure, **kwargs)
        self._closure_grad_mode = watch.calls[0] if len(watch.calls) == 1 else None
        if self._closure_grad_mode is None:
            self.is_eager = True
            self._report("the step", "it does not simply call its closure once, at the start")
        return result

    def step(self, optimizer: Optimizer, args: tuple[object, ...], kwargs: dict[str, Any]) -> Any:
        if self.is_eager and self._settings.strict:
            raise FallbackError(f"{self._name}: the step cannot be compiled")
        if self.is_eager or dynamo.is_bypassed():
            return self._step(optimizer, *args, **kwargs)
        if not args and callable(kwargs.get("closure")):
            kwargs = dict(kwargs)
            args = (kwargs.pop("closure"),)
        if len(args) == 1 and callable(args[0]):
            if self._closure_grad_mode is None:
                return self._watch_closure(optimizer, args[0], kwargs)
            args = (_Evaluated(args[0], self._closure_grad_mode),)

        self._has_started, state = False, getattr(optimizer, "state", {})
        try:
            with dynamo.indexed_keys(state) if len(state) > _LONG_STATE else nullcontext():
                return self._compiled(self._step, optimizer, args, kwargs)
        except (FallbackError, FallbackWarning):
            raise
        except Exception as error:
            if self._has_started:
                raise
            failure = dynamo.Break.of(error)
        reason = (
            f"it keeps recompiling ({MOST_GRAPHS} graphs so far)" if self.keeps_recompiling else str(failure)
        )
        if self._settings.strict:
            self._report("the step", reason)
        # Nothing has run yet. If eager raises too, the fault was in this step's input and not in the code.
        result = self._step(optimizer, *args, **kwargs)
        self.is_eager, self.first_break = True, None if self.keeps_recompiling else failure
        self._report("the step", reason)
        return result
