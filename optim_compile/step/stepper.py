"""The object that owns an optimizer's step. Each kind of step has a subclass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count, zip_longest
from typing import Any, NamedTuple
from weakref import WeakValueDictionary, ref

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_compile.adapters import core
from optim_compile.adapters.tracing import is_faking
from optim_compile.ranks.team import Team
from optim_compile.rules.group_options import Choices, choices_in, has_option_keys, on_storage, overrides_in
from optim_compile.rules.options import GROUP_OPTIONS, NO_OPTIONS, StepOptions
from optim_compile.rules.rule import Group, Rule
from optim_compile.runtime.fallbacks import Fallbacks

from . import blank_averages, capture
from .method_code import strings_in_methods

Closure = Callable[[], Any]

_optimizers: "WeakValueDictionary[int, Any]" = WeakValueDictionary()
_numbers = count()


def optimizer_of(handle: Tensor) -> Any:
    return _optimizers[int(handle)]


def _new_handle(optimizer: Optimizer) -> Tensor:
    """A graph finds its optimizer by this. With a number baked in, it would serve one optimizer only."""
    number = next(_numbers)
    _optimizers[number] = optimizer
    with torch.inference_mode(False):
        return torch.full((), number, device="cpu")


def loss_of(closure: Closure | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


def refuse_differentiable(optimizer: Optimizer) -> None:
    if getattr(optimizer, "defaults", {}).get("differentiable"):
        raise ValueError("clipping, skipping, averaging and narrow state do not support `differentiable`")


class CompileSettings(NamedTuple):
    """The arguments of `compile` that are not options of the step."""

    strict: bool = False
    backend: str | None = None


class Enclosure(NamedTuple):
    """What a step around this one, such as a wrapper's, makes of the groups that the two share."""

    own_keys: frozenset[str] = frozenset()
    takes_decays: bool = False


_enclosure: ContextVar[Enclosure | None] = ContextVar("enclosure", default=None)


@contextmanager
def inside(wrapper: Optimizer) -> Iterator[None]:
    """A stepper that is made in this block knows the wrapper's keys before it looks at any group."""
    token = _enclosure.set(Enclosure(Stepper(wrapper, None).own_keys(), takes_decays=True))
    try:
        yield
    finally:
        _enclosure.reset(token)


def groups_of(optimizer: object) -> list[Any]:
    """An optimizer has none while it is being made, and one without a rule may never have any."""
    return getattr(optimizer, "param_groups", None) or []


