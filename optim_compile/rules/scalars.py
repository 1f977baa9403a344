"""A number of a rule that the host cannot read: it is being traced, lies on a device or has a gradient."""

import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy
import torch

from optim_compile.polyfills.routing import route

# A 0-d tensor, or a list of them that acts like one.
Held = Any
_KINDS = (bool, int, float)
_NUMPY = (numpy.generic, numpy.ndarray)
_NUMBERS = (float, int, numpy.floating, numpy.integer, numpy.bool_)


def as_python(value: Any) -> Any:
    """NumPy's scalars have an arithmetic of their own, in which two truths add up to one."""
    return value.item() if isinstance(value, _NUMPY) else value


@lru_cache(maxsize=256)
def unusual_places(*kinds: type) -> tuple[int, ...]:
    """Given the types of some values, the places of those that are neither a `float` nor an `int`."""
    return tuple(place for place, kind in enumerate(kinds) if kind is not float and kind is not int)


def is_number(value: Any) -> bool:
    return type(value) is Scalar or isinstance(value, _NUMBERS)


def _kind_of(number: Any) -> type:
    if isinstance(number, Scalar):
        return number.kind
    return bool if isinstance(number, bool) else int if isinstance(number, int) else float


def _as_real(number: Any) -> Held:
    """A Python number stays one."""
    if not isinstance(number, Scalar):
        return float(number)
    if number.kind is not bool:
        return number.held
    return number.held.to(torch.float32 if number.held.device.type == "mps" else torch.float64)


class Scalar:
    """Computes as Python's `bool`, `int` and `float` do, which a bare tensor would not.

    It never changes in place. An integer is held as a floating-point number.
    """

    __slots__ = ("held", "kind")
    __array_ufunc__ = None  # so that a NumPy scalar on the left leaves the operation to this class

    def __init__(self, held: Held, kind: type = float) -> None:
        self.held, self.kind = held, kind

    @classmethod
    def of(cls, held: Held) -> "Scalar":
        """On a device the dtype stays, since float64 would take foreach ops off their fast path."""
        return cls(held.double() if held.dtype != torch.float64 and held.device.type == "cpu" else held)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = without_scalars(args, kwargs or {})
        has_lists = any(hasattr(x, "tensors") for x in (*args, *kwargs.values()))  # they route by themselves
        if not has_lists and (found := route(func.__name__, args, kwargs)):
            return found.polyfill(*found.args, **found.kwargs)
        return func(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.held, name)

    def truth(self) -> "Scalar":
        return self if self.kind is bool else Scalar(self.held != 0, bool)

    def __bool__(self) -> bool:
        return bool(self.held)

    def __float__(self) -> float:
        return float(self.held)

    def __int__(self) -> int:
        return int(self.held)

    def _unary(self, held: Held) -> "Scalar":
        return Scalar(held, float if self.kind is float else int)

    def __pos__(self) -> "Scalar":
        return self._unary(_as_real(self) * 1)

    def __neg__(self) -> "Scalar":
        return self._unary(-_as_real(self))

    def __abs__(self) -> "Scalar":
        return self._unary(abs(_as_real(self)))

    def __invert__(self) -> "Scalar":
        if self.kind is float:
            raise TypeError("bad operand type for unary ~: 'float'")
        return self._unary(-1 - _as_real(self))

    def __floor__(self) -> "Scalar":
        return Scalar(torch.floor(_as_real(self)), int)

    def __ceil__(self) -> "Scalar":
        return Scalar(torch.ceil(_as_real(self)), int)

    def __round__(self) -> "Scalar":
        return Scalar(torch.round(_as_real(self)), int)

    __hash__ = None  # type: ignore[assignment]


def _like(number: Held | float, other: Held) -> Held:
    """`number` in the form of `other`. Lists have a foreach op for a power, but none for a fill."""
    return other**0 * number if isinstance(number, float) else number


