"""Single-tensor ops with a tensor where ATen wants a number, written without `.item()`."""

from collections.abc import Callable
from typing import Any

import torch

# A tensor, or anything else with its methods and operators.
Operand = Any


def _widened(x: Operand) -> Operand:
    """ATen computes half-precision ops in float32 and rounds once."""
    return x.float() if getattr(x, "dtype", None) in (torch.float16, torch.bfloat16) else x


def add_(input: Operand, other: Operand, *, alpha: Operand) -> Operand:
    return input.add_(_widened(other) * alpha)


def sub_(input: Operand, other: Operand, *, alpha: Operand) -> Operand:
    return input.sub_(_widened(other) * alpha)


def addcmul_(input: Operand, tensor1: Operand, tensor2: Operand, *, value: Operand) -> Operand:
    return input.add_(_widened(tensor1) * value * tensor2)


def addcdiv_(input: Operand, tensor1: Operand, tensor2: Operand, *, value: Operand) -> Operand:
    return input.add_(_widened(tensor1) * value / tensor2)


def _out_of_place(in_place: Callable[..., Operand]) -> Callable[..., Operand]:
    def polyfill(input: Operand, *others: Operand, **scalar: Operand) -> Operand:
        return in_place(input.clone(), *others, **scalar)

    return polyfill


_IN_PLACE: dict[str, Callable[..., Operand]] = {
    "add_": add_,
    "sub_": sub_,
    "addcmul_": addcmul_,
    "addcdiv_": addcdiv_,
}
BY_NAME = _IN_PLACE | {name[:-1]: _out_of_place(op) for name, op in _IN_PLACE.items()}
SCALAR_KEYWORDS = ("alpha", "value")
