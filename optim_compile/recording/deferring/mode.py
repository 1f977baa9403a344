"""Sees each torch call of a running step, and either holds it back or first runs what it depends on."""

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from optim_compile.adapters import dispatching
from optim_compile.runtime import memory
from optim_compile.runtime.checks import checks, freed_error

from ..costs import Tally
from ..fusion import foreach
from ..fusion.effects import effect_of
from ..fusion.forms import SPELLINGS, Reader, Unrecordable, form_of
from ..fusion.layout import Layout, is_plain
from . import escapes
from .pending import Pending, Plans

_MOST_LAYOUTS = 1 << 14
_layouts: dict[Hashable, tuple[type, Layout | None]] = {}  # It holds the type, whose address is in the key.


def _tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors_in(value)


class Deferral(TorchFunctionMode):
    """Serves one step. Ops on fewer than `least_size` elements run at once."""

    def __init__(self, name: str, plans: Plans, least_size: int) -> None:
        super().__init__()
        self._name, self._least_size, self.tally = name, least_size, Tally()
        self._pending, self._reader = Pending(plans, self.tally), Reader(self._layout_of)
        self._describe, self._bump_versions = checks().layouts, checks().bump_versions
        self._is_busy = self._is_on = False
        self.has_given_address = False

    def run(self, step: Callable[[], Any]) -> Any:
        with dispatching.before_scripts(self._flush):
            self._start()
            try:
                return step()
            finally:
                self._stop()
                if dispatching.holds_function_mode(self):
                    self.__exit__(None, None, None)

    def _start(self) -> None:
        if not dispatching.holds_function_mode(self):
            self.__enter__()
        self._is_on = True
        sys.setprofile(self._on_event)

    def _stop(self) -> None:
        if self._is_on:
            if sys.getprofile() == self._on_event:
                sys.setprofile(None)
            self._is_on = False
            if dispatching.top_function_mode() is self:
                self.__exit__(None, None, None)
            self._flush()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """A closure runs the model, which must neither miss an update nor pay for the mode."""
        was_on = self._is_on
        self._stop()
        try:
            yield
        finally:
            if was_on:
                self._start()

    def _flush(self) -> None:
        if self._pending.runs and not self._is_busy:
            self._is_busy = True
            try:
                self._pending.flush()
            finally:
                self._is_busy = False

    def _on_event(self, frame: Any, event: str, function: Any) -> None:
        """A C extension can read a tensor's memory, and only a profiler is told that one is called."""
        if event == "c_call" and function is not sys.setprofile and not self._is_busy:
            self.tally.builtin_calls += 1
            if dispatching.starts_dynamo(function):
                self._stop()
            elif self._pending.runs and not escapes.is_harmless(function):
                self._flush()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._is_on or self._is_busy:
            return func(*args, **kwargs)
        self.tally.calls += 1
        if func in escapes.NEED_NO_VALUES:
            return func(*args, **kwargs)
        sys.setprofile(None)
        self._is_busy = True
        try:
            return self._handle(func, args, kwargs)
        finally:
            self._is_busy = False
            if self.has_given_address:
                self._is_on = False
            else:
                sys.setprofile(self._on_event)

    def _layout_of(self, value: Any) -> Layout | None:
        if not isinstance(value, Tensor):
            return None
        if (key := self._describe(value)) not in _layouts:
            if is_plain(value) and not memory.fits_storage(value):
                raise freed_error(self._name)
            if len(_layouts) > _MOST_LAYOUTS:
                _layouts.clear()
            _layouts[key] = (
                type(value),
                Layout.of(value) if is_plain(value) and not value.is_inference() else None,
            )
        if (layout := _layouts[key][1]) is None:
            raise Unrecordable("a tensor has no plain storage")
        return layout

    def _handle(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        try:
            if func in SPELLINGS:
                if (result := self._defer(func, args, kwargs)) is not None:
                    return result
            elif getattr(func, "__name__", "").startswith(foreach.PREFIX) and dispatching.is_native_op(func):
                return self._unroll(func, args, kwargs)
        except Unrecordable:
            pass
        self.has_given_address |= func in escapes.GIVE_ADDRESSES
        if self._pending.runs:
            self._wait_for(func, list(_tensors_in((args, tuple(kwargs.values())))))
        return func(*args, **kwargs)

    def _wait_for(self, func: Any, tensors: list[Tensor]) -> None:
        try:
            size = max([0, *(layout.size for layout in map(self._layout_of, tensors) if layout)])
        except (Unrecordable, RuntimeError):
            return self._pending.flush()
        storages = [tensor.untyped_storage() for tensor in tensors]
        # A storage that cannot be resized may borrow the memory of another. And held-back ops keep
        # their operands alive, which after a large op of torch's would be temporaries of every parameter.
        is_large = size > 1 and size >= self._least_size and func not in SPELLINGS
        if is_large or not (
            escapes.touches_only_its_arguments(func) and all(x.resizable() for x in storages)
        ):
            return self._pending.flush()
        self._pending.flush_for(storages)

    def _defer(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
        first = next(_tensors_in(args), None)
        if first is None or (not self._pending.runs and first.numel() < self._least_size):
            return None
        form, tensors, numbers = form_of(func, args, kwargs, self._reader)
        size, storages = max([x.size for x in form.layouts]), [tensor.untyped_storage() for tensor in tensors]
        if size < max(self._least_size, 2) and (
            size != 1 or not any(map(self._pending.is_written, storages))
        ):
            return None
        effect = effect_of(form)
        if torch.is_grad_enabled() and any(tensors[at].requires_grad for at in effect.differentiated):
            return None
        if effect.results and effect.results[0].is_source and not effect.written:
            return tensors[effect.results[0].source or 0]
        if (
            not effect.is_fusable
            or not all(x.resizable() for x in storages)
            or torch.is_inference_mode_enabled()
        ):
            return None
        if not all(map(effect.takes_number, numbers)) or dispatching.has_transform():
            return None
        for at in effect.written:
            target, storage = tensors[at], storages[at]
            if any(x is storage and tensor is not target for tensor, x in zip(tensors, storages)):
                return None
            if size == 1 and not self._pending.is_written(storage):  # It may be a total over all parameters.
                return None
            self._bump_versions([target])
        self.tally.add_op(effect)
        return self._pending.add(effect, tensors, storages, numbers)

    def _unroll(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        call = foreach.Unrolled(func, args, kwargs, lambda x: isinstance(x, (list, tuple)), self._layout_of)
        tensors = list(_tensors_in(call.lists))
        largest = max([0, *(layout.size for layout in map(self._layout_of, tensors) if layout)])
        is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        if len(set(map(len, call.lists))) > 1 or is_recorded or not tensors:
            raise Unrecordable("torch must judge this call")
        if largest < self._least_size and not any(
            self._pending.is_written(x.untyped_storage()) for x in tensors
        ):
            raise Unrecordable("its tensors are small")
        self.tally.calls += len(call.lists[0])
        results = tuple([self._handle(*call.call_for(items)) for items in zip(*call.lists)])
        return call.lists[0] if call.is_in_place else results
