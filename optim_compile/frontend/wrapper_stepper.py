"""Steps an optimizer such as SAM, Lookahead or Opacus's, which calls the step of an inner optimizer."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_compile.adapters import core
from optim_compile.adapters.distributed import local
from optim_compile.recording.traced_stepper import (
    Args,
    Keywords,
    Run,
    TracedStepper,
    closure_in,
    run_with_closure,
)
from optim_compile.rules.group_options import Choices, choices_in, has_option_keys, on_storage
from optim_compile.rules.options import NO_OPTIONS, StepOptions
from optim_compile.rules.rule import Group, Rule
from optim_compile.step.averages import Averaging, parameters_of, put_averages, take_averages
from optim_compile.step.blank_averages import state_of
from optim_compile.step.stepper import CompileSettings, Enclosure, Stepper, groups_of
from optim_compile.step.unfused import Admission

from .optimizer import SteppedOptimizer, options_of, stepper_of
from .wrappers import unwrapped

_ONLY_SKIP = StepOptions(skip_nonfinite=True)


def have_same_parameters(first: Optimizer, second: Optimizer) -> bool:
    return hasattr(first, "param_groups") and set(parameters_of(first)) == set(parameters_of(second))


def _has_decay_inside(stepper: Stepper) -> bool:
    """Whether an inner optimizer was given an `ema_decay`. The groups then override that one."""
    inners = stepper.inner_steppers(None) if isinstance(stepper, WrapperStepper) else ()
    return any(inner.options.ema_decay is not None or _has_decay_inside(inner) for inner in inners)


class WrapperStepper(TracedStepper):
    """The wrapper's own step runs as Python, with the options around it. Those on storage go inside."""

    def __init__(
        self, optimizer: Optimizer, settings: CompileSettings, step: Callable[..., Any], held: list[Optimizer]
    ) -> None:
        super().__init__(optimizer, settings, step)
        self.inners: list[Any] = [unwrapped(inner) for inner in held]
        self._passed = NO_OPTIONS
        # A wrapper that has the inner optimizer's state as its own also loads that state itself.
        sharing = (inner for inner in self.inners if state_of(inner) is state_of(optimizer))
        self._state_stepper = stepper_of(next(sharing, None))
        # The inner optimizers must not keep the wrapper alive.
        self._around_inner = partial(_step_inner, weakref.ref(optimizer))
        params = set(parameters_of(optimizer)) if groups_of(optimizer) else set()
        # Any other steps tensors of its own, such as copies, and its groups are not the wrapper's concern.
        self._enclosed = [x for x in self.inners if groups_of(x) and params.issuperset(parameters_of(x))]

    def run(self, optimizer: Optimizer, is_compiled: bool, args: Args, kwargs: Keywords) -> Any:
        return self.written_step(optimizer, *args, **kwargs)

    def step_inner(self, optimizer: Optimizer, step: Callable[[], Any]) -> Any:
        """Is called for each step of an inner optimizer, while there are options to apply."""
        if not self.is_stepping:
            raise ValueError(
                f"{self.name} clips, skips and averages in its own `step`, so its inner optimizers cannot "
                "be stepped in another way. Call `step`, or give the options to the inner optimizers."
            )
        return step()

    def for_inner(self, options: StepOptions) -> StepOptions:
        return options.on_storage

    def _changes(self, options: StepOptions) -> dict[str, Any]:
        """Only these are passed on, so that an inner optimizer keeps the options that it was given."""
        passed = vars(self._passed)
        return {name: value for name, value in vars(self.for_inner(options)).items() if value != passed[name]}

    def check_storage_options(self, optimizer: Optimizer, options: StepOptions) -> None:
        changes = self._changes(options)
        for inner in self.inners:
            before = options_of(inner)
            if options.ema_decay is not None and before.ema_decay is not None:
                raise ValueError(f"the optimizer inside {self.name} has an `ema_decay` already")
            if options is not NO_OPTIONS and not isinstance(inner, SteppedOptimizer):
                raise ValueError(f"{self.name} cannot take options, since its inner optimizer stays eager")
            if changes:
                inner._check_options(inner._stepper, before.changed(changes), before)

    def configure(self, options: StepOptions) -> None:
        super().configure(options)
        changes, self._passed = self._changes(options), self.for_inner(options)
        for inner in filter(stepper_of, self.inners):
            before = inner._stepper.options
            if changes:
                inner._apply_options(before.changed(changes), before)
        self._link()

    def _link(self) -> None:
        """Tells the inner optimizers what this step does around theirs."""
        outer_step = self._around_inner if self.spans_parameters else None
        for stepper in self._inner_steppers():
            stepper.outer_step = outer_step
        enclosure = Enclosure(self.own_keys(), takes_decays=not _has_decay_inside(self))
        for stepper in filter(None, map(stepper_of, self._enclosed)):
            stepper.enclose(enclosure)

    def enclose(self, enclosure: Enclosure) -> None:
        super().enclose(enclosure)
        self._link()

    def class_keys(self) -> frozenset[str]:
        return super().class_keys().union(*(stepper.class_keys() for stepper in self._inner_steppers()))

    def ignored_keys(self) -> frozenset[str]:
        return super().ignored_keys() | {"ema_decay"} if _has_decay_inside(self) else super().ignored_keys()

    def _inner_groups(self) -> list[Group]:
        return [group for inner in self._enclosed for group in inner.param_groups]

    def choices(self, optimizer: Optimizer) -> list[Choices]:
        if not has_option_keys(groups := [*groups_of(optimizer), *self._inner_groups()]):
            return []
        ignored = self.ignored_keys()
        return [choices_in(group, ignored) for group in groups]

    def follow_groups(self, optimizer: Optimizer) -> None:
        followed = self.followed
        super().follow_groups(optimizer)
        if followed or self.followed:
            self._link()

    def check_overrides(self, optimizer: Optimizer, options: StepOptions) -> None:
        """The wrapper's groups decide the average, and the inner ones the storage. Usually they are one."""
        super().check_overrides(optimizer, options)
        ignored = self.ignored_keys()
        inner = {param: group for group in self._inner_groups() for param in group["params"]}
        for group in groups_of(optimizer) if self.choices(optimizer) else ():
            storage = set(on_storage(choices_in(group, ignored)))
            for theirs in {id(x): x for x in map(inner.get, group["params"])}.values():
                if not storage.issubset(choices_in(theirs or {}, ignored)):
                    raise ValueError(
                        f"{self.name} does not share its groups with its inner optimizer, so `state_dtype`, "
                        "`master_weights` and `stochastic_rounding` belong in the groups of that one"
                    )
                if "ema_decay" in self.overrides_of(theirs or {}) and "ema_decay" not in group:
                    raise ValueError(
                        f"{self.name} does not share its groups with its inner optimizer, so `ema_decay` "
                        "belongs in its own"
                    )

    def hand_over(self, successor: Stepper) -> None:
        for stepper in self._inner_steppers():
            if stepper.outer_step is self._around_inner:
                stepper.outer_step = None
            stepper.enclose(Enclosure())

    @property
    def state_rule(self) -> Rule | None:
        return self._state_stepper.state_rule if self._state_stepper else None

    def conform_parameter(self, optimizer: Optimizer, group: dict[str, Any], param: Tensor) -> None:
        if self._state_stepper:
            self._state_stepper.conform_parameter(optimizer, group, param)

    def take_uncast_state(
        self, group: dict[str, Any], param: Tensor, state: dict[str, Any]
    ) -> dict[str, Any]:
        return self._state_stepper.take_uncast_state(group, param, state) if self._state_stepper else {}

    def _inner_steppers(self) -> list[Stepper]:
        return [stepper for stepper in map(stepper_of, self.inners) if stepper is not None]

    def inner_steppers(self, optimizer: Optimizer | None) -> list[Stepper]:
        return self._inner_steppers()


