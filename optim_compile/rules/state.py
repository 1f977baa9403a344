"""The `state` argument of a rule."""

from collections.abc import Container, Mapping
from typing import Any

import torch

from .scalars import Scalar, is_number


def _fill(target: Any, value: Any) -> Any:
    if isinstance(value, Scalar):
        return target.copy_(value.held)
    return target.fill_(value) if is_number(value) else target.copy_(value)


class RuleState:
    """An assignment takes the value as it is at that line, and leaves the tensor that it replaces alone.

    So the rule's other names keep their values, as in any Python code. `store` writes the results back.
    """

    __slots__ = ("__dict__", "_buffer_keys")
    _buffer_keys: Container[str]

    def __init__(self, buffer_keys: Container[str], values: Mapping[str, Any]) -> None:
        object.__setattr__(self, "_buffer_keys", buffer_keys)
        self.__dict__.update(values)

    def __setattr__(self, key: str, value: object) -> None:
        values = self.__dict__
        if key in self._buffer_keys:
            if value is not values[key]:  # `+=` assigns the tensor that it has changed
                values[key] = _fill(torch.empty_like(values[key]), value)
        elif type(value) is float or is_number(value) or not hasattr(value, "clone"):
            values[key] = value
        else:
            values[key] = value.clone()


def store(state: RuleState, stored: Mapping[str, Any]) -> None:
    """Writes what the rule has assigned into the tensors, or lists of them, that the optimizer keeps."""
    values, changed = state.__dict__, []
    for key, target in stored.items():
        value = values[key]
        if type(value) is float:
            target.fill_(value)
        elif isinstance(value, Scalar):
            # One counter may have been given another's old value, which is about to be overwritten.
            is_borrowed = any(value.held is other for other in stored.values())
            if value.held is not target:
                changed.append((target, value.held.clone() if is_borrowed else value))
        elif value is not target:
            changed.append((target, value))
    for target, value in changed:
        _fill(target, value)
