"""An algorithm, written once: a function on one parameter and a declaration of what it uses."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import itemgetter
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from optim_compile.adapters.distributed import local
from optim_compile.adapters.tracing import is_fake
from optim_compile.lowerings.ir.packing import block_count

from .scalars import Scalar, as_python
from .state import RuleState

Group = Mapping[str, Any]
# A rule is called with tensors, with lists that act like them, and with traced tensors; its scalars
# are numbers or tensors. No one type describes these.
Elements = Any
State = Any
Hypers = Any
Update = Callable[[Elements, Elements, State, Hypers], Any]
Initial = float | Callable[[Group, Group], float | Tensor]  # or a function of (group, defaults)
# Of a parameter and its position. State that has one can join a run that is under way.
Start = Callable[[Tensor, int], Any]

CLIP_EPSILON = 1e-6  # as in clip_grad_norm_
GRAD_SQUARE = "square_of_grad_norm"  # the total that clipping and skipping add
FLOAT16 = (torch.float16, torch.complex32)
REAL_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
PLAIN_NUMBERS = frozenset((float, int))
_RANK_FLAGS = ("is_vector", "is_matrix")


@dataclass(frozen=True)
class Buffer:
    """State with a number for each element, row or column. With `when`, only if that flag is set."""

    key: str
    initial: Initial = 0.0
    when: str | None = None
    per: Literal["element", "row", "column", "block"] = "element"  # Only `packed.py` uses blocks.
    dtype: Callable[[torch.dtype], torch.dtype] | None = None  # of the parameter's, if not that
    start: Start | None = None
    square_of: str | None = None  # for a second moment, the key of the first
    # Whether `state_dtype=torch.int8` may store it in 8 bits, and whether it can be negative.
    in_8_bits: Literal["signed", "unsigned", False] | None = None
    wide_if: str | None = None  # a flag under which it may not

    def shape_for(self, param: Tensor) -> Sequence[int]:
        if self.per == "element":
            return param.shape
        if self.per == "block":
            return (block_count(local(param).numel()),)
        *stack, height, width = param.shape
        return (*stack, height, 1) if self.per == "row" else (*stack, 1, width)

    def has_own_dtype(self, param: Tensor) -> bool:
        return self.dtype is not None or param.dtype in FLOAT16

    def dtype_for(self, param_dtype: torch.dtype) -> torch.dtype:
        if self.dtype is not None:
            return self.dtype(param_dtype)
        # In float16 a square underflows from 2e-4 down, and a sum soon overflows.
        return torch.promote_types(param_dtype, torch.float32) if param_dtype in FLOAT16 else param_dtype


@dataclass(frozen=True)
class Counter:
    """State of one number for each parameter. It lives on the CPU unless something needs it nearer."""

    key: str
    initial: Initial = 0.0
    on_device: bool = False
    dtype: torch.dtype | None = None
    saved_as_int: bool = False
    start: Start | None = None


class Storage(NamedTuple):
    """What the options ask to be packed. Each parameter takes as much of that as suits it."""

    has_codes: bool
    has_master: bool
    seed: int


class Packing(NamedTuple):
    """What is packed for one parameter. `inner` is the rule that gets it unpacked."""

    inner: "Rule"
    coded: tuple[str, ...]
    master: str | None  # This is the key under which the rest of the weight is kept.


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

    @cached_property
    def initial_keys(self) -> tuple[str, ...]:
        """The state that a parameter's first step creates all at once."""
        late = {item.key for item in self.rule.state if item.start}
        return tuple(key for key in self.state_keys if key not in late)

    @cached_property
    def unpacked(self) -> "Variant":
        return self.rule.packing.inner.variant_with(self.flags) if self.rule.packing else self

    @cached_property
    def _by_rank(self) -> tuple["Variant", ...]:
        return tuple(
            Variant(self.rule, self.flags | {flag: flag == chosen for flag in _RANK_FLAGS})
            for chosen in _RANK_FLAGS
        )

    def for_parameter(self, param: Tensor) -> "Variant":
        """A group's variant, with the flags that depend on the parameter."""
        return self._by_rank[param.dim() > 1] if self.rule.depends_on_rank else self

    def hypers(self, values: Iterable[Any]) -> Hypers:
        """The rule's last argument, from values in the order of `Rule.scalar_names`."""
        remaining = iter([value if type(value) is float else _as_scalar(value) for value in values])
        hypers = SimpleNamespace(**self.flags, **dict(zip(self.rule.own_scalars, remaining)))
        for name in self.rule.pairs:
            setattr(hypers, name, (next(remaining), next(remaining)))
        vars(hypers).update(zip(self.rule.shared_names, remaining))
        return hypers

    def state(self, is_new: Any, param_dtype: torch.dtype, values: Mapping[str, Any]) -> RuleState:
        """The rule's third argument."""
        return RuleState(self.buffer_keys, {"is_new": is_new, "param_dtype": param_dtype, **values})

    def apply(
        self, param: Elements, grad: Elements, state: State, hypers: Hypers, finishes: bool = True
    ) -> None:
        rule = self.rule
        rule.update(
            param, -grad if hypers.maximize else grad, state, hypers if rule.name else _copied(hypers)
        )
        if finishes and rule.finish is not None:
            rule.finish(param, state, hypers)

    def total(self, name: str, param: Elements, grad: Elements, state: State, hypers: Hypers) -> Any:
        return self.rule.totals[name](
            param, -grad if hypers.maximize else grad, state, hypers if self.rule.name else _copied(hypers)
        )


