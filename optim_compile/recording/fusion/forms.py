"""A torch call with its tensors and its numbers taken out. Calls of one form have the same effect."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from . import elementwise, reducing
from .layout import Layout

NUMBER_TYPES = frozenset({int, float, numpy.float64, numpy.float32, numpy.int64, numpy.int32})
LITERAL_TYPES = NUMBER_TYPES | {
    *(bool, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format)
}
_SCALES = ("alpha", "beta", "value")
POWERS = ("pow", "ipow")
# A kernel that knows such an exponent needs no call of `pow`.
_SIMPLE_EXPONENTS = (2, 0.5, 3, -0.5, -1, -2, 1, 4)


class Unrecordable(Exception):
    """A call can only be made at once, on its real tensors. The message says why."""


class Spelling(NamedTuple):
    name: str  # It has no underscores at its ends.
    is_method: bool


def mul_in_list(tensor: Tensor, number: float) -> Tensor:
    """In half precision, this form of the op rounds its number where `mul_` does not."""
    torch._foreach_mul_([tensor], number)
    return tensor


def _spellings() -> dict[object, Spelling]:
    found: dict[object, Spelling] = {mul_in_list: Spelling("mul", True)}
    for name in elementwise.NAMES | reducing.NAMES:
        for home, attribute in [(h, a) for h in (torch, Tensor) for a in (name, f"{name}_", f"__{name}__")]:
            if callable(function := getattr(home, attribute, None)) and not isinstance(function, type):
                found[function] = Spelling(name, home is Tensor)
    del found[Tensor.__float__], found[Tensor.__bool__]  # These two read a value.
    linalg = {torch.linalg.vector_norm: "linalg_vector_norm", torch.linalg.norm: "linalg_norm"}
    return found | {function: Spelling(name, False) for function, name in linalg.items()}


SPELLINGS = _spellings()  # A kernel may be able to take over a call of one of these.


@dataclass(frozen=True)
class TensorSlot:
    index: int


@dataclass(frozen=True)
class NumberSlot:
    index: int


_TENSOR, _NUMBER = "tensor", "number"
Encoded = tuple[object, Any]  # This is one argument's type and contents.


def _given(*args: object, **kwargs: object) -> tuple[Any, dict[str, Any]]:
    return args, kwargs


class Form(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Encoded, ...]
    kwargs: tuple[tuple[str, Encoded], ...]
    layouts: tuple[Layout, ...]

    def arguments(self, tensors: Sequence[object], numbers: Sequence[object]) -> tuple[Any, dict[str, Any]]:
        return _caller(self._replace(function=_given))(*[*tensors, *numbers] or [None])

    @property
    def caller(self) -> Callable[..., Any]:
        """Makes the call, given its tensors and then its numbers. With neither, it ignores one argument."""
        return _caller(self)

    @property
    def _encoded(self) -> tuple[Encoded, ...]:
        return (*self.args, *(arg for _, arg in self.kwargs))

    @property
    def number_types(self) -> list[type]:
        return [contents[1] for kind, contents in self._encoded if kind is _NUMBER]

    @property
    def places(self) -> tuple[list[int], list[int]]:
        """Which of its arguments are tensors, and which are numbers. Keywords come last."""
        kinds = list(enumerate(kind for kind, _ in self._encoded))
        return [at for at, kind in kinds if kind is _TENSOR], [at for at, kind in kinds if kind is _NUMBER]


@lru_cache(maxsize=4096)
def _caller(form: Form) -> Callable[..., Any]:
    """Generated, since decoding the arguments at each call would take longer than a small op does."""
    names = {"function": form.function}

    def spell(kind: Any, contents: Any) -> str:
        if kind is _TENSOR or kind is _NUMBER:
            return f"tensor{contents}" if kind is _TENSOR else f"number{contents[0]}"
        if kind in (list, tuple, slice):
            items = "".join(f"{spell(*item)}, " for item in contents)
            return f"[{items}]" if kind is list else f"({items})" if kind is tuple else f"slice({items})"
        names[name := f"literal{len(names)}"] = contents
        return name

    parameters = [f"tensor{at}" for at in range(len(form.layouts))]
    parameters += [f"number{at}" for at in range(len(form.number_types))]
    arguments = [spell(*arg) for arg in form.args]
    if form.kwargs:
        arguments.append(
            "**{" + ", ".join(f"{spell(str, key)}: {spell(*arg)}" for key, arg in form.kwargs) + "}"
        )
    return eval(f"lambda {', '.join(parameters) or '_'}: function({', '.join(arguments)})", names)


class Reader(NamedTuple):
    """How a front end holds tensors and numbers."""

    layout_of: Callable[[Any], Layout | None]  # It returns None for what is no tensor.
    peek: Callable[[Any], Any] = lambda value: value  # It gives a number's present value.
    fix: Callable[[Any], Any] = lambda value: value  # It gives a value that becomes part of the form.


class _Encoder:
    def __init__(self, reader: Reader) -> None:
        self._reader, self.tensors, self.layouts, self.numbers = (
            reader,
            list[Any](),
            list[Layout](),
            list[Any](),
        )

    def __call__(self, value: Any, may_vary: bool = False) -> Encoded:
        reader = self._reader
        if (layout := reader.layout_of(value)) is not None:
            self.tensors.append(value)
            self.layouts.append(layout)
            return _TENSOR, len(self.tensors) - 1
        if may_vary and (kind := type(reader.peek(value))) in NUMBER_TYPES:
            self.numbers.append(value)
            return _NUMBER, (len(self.numbers) - 1, kind)
        kind = type(value := reader.fix(value))
        if kind in LITERAL_TYPES:
            return kind, value
        if kind is list or kind is tuple or kind is torch.Size:
            return list if kind is list else tuple, tuple(map(self, value))
        if kind is slice:
            return slice, tuple(map(self, (value.start, value.stop, value.step)))
        raise Unrecordable(f"a torch call is given a {kind.__name__}")


def form_of(
    function: Any, args: Sequence[Any], kwargs: dict[str, Any], reader: Reader
) -> tuple[Form, list[Any], list[Any]]:
    """Returns the form, and the tensors and numbers that fill its slots."""
    name, encode = SPELLINGS[function].name if function in SPELLINGS else "", _Encoder(reader)
    takes_numbers = name in elementwise.NAMES and name not in elementwise.SIZED_FILLS and name != "nan_to_num"
    if name in POWERS:
        exponent = reader.peek(args[1] if len(args) > 1 else kwargs.get("exponent"))
        takes_numbers = type(exponent) not in NUMBER_TYPES or exponent not in _SIMPLE_EXPONENTS
    elif name == "to":  # Its only number is a device's.
        takes_numbers = False
    positional = tuple([encode(arg, takes_numbers) for arg in args])
    named = tuple(
        [(k, encode(x, k != "device" and (takes_numbers or k in _SCALES))) for k, x in kwargs.items()]
    )
    return Form(function, positional, named, tuple(encode.layouts)), encode.tensors, encode.numbers
