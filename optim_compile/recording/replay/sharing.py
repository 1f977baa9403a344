"""Hands traces from one optimizer to the next of its class, as in a sweep over hyperparameters.

A trace holds no optimizer, and guards all that it reads, so any optimizer may try it.
"""

from collections.abc import Hashable
from types import FunctionType

from optim_compile.runtime.checks import checks

from .script import OWN_PACKAGE
from .trace import Trace
from .tracing import Settings, StepCall

_MOST_KEYS, _MOST_TRACES = 64, 4
_shared: dict[Hashable, list[Trace]] = {}


def _key(call: StepCall, settings: Settings) -> Hashable:
    """Whether a trace is worth its kernels depends on the parameters' sizes, so those must agree."""
    return call.step, settings, hash(tuple(map(checks().layouts, call.params)))


def _outlives_optimizers(value: object) -> bool:
    """A function or a class that was defined inside a call may hold the user's tensors."""
    if not isinstance(value, (FunctionType, type)) or "<locals>" not in value.__qualname__:
        return True
    return value.__module__.startswith(f"{OWN_PACKAGE}.")


def offer(call: StepCall, settings: Settings, trace: Trace) -> None:
    if trace.account.eager_parameters or not all(map(_outlives_optimizers, (call.step, *trace.constants))):
        return
    key = _key(call, settings)
    _shared[key] = [trace, *_shared.pop(key, ())][:_MOST_TRACES]
    for old in list(_shared)[:-_MOST_KEYS]:
        _shared.pop(old, None)


def borrow(call: StepCall, settings: Settings) -> list[Trace]:
    return [trace.copy() for trace in _shared.get(_key(call, settings), ())]
