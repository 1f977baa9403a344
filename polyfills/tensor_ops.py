"""Single-tensor ops with a run-time value where ATen wants a number, written without `.item()`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

# A tensor, or anything else with its methods, operators and dtype.
Operand = Any
# A 0-d tensor, a symbolic number or a Python number. It promotes as a Python number whichever it is.
Scalar = Any

_BOOL, _INTEGER, _REAL, _COMPLEX = range(4)
_TIE_PASSES_GRADIENT = torch.__version__ < "2.14.0.dev"  # This is so in `clamp` with a number.


def _is_number(x: Operand) -> bool:
    return isinstance(x, (int, float, complex))


def _cast(x: Operand, dtype: torch.dtype) -> Operand:
    return x if x.dtype == dtype else x.to(dtype)


def _widened(dtype: torch.dtype) -> torch.dtype:
    """ATen computes half-precision ops in float32 and rounds once."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def _kind(dtype: torch.dtype) -> int:
    if dtype.is_complex:
        return _COMPLEX
    return _REAL if dtype.is_floating_point else _BOOL if dtype == torch.bool else _INTEGER


def check_cast(source: torch.dtype, target: torch.dtype) -> None:
    if _kind(source) > _kind(target):
        raise RuntimeError(f"result type {source} can't be cast to the desired output type {target}")


def as_tensor(scalar: Scalar) -> Tensor:
    if isinstance(scalar, Tensor):
        return scalar
    if isinstance(scalar, (bool, complex)):
        return torch.tensor(scalar, dtype=torch.bool if isinstance(scalar, bool) else torch.complex128)
    # A product keeps a symbolic number symbolic. Torch's constructors read its value.
    dtype = torch.float64 if isinstance(scalar, float) else torch.int64
    return torch.ones((), dtype=dtype, device="cpu") * scalar


def _lifted(x: Operand) -> Operand:
    return as_tensor(x) if _is_number(x) else x


def _common_dtype(method: str, input: Operand, *others: Operand) -> torch.dtype:
    """The dtype of `input.method(*others)`, which is run only when promotion is in play."""
    if input.dtype.is_floating_point and all(not _is_number(x) and x.dtype == input.dtype for x in others):
        return input.dtype
    return getattr(input, method)(*[1.0 if isinstance(x, float) else x for x in others]).dtype


def _scaled(x: Operand, scale: Scalar, dtype: torch.dtype) -> Operand:
    x, scale = _lifted(x), _lifted(scale)
    if _kind(dtype) < _REAL:
        scale = _cast(scale, dtype)  # ATen truncates `value` for integers
    return _cast(x, _widened(dtype)) * scale


def _times_alpha(x: Operand, alpha: Scalar, dtype: torch.dtype) -> Operand:
    if _kind(dtype) < _REAL:
        check_cast(_lifted(alpha).dtype, torch.int64)
    return _scaled(x, alpha, dtype)


def add(input: Operand, other: Operand, *, alpha: Scalar) -> Operand:
    dtype = _common_dtype("add", input, other)
    return _cast(_cast(input, _widened(dtype)) + _times_alpha(other, alpha, dtype), dtype)


def add_(input: Operand, other: Operand, *, alpha: Scalar) -> Operand:
    return input.add_(_times_alpha(other, alpha, _common_dtype("add", input, other)))


def sub(input: Operand, other: Operand, *, alpha: Scalar) -> Operand:
    dtype = _common_dtype("sub", input, other)
    return _cast(_cast(input, _widened(dtype)) - _times_alpha(other, alpha, dtype), dtype)


def sub_(input: Operand, other: Operand, *, alpha: Scalar) -> Operand:
    return input.sub_(_times_alpha(other, alpha, _common_dtype("sub", input, other)))


def addcmul(input: Operand, tensor1: Operand, tensor2: Operand, *, value: Scalar) -> Operand:
    dtype = _common_dtype("addcmul", input, tensor1, tensor2)
    return _cast(_cast(input, _widened(dtype)) + _scaled(tensor1, value, dtype) * tensor2, dtype)