class Stepper:
    """An optimizer keeps one as `_stepper`. It holds no state that a checkpoint would need.

    It has only a weak reference to its optimizer, so that dropping the optimizer frees the state at once.
    """

    rule: Rule | None = None  # This includes what the options add.

    def __init__(self, optimizer: Optimizer, settings: CompileSettings | None) -> None:
        """`settings` are None unless the optimizer has been compiled."""
        self._optimizer = ref(optimizer)
        self.name, self.settings = type(optimizer).__name__, settings
        self.is_compiled = settings is not None
        strict, self.backend = settings or CompileSettings()
        self.fallbacks, self.handle, self.team = Fallbacks(strict), _new_handle(optimizer), Team()
        self.options, self.readings = NO_OPTIONS, NO_OPTIONS.readings
        self.shows_average = self.has_blank_averages = False
        self.runs_hooks = True  # It is False if another `step` calls ours, as torch runs them around that.
        self.is_current: Callable[[Optimizer], bool] | None = None  # False once a patch changes the step.
        self.is_stepping = False  # Only a step without a rule sets it, while the options are around it.
        self.empty_states: frozenset[int] = frozenset()  # See `averages.take_averages`.
        # A wrapper such as SAM sets these: what runs each step for it, and which groups' averages are here.
        self.outer_step: Callable[[Callable[[], Any]], Any] | None = None
        self.outer_averages: Callable[[Group], bool] | None = None
        self.enclosure = _enclosure.get() or Enclosure()
        self.followed: list[Choices] = []  # These were the groups' overrides when it last looked, if any.
        self.in_backward: Any = None  # It takes over the step while `step_in_backward` is on.

    def __reduce__(self) -> tuple[object, ...]:
        """Some classes save all their attributes, but each copy makes its own stepper."""
        return type(None), ()

    def take_over(self, earlier: "Stepper") -> None:
        """Continues the work of the optimizer's last stepper, which then is not used again."""
        self.team, self.shows_average = earlier.team, earlier.shows_average
        self.has_blank_averages = earlier.has_blank_averages
        self.empty_states, self.in_backward = earlier.empty_states, earlier.in_backward
        self.outer_step, self.outer_averages = earlier.outer_step, earlier.outer_averages
        self.configure(earlier.options)
        earlier.hand_over(self)

    def hand_over(self, successor: "Stepper") -> None:
        pass

    def step(self, optimizer: Optimizer, is_compiled: bool, /, *args: Any, **kwargs: Any) -> Any:
        """Takes one step, without the hooks."""
        raise NotImplementedError

    def uses_kernels(self, optimizer: Optimizer, is_compiled: bool) -> bool:
        for group in () if is_compiled else optimizer.param_groups:
            is_compiled = is_compiled or bool(group.get("fused"))
        return is_compiled and not optimizer.defaults.get("differentiable") and not is_faking()

    def refuse_step_on_average(self) -> None:
        if self.shows_average:
            raise RuntimeError("step() inside `ema_weights` would be undone when the block ends")

    def check_options(self, optimizer: Optimizer, options: StepOptions) -> None:
        """Raises for an option that this kind of step cannot honour."""
        if options.changes_storage:
            raise ValueError(
                f"{self.name} has no rule, so it cannot take `state_dtype`, `master_weights` or "
                "`stochastic_rounding`"
            )

    def configure(self, options: StepOptions) -> None:
        # The names of the readings are kept apart, so that Dynamo guards none of the options' numbers.
        self.options, self.readings = options, options.readings
        self.team.process_group = options.process_group

    def enclose(self, enclosure: Enclosure) -> None:
        self.enclosure = enclosure

    def class_keys(self) -> frozenset[str]:
        """Those names of options that are hyperparameters to the optimizer's class."""
        optimizer: Any = self._optimizer()
        defaults, rule = getattr(optimizer, "defaults", None) or (), self.state_rule
        cls: type = type(optimizer)
        named = () if self.rule else strings_in_methods(cls)
        places = defaults, named, rule.group_keys if rule else ()
        return frozenset([name for name in GROUP_OPTIONS for place in places if name in place])

    def own_keys(self) -> frozenset[str]:
        """In a group, these keys are no options."""
        return self.class_keys() | self.enclosure.own_keys

    def ignored_keys(self) -> frozenset[str]:
        """These keys of a group override nothing in this step, though another step may take them."""
        return self.own_keys() | {"ema_decay"} if self.enclosure.takes_decays else self.own_keys()

    def overrides_of(self, group: Group) -> dict[str, Any]:
        return overrides_in(group, self.ignored_keys()) if has_option_keys([group]) else {}

    def check_overrides(self, optimizer: Optimizer, options: StepOptions) -> None:
        """Raises for an option of a group that is not valid, or that this kind of step cannot honour."""
        for overrides in filter(None, map(self.overrides_of, groups_of(optimizer))):
            if (own := options.changed(overrides)) is not NO_OPTIONS:
                refuse_differentiable(optimizer)
                self.check_options(optimizer, own)

    def choices(self, optimizer: Optimizer) -> list[Choices]:
        """Those of each group, or nothing if no group has any."""
        if not has_option_keys(groups := groups_of(optimizer)):
            return []
        ignored = self.ignored_keys()
        return [choices_in(group, ignored) for group in groups]

    def follow_groups(self, optimizer: Optimizer) -> None:
        """Does for a group whose overrides have changed what `set_options` does for all."""
        if (choices := self.choices(optimizer)) == self.followed:
            return
        self.check_overrides(optimizer, self.options)
        for group in self._with_new_storage(optimizer, choices):
            self.conform_group(optimizer, group)
        self.followed = choices

    def _with_new_storage(self, optimizer: Optimizer, choices: list[Choices]) -> list[dict[str, Any]]:
        pairs = zip(groups_of(optimizer), zip_longest(choices, self.followed, fillvalue=()))
        return [group for group, (now, before) in pairs if on_storage(now) != on_storage(before)]

    def has_new_storage(self, optimizer: Optimizer) -> bool:
        """Whether the next step may convert state."""
        return bool(self._with_new_storage(optimizer, self.choices(optimizer)))

    def decay_of(self, group: Group) -> float | None:
        return self.overrides_of(group).get("ema_decay", self.options.ema_decay)

    def decays(self) -> dict[Tensor, float]:
        """Of each parameter that this step averages."""
        groups = ((group, self.decay_of(group)) for group in groups_of(self._optimizer()))
        return {param: float(x) for group, x in groups if x is not None for param in group["params"]}

    @property
    def takes_averages(self) -> bool:
        """Whether this step averages the weights of some group."""
        if not has_option_keys(groups := groups_of(self._optimizer())):
            return self.options.ema_decay is not None
        return any(self.decay_of(group) is not None for group in groups)

    @property
    def spans_parameters(self) -> bool:
        """Whether it clips, skips or averages."""
        return self.options.needs_norm or self.takes_averages

    @property
    def spans_ranks(self) -> bool:
        """Whether it, or an export of its weights, needs the parameters that other ranks step."""
        overrides = map(self.overrides_of, groups_of(self._optimizer()))
        has_masters = self.options.master_weights or any(own.get("master_weights") for own in overrides)
        return self.spans_parameters or has_masters

    def keep_outer_averages(self, is_averaged: Callable[[Group], bool] | None) -> None:
        self.outer_averages = is_averaged

    def averages(self, group: Group) -> bool:
        """Whether the optimizer's own state holds averages for the group, which are being updated."""
        return self.decay_of(group) is not None or bool(self.outer_averages and self.outer_averages(group))

    @property
    def keeps_averages(self) -> bool:
        return any(map(self.averages, groups_of(self._optimizer())))

    @property
    def state_rule(self) -> Rule | None:
        """The rule that describes the optimizer's state, which may be that of an inner step."""
        return self.rule

    def conform_state(self, optimizer: Optimizer) -> None:
        """Converts state to the dtypes that the options ask for."""

    def conform_group(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        """As `conform_state`, for one group."""

    def reserve_state(self, optimizer: Optimizer) -> None:
        """Adds what the options keep to state that exists, so that a checkpoint has a place to load it."""
        if self.keeps_averages:
            blank_averages.reserve_averages(optimizer, self.averages)
        self.look_for_blanks(optimizer)

    def after_loading(self, optimizer: Optimizer) -> None:
        """Follows state that has been loaded or copied."""
        self.look_for_blanks(optimizer)

    def look_for_blanks(self, optimizer: Optimizer) -> None:
        self.has_blank_averages = self.keeps_averages and blank_averages.has_blanks(optimizer)

    def start_averages(self, optimizer: Optimizer, states: blank_averages.States) -> bool:
        """Fills in blank averages. Returns whether this is a dummy step, which must leave them blank."""
        if self.has_blank_averages:
            if core.is_capturing():
                capture.check_averages(
                    optimizer, dict(blank_averages.states_of(optimizer)), has_closure=False
                )
            self.has_blank_averages = not blank_averages.start_blanks(states)
        return blank_averages.is_dummy_step(optimizer)

    def make_averages_blank(self, optimizer: Optimizer) -> None:
        blank_averages.make_all_blank(optimizer)
        self.has_blank_averages = True

    def conform_parameter(self, optimizer: Optimizer, group: dict[str, Any], param: Tensor) -> None:
        """As `conform_state`, for the state that a checkpoint has given one parameter."""

    def take_uncast_state(
        self, group: dict[str, Any], param: Tensor, state: dict[str, Any]
    ) -> dict[str, Any]:
        """Removes from a checkpoint's state what torch must not cast to its parameter's dtype."""
        return {}

    # The tools ask the rest.

    def inner_steppers(self, optimizer: Optimizer) -> "list[Stepper]":
        """Those that its step calls: of a wrapper's inner optimizers, or behind `super().step()`."""
        return []

    @property
    def kernel_count(self) -> int:
        """How many variants of a rule it has needed kernels for."""
        return 0

    @property
    def eager_parameters(self) -> dict[int, str]:
        """Those that ran eagerly in the latest step, by position, if it knows a reason for each."""
        return {}

    @property
    def eager_reason(self) -> str | None:
        """Why any other parameter ran eagerly."""
        return "; ".join(sorted(self.fallbacks.warned)) or None
