"""The average of the weights, around a step that has no rule.

Such a step may test, walk, clear or replace its state. So the averages are in `optimizer.state` only while
the step's own code is not running, and the step finds its state as it would without them.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_compile.adapters import core
from optim_compile.adapters.distributed import local
from optim_compile.rules.options import EMA
from optim_compile.rules.transforms import at_least_float32, start_average
from optim_compile.runtime.memory import fits_storage, has_address

from . import capture
from .blank_averages import state_of, states_of
from .stepper import Closure, Stepper

Averages = dict[Tensor, Tensor]  # The keys are parameters.


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def averages_in(optimizer: Optimizer) -> Averages:
    averages = {param: state[EMA] for param, state in states_of(optimizer) if state and EMA in state}
    by_position = state_of(optimizer).get(EMA, {})
    params = parameters_of(optimizer) if by_position else []
    return averages | {params[position]: average for position, average in by_position.items()}


def take_averages(optimizer: Optimizer, empty: frozenset[int] = frozenset()) -> Averages:
    """Removes them from the state, along with each entry that was made for one.

    `empty` has the ids of the parameters whose entry the step itself has made and left empty.
    """
    averages, state = averages_in(optimizer), state_of(optimizer)
    state.pop(EMA, None)
    for param, entry in states_of(optimizer):
        if entry and entry.pop(EMA, None) is not None and not entry and id(param) not in empty:
            del state[param]
    return averages


def put_averages(optimizer: Optimizer, averages: Averages) -> frozenset[int]:
    """Returns what `take_averages` needs to undo this."""
    if not averages:
        return frozenset()
    if getattr(optimizer, "state", None) is None:
        optimizer.state = defaultdict(dict)
    state: Any = optimizer.state
    users = Counter(map(id, state.values()))
    empty, apart = set(), {}
    for param, average in averages.items():
        entry = state.get(param, {})
        # An entry that is a tensor, or that several parameters share, has no place for an average.
        if not isinstance(entry, MutableMapping) or users[id(entry)] > 1:
            apart[param] = average
            continue
        if not entry and param in state:
            empty.add(id(param))
        entry[EMA], state[param] = average, entry
    if apart:
        state[EMA] = {i: apart[param] for i, param in enumerate(parameters_of(optimizer)) if param in apart}
    return frozenset(empty)


def _is_readable(param: Tensor) -> bool:
    return has_address(local(param)) and fits_storage(local(param))


class Averaging:
    """Is made just before one step, and `close` ends it.

    A parameter is averaged if it has had a gradient at any time in between. With `watches_weights`, one
    that has changed without a gradient is averaged too, at the price of a copy.
    """

    def __init__(
        self,
        stepper: Stepper,
        optimizer: Optimizer,
        decays: Callable[[], dict[Tensor, float]],
        has_closure: bool,
        watches_weights: bool,
    ) -> None:
        """`decays` is asked again at the end, since the step may add parameters."""
        state = getattr(optimizer, "state", None)
        if not isinstance(state, MutableMapping | None):
            raise ValueError(f"{stepper.name} cannot take `ema_decay`: its `state` is not a dictionary")
        self._stepper, self._optimizer, self._decays = stepper, optimizer, decays
        wanted = decays()
        if core.is_capturing():
            capture.check_averages(optimizer, wanted.keys() - averages_in(optimizer).keys(), has_closure)
        self._is_dummy = stepper.start_averages(optimizer, states_of(optimizer)) and not has_closure
        params = parameters_of(optimizer)
        trained = [param for param in params if param.requires_grad or param.grad is not None] or params
        self._trained = [param for param in trained if param in wanted]
        self._active: set[Tensor] = set()
        self._watches_weights, self._before = watches_weights, Averages()
        if not has_closure:  # A closure replaces the gradients that are here now.
            self.note_gradients()
        self._averages = take_averages(optimizer, stepper.empty_states)  # Nothing after it refuses the step.
        self._started = {
            param: start_average(param)
            for param in self._trained
            if param not in self._averages and (not has_address(local(param)) or _is_readable(param))
        }

    def note_gradients(self) -> None:
        self._active.update(param for param in parameters_of(self._optimizer) if param.grad is not None)
        if self._watches_weights:
            self._watches_weights = False
            idle = [param for param in self._trained if param not in self._active]
            if idle and core.is_capturing():
                capture.check_watched(self._optimizer, idle)
            self._before = {param: local(param).detach().clone() for param in idle if _is_readable(param)}

    def around(self, closure: Closure) -> Closure:
        """The closure is the user's code, which may read the averages or save a checkpoint."""

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            empty = put_averages(self._optimizer, self._averages)
            try:
                loss = closure(*args, **kwargs)
            finally:
                self._averages = take_averages(self._optimizer, empty)
            self.note_gradients()
            return loss

        return evaluate

    @torch.no_grad()
    def update(self) -> None:
        if vars(self._optimizer).get("found_inf"):
            return
        self._watches_weights = False
        self.note_gradients()
        for param, decay in self._decays().items():
            if param in self._active or (
                param in self._before and not self._before[param].equal(local(param))
            ):
                self._update_one(param, decay)

    def _update_one(self, param: Tensor, decay: float) -> None:
        average = self._averages.get(param, self._started.get(param))
        if average is None or average.shape != param.shape:  # The step has added or resized it.
            average = start_average(param)
        # The step may have moved the weight, and a class's own `load_state_dict` may have cast the average.
        average = self._averages[param] = average.to(param.device, at_least_float32(param.dtype))
        average.lerp_(param.to(average.dtype), 1 - decay)

    def close(self) -> None:
        self._stepper.empty_states = put_averages(self._optimizer, self._averages)
        if self._is_dummy:
            self._stepper.make_averages_blank(self._optimizer)


def averaged(
    stepper: Stepper,
    optimizer: Optimizer,
    step: Callable[[Closure | None], Any],
    closure: Closure | None,
    watches_weights: bool = False,
) -> Any:
    """Calls `step(closure)`, and averages the weights that it leaves unless it raises."""
    if not stepper.takes_averages:
        return step(closure)
    averaging = Averaging(stepper, optimizer, stepper.decays, closure is not None, watches_weights)
    try:
        result = step(None if closure is None else averaging.around(closure))
        averaging.update()
        return result
    finally:
        averaging.close()