def _step_inner(reference: "weakref.ref[Any]", step: Callable[[], Any]) -> Any:
    wrapper = reference()
    return step() if wrapper is None else wrapper._stepper.step_inner(wrapper, step)


def _averages_for_wrapper(reference: "weakref.ref[Stepper]", group: Group) -> bool:
    stepper = reference()
    return stepper is not None and Stepper.averages(stepper, group)


@dataclass
class _Call:
    """What has happened so far in the outermost call of a wrapper's method."""

    averaging: Averaging | None = None
    gradients: list[Tensor | None] | None = None  # These are the ones that `step` was called with.
    has_updated: bool = False
    has_skipped: bool = False


class SoleWrapperStepper(WrapperStepper):
    """Serves a wrapper with one inner optimizer over the same parameters.

    The inner optimizer clips and skips, since only its gradients have Opacus's noise or come from SAM's
    second pass. The average waits until the wrapper has finished, since Lookahead moves the weights again.
    """

    def __init__(
        self, optimizer: Optimizer, settings: CompileSettings, step: Callable[..., Any], held: list[Optimizer]
    ) -> None:
        super().__init__(optimizer, settings, step, held)
        (self.inner,) = self.inners
        # The averages go where a checkpoint finds them. A wrapper's own `state_dict` asks the inner one.
        self._saves_inner = optimizer._uncompiled.state_dict is not Optimizer.state_dict  # type: ignore[attr-defined]
        self._call: _Call | None = None
        self._makes_gradients = False

    def _home(self, optimizer: Any) -> Any:
        """The optimizer whose state holds the averages."""
        if not self._saves_inner:
            return optimizer
        stepper = stepper_of(self.inner)
        return stepper._home(self.inner) if isinstance(stepper, SoleWrapperStepper) else self.inner

    def run_with_options(self, optimizer: Optimizer, run: Run, args: Args, kwargs: Keywords) -> Any:
        self.refuse_step_on_average()
        if self._call is not None or not self.spans_parameters:
            return run(args, kwargs)
        call, closure = _Call(), closure_in(args, kwargs)
        self.check_capture(optimizer, closure is not None)
        if self.options.skip_nonfinite and closure is None and not self._makes_gradients:
            # Gradients that exist already can stop the wrapper's own work too, such as Lookahead's count.
            check_storage = partial(self.check_storage, optimizer, True)
            with Admission(self, optimizer, None, check_storage, options=_ONLY_SKIP) as admission:
                if not admission.admits_gradients():
                    return None
            call.gradients = [param.grad for param in parameters_of(optimizer)]
        call.averaging = self._start_averaging(optimizer, closure is not None)
        if call.averaging is not None and closure is not None:
            closure = call.averaging.around(closure)
        params = parameters_of(optimizer)
        versions = core.versions_of(params)
        result = self._run_call(optimizer, call, partial(run_with_closure, run, args, kwargs, closure))
        if not (call.has_updated or call.has_skipped) and core.versions_of(params) != versions:
            raise ValueError(
                f"{self.name} has changed the weights without stepping its inner optimizer, which is what "
                "clipping, skipping and averaging apply to"
            )
        return result

    def run_method(self, optimizer: Optimizer, method: Callable[[], Any]) -> Any:
        """Runs a method other than `step` that may step the inner optimizer, such as `second_step`."""
        return method() if self._call is not None else self._run_call(optimizer, _Call(), method)

    def _run_call(self, optimizer: Optimizer, call: _Call, method: Callable[[], Any]) -> Any:
        self._call = call
        try:
            result = method()
            if call.has_skipped:
                self._refuse_spoiled_weights(optimizer)
            if call.averaging is not None and call.has_updated:
                call.averaging.update()
            return result
        finally:
            self._call = None
            if call.averaging is not None:
                call.averaging.close()

    def step_inner(self, optimizer: Optimizer, step: Callable[[], Any]) -> Any:
        call = self._call
        if call is None:
            self.follow_groups(optimizer)
            return self.run_method(optimizer, partial(self.step_inner, optimizer, step))
        self.refuse_step_on_average()
        self.check_capture(optimizer, has_closure=False)  # A method such as `second_step` starts here.
        if call.gradients is not None:
            pairs = zip(parameters_of(optimizer), call.gradients)
            self._makes_gradients = any(param.grad is not grad for param, grad in pairs)
        # Not at the start of `second_step`, where the weights are still perturbed.
        call.averaging = call.averaging or self._start_averaging(optimizer, has_closure=False)
        skips = self._count_skips()
        result = step()
        if self._count_skips() != skips or vars(self.inner).get("found_inf"):
            call.has_skipped = True
        else:
            call.has_updated = True
        if call.averaging is not None:
            call.averaging.note_gradients()
        return result

    def _count_skips(self) -> int:
        return int(self.inner.skipped_steps) if options_of(self.inner).skip_nonfinite else 0

    def _start_averaging(self, optimizer: Optimizer, has_closure: bool) -> Averaging | None:
        if not self.takes_averages:
            return None
        self.check_storage_options(optimizer, self.options)  # The inner one may have been given an average.
        home = self._home(optimizer)
        if state_of(home) is not state_of(optimizer):  # Older checkpoints have them in the wrapper's state.
            put_averages(home, take_averages(optimizer))
        self.check_storage(home, reads_gradients=False)
        return Averaging(home._stepper, home, self.decays, has_closure, watches_weights=False)

    @torch.no_grad()
    def _refuse_spoiled_weights(self, optimizer: Optimizer) -> None:
        if any(local(param).isnan().any() for param in parameters_of(optimizer)):
            raise RuntimeError(
                f"the optimizer inside {self.name} has skipped a step, but the weights hold NaN. "
                "`skip_nonfinite` cannot undo what a wrapper does with the gradients itself."
            )

    def for_inner(self, options: StepOptions) -> StepOptions:
        return replace(options, ema_decay=None)

    def check_options(self, optimizer: Optimizer, options: StepOptions) -> None:
        self.check_storage_options(optimizer, options)
        if options.ema_decay is not None and not have_same_parameters(optimizer, self._home(optimizer)):
            raise ValueError(f"{self.name} cannot take `ema_decay`: its inner optimizer is split over ranks")

    def configure(self, options: StepOptions) -> None:
        super().configure(options)
        self.keep_outer_averages(self.outer_averages)

    def keep_outer_averages(self, is_averaged: Callable[[Group], bool] | None) -> None:
        super().keep_outer_averages(is_averaged)
        if self._saves_inner:
            self.inner._stepper.keep_outer_averages(partial(_averages_for_wrapper, weakref.ref(self)))

    def averages(self, group: Group) -> bool:
        return not self._saves_inner and super().averages(group)

    def reserve_state(self, optimizer: Optimizer) -> None:
        super().reserve_state(optimizer)
        if (home := self._home(optimizer)) is not optimizer:
            home._stepper.reserve_state(home)


class Reading:
    """Stands for `grad_norm` or `skipped_steps` on a wrapper, since the inner optimizer keeps those."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._owner, self._name = owner, name

    def _keeper(self, optimizer: Any) -> Any:
        stepper = optimizer._stepper
        if isinstance(stepper, SoleWrapperStepper) and self._name in options_of(stepper.inner).readings:
            return stepper.inner
        return None

    def __get__(self, optimizer: Any, owner: Any) -> Any:
        if optimizer is None:
            return getattr(owner._uncompiled, self._name)
        # GSAM has a method of this name, which it must still find.
        if not hasattr(owner, self._name) and (keeper := self._keeper(optimizer)) is not None:
            return getattr(keeper, self._name)
        if self._name in vars(optimizer):
            return vars(optimizer)[self._name]
        return getattr(super(self._owner, optimizer), self._name)

    def __set__(self, optimizer: Any, value: object) -> None:
        if (keeper := self._keeper(optimizer)) is None:
            vars(optimizer)[self._name] = value
        else:
            setattr(keeper, self._name, value)
