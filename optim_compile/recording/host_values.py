"""Finds what a step without a rule has changed on the host, and takes that back.

Under CUDA graph capture the work on the card is only recorded. So once the host's values are back, the
optimizer is as it was before the step.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_compile.step.work import describe_parameter

_CONTAINERS = dict, list, deque, tuple
_ON_HOST = "changes on the host, which a replay would not repeat; keep it in a tensor on the card"


def _names_of_parameters(optimizer: Optimizer) -> dict[Tensor, str]:
    return {
        param: describe_parameter(group, group_index, position)
        for group_index, group in enumerate(optimizer.param_groups)
        for position, param in enumerate(group["params"])
    }


def _named_values(optimizer: Optimizer) -> Iterator[tuple[str, Any]]:
    """Yields each attribute, and all that its containers hold. Other objects are not looked into."""
    params, seen = _names_of_parameters(optimizer), set[int]()

    def walk(name: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, Tensor) and value in params:
            return
        yield name, value
        if isinstance(value, _CONTAINERS) and id(value) not in seen:
            seen.add(id(value))
            for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
                label = params.get(key, id(key)) if isinstance(key, Tensor) else repr(key)
                yield from walk(f"{name}[{label}]", item)

    for name, value in vars(optimizer).items():
        yield from walk(name, value)


def _leaves(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if not isinstance(value, _CONTAINERS)}


def _is_same(before: object, after: object) -> bool:
    return before is after or (
        isinstance(before, Number | str) and isinstance(after, Number | str) and before == after
    )


class HostValues:
    """An optimizer's numbers, its CPU tensors, and which tensor it keeps in which place."""

    def __init__(self, optimizer: Optimizer) -> None:
        values = dict(_named_values(optimizer))
        self._optimizer, self._leaves = optimizer, _leaves(values)
        mutable = (x for x in (vars(optimizer), *values.values()) if isinstance(x, dict | list | deque))
        self._contents = [(x, dict(x) if isinstance(x, dict) else list(x)) for x in mutable]
        self._copies = {
            name: value.detach().clone()
            for name, value in self._leaves.items()
            if isinstance(value, Tensor) and value.is_cpu and value.layout is torch.strided
        }

    def _written(self) -> Iterator[str]:
        for name, copy in self._copies.items():
            if not torch.allclose(self._leaves[name], copy, rtol=0, atol=0, equal_nan=True):
                yield name

    def first_change(self) -> tuple[str, str] | None:
        """The name of a value that has changed, and why a replay would then go wrong."""
        before, after = self._leaves, _leaves(dict(_named_values(self._optimizer)))
        for name in after | before:
            if name not in before:
                return name, "would start anew at each replay; take one step before capturing"
            if name not in after:
                return name, "is removed by the host, which a replay would not repeat"
            if _is_same(before[name], after[name]):
                continue
            if isinstance(after[name], Tensor) and not after[name].is_cpu:
                return name, "is replaced by a new tensor, which a replay would not read; update it in place"
            return name, _ON_HOST
        return next(((name, _ON_HOST) for name in self._written()), None)

    def restore(self) -> None:
        for name in list(self._written()):
            self._leaves[name].detach().copy_(self._copies[name])
        for container, contents in self._contents:
            container.clear()
            if isinstance(container, dict):
                container.update(contents)
            else:
                container.extend(contents)
