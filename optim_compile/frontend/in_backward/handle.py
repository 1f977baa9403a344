"""`step_in_backward`, and the handle that it returns."""

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from optim_compile.adapters import core
from optim_compile.step.averages import parameters_of

from ..optimizer import SteppedOptimizer
from ..wrappers import unwrapped
from .driver import Driver


class Handle:
    """It keeps neither the optimizer nor the model alive. Dropping it changes nothing."""

    def __init__(self, optimizer: Optimizer | None = None, driver: Driver | None = None) -> None:
        self._optimizer: Any = weakref.ref(optimizer) if optimizer else lambda: None
        self._driver: Any = weakref.ref(driver) if driver else lambda: None

    def __reduce__(self) -> tuple[object, ...]:
        """The copy of an optimizer takes plain steps, so the copy of its handle is a removed one."""
        return Handle, ()

    @contextmanager
    def pause(self) -> Iterator[None]:
        """A backward pass inside the block only accumulates gradients."""
        if driver := self._driver():
            driver.pauses += 1
        try:
            yield
        finally:
            if driver:
                driver.pauses -= 1

    def remove(self) -> None:
        """Goes back to plain steps. Between `backward` and `step`, that step updates what is left."""
        optimizer, driver = self._optimizer(), self._driver()
        if driver:
            driver.release()
            if optimizer and optimizer._stepper.in_backward is driver:
                optimizer._stepper.in_backward = None


@core.never_traced
def step_in_backward(
    optimizer: Optimizer, *, bucket_bytes: int = 32 * 2**20, exclude: Iterable[Tensor] = ()
) -> Handle:
    """Updates parameters during `backward` and frees their gradients. The training loop stays as it is.

    An update runs whenever `bucket_bytes` of gradients have arrived. `step()` updates the rest, which
    includes the parameters in `exclude`.
    """
    optimizer = unwrapped(optimizer)
    if not isinstance(optimizer, SteppedOptimizer):
        raise TypeError(f"{type(optimizer).__name__} is neither compiled nor one of optim_compile's classes")
    if isinstance(bucket_bytes, bool) or not isinstance(bucket_bytes, int) or bucket_bytes < 0:
        raise ValueError(f"bucket_bytes must be an integer from 0 up, not {bucket_bytes!r}")
    excluded = [exclude] if isinstance(exclude, Tensor) else list(exclude)
    if not set(map(id, excluded)).issubset(map(id, parameters_of(optimizer))):
        raise ValueError("`exclude` must list parameters of this optimizer")
    if optimizer._stepper.in_backward is not None:
        raise ValueError("this optimizer already steps in backward; remove that handle first")
    driver = Driver(optimizer, bucket_bytes, excluded)
    optimizer._stepper.in_backward = driver
    return Handle(optimizer, driver)
