"""Finds the optimizer inside the wrapper that a trainer hands out. It imports none of the trainers."""

from typing import Any

from torch.optim import Optimizer

from . import zero
from .adapters import distributed


def _is_a(thing: object, package: str, name: str) -> bool:
    return any(cls.__name__ == name and package in cls.__module__ for cls in type(thing).__mro__)


def _inner(wrapper: Any) -> Optimizer | None:
    if _is_a(wrapper, "accelerate", "AcceleratedOptimizer") or _is_a(
        wrapper, "lightning", "LightningOptimizer"
    ):
        return wrapper.optimizer
    return distributed.inside_zero(wrapper)


def unwrapped(optimizer: Any) -> Any:
    while (inner := _inner(optimizer)) is not None:
        optimizer = inner
    return optimizer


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
