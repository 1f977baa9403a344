"""A list that acts like one tensor, so that a per-parameter rule runs through `torch._foreach_*`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..polyfills import tensor_ops

# Ops whose foreach form takes one 0-d tensor, and takes it on its fast path.
_TAKE_A_TENSOR = ("mul", "mul_", "div", "div_")
# Ops whose foreach form returns something else than the method of that name.
_FALSE_FRIENDS = ("max", "norm")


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
        def at(value: Any, index: int) -> Any:
            return value.tensors[index] if isinstance(value, TensorList) else value

        return type(self)(
            [
                function(*[at(arg, index) for arg in args], **{k: at(v, index) for k, v in kwargs.items()})
                for index in range(len(self.tensors))
            ]
        )

    def _foreach_argument(self, name: str, value: Any) -> Any:
        if isinstance(value, TensorList):
            return value.tensors
        if isinstance(value, Tensor) and name not in _TAKE_A_TENSOR:
            return [value] * len(self.tensors)
        return value

    def _suits_foreach(self, name: str, args: Sequence[Any]) -> bool:
        if name in ("lerp", "lerp_") and getattr(args[1], "dtype", self.dtype) != self.dtype:
            return False  # the foreach form wants weights in the list's own dtype, which would round them
        return self.uses_foreach and name not in _FALSE_FRIENDS

    def _call(self, name: str, *args: Any, **kwargs: Any) -> "TensorList":
        if any(isinstance(kwargs.get(key), (Tensor, TensorList)) for key in tensor_ops.SCALAR_KEYWORDS):
            return tensor_ops.BY_NAME[name](self, *args, **kwargs)
        if "alpha" in kwargs and not isinstance(args[0], (Tensor, TensorList)):
            return self._call(name, args[0] * kwargs["alpha"])
        foreach = getattr(torch, f"_foreach_{name}", None) if self._suits_foreach(name, args) else None
        if foreach is None or not all(key in tensor_ops.SCALAR_KEYWORDS for key in kwargs):
            result = self._each(getattr(Tensor, name), (self, *args), kwargs).tensors
        else:
            result = foreach(self.tensors, *[self._foreach_argument(name, arg) for arg in args], **kwargs)
        return self if name.endswith("_") else type(self)(result)

    def __getattr__(self, name: str) -> Callable[..., "TensorList"]:
        if name.startswith("_") or not callable(getattr(Tensor, name, None)):
            raise AttributeError(f"a rule sees elements only, so it cannot read `{name}`")
        return lambda *args, **kwargs: self._call(name, *args, **kwargs)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> "TensorList":
        kwargs = kwargs or {}
        if isinstance(args[0], TensorList) and hasattr(torch, f"_foreach_{func.__name__}"):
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


def _operator(name: str) -> Callable[..., TensorList]:
    return lambda self, *other: self._call(name, *other)


for _symbol, _name in {
    **{
        symbol: symbol
        for symbol in ("add", "sub", "mul", "pow", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge")
    },
    **{"radd": "add", "rmul": "mul", "truediv": "div"},
    **{"iadd": "add_", "isub": "sub_", "imul": "mul_", "itruediv": "div_"},
    **{"and": "bitwise_and", "or": "bitwise_or", "invert": "bitwise_not"},
}.items():
    setattr(TensorList, f"__{_symbol}__", _operator(_name))
