"""Finds the optimizer inside the wrapper that a trainer hands out, without depending on any trainer."""

import gc
import sys
from types import MethodType
from typing import Any

from torch.optim import Optimizer

from optim_compile.adapters import distributed

from . import zero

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


def unwrapped(optimizer: Any) -> Any:
    while (inner := _inner(optimizer)) is not None:
        optimizer = inner
    if isinstance(optimizer, Optimizer):
        _drop_restored_step(optimizer)
    return optimizer


def unwrapped_scheduler(scheduler: Any) -> Any:
    return scheduler.scheduler if _is_a(scheduler, "accelerate", "AcceleratedScheduler") else scheduler


def _accelerated_wrappers(optimizer: Optimizer) -> list[Any]:
    """An optimizer holds no reference to its wrappers, so they have to be searched for."""
    module = sys.modules.get("accelerate.optimizer")
    if module is None:
        return []
    wrappers = [thing for thing in gc.get_objects() if issubclass(type(thing), module.AcceleratedOptimizer)]
    return [wrapper for wrapper in wrappers if vars(wrapper).get("optimizer") is optimizer]


def rebind(outer: Any) -> None:
    """Tells the wrappers that the innermost optimizer has a new `step`."""
    wrapper, optimizer = outer, unwrapped(outer)
    while (inner := _inner(wrapper)) is not None:
        if distributed.inside_zero(wrapper) is optimizer:
            zero.join(optimizer, wrapper)
            zero.stop_watching(optimizer)
        wrapper = inner
    for wrapper in _accelerated_wrappers(optimizer):
        if "_optimizer_original_step_method" in vars(wrapper):  # with a scaler, it keeps the one that it saw
            from accelerate.optimizer import patch_optimizer_step

            wrapper._optimizer_original_step_method = optimizer.step
            wrapper._optimizer_patched_step_method = patch_optimizer_step(wrapper, optimizer.step)
