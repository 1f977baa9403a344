"""A list that acts like one tensor, so that a per-parameter rule runs through `torch._foreach_*`."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import repeat, starmap
from typing import Any

import torch
from torch import Tensor

from ..adapters.distributed import is_dtensor
from ..polyfills import tensor_ops
from ..rule_ops import mean_square, squared_norm

# Ops whose foreach form takes one 0-d tensor, and takes it on its fast path.
_TAKE_A_TENSOR = ("mul", "mul_", "div", "div_")
# On a CPU these make a tensor of a number and cast it, again for each tensor of the list.
_WRAP_A_NUMBER = (*_TAKE_A_TENSOR, "add", "add_")
_PLAIN = (Tensor, torch.nn.Parameter)
# Ops whose foreach form returns something else than the method of that name.
_FALSE_FRIENDS = ("max", "norm")


@cache
def _foreach_op(name: str) -> Callable[..., Any] | None:
    return None if name in _FALSE_FRIENDS else getattr(torch, f"_foreach_{name}", None)


class TensorList:
    __slots__ = ("tensors",)
    uses_foreach = True

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors

    @property
    def dtype(self) -> torch.dtype:
        return self.tensors[0].dtype

    def _each(
        self, function: Callable[..., Tensor], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> "TensorList":
        values = (*args, *kwargs.values())
        rows = zip(*[value.tensors if isinstance(value, TensorList) else repeat(value) for value in values])
        if not kwargs:
            return type(self)(list(starmap(function, rows)))
        return type(self)(
            [function(*row[: len(args)], **dict(zip(kwargs, row[len(args) :]))) for row in rows]
        )

    def _foreach_argument(self, name: str, value: Any) -> Any:
        if isinstance(value, TensorList):
            return value.tensors
        if type(value) is float and name in _WRAP_A_NUMBER and len(self.tensors) > 2:
            first = self.tensors[0]
            if first.is_cpu and first.dtype in (torch.float32, torch.float64) and type(first) in _PLAIN:
                value = torch.tensor(value, dtype=first.dtype, device="cpu")
        if type(value) is not float and isinstance(value, Tensor) and name not in _TAKE_A_TENSOR:
            return [value] * len(self.tensors)
        return value

    def _call(self, name: str, *args: Any, **kwargs: Any) -> "TensorList":
        foreach = _foreach_op(name) if self.uses_foreach else None
        for key, value in kwargs.items():
            if key not in tensor_ops.SCALAR_KEYWORDS:
                foreach = None
            elif isinstance(value, (TensorList, Tensor)):
                return tensor_ops.BY_NAME[name](self, *args, **kwargs)
            elif not isinstance(args[0], (TensorList, Tensor)):
                foreach = None  # the form that takes a number has no alpha
        if name.startswith("lerp") and getattr(args[-1], "dtype", self.dtype) != self.dtype:
            foreach = None  # that form wants weights in the list's own dtype, which would round them
        result = None
        if foreach is not None:
            try:
                operands = [self._foreach_argument(name, arg) for arg in args]
                result = foreach(self.tensors, *operands, **kwargs) or self.tensors
            except NotImplementedError:  # DTensor lacks some foreach ops, and says so before it writes
                if not is_dtensor(self.tensors[0]):
                    raise
        if result is None:
            result = self._each(getattr(Tensor, name), (self, *args), kwargs).tensors
        return self if name[-1] == "_" else type(self)(result)

    def to(self, *args: Any, **kwargs: Any) -> "TensorList":
        return self if args == (self.dtype,) and not kwargs else self._call("to", *args, **kwargs)

    def _squared_norms(self, are_means: bool) -> "TensorList":
        wide = torch.float32 if self.dtype == torch.float16 else None
        norms = torch._foreach_norm(list(self.tensors), dtype=wide)
        counts = [max(tensor.numel(), 1) for tensor in self.tensors] if are_means else None
        if counts and not norms[0].is_cpu:  # sending the counts to a card would make the host wait
            torch._foreach_div_(norms, [count**0.5 for count in counts])
        squares = torch.stack(norms).to(torch.promote_types(self.dtype, torch.float32)).square_()
        return ScalarList(squares.div_(squares.new_tensor(counts)) if counts and squares.is_cpu else squares)

    def __getattr__(self, name: str) -> Callable[..., "TensorList"]:
        if name.startswith("_") or not callable(getattr(Tensor, name, None)):
            raise AttributeError(f"a rule sees elements only, so it cannot read `{name}`")
        setattr(TensorList, name, _method(name))  # the next look-up is an ordinary one
        return getattr(self, name)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> "TensorList":
        kwargs = kwargs or {}
        is_whole = func is squared_norm or (func is mean_square and args[1] is None)
        if is_whole and not is_dtensor(args[0].tensors[0]):
            return args[0]._squared_norms(are_means=func is mean_square)
        if isinstance(args[0], TensorList) and _foreach_op(func.__name__):
            return args[0]._call(func.__name__, *args[1:], **kwargs)
        first = next(arg for arg in (*args, *kwargs.values()) if isinstance(arg, TensorList))
        return first._each(func, args, kwargs)

    def __bool__(self) -> bool:
        raise TypeError("a rule cannot branch on a run-time value; use optim_compile.where")

    def __rsub__(self, other: Any) -> "TensorList":
        return self.neg().add_(other)

    def __rtruediv__(self, other: Any) -> "TensorList":
        return self.reciprocal().mul_(other)

    def __rpow__(self, base: Any) -> "TensorList":
        return type(self)(torch._foreach_pow(self._foreach_argument("pow", base), list(self.tensors)))


class LoopList(TensorList):
    """Plain ops on each tensor. The for-loop path uses it for the polyfills, when scalars are tensors."""

    __slots__ = ()
    uses_foreach = False


class ScalarList(TensorList):
    """A number for each tensor of a list. They lie in one vector, so maths on them all is one op."""

    __slots__ = ("vector",)

    def __init__(self, vector: Tensor) -> None:
        self.vector = vector

    @property
    def tensors(self) -> Sequence[Tensor]:  # type: ignore[override]
        return self.vector.unbind()

    @property
    def dtype(self) -> torch.dtype:
        return self.vector.dtype

    def _each(
        self, function: Callable[..., Tensor], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> TensorList:
        lists = [value for value in (*args, *kwargs.values()) if isinstance(value, TensorList)]
        for other in lists:
            if not isinstance(other, ScalarList):
                return other._each(function, args, kwargs)
        keywords = {key: getattr(v, "vector", v) for key, v in kwargs.items()}
        return ScalarList(function(*[getattr(value, "vector", value) for value in args], **keywords))

    def _call(self, name: str, *args: Any, **kwargs: Any) -> TensorList:
        return self._each(getattr(Tensor, name), (self, *args), kwargs)

    def __rpow__(self, base: Any) -> TensorList:
        return self._each(pow, (base, self), {})


def _method(name: str) -> Callable[..., TensorList]:
    return lambda self, *args, **kwargs: self._call(name, *args, **kwargs)


for _symbol, _name in {
    **{
        symbol: symbol
        for symbol in ("add", "sub", "mul", "pow", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge")
    },
    **{"radd": "add", "rmul": "mul", "truediv": "div"},
    **{"iadd": "add_", "isub": "sub_", "imul": "mul_", "itruediv": "div_"},
    **{"and": "bitwise_and", "or": "bitwise_or", "invert": "bitwise_not"},
}.items():
    setattr(TensorList, f"__{_symbol}__", _method(_name))
