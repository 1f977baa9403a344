"""An algorithm, written once: a function on one parameter and a declaration of what it uses."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Literal

import torch
from torch import Tensor

Group = Mapping[str, Any]
# A rule is called with tensors, with lists that act like them, and with traced tensors; its scalars
# are numbers or tensors. No one type describes these.
Elements = Any
State = Any
Hypers = Any
Initial = float | Callable[[Group, Group], float | Tensor]  # or a function of (group, defaults)


@dataclass(frozen=True)
class Buffer:
    """State shaped like the parameter. With `when`, it exists only if that flag is set."""

    key: str
    initial: Initial = 0.0
    when: str | None = None


@dataclass(frozen=True)
class Counter:
    """State of one number for each parameter. It lives on the CPU unless something needs it nearer."""

    key: str
    initial: Initial = 0.0
    on_device: bool = False


@dataclass(frozen=True, eq=False)
class Variant:
    """One setting of a rule's flags, which is what selects a kernel."""

    rule: "Rule"
    flags: dict[str, Any]

    @cached_property
    def counters(self) -> tuple[Counter, ...]:
        return tuple(item for item in self.rule.state if isinstance(item, Counter))

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        buffers = (item for item in self.rule.state if isinstance(item, Buffer))
        return tuple(item for item in buffers if item.when is None or self.flags[item.when])

    @cached_property
    def counter_keys(self) -> tuple[str, ...]:
        return tuple(item.key for item in self.counters)

    @cached_property
    def buffer_keys(self) -> tuple[str, ...]:
        return tuple(item.key for item in self.buffers)

    @cached_property
    def state_keys(self) -> tuple[str, ...]:
        return self.counter_keys + self.buffer_keys

    def hypers(self, values: Iterable[Any]) -> Hypers:
        """The rule's last argument, from values in the order of `Rule.scalar_names`."""
        remaining = iter(values)
        hypers = SimpleNamespace(**self.flags, **dict(zip(self.rule.scalars, remaining)))
        for name in self.rule.pairs:
            setattr(hypers, name, (next(remaining), next(remaining)))
        return hypers

    def apply(self, param: Elements, grad: Elements, state: State, hypers: Hypers) -> None:
        self.rule.update(param, -grad if hypers.maximize else grad, state, hypers)


def is_on_host(value: Tensor) -> bool:
    """Whether reading a tensor as a number neither waits for a device nor cuts a gradient."""
    return value.is_cpu and not value.requires_grad


def _is_present(term: Any) -> bool:
    if isinstance(term, Tensor) and not is_on_host(term):
        return True
    return bool(term != 0)


@dataclass(frozen=True, eq=False)
class Rule:
    """`update(param, grad, state, hypers)` changes `param` and `state` in place, and never `grad`."""

    update: Callable[[Elements, Elements, State, Hypers], None]
    scalars: tuple[str, ...]  # group keys that hold a number, read at run time
    pairs: tuple[str, ...] = ()  # group keys that hold two, such as betas
    flags: tuple[str, ...] = ()  # group keys that select a kernel
    terms: tuple[str, ...] = ()  # scalars that drop a term at zero; `hypers.has_<name>` tells
    state: tuple[Counter | Buffer, ...] = ()
    # A sparse gradient is refused, passed on as it is, or applied to the entries that it names.
    sparse: Literal["refuse", "whole", "entries"] = "refuse"
    _variants: dict[tuple[Any, ...], Variant] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def scalar_names(self) -> tuple[str, ...]:
        return (*self.scalars, *(f"{name}{index}" for name in self.pairs for index in (1, 2)))

    @property
    def group_keys(self) -> tuple[str, ...]:
        return ("maximize", *self.flags, *self.scalars, *self.pairs)

    def scalars_of(self, group: Group) -> list[Any]:
        values = [group[name] for name in self.scalars]
        for name in self.pairs:
            first, second = group[name]
            values += first, second
        return values

    def flag(self, group: Group, name: str) -> Any:
        return group[name] if name in self.flags else _is_present(group[name.removeprefix("has_")])

    def variant_of(self, group: Group) -> Variant:
        settings = [group.get("maximize", False)]
        for name in self.flags:
            settings.append(group[name])
        for name in self.terms:
            settings.append(_is_present(group[name]))
        key = tuple(settings)
        if key not in self._variants:
            names = ("maximize", *self.flags, *(f"has_{name}" for name in self.terms))
            self._variants[key] = Variant(self, dict(zip(names, key)))
        return self._variants[key]


def where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """A rule's `if` on a run-time value. Both sides are computed."""
    if isinstance(condition, bool):
        return chosen if condition else otherwise
    return torch.where(condition, chosen, otherwise)


def at_least(value: Any, floor: float) -> Any:
    """`max` for a scalar that may be a number or a tensor."""
    return max(value, floor) if isinstance(value, (int, float)) else value.clamp_min(floor)
