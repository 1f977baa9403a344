"""Functions of `math` that keep a symbolic number symbolic, where the originals would read its value.

Each is recorded in the graph as one call, and is the original when it is run on plain numbers.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

# A Python number or a symbolic one.
Number = Any


def _any_symbolic(*numbers: Number) -> bool:
    return any(isinstance(number, (torch.SymInt, torch.SymFloat)) for number in numbers)


def _log2(x: Number) -> Number:
    return torch._sym_log2(torch.sym_float(x))  # type: ignore[attr-defined]


def power(base: Number, exponent: Number) -> Number:
    # Torch's symbolic power refuses a negative base.
    if _any_symbolic(base, exponent) and base >= 0:
        return torch.sym_float(base) ** torch.sym_float(exponent)
    return math.pow(base, exponent)


def exp(x: Number) -> Number:
    return math.e ** torch.sym_float(x) if _any_symbolic(x) else math.exp(x)


def log(x: Number, *base: Number) -> Number:
    if not _any_symbolic(x, *base):
        return math.log(x, *base)
    return _log2(x) / _log2(*base) if base else _log2(x) * math.log(2)


def log10(x: Number) -> Number:
    return _log2(x) * math.log10(2) if _any_symbolic(x) else math.log10(x)


BY_FUNCTION: dict[Callable[..., float], Callable[..., Number]] = {
    math.pow: power,
    math.exp: exp,
    math.log: log,
    math.log10: log10,
}
