"""A list that acts like one tensor, so that a per-parameter rule runs through `torch._foreach_*`."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import repeat, starmap
from typing import Any

import torch
from torch import Tensor

from optim_compile.adapters.distributed import is_dtensor
from optim_compile.polyfills import tensor_ops
from optim_compile.rules.ops import mean_square, squared_norm
from optim_compile.rules.scalars import Scalar, as_python, without_scalars

# Ops whose foreach form takes one 0-d tensor, and takes it on its fast path.
_TAKE_A_TENSOR = ("mul", "mul_", "div", "div_")
# On a CPU these make a tensor of a number and cast it, again for each tensor of the list.
_WRAP_A_NUMBER = (*_TAKE_A_TENSOR, "add", "add_")
_PLAIN = (Tensor, torch.nn.Parameter)
# Ops whose foreach form returns something else than the method of that name.
_FALSE_FRIENDS = ("max", "norm")
_MISSING = object()


@cache
def _foreach_op(name: str) -> Callable[..., Any] | None:
    return None if name in _FALSE_FRIENDS else getattr(torch, f"_foreach_{name}", None)


class TensorList:
    __slots__ = ("tensors",)
    __array_ufunc__ = None  # so that a NumPy scalar on the left leaves the operation to this class
    __hash__ = None  # type: ignore[assignment]
    uses_foreach = True

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.tensors = tensors

    @property
    def dtype(self) -> torch.dtype:
        return self.tensors[0].dtype

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    @property
    def data(self) -> "TensorList":
        return self.detach()

    def _each(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        values = (*args, *kwargs.values())
        rows = zip(*[value.tensors if isinstance(value, TensorList) else repeat(value) for value in values])
        if kwargs:
            results = [function(*row[: len(args)], **dict(zip(kwargs, row[len(args) :]))) for row in rows]
        else:
            results = list(starmap(function, rows))
        return self._gathered(results, function.__name__)

    def _gathered(self, results: list[Any], name: str) -> Any:
        """A list of tensors, or else the answer that all tensors gave to a question."""
        if isinstance(results[0], Tensor):
            return type(self)(results)
        if isinstance(results[0], Scalar):
            return type(self)([result.held for result in results])
        if results.count(results[0]) == len(results):
            return results[0]
        if all(isinstance(result, (int, float)) for result in results):
            numbers = torch.tensor(results, dtype=torch.float64, device=self.device)
            return Scalar(ScalarList(numbers), float if isinstance(results[0], float) else int)
        raise TypeError(f"`{name}` differs between parameters, so this rule needs foreach=False")

    def _foreach_argument(self, name: str, value: object) -> Any:
        if isinstance(value, TensorList):
            return value.tensors
        if type(value) is float and name in _WRAP_A_NUMBER and len(self.tensors) > 2:
            first = self.tensors[0]
            if first.is_cpu and first.dtype in (torch.float32, torch.float64) and type(first) in _PLAIN:
                value = torch.tensor(value, dtype=first.dtype, device="cpu")
        if type(value) is not float and isinstance(value, Tensor) and name not in _TAKE_A_TENSOR:
            return [value] * len(self.tensors)
        return value

    def _call(self, name: str, *args: object, **kwargs: object) -> "TensorList":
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
            each = self._each(getattr(Tensor, name), (self, *args), kwargs)
            is_same = name[-1] == "_" or (isinstance(each, TensorList) and each.tensors[0] is self.tensors[0])
            return self if is_same else each
        return self if name[-1] == "_" else type(self)(result)

    def to(self, *args: object, **kwargs: object) -> "TensorList":
        return self if args == (self.dtype,) and not kwargs else self._call("to", *args, **kwargs)

    def _squared_norms(self, are_means: bool) -> "TensorList":
        wide = torch.float32 if self.dtype == torch.float16 else None
        norms = torch._foreach_norm(list(self.tensors), dtype=wide)
        counts = [max(tensor.numel(), 1) for tensor in self.tensors] if are_means else None
        if counts and not norms[0].is_cpu:  # sending the counts to a card would make the host wait
            torch._foreach_div_(norms, [count**0.5 for count in counts])
        wide = torch.float64 if norms[0].is_cpu else torch.promote_types(self.dtype, torch.float32)
        squares = torch.stack(norms).to(wide).square_()
        return ScalarList(squares.div_(squares.new_tensor(counts)) if counts and squares.is_cpu else squares)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if callable(getattr(Tensor, name, None)):
            setattr(TensorList, name, _method(name))  # the next look-up is an ordinary one
            return getattr(self, name)
        values = [getattr(tensor, name, _MISSING) for tensor in self.tensors]
        if values[0] is _MISSING and values.count(_MISSING) == len(values):
            raise AttributeError(f"a tensor has no attribute `{name}`")
        return self._gathered(values, name)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> "TensorList":
        args, kwargs = _for_torch(args, kwargs or {})
        is_whole = func is squared_norm or (func is mean_square and args[1] is None)
        if is_whole and not is_dtensor(args[0].tensors[0]):
            return args[0]._squared_norms(are_means=func is mean_square)
        if args and isinstance(args[0], TensorList) and _foreach_op(func.__name__):
            return args[0]._call(func.__name__, *args[1:], **kwargs)
        first = next(arg for arg in (*args, *kwargs.values()) if isinstance(arg, TensorList))
        return first._each(func, args, kwargs)

    def __bool__(self) -> bool:
        raise TypeError("a rule cannot branch on a run-time value; use optim_compile.where")

    def __pos__(self) -> "TensorList":
        return self

    def _rsub(self, other: object) -> "TensorList":
        return self.neg().add_(other) if self.dtype.is_floating_point else self.neg().add(other)

    def _rdiv(self, other: object) -> "TensorList":
        return self.reciprocal().mul_(other)

    def _rpow(self, base: object) -> "TensorList":
        if not self.dtype.is_floating_point or isinstance(base, Tensor):
            return self._each(pow, (base, self), {})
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

    @property
    def device(self) -> torch.device:
        return self.vector.device

    def _each(
        self, function: Callable[..., Tensor], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> TensorList:
        lists = [value for value in (*args, *kwargs.values()) if isinstance(value, TensorList)]
        for other in lists:
            if not isinstance(other, ScalarList):
                return other._each(function, args, kwargs)
        keywords = {key: getattr(v, "vector", v) for key, v in kwargs.items()}
        return ScalarList(function(*[getattr(value, "vector", value) for value in args], **keywords))

    def _call(self, name: str, *args: object, **kwargs: object) -> TensorList:
        return self._each(getattr(Tensor, name), (self, *args), kwargs)

    def _rpow(self, base: object) -> TensorList:
        return self._each(pow, (base, self), {})


def _for_torch(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    has_scalar = Scalar in map(type, args) or (kwargs and Scalar in map(type, kwargs.values()))
    return without_scalars(args, kwargs) if has_scalar else (args, kwargs)


def _method(name: str) -> Callable[..., TensorList]:
    def method(self: TensorList, *args: object, **kwargs: object) -> TensorList:
        if Scalar in map(type, args) or (kwargs and Scalar in map(type, kwargs.values())):
            (_, *operands), kwargs = without_scalars((self, *args), kwargs)
            return self._call(name, *operands, **kwargs)
        return self._call(name, *args, **kwargs)

    return method


def _vector_operator(name: str) -> Callable[..., TensorList]:
    """A short cut for the maths on scalars, which is most of the ops of a rule with norms."""
    on_vector, in_general = getattr(Tensor, name), getattr(TensorList, name)

    def operator(self: ScalarList, other: object) -> TensorList:
        if type(other) is float:
            return ScalarList(on_vector(self.vector, other))
        if type(other) is ScalarList:
            return ScalarList(on_vector(self.vector, other.vector))
        return in_general(self, other)

    return operator


def _reflected(apply: Callable[[Any, Any], TensorList]) -> Callable[..., TensorList]:
    return lambda self, other: apply(*_for_torch((self, as_python(other)), {})[0])


for _symbol, _name in {
    **{
        symbol: symbol
        for symbol in ("add", "sub", "mul", "pow", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge")
    },
    **{"radd": "add", "rmul": "mul", "truediv": "div", "mod": "remainder", "floordiv": "floor_divide"},
    **{"iadd": "add_", "isub": "sub_", "imul": "mul_", "itruediv": "div_", "ipow": "pow_"},
    **{"imod": "remainder_", "ifloordiv": "floor_divide_", "invert": "bitwise_not"},
    **{f"{side}{op}": f"bitwise_{op}" for op in ("and", "or", "xor") for side in ("", "r")},
    **{f"i{op}": f"bitwise_{op}_" for op in ("and", "or", "xor")},
}.items():
    setattr(TensorList, f"__{_symbol}__", _method(_name))
for _symbol, _apply in {
    "rsub": lambda self, other: self._rsub(other),
    "rtruediv": lambda self, other: self._rdiv(other),
    "rpow": lambda self, other: self._rpow(other),
    "rmod": lambda self, other: self._each(Tensor.__rmod__, (self, other), {}),
    "rfloordiv": lambda self, other: self._each(Tensor.__rfloordiv__, (self, other), {}),
}.items():
    setattr(TensorList, f"__{_symbol}__", _reflected(_apply))
for _symbol in ("add", "radd", "sub", "mul", "rmul", "truediv", "pow", "and", "or", "eq", "ne", "lt", "gt"):
    setattr(ScalarList, f"__{_symbol}__", _vector_operator(f"__{_symbol}__"))
