"""The object that owns an optimizer's step. Each kind of step has a subclass."""

from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_compile.adapters import core
from optim_compile.adapters.tracing import is_faking
from optim_compile.ranks.team import Team
from optim_compile.rules.options import NO_OPTIONS, StepOptions
from optim_compile.rules.rule import Rule
from optim_compile.runtime.fallbacks import Fallbacks

from . import blank_averages, capture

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


class CompileSettings(NamedTuple):
    """The arguments of `compile` that are not options of the step."""

    strict: bool = False
    backend: str | None = None


class Stepper:
    """An optimizer keeps one as `_stepper`. It holds no state that a checkpoint would need.

    It has no reference to its optimizer, so that dropping the optimizer frees the state at once.
    """

    rule: Rule | None = None  # This includes what the options add.

    def __init__(self, optimizer: Optimizer, settings: CompileSettings | None) -> None:
        """`settings` are None unless the optimizer has been compiled."""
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
        # A wrapper such as SAM sets these: what runs each step for it, and whether its averages are here.
        self.outer_step: Callable[[Callable[[], Any]], Any] | None = None
        self.keeps_outer_averages = False
        self.in_backward: Any = None  # It takes over the step while `step_in_backward` is on.

    def __reduce__(self) -> tuple[object, ...]:
        """Some classes save all their attributes, but each copy makes its own stepper."""
        return type(None), ()

    def take_over(self, earlier: "Stepper") -> None:
        """Continues the work of the optimizer's last stepper, which then is not used again."""
        self.team, self.shows_average = earlier.team, earlier.shows_average
        self.has_blank_averages = earlier.has_blank_averages
        self.empty_states, self.in_backward = earlier.empty_states, earlier.in_backward
        self.outer_step, self.keeps_outer_averages = earlier.outer_step, earlier.keeps_outer_averages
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
                f"{self.name} has no rule, so it cannot take `state_dtype` or `stochastic_rounding`"
            )

    def configure(self, options: StepOptions) -> None:
        # The names of the readings are kept apart, so that Dynamo guards none of the options' numbers.
        self.options, self.readings = options, options.readings
        self.team.process_group = options.process_group

    @property
    def spans_ranks(self) -> bool:
        """Whether it needs the parameters that other ranks step."""
        return self.options.spans_parameters

    def keep_outer_averages(self, keeps: bool) -> None:
        self.keeps_outer_averages = keeps

    @property
    def keeps_averages(self) -> bool:
        """Whether the optimizer's own state holds averages that are being updated."""
        return self.options.ema_decay is not None or self.keeps_outer_averages

    @property
    def state_rule(self) -> Rule | None:
        """The rule that describes the optimizer's state, which may be that of an inner step."""
        return self.rule

    def conform_state(self, optimizer: Optimizer) -> None:
        """Converts state to the dtypes that the options ask for."""

    def reserve_state(self, optimizer: Optimizer) -> None:
        """Adds what the options keep to state that exists, so that a checkpoint has a place to load it."""
        if self.keeps_averages:
            blank_averages.reserve_averages(optimizer)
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
                capture.check_averages(optimizer, averaged=(), has_closure=False)
            self.has_blank_averages = not blank_averages.start_blanks(states)
        return blank_averages.is_dummy_step(optimizer)

    def make_averages_blank(self, optimizer: Optimizer) -> None:
        blank_averages.make_all_blank(optimizer)
        self.has_blank_averages = True

    def take_uncast_state(self, param: Tensor, state: dict[str, Any]) -> dict[str, Any]:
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