def addcmul_(input: Operand, tensor1: Operand, tensor2: Operand, *, value: Scalar) -> Operand:
    dtype = _common_dtype("addcmul", input, tensor1, tensor2)
    return input.add_(_scaled(tensor1, value, dtype) * tensor2)


def addcdiv(input: Operand, tensor1: Operand, tensor2: Operand, *, value: Scalar) -> Operand:
    dtype = _common_dtype("addcdiv", input, tensor1, tensor2)
    return _cast(_cast(input, _widened(dtype)) + _scaled(tensor1, value, dtype) / tensor2, dtype)


def addcdiv_(input: Operand, tensor1: Operand, tensor2: Operand, *, value: Scalar) -> Operand:
    dtype = _common_dtype("addcdiv", input, tensor1, tensor2)
    return input.add_(_scaled(tensor1, value, dtype) / tensor2)


def _promoted(dtype: torch.dtype, scalar: torch.dtype) -> torch.dtype:
    """A number decides the result's dtype only when it is of a higher kind than the tensor."""
    if _kind(scalar) <= _kind(dtype):
        return dtype
    if not scalar.is_complex:
        return torch.get_default_dtype() if scalar.is_floating_point else torch.int64
    real = dtype if dtype.is_floating_point else torch.get_default_dtype()
    return torch.complex128 if real == torch.float64 else torch.complex64


def with_scalar(op: Callable[[Tensor, Tensor], Tensor], input: Tensor, scalar: Scalar) -> Tensor:
    """`op(input, scalar)` for an op on two tensors, with the dtypes that ATen uses for a number."""
    scalar = as_tensor(scalar)
    dtype = _promoted(input.dtype, scalar.dtype)
    if op is torch.div:
        dtype = _promoted(dtype, torch.float64)
    return _cast(op(_cast(input, _widened(dtype)), _cast(scalar, _widened(dtype))), dtype)


def mul(input: Tensor, other: Scalar) -> Tensor:
    return with_scalar(torch.mul, input, other)


def div(input: Tensor, other: Scalar) -> Tensor:
    return with_scalar(torch.div, input, other)


def lerp(input: Tensor, end: Tensor, weight: Scalar) -> Tensor:
    dtype = _widened(input.dtype)
    weight = as_tensor(weight).to(input.device, dtype)
    return _cast(torch.lerp(_cast(input, dtype), _cast(end, _widened(end.dtype)), weight), input.dtype)


def _is_differentiated(x: Tensor) -> bool:
    """Only then does a polyfill pay for getting its gradient right at ties and special values."""
    return (x.requires_grad and torch.is_grad_enabled()) or forward_ad.unpack_dual(x).tangent is not None


def _bounded(op: Callable[[Tensor, Tensor], Tensor], input: Tensor, bound: Scalar) -> Tensor:
    bound = as_tensor(bound).to(input.device)
    if _is_differentiated(input):
        bound = _cast(bound, input.dtype)  # A tie is judged in the tensor's dtype.
    return with_scalar(op, input, bound)


def _clamped(
    op: Callable[[Tensor, Tensor], Tensor],
    precedes: Callable[[Tensor, Tensor], Tensor],
    input: Tensor,
    bound: Scalar,
) -> Tensor:
    """ATen shares the gradient of a tie with a bound that is a tensor, but not with a number."""
    result, bound = _bounded(op, input, bound), as_tensor(bound)
    if not _is_differentiated(input) or bound.requires_grad:
        return result
    bound = bound.to(input.device, input.dtype)
    passes = precedes(bound, input)
    if _TIE_PASSES_GRADIENT:
        passes = passes | (input == bound)
    return torch.where(passes, input, result.detach())


def clamp_min(input: Tensor, min: Scalar) -> Tensor:
    return _clamped(torch.clamp_min, torch.lt, input, min)


def clamp_max(input: Tensor, max: Scalar) -> Tensor:
    return _clamped(torch.clamp_max, torch.gt, input, max)


def maximum(input: Tensor, other: Scalar) -> Tensor:
    return _bounded(torch.maximum, input, other)


def minimum(input: Tensor, other: Scalar) -> Tensor:
    return _bounded(torch.minimum, input, other)


