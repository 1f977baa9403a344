"""`torch._foreach_*` ops with a run-time value for their scalar, written as one op for each tensor."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import tensor_ops
from .tensor_ops import Scalar, with_scalar


def _is_list(value: object) -> bool:
    return isinstance(value, (list, tuple))


def _rows(operands: Sequence[Any]) -> list[tuple[Any, ...]]:
    count = len(operands[0] if _is_list(operands[0]) else operands[1])
    columns = [x if _is_list(x) else [tensor_ops.as_tensor(x)] * count for x in operands]
    if any(len(column) != count for column in columns):
        raise RuntimeError("the lists of a foreach op must have the same length")
    return list(zip(*columns))


def _add(input: Tensor, other: object, alpha: Scalar = None) -> Tensor:
    return (
        with_scalar(torch.add, input, other) if alpha is None else tensor_ops.add(input, other, alpha=alpha)
    )


def _sub(input: Tensor, other: object, alpha: Scalar = None) -> Tensor:
    return (
        with_scalar(torch.sub, input, other) if alpha is None else tensor_ops.sub(input, other, alpha=alpha)
    )


def _addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, value: Scalar) -> Tensor:
    return tensor_ops.addcmul(input, tensor1, tensor2, value=value)


def _addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, value: Scalar) -> Tensor:
    return tensor_ops.addcdiv(input, tensor1, tensor2, value=value)


def _out_of_place(op: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, ...]]:
    def polyfill(*operands: object) -> tuple[Tensor, ...]:
        return tuple([op(*row) for row in _rows(operands)])

    return polyfill


def _needs_autograd(rows: list[tuple[object, ...]]) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(x, Tensor) and x.requires_grad for row in rows for x in row
    )


def _in_place(op: Callable[..., Tensor]) -> Callable[..., Sequence[Tensor]]:
    def polyfill(self: Sequence[Tensor], *operands: object) -> Sequence[Tensor]:
        rows = _rows((self, *operands))
        if not torch.compiler.is_dynamo_compiling() or _needs_autograd(rows):
            for row in rows:
                tensor_ops.store(op, *row)
            return self
        results = [op(*row) for row in rows]
        for result, target in zip(results, self):
            tensor_ops.check_cast(result.dtype, target.dtype)
        torch._foreach_copy_(list(self), results)  # Inductor makes one launch of what a foreach op stores
        return self

    return polyfill


def row_by_row(op: Callable[..., Any], self: Sequence[Tensor], *args: Any, **kwargs: Any) -> Sequence[Tensor]:
    """An in-place foreach op in which each row sees what the rows before it wrote, as in eager."""
    for i in range(len(self)):
        op([self[i]], *[[x[i]] if _is_list(x) else x for x in args], **kwargs)
    return self


_FOR_ONE_TENSOR: dict[str, Callable[..., Tensor]] = {
    "add": _add,
    "sub": _sub,
    "mul": tensor_ops.mul,
    "div": tensor_ops.div,
    "addcmul": _addcmul,
    "addcdiv": _addcdiv,
    "lerp": tensor_ops.lerp,
    "pow": tensor_ops.tensor_to_scalar,
    "clamp_min": tensor_ops.clamp_min,
    "maximum": tensor_ops.maximum,
    "clamp_max": tensor_ops.clamp_max,
    "minimum": tensor_ops.minimum,
}
# Every argument of these is positional, `alpha` too.
BY_NAME: dict[str, Callable[..., Any]] = {
    **{f"_foreach_{name}": _out_of_place(op) for name, op in _FOR_ONE_TENSOR.items()},
    **{f"_foreach_{name}_": _in_place(op) for name, op in _FOR_ONE_TENSOR.items()},
}
scalar_to_tensors = _out_of_place(tensor_ops.scalar_to_tensor)
