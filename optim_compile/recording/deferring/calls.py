"""Recognises the torch calls of a running step. Each form of call is decoded only once."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from optim_compile.adapters import dispatching
from optim_compile.runtime import memory
from optim_compile.runtime.checks import checks, freed_error

from ..fusion.effects import Effect, effect_of
from ..fusion.forms import POWERS, SPELLINGS, Form, Reader, Unrecordable, form_of
from ..fusion.layout import Layout, is_plain

_MOST_ENTRIES = 1 << 14
_MOST_VARIANTS = 8


class KnownCall:
    """A form of call, and where its tensors and numbers are among the values of its arguments."""

    def __init__(self, form: Form, values: Sequence[Any]) -> None:
        self._form, self.size = form, max([layout.size for layout in form.layouts], default=0)
        self._types = list(map(type, values))  # Their addresses are in its key, so they must stay alive.
        self.tensor_places, self.number_places = form.places
        if not form.layouts or len(self.tensor_places) < len(form.layouts):
            raise Unrecordable("it takes no tensor, or a list of them")
        # The value of an exponent decides whether it is part of the form.
        is_power = SPELLINGS[form.function].name in POWERS
        slots = self.tensor_places if is_power else self.tensor_places + self.number_places
        self.literals = [(at, value) for at, value in enumerate(values) if at not in slots]

    @cached_property
    def effect(self) -> Effect | None:
        try:
            return effect_of(self._form)
        except Unrecordable:
            return None


# Each entry holds the tensor's type, whose address is in the key.
_layouts: dict[Hashable, tuple[type, Layout | None]] = {}
_calls: dict[Hashable, list[KnownCall]] = {}  # The calls under one key differ in their literals.


class Recogniser:
    def __init__(self, name: str) -> None:
        self._name, self._describe = name, checks().layouts

    def layout_of(self, value: Any) -> Layout | None:
        """Returns None for what is no tensor."""
        if not isinstance(value, Tensor):
            return None
        if (entry := _layouts.get(key := self._describe(value))) is None:
            if is_plain(value) and not memory.fits_storage(value):
                raise freed_error(self._name)
            if len(_layouts) > _MOST_ENTRIES:
                _layouts.clear()
            is_usable = is_plain(value) and not value.is_inference()
            entry = _layouts[key] = type(value), Layout.of(value) if is_usable else None
        if entry[1] is None:
            raise Unrecordable("a tensor has no plain storage")
        return entry[1]

    def call_of(self, function: Any, values: Sequence[Any], keywords: dict[str, Any]) -> KnownCall:
        """`values` are the positional arguments, and then those of the keywords."""
        settings = torch.get_default_dtype(), dispatching.autocast_dtypes()
        key = function, self._describe(*values), settings, *keywords
        for call in _calls.get(key, ()):
            for at, literal in call.literals:
                if values[at] != literal:
                    break
            else:
                return call
        args = values[: len(values) - len(keywords)]
        call = KnownCall(form_of(function, args, keywords, Reader(self.layout_of))[0], values)
        # The key does not tell what is in a container.
        if not any(isinstance(value, (list, tuple, slice)) for value in values):
            if len(_calls) > _MOST_ENTRIES:
                _calls.clear()
            _calls[key] = [call, *_calls.get(key, ())][:_MOST_VARIANTS]
        return call
