"""Steps a subclass of a `torch.optim` class, whose `super().step()` runs our kernel."""

from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from optim_compile.adapters import core
from optim_compile.recording.traced_stepper import Args, Keywords, TracedStepper
from optim_compile.rules.options import StepOptions
from optim_compile.rules.rule import Rule
from optim_compile.step.stepper import CompileSettings, Enclosure, Stepper


class SubclassStepper(TracedStepper):
    """The subclass may update weights itself, so only the options on storage go to the inherited step."""

    def __init__(
        self, optimizer: Optimizer, settings: CompileSettings, step: Callable[..., Any], inherited: Stepper
    ) -> None:
        super().__init__(optimizer, settings, step)
        self.inherited, self._wants_kernels = inherited, True

    def run(self, optimizer: Optimizer, is_compiled: bool, args: Args, kwargs: Keywords) -> Any:
        before, self._wants_kernels = self._wants_kernels, is_compiled
        try:
            return self.written_step(optimizer, *args, **kwargs)
        finally:
            self._wants_kernels = before

    def step_inherited(self, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        """If another method than `step` calls it, this call is the step that the options are around."""

        def run(args: Args, kwargs: Keywords) -> Any:
            return self.inherited.step(optimizer, self._wants_kernels, *args, **kwargs)

        self.follow_groups(optimizer)
        if self.spans_parameters or self.shows_average:
            return self.run_with_options(optimizer, run, args, kwargs)
        return run(args, kwargs)

    def check_storage_options(self, optimizer: Optimizer, options: StepOptions) -> None:
        self.inherited.check_options(optimizer, options.on_storage)

    def configure(self, options: StepOptions) -> None:
        super().configure(options)
        self.enclose(self.enclosure)  # A copy has only now got its `defaults`.
        self.inherited.configure(options.on_storage)

    def enclose(self, enclosure: Enclosure) -> None:
        super().enclose(enclosure)
        self.inherited.enclose(Enclosure(self.own_keys(), takes_decays=True))

    def follow_groups(self, optimizer: Optimizer) -> None:
        super().follow_groups(optimizer)
        self.inherited.follow_groups(optimizer)

    def hand_over(self, successor: Stepper) -> None:
        self.inherited.hand_over(successor.inherited if isinstance(successor, SubclassStepper) else successor)

    @property
    def state_rule(self) -> Rule | None:
        return self.inherited.rule

    def conform_state(self, optimizer: Optimizer) -> None:
        self.inherited.conform_state(optimizer)

    def reserve_state(self, optimizer: Optimizer) -> None:
        super().reserve_state(optimizer)
        self.inherited.reserve_state(optimizer)

    def after_loading(self, optimizer: Optimizer) -> None:
        super().after_loading(optimizer)
        self.inherited.after_loading(optimizer)

    def conform_parameter(self, optimizer: Optimizer, group: dict[str, Any], param: Tensor) -> None:
        self.inherited.conform_parameter(optimizer, group, param)

    def take_uncast_state(
        self, group: dict[str, Any], param: Tensor, state: dict[str, Any]
    ) -> dict[str, Any]:
        return self.inherited.take_uncast_state(group, param, state)

    def inner_steppers(self, optimizer: Optimizer) -> list[Stepper]:
        return [self.inherited]


def _step_inherited(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    stepper = optimizer._stepper
    if isinstance(stepper, SubclassStepper):
        return stepper.step_inherited(optimizer, *args, **kwargs)
    return stepper.step(optimizer, True, *args, **kwargs)  # The subclass has no `step` of its own.


_step_inherited_with_hooks = Optimizer.profile_hook_step(_step_inherited)


@cache
def interposer(stock: Any) -> type:
    """A class that goes just ahead of `stock` in a compiled class's MRO, so `super().step()` finds it."""

    @core.never_traced
    def step(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not self._stepper.is_stepping:
            self._prepare_step()
        stepper = self._stepper
        if isinstance(stepper, TracedStepper) and not isinstance(stepper, SubclassStepper):
            return stock.step(self, *args, **kwargs)  # It has been patched.
        # Torch runs the hooks a second time here, once `stock` itself has had an instance.
        has_hooks = core.without_hooks(stock.step) is not stock.step and core.has_step_hooks(self)
        return (_step_inherited_with_hooks if has_hooks else _step_inherited)(self, *args, **kwargs)

    return type(stock)(stock.__name__, (stock,), {"step": step, "__module__": __name__})
