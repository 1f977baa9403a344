"""Sees each torch call of a running step, and either holds it back or first runs what it depends on."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from optim_compile.adapters import dispatching
from optim_compile.runtime.checks import checks

from ..costs import Tally
from ..fusion import foreach
from ..fusion.forms import SPELLINGS, Unrecordable
from ..fusion.layout import is_plain
from . import escapes
from .calls import Recogniser
from .pending import Pending, Plans
from .profiling import switches_for

# What `as_tensor` does with a tensor depends on the default device.
_DEFERRABLE = frozenset(SPELLINGS) - {torch.as_tensor}
_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, bool})  # The switch of the grad mode takes a bool.


class Deferral(TorchFunctionMode):
    """Serves one step. Ops on fewer than `least_size` elements run at once."""

    def __init__(self, name: str, plans: Plans, least_size: int) -> None:
        super().__init__()
        self._plans, self._least_size, self.tally = plans, max(least_size, 2), Tally()
        self._pending, self._recogniser = Pending(plans, self.tally), Recogniser(name)
        self._bump_versions, self._thread = checks().bump_versions, threading.get_ident()
        self._dispatch_depth = dispatching.dispatch_depth()
        self._is_on = False
        self._is_busy = False  # If it is set, the running code is ours and not the step's.
        self._listener: Any = None  # While it is on, this is its profile function.
        self._events: Any = None  # These are the switches for that function.
        self._held_interrupt: Callable[[], object] | None = None
        self.has_given_address = False

    def run(self, step: Callable[[], Any]) -> Any:
        with self._holding_interrupts(), dispatching.before_scripts(self._flush):
            try:
                self._start()
                return step()
            finally:
                self._stop(is_final=True)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """A closure runs the model, which must neither miss an update nor pay for the mode."""
        if not self._is_on or threading.get_ident() != self._thread:
            yield
            return
        self._stop()
        try:
            yield
        finally:
            self._start()

    @contextmanager
    def _holding_interrupts(self) -> Iterator[None]:
        """Ctrl-C in the midst of our own work would lose ops that the step believes to be done."""
        is_main = threading.current_thread() is threading.main_thread()
        handler = signal.getsignal(signal.SIGINT) if is_main else None
        if not callable(handler):
            yield
            return

        def hold_or_handle(*details: Any) -> None:
            if self._is_busy and not self._plans.is_building:
                self._held_interrupt = partial(handler, *details)
            else:
                handler(*details)

        try:
            signal.signal(signal.SIGINT, hold_or_handle)
            yield
        finally:
            if (latest := signal.signal(signal.SIGINT, handler)) is not hold_or_handle:
                signal.signal(signal.SIGINT, latest)  # The step has set a handler of its own.

    def _deliver_interrupt(self) -> None:
        interrupt, self._held_interrupt = self._held_interrupt, None
        if interrupt:
            interrupt()

    def _start(self) -> None:
        if sys.getprofile() is None:
            if not dispatching.holds_function_mode(self):
                self.__enter__()
            self._is_on, self._listener = True, self._on_event
            self._events = switches_for(self._listener)
            sys.setprofile(self._listener)

    def _stop(self, is_final: bool = False) -> None:
        self._is_busy = True
        try:
            if sys.getprofile() == self._on_event:
                sys.setprofile(None)
            self._is_on, self._listener, self._events = False, None, None
            # Until the step ends, it keeps its place under any mode that the step has entered.
            if is_final or dispatching.top_function_mode() is self:
                dispatching.remove_function_mode(self)
            self._pending.flush()
        finally:
            self._is_busy = False
            self._deliver_interrupt()

    def _flush(self) -> None:
        if self._pending.runs and not self._is_busy:
            self._is_busy = True
            try:
                self._pending.flush()
            finally:
                self._is_busy = False
                self._deliver_interrupt()

    def _on_event(self, frame: Any, event: str, function: Any) -> None:
        """A C extension can read a tensor's memory, and only a profiler is told that one is called."""
        if event != "c_call" or self._is_busy:
            return
        self.tally.builtin_calls += 1
        if not self._is_on:  # The step has given an address away, or has put back a saved profile function.
            sys.setprofile(None)
        elif function is dispatching.dynamo_switch:
            self._stop()
        elif self._pending.runs and not escapes.is_harmless(function):
            self._flush()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._is_on or self._is_busy:
            return func(*args, **kwargs)
        self.tally.calls += 1
        self._is_busy = True
        try:
            # A subclass might read other tensors even for one of these.
            if func in escapes.NEED_NO_VALUES and args and type(args[0]) in _PLAIN_TYPES:
                return func(*args, **kwargs)
            if sys.getprofile() is not self._listener:  # The step has started a profiler of its own.
                self._is_on = False
                self._pending.flush()
                return func(*args, **kwargs)
            (events := self._events).suspend()
            try:
                return self._handle(func, args, kwargs)
            finally:
                events.resume()
        finally:
            self._is_busy = False
            if self._held_interrupt:
                self._deliver_interrupt()

    def _handle(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        values = (*args, *kwargs.values()) if kwargs else args
        if func in escapes.NEED_NO_VALUES and args and is_plain(args[0]):
            return func(*args, **kwargs)
        try:
            if func in _DEFERRABLE:
                if (result := self._defer(func, values, kwargs)) is not None:
                    return result
            elif getattr(func, "__name__", "").startswith(foreach.PREFIX) and dispatching.is_native_op(func):
                return self._unroll(func, args, kwargs)
        except Unrecordable:
            pass
        if func in escapes.GIVE_ADDRESSES:
            self.has_given_address, self._is_on = True, False
        if self._pending.runs:
            self._wait_for(func, values)
        return func(*args, **kwargs)

    def _largest(self, tensors: list[Tensor]) -> int:
        """It raises unless all of them are plain."""
        return max([x.size for x in map(self._recogniser.layout_of, tensors) if x], default=0)

    def _wait_for(self, func: Any, values: Sequence[Any]) -> None:
        """Runs the held-back ops that torch's own call could depend on, or get in the way of."""
        try:
            tensors = escapes.tensors_in(values)
            is_large = self._largest(tensors) >= self._least_size
        except (Unrecordable, RuntimeError):
            return self._pending.flush()
        storages = [tensor.untyped_storage() for tensor in tensors]
        # A storage that cannot be resized may borrow the memory of another.
        is_contained = escapes.touches_only_its_arguments(func) and all([x.resizable() for x in storages])
        # Held-back ops keep their operands alive, which after a large op would be its results.
        if not is_contained or (is_large and func not in SPELLINGS):
            return self._pending.flush()
        self._pending.flush_for(storages)
        if is_large:
            self._pending.new_bytes += max([storage.nbytes() for storage in storages])

    def _defer(self, func: Any, values: Sequence[Any], keywords: dict[str, Any]) -> Tensor | None:
        """Returns the call's result, or None if torch must make the call now."""
        call, pending = self._recogniser.call_of(func, values, keywords), self._pending
        is_single = call.size == 1
        if call.size < self._least_size and not (is_single and pending.runs):
            return None
        tensors = [values[at] for at in call.tensor_places]
        storages = [tensor.untyped_storage() for tensor in tensors]
        # Work on single values is held back only if it follows from a held-back reduction.
        if is_single and not any(map(pending.is_written, storages)):
            return None
        if (effect := call.effect) is None or dispatching.alters_ops(self._dispatch_depth):
            return None
        if torch.is_grad_enabled() and any(tensors[at].requires_grad for at in effect.differentiated):
            return None
        if not effect.is_fusable:
            return tensors[0] if effect.returns_first_operand else None
        numbers = [values[at] for at in call.number_places]
        if not all(map(effect.takes_number, numbers)) or not all([x.resizable() for x in storages]):
            return None
        for at in effect.written:
            target, storage = tensors[at], storages[at]
            if storages.count(storage) > 1 and any(
                x is storage and tensor is not target for tensor, x in zip(tensors, storages)
            ):
                return None
            # Such a value may be a total over all parameters, or a counter that the step will read.
            if effect.form.layouts[at].size == 1 and not pending.is_written(storage):
                return None
        result = pending.add(effect, tensors, storages, numbers)
        if effect.written:
            self._bump_versions([result])
        return result

    def _unroll(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        layout_of = self._recogniser.layout_of
        call = foreach.Unrolled(func, args, kwargs, lambda x: isinstance(x, (list, tuple)), layout_of)
        tensors = escapes.tensors_in(call.lists)
        is_small = self._largest(tensors) < self._least_size
        is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        if len(set(map(len, call.lists))) > 1 or is_recorded or not tensors:
            raise Unrecordable("torch must judge this call")
        if is_small and not any(self._pending.is_written(x.untyped_storage()) for x in tensors):
            raise Unrecordable("its tensors are small")
        self.tally.calls += len(call.lists[0])
        results = tuple([self._handle(*call.call_for(items)) for items in zip(*call.lists)])
        return call.lists[0] if call.is_in_place else results
