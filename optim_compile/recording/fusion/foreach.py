"""Torch's functions on lists of tensors, as one call for each item."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .forms import Unrecordable, mul_in_list
from .layout import Layout

PREFIX = "_foreach_"
# The keywords of every foreach op, in the order of their positions.
_KEYWORDS = "self other src tensor1 tensors1 tensor2 exponent scalar scalars weight weights value ord".split()  # noqa: SIM905
_RENAMED = {"maximum": "clamp_min", "minimum": "clamp_max"}


class Unrolled:
    def __init__(
        self,
        function: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        is_list: Callable[[Any], bool],
        layout_of: Callable[[Any], Layout | None],
    ) -> None:
        name, self._kwargs = function.__name__.removeprefix(PREFIX), dict(kwargs)
        self._layout_of = layout_of
        self._args = [*args, *(self._kwargs.pop(key) for key in _KEYWORDS if key in kwargs)]
        self._places = [at for at, arg in enumerate(self._args) if is_list(arg)]
        self.lists, self.is_in_place = [self._args[at] for at in self._places], name.endswith("_")
        plain, self._has_scale = name.removesuffix("_"), name.startswith("addc") and len(self._args) == 4
        self._function: Any = getattr(Tensor, _RENAMED.get(plain, plain) + "_" * self.is_in_place, None)
        if plain == "norm" or (plain == "pow" and self._places == [1]):
            self._function = torch.pow if plain == "pow" else torch.linalg.vector_norm
        elif self._places[:1] != [0]:
            self._function = None
        # A tensor in place of a list is one number, except where it holds a scale for each item.
        singles = [x for x in map(layout_of, (*self._args, *self._kwargs.values())) if x is not None]
        if self._function is None or any(x.shape or plain not in ("add", "mul", "div") for x in singles):
            raise Unrecordable(f"it calls `{function.__name__}` in a form that is not known here")

    def call_for(self, items: Sequence[Any]) -> tuple[Any, list[Any], dict[str, Any]]:
        """`items` has one value from each of `lists`."""
        args = self._args.copy()
        for at, item in zip(self._places, items):
            args[at] = item
        if self._function is torch.linalg.vector_norm and len(args) == 3:
            return self._function, args[:2], {"dtype": args[2]}
        if self._function is Tensor.mul_ and len(args) == 2 and self._layout_of(args[1]) is None:
            layout = self._layout_of(args[0])
            return mul_in_list if layout and layout.dtype.itemsize == 2 else Tensor.mul_, args, self._kwargs
        if self._has_scale:
            return self._function, args[:3], {"value": args[3]}
        return self._function, args, self._kwargs
