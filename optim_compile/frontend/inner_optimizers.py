"""Finds the optimizers that another optimizer steps, as SAM and Lookahead do."""

from types import MethodType
from typing import Any

from torch.optim import Optimizer

from optim_compile.step.method_code import stepping_methods


def inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Of two optimizers that hold each other, neither counts as the inner one."""
    return [inner for inner in _held(optimizer) if not _leads_to(inner, optimizer, ())]


def _leads_to(start: Optimizer, goal: Optimizer, path: tuple[Optimizer, ...]) -> bool:
    if start is goal or start in path:
        return start is goal
    return any(_leads_to(held, goal, (*path, start)) for held in _held(start))


def _held(optimizer: Any) -> list[Optimizer]:
    """Those among its attributes, or in a list or a dictionary there, if its code calls any `step`."""
    cls: type = type(optimizer)
    if not stepping_methods(cls):
        return []
    found: dict[int, Optimizer] = {}
    out_of_reach = set()
    for value in vars(optimizer).values():
        if isinstance(value, Optimizer):
            found[id(value)] = value
        elif isinstance(value, (list, tuple, dict)):
            items = value.values() if isinstance(value, dict) else value
            if isinstance(next(iter(items), None), Optimizer):
                found.update((id(item), item) for item in items if isinstance(item, Optimizer))
        elif type(value) is MethodType and value.__name__ == "step":
            out_of_reach.add(id(value.__self__))  # A saved method would go on calling the old step.
    return [inner for key, inner in found.items() if key not in out_of_reach]