def _modulo(a: Held | float, b: Held | float) -> Held:
    """With the sign of `b`."""
    rest = torch.fmod(_like(a, b), _like(b, a))
    return torch.where((rest != 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def _floor_divide(a: Held | float, b: Held | float) -> Held:
    return ((a - _modulo(a, b)) / _like(b, a) + 0.5).floor()


def _divide(a: Held | float, b: Held | float) -> Held:
    """Torch's own `number / tensor` multiplies by a reciprocal, so 49 / 49 would not be 1."""
    return _like(a, b) / b


def _arithmetic(op: Callable[..., Held], narrowest: type = int) -> Callable[[Any, Any], Scalar]:
    def apply(a: Any, b: Any) -> Scalar:
        is_float = narrowest is float or _kind_of(a) is float or _kind_of(b) is float
        return Scalar(op(_as_real(a), _as_real(b)), float if is_float else int)

    return apply


def _comparison(op: Callable[..., Held]) -> Callable[[Any, Any], Scalar]:
    return lambda a, b: Scalar(op(_as_real(a), _as_real(b)), bool)


def _bitwise(op: Callable[..., Held]) -> Callable[[Any, Any], Scalar]:
    def apply(a: Any, b: Any) -> Scalar:
        kinds = set(map(_kind_of, (a, b)))
        if float in kinds:
            raise TypeError("a bitwise operator does not take a float")
        if kinds == {bool}:
            return Scalar(op(*(x.held if isinstance(x, Scalar) else x for x in (a, b))), bool)
        integers = (x.held.long() if isinstance(x, Scalar) else int(x) for x in (a, b))
        return Scalar(op(*integers).double(), int)

    return apply


def _define(name: str, apply: Callable[[Any, Any], Scalar], is_reflected: bool = False) -> None:
    def method(self: Scalar, other: Any) -> Scalar:
        if not is_number(other):
            return NotImplemented
        other = as_python(other)
        return apply(other, self) if is_reflected else apply(self, other)

    setattr(Scalar, f"__r{name}__" if is_reflected else f"__{name}__", method)


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _define(_name, _comparison(getattr(operator, _name)))
for _name, _apply in {
    **{name: _arithmetic(getattr(operator, name)) for name in ("add", "sub", "mul")},
    **{name: _bitwise(getattr(operator, f"__{name}__")) for name in ("and", "or", "xor")},
    "truediv": _arithmetic(_divide, float),
    "pow": _arithmetic(operator.pow, float),
    "mod": _arithmetic(_modulo),
    "floordiv": _arithmetic(_floor_divide),
}.items():
    _define(_name, _apply)
    _define(_name, _apply, is_reflected=True)


def choose(condition: Scalar, chosen: Any, otherwise: Any) -> Scalar:
    """`chosen if condition else otherwise`, for two numbers."""
    chosen, otherwise = as_python(chosen), as_python(otherwise)
    kind = max(map(_kind_of, (chosen, otherwise)), key=_KINDS.index)
    first, second = _as_real(chosen), _as_real(otherwise)
    if isinstance(first, float) and isinstance(second, float):  # torch would make float32 of the two
        first = _like(first, _as_real(condition))
    held = torch.where(condition.held, first, second)
    return Scalar(held != 0 if kind is bool else held, kind)


def _is_real_tensor(value: Any) -> bool:
    return not is_number(value) and hasattr(value, "dtype") and value.dtype.is_floating_point


def without_scalars(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """A torch op's arguments, with each `Scalar` as a tensor that promotes as its number would."""
    meets_reals = any(map(_is_real_tensor, (*args, *kwargs.values())))
    is_foreach = bool(args) and isinstance(args[0], (list, tuple))

    def unwrap(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return type(value)(x.held if isinstance(x, Scalar) else x for x in value)
        if not isinstance(value, Scalar):
            return value
        if meets_reals or value.kind is bool or is_foreach:
            return value.held
        return value.held.to(torch.get_default_dtype() if value.kind is float else torch.int64)

    return list(map(unwrap, args)), {key: unwrap(value) for key, value in kwargs.items()}
