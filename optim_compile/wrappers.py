"""Finds the optimizer inside the wrapper that a trainer hands out, without depending on any trainer."""

from types import MethodType
from typing import Any

from torch.optim import Optimizer

from . import zero
from .adapters import distributed

_WRAPPERS = {
    "AcceleratedOptimizer": "accelerate",
    "LightningOptimizer": "lightning",
    "_FabricOptimizer": "lightning",
}


def _is_a(thing: object, package: str, name: str) -> bool:
    return any(cls.__name__ == name and package in cls.__module__ for cls in type(thing).__mro__)


def _inner(wrapper: Any) -> Optimizer | None:
    is_wrapper = any(_is_a(wrapper, package, name) for name, package in _WRAPPERS.items())
    return wrapper.optimizer if is_wrapper else distributed.inside_zero(wrapper)


def _drop_restored_step(optimizer: Any) -> None:
    """After a scaled step, Accelerate leaves the class's own `step` on the instance. It replaces nothing."""
    if vars(optimizer).get("step") == MethodType(type(optimizer).step, optimizer):
        del optimizer.step


def unwrapped(outer: Any) -> Any:
    optimizer = outer
    while (inner := _inner(optimizer)) is not None:
        optimizer = inner
    # On a bare eager one it stays, and `compile` warns: a wrapper that we cannot see would bring it back.
    if isinstance(optimizer, Optimizer) and (optimizer is not outer or "_runtime" in vars(optimizer)):
        _drop_restored_step(optimizer)
    return optimizer


def unwrapped_scheduler(scheduler: Any) -> Any:
    return scheduler.scheduler if _is_a(scheduler, "accelerate", "AcceleratedScheduler") else scheduler


def rebind(wrapper: Any) -> None:
    """After the inner optimizer's `step` has changed. With a scaler, Accelerate keeps the one that it saw."""
    while (inner := _inner(wrapper)) is not None:
        if "_optimizer_original_step_method" in vars(wrapper):
            from accelerate.optimizer import patch_optimizer_step

            wrapper._optimizer_original_step_method = inner.step
            wrapper._optimizer_patched_step_method = patch_optimizer_step(wrapper, inner.step)
        if distributed.inside_zero(wrapper) is inner and hasattr(inner, "_step_options"):
            zero.join(inner, wrapper)
        wrapper = inner
