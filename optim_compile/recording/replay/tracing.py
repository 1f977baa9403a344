"""Traces a step, and again with more kinds of parameters until every parameter fits one."""

from collections.abc import Callable, Hashable
from contextlib import closing
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer

from optim_compile.adapters.dispatching import autocast_dtypes
from optim_compile.errors import first_line
from optim_compile.step.averages import parameters_of

from ..fusion.forms import Unrecordable
from ..fusion.running import Runner
from .bytecode import IS_SUPPORTED
from .heap import Samples
from .interpreter import Interpreter, ReachedClosure
from .judging import account_of, would_win
from .phases import Phases
from .script import Expression
from .source import Source, prologue_of, source_of
from .tensors import FreedStorage
from .trace import Attempt, Trace, live_entries
from .values import Refusal, Stage

_MOST_ROUNDS = 10
_MOST_KINDS = 400
_TOO_DIFFERENT = "it treats too many of its parameters each in its own way"
_MODES = (torch.is_grad_enabled, torch.is_inference_mode_enabled, torch.get_default_dtype, autocast_dtypes)


class WouldLose(Exception):
    """The step could be replayed, but is quicker as written."""


class Settings(NamedTuple):
    backend: str | None
    is_forced: bool  # If so, kernels run whatever they cost.


class StepCall(NamedTuple):
    step: Callable[..., Any]
    optimizer: Optimizer
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def params(self) -> list[torch.Tensor]:
        return parameters_of(self.optimizer)


def _interpret(interpreter: Interpreter, call: StepCall) -> Any:
    heap, whole = interpreter.heap, interpreter.script.whole
    if not IS_SUPPORTED:
        raise Refusal("the bytecode of this Python is not known here")
    try:
        for mode in _MODES:
            heap.load(mode(), "{}()", mode)
        optimizer, args, kwargs = (
            heap.value_of(getattr(call, name), Expression(name, whole, Stage.LOAD))
            for name in call._fields[1:]
        )
        result = interpreter.call(call.step, [optimizer, *args], dict(interpreter.dicts.pairs(kwargs)))
        if interpreter.loops.loop or interpreter.loops.grad_mode != torch.is_grad_enabled():
            raise Refusal("it leaves a loop or a grad mode open")
        return result
    except (ReachedClosure, FreedStorage):
        raise
    except Exception as error:
        reason = (
            str(error) if isinstance(error, (Refusal, Unrecordable)) else f"it raises {first_line(error)}"
        )
        raise Refusal(reason, interpreter.place_in_source()) from error


def trace_prologue(call: StepCall) -> Callable[..., Any]:
    """What the step reads before it calls its closure. It must do nothing else until then."""
    interpreter = Interpreter({}, set(map(id, call.params)), stops_at_closure=True)
    try:
        _interpret(interpreter, call)
    except ReachedClosure:
        return prologue_of(interpreter.script)
    finally:
        interpreter.close()
    raise Refusal("it does not simply call its closure once, at the start")


def _refined(attempt: Attempt, by_shape: bool) -> Samples:
    """Keeps a member of each kind, and adds one for each way in which a parameter fitted none."""
    samples: Samples = {}
    for (params, _), kinds, strays in zip(attempt.checked.groups, attempt.trace.groups, attempt.strays):
        own = samples[id(params)] = {x[0][0]: len(x) for x in map(attempt.members.__getitem__, kinds) if x}
        firsts: dict[Hashable, int] = {}
        for position, reasons in sorted(strays.items()):
            shape = getattr(params[position], "shape", None) if by_shape else None
            first = firsts.setdefault((*reasons, shape), position)
            own[first] = own.get(first, 0) + 1
    return samples


def _plan(
    attempt: Attempt, source: Source, interpreter: Interpreter, call: StepCall, settings: Settings
) -> None:
    """Builds the kernels, which is worth doing only for a trace that fits all parameters."""
    if reason := attempt.obstacle():
        raise Refusal(reason)
    trace, script, tensors = attempt.trace, interpreter.script, interpreter.tensors
    entries, stored = live_entries(source, tensors.entries)
    work = [entries, *(probe.entries for probe in tensors.probes.made)]
    if not (
        settings.is_forced or would_win(script, tensors.entries, work, attempt, interpreter.instruction_count)
    ):
        raise WouldLose
    trace.phases = Phases(entries, stored, settings.backend, fuses=True)
    trace.probes = [probe.plan(settings.backend, fuses=True) for probe in tensors.probes.made]
    trace.account = account_of(attempt, script, call.params)


def _try_trace(interpreter: Interpreter, call: StepCall, settings: Settings, runner: Runner) -> Attempt:
    """One round. The attempt has no commit if a parameter fits no kind, or an estimate was too far off."""
    result, groups, tensors = _interpret(interpreter, call), interpreter.heap.groups, interpreter.tensors
    try:
        source = source_of(interpreter.script, groups, result)
    except RecursionError:
        raise Refusal("it stores a container that holds itself") from None
    attempt = Trace(source, groups, tensors.entries, tensors.probes.made).attempt(*call[1:], runner)
    if attempt is None:
        raise Refusal("it reads or computes a value that is not the same twice")
    if attempt.commit:
        _plan(attempt, source, interpreter, call, settings)
    return attempt


def trace_step(call: StepCall, settings: Settings, runner: Runner) -> Attempt:
    samples, late_values, parameter_ids = Samples(), list[Any](), set(map(id, call.params))
    for number in range(_MOST_ROUNDS):
        with closing(Interpreter(samples, parameter_ids, late_values)) as interpreter:
            attempt = _try_trace(interpreter, call, settings, runner)
        if attempt.commit:
            return attempt
        refined = _refined(attempt, by_shape=number >= 2)
        is_stuck = refined == samples and attempt.late_values == late_values
        if is_stuck or sum(map(len, refined.values())) > _MOST_KINDS + 2 * len(attempt.trace.groups):
            break
        samples, late_values = refined, attempt.late_values
    raise Refusal(_TOO_DIFFERENT)