def clamp(input: Tensor, min: Scalar = None, max: Scalar = None) -> Tensor:
    raised = input if min is None else clamp_min(input, min)
    return raised if max is None else clamp_max(raised, max)


def _differentiable_power(base: Tensor, exponent: Tensor) -> Tensor:
    """ATen takes square roots both for the power and for its slope, which matters at -inf and at -0.

    Each branch gets 1 where it is not chosen, because an infinite slope there would still give NaN.
    """
    if exponent.requires_grad:
        return torch.pow(base, exponent)
    is_root, is_inverse_root, is_lowest = exponent == 0.5, exponent == -0.5, base == -torch.inf
    has_root_in_slope = is_root | ((exponent == 1.5) & is_lowest)
    root = torch.where(has_root_in_slope, base, 1.0).sqrt()
    sign = torch.where(is_inverse_root & (base == 0), torch.ones_like(base).copysign(base.detach()), 1.0)
    power = torch.pow(torch.where(is_root, 1.0, base * sign), exponent) * sign
    return torch.where(is_root, root, torch.where(is_inverse_root & is_lowest, torch.nan, power))


def _tensor_to_scalar(base: Tensor, exponent: Tensor) -> Tensor:
    if not base.is_floating_point():
        return torch.pow(base, exponent)
    if _is_differentiated(base):
        return _differentiable_power(base, exponent)
    # ATen takes a square root for an exponent of 1/2 or -1/2, which differs at -inf and at -0.
    is_root = exponent.abs() == 0.5
    power = torch.pow(torch.where(is_root & (base == -torch.inf), torch.nan, base), exponent)
    return torch.where(is_root, power.copysign(base), power)


def _scalar_to_tensor(exponent: Tensor, base: Tensor) -> Tensor:
    return torch.pow(base.to(exponent.device), exponent)


def tensor_to_scalar(base: Tensor, exponent: Scalar) -> Tensor:
    return with_scalar(_tensor_to_scalar, base, exponent)


def scalar_to_tensor(base: Scalar, exponent: Tensor) -> Tensor:
    return with_scalar(_scalar_to_tensor, exponent, base)


def pow(input: Any, exponent: Any) -> Tensor:
    return (tensor_to_scalar if isinstance(input, Tensor) else scalar_to_tensor)(input, exponent)


def store(op: Callable[..., Tensor], input: Tensor, *args: object, **kwargs: object) -> Tensor:
    """The in-place form of `op`."""
    result = op(input.clone(), *args, **kwargs)  # autograd may need the old values
    check_cast(result.dtype, input.dtype)
    return input.copy_(result)


def mul_(input: Tensor, other: Scalar) -> Tensor:
    return store(mul, input, other)


def div_(input: Tensor, other: Scalar) -> Tensor:
    return store(div, input, other)


def lerp_(input: Tensor, end: Tensor, weight: Scalar) -> Tensor:
    return store(lerp, input, end, weight)


def clamp_min_(input: Tensor, min: Scalar) -> Tensor:
    return store(clamp_min, input, min)


def clamp_max_(input: Tensor, max: Scalar) -> Tensor:
    return store(clamp_max, input, max)


def clamp_(input: Tensor, min: Scalar = None, max: Scalar = None) -> Tensor:
    return store(clamp, input, min, max)


def pow_(input: Tensor, exponent: Scalar) -> Tensor:
    return store(tensor_to_scalar, input, exponent)


_OPS: tuple[Callable[..., Operand], ...] = (
    *(add, sub, mul, div, addcmul, addcdiv, lerp, clamp, clamp_min, clamp_max, pow),
    *(add_, sub_, mul_, div_, addcmul_, addcdiv_, lerp_, clamp_, clamp_min_, clamp_max_, pow_),
)
_ALIASES: dict[str, Callable[..., Operand]] = {
    "subtract": sub,
    "subtract_": sub_,
    "clip": clamp,
    "clip_": clamp_,
}
BY_NAME = {op.__name__: op for op in _OPS} | _ALIASES
SCALAR_KEYWORDS = ("alpha", "value")
