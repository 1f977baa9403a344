"""Keeps the options from being bypassed by methods that step without a call of `step`."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from types import FunctionType
from typing import Any

from optim_compile.adapters import core
from optim_compile.step.method_code import stepping_methods
from optim_compile.step.stepper import groups_of

from .wrapper_stepper import Reading, SoleWrapperStepper

# By custom, these update the weights in the place of `step`.
_UPDATING_METHODS = ("second_step", "descent_step", "fused_backward")


@core.never_traced
def _spans_parameters(optimizer: Any) -> bool:
    optimizer._stepper.follow_groups(optimizer)
    return optimizer._stepper.spans_parameters


def _would_bypass_options(optimizer: Any) -> bool:
    """Without options, Dynamo can trace this."""
    stepper = optimizer._stepper
    if stepper.is_stepping:
        return False
    has_decay = any([isinstance(group, dict) and "ema_decay" in group for group in groups_of(optimizer)])
    return (stepper.options.spans_parameters or has_decay) and _spans_parameters(optimizer)


@core.never_traced
def _run_with_options(optimizer: Any, method: Callable[[], Any]) -> Any:
    optimizer._prepare_step()
    stepper = optimizer._stepper
    return stepper.run_method(optimizer, method) if isinstance(stepper, SoleWrapperStepper) else method()


def _as_whole_step(base: type, name: str) -> Callable[..., Any]:
    @wraps(getattr(base, name))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _would_bypass_options(self):
            return _run_with_options(self, partial(getattr(base, name), self, *args, **kwargs))
        return getattr(base, name)(self, *args, **kwargs)

    return method


def _only_inside_step(base: type, name: str) -> Callable[..., Any]:
    @wraps(getattr(base, name))
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _would_bypass_options(self):
            raise ValueError(
                f"clipping, skipping and averaging apply to {base.__name__}'s `step`, so `{name}` would "
                "bypass them. Call `step`, or leave out those options."
            )
        return getattr(base, name)(self, *args, **kwargs)

    return method


def guards_for(base: type) -> dict[str, Any]:
    """What the class that `compile` derives from `base` must override."""

    def is_method(name: str) -> bool:
        return type(inspect.getattr_static(base, name, None)) is FunctionType

    if not (stepping := stepping_methods(base)):
        return {name: _only_inside_step(base, name) for name in _UPDATING_METHODS if is_method(name)}
    names = (name for name in stepping - {"step"} if is_method(name) and not name.startswith("__"))
    readings = {"grad_norm": Reading(), "skipped_steps": Reading()}
    return {name: _as_whole_step(base, name) for name in names} | readings
