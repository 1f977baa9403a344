"""Finds the optimizer inside the wrapper that a trainer hands out, without depending on any trainer."""

from functools import lru_cache
from types import MethodType
from typing import Any

from torch.optim import Optimizer

from optim_compile.adapters import core, distributed

from . import zero

_WRAPPERS = {
    "AcceleratedOptimizer": "accelerate",
    "LightningOptimizer": "lightning",
    "_FabricOptimizer": "lightning",
}


def _is_a(cls: type, package: str, name: str) -> bool:
    return any(base.__name__ == name and package in base.__module__ for base in cls.__mro__)


@lru_cache(maxsize=64)
def _is_wrapper(cls: type) -> bool:
    return any(_is_a(cls, package, name) for name, package in _WRAPPERS.items())


def _inner(wrapper: Any) -> Optimizer | None:
    cls: Any = type(wrapper)
    return wrapper.optimizer if _is_wrapper(cls) else distributed.inside_zero(wrapper)


def _drop_restored_step(optimizer: Optimizer) -> None:
    """After a scaled step, Accelerate leaves the class's own `step` on the instance. It replaces nothing."""
    if vars(optimizer).get("step") == MethodType(type(optimizer).step, optimizer):
        del optimizer.step


def unwrapped(optimizer: Any) -> Any:
    """The innermost optimizer. If it is inside a ZeroRedundancyOptimizer, it learns so now."""
    while (inner := _inner(optimizer)) is not None:
        if distributed.is_zero(optimizer):
            zero.join(optimizer)
            zero.stop_watching(inner)
        optimizer = inner
    if isinstance(optimizer, Optimizer):
        _drop_restored_step(optimizer)
    return optimizer


def unwrapped_scheduler(scheduler: Any) -> Any:
    return scheduler.scheduler if _is_a(type(scheduler), "accelerate", "AcceleratedScheduler") else scheduler


def _rebind_accelerated(wrapper: Any) -> None:
    """With a scaler, Accelerate's wrapper keeps the `step` that it saw first."""
    if "_optimizer_original_step_method" in vars(wrapper):
        from accelerate.optimizer import patch_optimizer_step

        wrapper._optimizer_original_step_method = step = wrapper.optimizer.step
        wrapper._optimizer_patched_step_method = patch_optimizer_step(wrapper, step)


def rebind(outer: Any) -> None:
    """Tells the wrappers that the innermost optimizer has a new `step`."""
    wrapper, optimizer = outer, unwrapped(outer)
    while (inner := _inner(wrapper)) is not None:
        if inner is optimizer:
            _rebind_accelerated(wrapper)
        wrapper = inner


class _RebindBeforeScaling:
    """Stands in for `_step_supports_amp_scaling`, which GradScaler reads just before it calls `step`.

    Accelerate has put its wrapper's `step` on the optimizer by then. If the optimizer was compiled without
    that wrapper, this is the one moment at which the two can be connected.
    """

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, optimizer: Optimizer, value: bool) -> None:
        vars(optimizer)[self._name] = value

    def __get__(self, optimizer: Any, owner: Any) -> Any:
        if optimizer is None:
            return getattr(owner._uncompiled, self._name)
        step = vars(optimizer).get("step")
        if getattr(step, "__module__", None) == "accelerate.optimizer":
            cells = dict(zip(step.__code__.co_freevars, step.__closure__))
            saved = core.without_scheduler(cells["method"].cell_contents)
            if saved is core.without_hooks(optimizer._uncompiled.step):
                del optimizer.step
                _rebind_accelerated(wrapper := cells["accelerated_optimizer"].cell_contents)
                optimizer.step = wrapper._optimizer_patched_step_method
        if self._name in vars(optimizer):
            return vars(optimizer)[self._name]
        return getattr(super(_compiled_base(optimizer), optimizer), self._name)


def _compiled_base(optimizer: Optimizer) -> type:
    return next(cls for cls in type(optimizer).__mro__ if "_uncompiled" in vars(cls))


rebind_before_scaling = _RebindBeforeScaling()