def _as_scalar(value: Any) -> Any:
    return Scalar.of(value) if isinstance(value, Tensor) else as_python(value)


def _copied(hypers: Hypers) -> Hypers:
    """A user's rule may assign to them, and that must not reach the next parameter."""
    copy = SimpleNamespace()
    copy.__dict__.update(hypers.__dict__)
    return copy


def is_on_host(value: Tensor) -> bool:
    """Whether a tensor can be read as a number, without waiting for a device or cutting a gradient."""
    return value.is_cpu and not value.requires_grad and not is_fake(value)


def nan_for_none(value: Any) -> Any:
    return math.nan if value is None else value


def _getter(keys: Sequence[str]) -> Callable[[Group], Sequence[Any]]:
    return itemgetter(*keys) if len(keys) > 1 else lambda values: [values[key] for key in keys]


def _is_present(term: Any) -> bool:
    if isinstance(term, Tensor) and not is_on_host(term):
        return True
    return bool(term != 0)


@dataclass(frozen=True, eq=False)
class Rule:
    """`update(param, grad, state, hypers)` changes `param` and `state` in place, and never `grad`."""

    update: Update
    scalars: tuple[str, ...]  # group keys that hold a number, read at run time
    pairs: tuple[str, ...] = ()  # group keys that hold two, such as betas
    flags: tuple[str, ...] = ()  # group keys that select a kernel
    terms: tuple[str, ...] = ()  # scalars that drop a term at zero; `hypers.has_<name>` tells
    state: tuple[Counter | Buffer, ...] = ()
    # A sparse gradient is refused, passed on as it is, or applied to the entries that it names.
    # "only" is "entries", and refuses a dense gradient.
    sparse: Literal["refuse", "whole", "entries", "only"] = "refuse"
    takes_complex: bool = True
    optional: tuple[str, ...] = ()  # pairs that may hold None, which arrives as NaN
    # Each gives one number for a parameter. `hypers.<name>` is its sum over all, before any is updated.
    totals: Mapping[str, Update] = field(default_factory=dict)
    clock: str | None = None  # a group key that counts the steps taken, and is read like a scalar
    clip_epsilon: float = CLIP_EPSILON
    # For the options: scalars that no group holds, and what follows the update on every element, even
    # if the gradient is sparse.
    shared: tuple[str, ...] = ()
    finish: Callable[[Elements, State, Hypers], None] | None = None
    storage: Storage | None = None
    packing: Packing | None = None
    _variants: dict[tuple[Any, ...], Variant] = field(default_factory=dict, init=False, repr=False)
    _derived: dict[Hashable, "Rule"] = field(default_factory=dict, init=False, repr=False)
    # Only this package's own rules have a name. It stands for their code, so their kernels need no trace.
    name: str | None = field(default=None, init=False)
    # What steps have built and learned for this very object.
    kernels: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    def named(self, name: str | None) -> "Rule":
        rule = replace(self)
        object.__setattr__(rule, "name", name)
        return rule

    def for_new_optimizer(self) -> "Rule":
        """A user's rule may read globals that have changed, so each optimizer traces a copy of its own."""
        return self if self.name else replace(self)

    def derived(self, key: Hashable, transform: Callable[["Rule"], "Rule"]) -> "Rule":
        """`transform(self)`, made once. The `repr` of `key` must tell it from other transforms."""
        if key not in self._derived:
            self._derived.setdefault(key, transform(self).named(self.name and f"{self.name} {key!r}"))
        return self._derived[key]

    @cached_property
    def own_scalars(self) -> tuple[str, ...]:
        return (*self.scalars, self.clock) if self.clock else self.scalars

    @cached_property
    def shared_names(self) -> tuple[str, ...]:
        return (*self.shared, *self.totals)

    @cached_property
    def scalar_names(self) -> tuple[str, ...]:
        pairs = (f"{name}{index}" for name in self.pairs for index in (1, 2))
        return (*self.own_scalars, *pairs, *self.shared_names)

    @cached_property
    def depends_on_rank(self) -> bool:
        return any(isinstance(item, Buffer) and item.when in _RANK_FLAGS for item in self.state)

    @cached_property
    def can_adopt_state(self) -> bool:
        """Whether state that another rule or class left may need to be added to or converted."""
        return any(item.start or item.dtype for item in self.state)

    @property
    def tells_complex_from_real(self) -> bool:
        """Whether it may, by `state.param_dtype`. If not, the two share a kernel."""
        return self.can_adopt_state or self.name is None

    @property
    def group_keys(self) -> tuple[str, ...]:
        return ("maximize", *self.flags, *self.scalars, *self.pairs)

    @cached_property
    def _getters(self) -> tuple[Callable[[Group], Sequence[Any]], ...]:
        return _getter(self.own_scalars), _getter(self.shared_names)

    def scalars_of(self, group: Group, shared: Mapping[str, Any]) -> list[Any]:
        own_of, shared_of = self._getters
        values = [*own_of(group)]
        for name in self.pairs:
            first, second = map(nan_for_none, group[name]) if name in self.optional else group[name]
            values += first, second
        if shared:
            values += shared_of(shared)
        return values

    def flag(self, group: Group, name: str, param: Tensor) -> Any:
        if name in _RANK_FLAGS:
            return name == _RANK_FLAGS[param.dim() > 1]
        return group[name] if name in self.flags else _is_present(group[name.removeprefix("has_")])

    def variant_of(self, group: Group) -> Variant:
        settings = [group.get("maximize", False)]
        for name in self.flags:
            settings.append(group[name])
        for name in self.terms:
            term = group[name]
            settings.append(term != 0 if type(term) in PLAIN_NUMBERS else _is_present(term))
        if variant := self._variants.get(tuple(settings)):
            return variant
        names = ("maximize", *self.flags, *(f"has_{name}" for name in self.terms))
        return self.variant_with(dict(zip(names, map(as_python, settings))))

    def variant_with(self, flags: dict[str, Any]) -> Variant:
        key = tuple(flags.values())
        return self._variants.get(key) or self._variants.setdefault(key, Variant(self, flags))
