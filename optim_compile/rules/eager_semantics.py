"""Makes a traced rule see what it sees in eager.

A traced tensor is float32 or float64 whatever it is stored as. So each torch call first runs for real, on
small stand-ins of the true dtypes. That gives the dtype of its result, whether the result is a copy, what
it wrote to, and the answer if it was a question.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from optim_compile.adapters import tracing
from optim_compile.adapters.tracing import leaves, map_leaves
from optim_compile.lowerings.ir.program import LoweringError

from .generators import trace_function
from .ops import mean_square, squared_norm
from .scalars import Scalar, is_number

DRAWS = "it draws random numbers"
_HALF = (torch.bfloat16, torch.float16)
_DTYPE_QUERIES = {"dtype", "itemsize", "element_size", "result_type"} | {
    f"is_{kind}" for kind in ("floating_point", "complex", "signed", "conj", "neg")
}
_DEVICE_QUERIES = {"device", "get_device", *(f"is_{kind}" for kind in ("cpu", "cuda", "meta", "mps", "xpu"))}
_LAYOUT_QUERIES = {"layout", "is_sparse"}
_COMPARISONS = {
    *("eq", "ne", "lt", "le", "gt", "ge", "not_equal", "less", "less_equal", "greater", "greater_equal")
}


def _name_of(func: Any) -> str:
    """A property's name, or a function's without its underscores."""
    name = func.__name__
    return func.__self__.__name__ if name in ("__get__", "__set__") else name.strip("_")


def _is_everything(index: object) -> bool:
    return index is ... or (isinstance(index, slice) and index == slice(None))


def _has_dimensions(stand_in: Tensor) -> bool:
    with tracing.untraced():
        return stand_in.dim() > 0


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype).float()


class EagerSemantics(TorchFunctionMode):
    """`dtypes` pairs each traced input with the dtype that it has in eager."""

    def __init__(
        self, dtypes: Sequence[tuple[Tensor, torch.dtype]], device: torch.device, is_sparse: bool
    ) -> None:
        super().__init__()
        self._dtypes = {id(tensor): (tensor, dtype) for tensor, dtype in dtypes}
        self._device, self._is_sparse = device, is_sparse
        self._is_in_op = False
        self._refusal: Exception | None = None

    @contextmanager
    def applied(self) -> Iterator[None]:
        inputs = [tensor for tensor, _ in self._dtypes.values()]
        try:
            with tracing.reporting_lookups(inputs, self._on_lookup), self:
                yield
        finally:
            if self._refusal is not None:  # even if the rule has caught it and gone another way
                raise self._refusal

    def _on_lookup(self, what: str) -> None:
        if not self._is_in_op:
            self._refuse(f"it asks a tensor for {what}, which may differ from one parameter to the next")

    def _refuse(self, reason: str) -> NoReturn:
        self._refusal = self._refusal or LoweringError(reason)
        raise self._refusal

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self._is_in_op = True
        try:
            with trace_function(None):
                return self._call(func, args, kwargs or {})
        except Exception as error:
            self._refusal = self._refusal or error
            raise
        finally:
            self._is_in_op = False

    def _call(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, operands = _name_of(func), leaves((args, kwargs))
        tensors = {id(x): x for x in operands if isinstance(x, Tensor)}
        if not tensors.keys() <= self._dtypes.keys():
            self._refuse("it uses a tensor that is neither a parameter, a gradient nor state")
        if name in _DEVICE_QUERIES:
            with tracing.untraced():
                return func(torch.empty(0, device=self._device))
        if name in ("data", "detach") and func.__name__ != "__set__":
            return args[0]  # a write through a real alias would escape the trace
        if name in ("getitem", "setitem") and not _is_everything(args[1]):
            self._refuse("it indexes a tensor, which depends on its shape")
        if name == "getitem":
            return args[0]
        if func.__name__ == "__set__" or name == "view":
            self._refuse(f"it reinterprets or rebinds a tensor, through `{name}`")
        args, kwargs = map_leaves(
            lambda x: torch.device("cpu") if x == self._device else x, (args, kwargs), torch.device
        )

        answer, stand_ins, written = self._run_on_stand_ins(func, args, kwargs, tensors)
        if name in _DTYPE_QUERIES or (name in _LAYOUT_QUERIES and not self._is_sparse):
            return answer
        args, kwargs = _as_traced(name, args, kwargs, stand_ins)
        result = (torch.zeros_like if func is torch.empty_like else func)(*args, **kwargs)
        for key in written:
            if (dtype := self._dtypes[key][1]) in _HALF:
                tensors[key].copy_(_rounded(tensors[key], dtype))
        if func in (squared_norm, mean_square) and is_number(answer):
            return self._noted(result.held if isinstance(result, Scalar) else result, result.dtype)
        if tensors and not written and not any(isinstance(x, Tensor) for x in leaves(answer)):
            self._refuse(f"it asks a tensor for `{name}`, which may differ from one parameter to the next")

        originals = {id(stand_in): tensors[key] for key, stand_in in stand_ins.items()}

        def like(traced: Any, eager: Any) -> Any:
            if not isinstance(eager, Tensor):
                return traced
            if id(eager) in originals:
                return originals[id(eager)]
            if tracing.is_view(eager):
                self._refuse(f"it takes a view with `{name}`, which is not an elementwise op")
            return self._noted(
                _held_as(traced.clone() if id(traced) in tensors else traced, eager), eager.dtype
            )

        if isinstance(result, (list, tuple)) and isinstance(answer, (list, tuple)):
            return type(result)(list(map(like, result, answer)))
        return like(result, answer)

    def _noted(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        self._dtypes[id(tensor)] = tensor, dtype
        return tensor

    def _run_on_stand_ins(
        self,
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        tensors: dict[int, Tensor],
    ) -> tuple[Any, dict[int, Tensor], list[int]]:
        """Returns the result, the stand-in of each tensor, and the tensors that were written to."""
        with tracing.untraced(), tracing.refusing_random_ops(lambda: self._refuse(DRAWS)):
            stand_ins = {
                key: torch.ones(tensor.shape, dtype=self._dtypes[key][1], device="cpu")
                for key, tensor in tensors.items()
            }

            def run(number_for: Callable[[Scalar], Any]) -> Any:
                given = map_leaves(lambda x: stand_ins[id(x)], (args, kwargs), Tensor)
                eager_args, eager_kwargs = map_leaves(number_for, given, Scalar)
                return func(*eager_args, **eager_kwargs)

            try:
                answer = run(lambda scalar: scalar.kind(1))
            except TypeError:  # the op wants a tensor, which a scalar is on some eager paths
                answer = run(lambda scalar: torch.ones((), dtype=scalar.held.dtype, device="cpu"))
            return answer, stand_ins, [key for key, x in stand_ins.items() if tracing.was_written(x)]


def _as_traced(
    name: str, args: Sequence[Any], kwargs: dict[str, Any], stand_ins: dict[int, Tensor]
) -> tuple[Sequence[Any], dict[str, Any]]:
    """The arguments that make an op on float32 do what it does on half precision."""
    with_elements = [x for x in stand_ins.values() if _has_dimensions(x)]
    dtypes = {x.dtype for x in with_elements or stand_ins.values()}
    if len(dtypes) == 1 and (dtype := dtypes.pop()) in _HALF:
        if name in _COMPARISONS:  # torch compares in the dtype of the tensor
            args = [_rounded_operand(x, dtype) for x in args]
        elif name == "nan_to_num":
            limits = torch.finfo(dtype)
            given = dict(zip(("nan", "posinf", "neginf"), args[1:])) | kwargs
            defaults = {"posinf": limits.max, "neginf": limits.min}
            args, kwargs = args[:1], defaults | {key: x for key, x in given.items() if x is not None}
    return map_leaves(lambda x: torch.float32 if x in _HALF else x, (args, kwargs), torch.dtype)


def _rounded_operand(x: object, dtype: torch.dtype) -> Any:
    if isinstance(x, (Scalar, Tensor)):
        return _rounded(x.held if isinstance(x, Scalar) else x, dtype)
    with tracing.untraced():
        return torch.tensor(x, dtype=dtype, device="cpu").item()


def _held_as(traced: Tensor, eager: Tensor) -> Tensor:
    """Rounded as eager's result is. One number for a whole tensor may stay wider."""
    if eager.dtype in _HALF:
        return _rounded(traced, eager.dtype)
    if traced.dtype == torch.float64 and eager.is_floating_point() and not _has_dimensions(eager):
        return traced
    return traced.to(eager.dtype)
