"""Follows one optimizer through backward passes and steps, and decides when each parameter is updated.

Waiting is always right. So whatever is in doubt keeps its gradient, and `step` updates it.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from threading import RLock
from typing import Any

import torch
from torch import Tensor
from torch.amp import GradScaler

from optim_compile.adapters import autograd, core
from optim_compile.rules.options import StepOptions
from optim_compile.step.averages import parameters_of
from optim_compile.step.stepper import Closure

from . import refusals
from .arrivals import Arrivals, History
from .members import Members
from .refusals import refusal
from .stand_ins import FreedGradient, Refuse
from .updates import Paths, StepInParts


@dataclass
class _Bucket:
    positions: list[int] = field(default_factory=list)
    size: int = 0


@dataclass
class _Round:
    """What has happened from the start of a backward pass until its `step`."""

    arrivals: Arrivals
    pass_number: int
    updates_early: bool
    # A gradient is known to be ready only on the device and stream on which it arrived.
    buckets: dict[tuple[int, int], _Bucket] = field(default_factory=lambda: defaultdict(_Bucket))
    step: StepInParts | None = None

    @property
    def updated(self) -> dict[int, int]:
        return self.step.versions if self.step else {}


def _refuse_use(driver: "weakref.ref[Driver]", position: int, op: str) -> Exception:
    alive = driver()
    return alive.error_for_use(position, op) if alive else refusal(refusals.NOT_ZEROED)


class Driver:
    """The optimizer's stepper owns it, and nothing else does. Its hooks go when it goes."""

    def __init__(self, optimizer: Any, bucket_bytes: int, exclude: Iterable[Tensor]) -> None:
        self._optimizer, self._bucket_bytes = weakref.ref(optimizer), bucket_bytes
        self._members, self._history = Members(self._on_gradient, exclude), History()
        self._paths = Paths(optimizer._stepper)
        self._round: _Round | None = None
        self._lock = RLock()  # Each card runs its hooks in a thread of its own.
        self._has_stepped = False
        self._scalers: weakref.WeakSet[GradScaler] = weakref.WeakSet()
        self.pauses = 0
        self._follow(optimizer)

    def release(self) -> None:
        self._members.release_all()

    def check_options(self, options: StepOptions) -> None:
        refusals.check_options(options)

    def _follow(self, optimizer: Any) -> None:
        optimizer._renew_stepper()
        refusals.check_optimizer(optimizer)
        params = parameters_of(optimizer)
        if not self._has_stepped:
            refusals.check_not_replicated(params)
        self._members.follow(params)
        if not self._paths.were_made_for(optimizer._stepper):
            self._paths = Paths(optimizer._stepper)

    # During backward.

    def _on_gradient(self, param: Tensor) -> None:
        optimizer, grad = self._optimizer(), param.grad
        if optimizer is None or grad is None or type(grad) is FreedGradient:  # A node may return None.
            return
        with self._lock:
            if self.pauses or optimizer._stepper.shows_average:
                return self._drop_unfinished_round(param)
            current = self._round
            if current is None or current.pass_number != autograd.current_pass_number():
                current = self._enter_pass(optimizer, param)
            is_final, position = current.arrivals.note(id(param)), self._members.positions.get(id(param))
            if not (is_final and current.updates_early) or position is None:
                return
            device = grad.get_device()
            bucket = current.buckets[device, autograd.current_stream(grad)]
            if bucket.size >= self._bucket_bytes:  # It was left for a hook that runs after ours.
                self._empty(optimizer, current, bucket, device)
            bucket.positions.append(position)
            bucket.size += core.stored_bytes(grad)
            if bucket.size >= self._bucket_bytes and self._members.runs_last(param):
                self._empty(optimizer, current, bucket, device)

    def _enter_pass(self, optimizer: Any, param: Tensor) -> _Round:
        if torch.is_grad_enabled():
            raise refusal(refusals.CREATE_GRAPH)
        calls, is_nested = autograd.running_calls()
        current = self._round
        if current is None or not self._continues(current, calls):
            self._drop_unfinished_round(param)
            current = self._round = self._begin_round(optimizer, calls)
        current.pass_number = autograd.current_pass_number()
        current.arrivals.has_hidden_uses |= is_nested
        return current

    def _continues(self, current: _Round, calls: list[autograd.BackwardCall]) -> bool:
        """Passes that no Python code has started cannot be told apart, and update nothing early."""
        known = current.arrivals.calls
        return any(call in known for call in calls) or not (calls or known)

    def _drop_unfinished_round(self, param: Tensor) -> None:
        """It raises only once, so that a loop which catches errors can go on."""
        unfinished, self._round = self._round, None
        if unfinished is None:
            return
        seen = unfinished.arrivals.seen.keys() - {id(param)}
        if any(other.grad is not None for other in self._members.params if id(other) in seen):
            raise refusal(refusals.SECOND_BACKWARD)
        if unfinished.updated:
            raise refusal(
                f"updated {len(unfinished.updated)} parameters in the last backward pass, but no step() "
                "followed, and zero_grad() cannot undo that. Decide whether to skip a batch before backward()"
            )

    def _begin_round(self, optimizer: Any, calls: list[autograd.BackwardCall]) -> _Round:
        if core.is_capturing():
            raise refusal(refusals.CAPTURE)
        self._follow(optimizer)
        if any(type(param.grad) is FreedGradient for param in self._members.params):
            raise refusal(refusals.NOT_ZEROED)
        if not self._has_stepped:
            self._scalers.update(filter(autograd.has_scaled, refusals.instances_of(GradScaler)))
        # Only `step` can tell whether a scaler serves this optimizer or another.
        return _Round(Arrivals(calls, self._history), -1, updates_early=not self._scalers)

    def _empty(self, optimizer: Any, current: _Round, bucket: _Bucket, device: int) -> None:
        positions, bucket.positions, bucket.size = bucket.positions, [], 0
        params, repeated = self._members.params, self._history.more_often
        if current.arrivals.has_hidden_uses:
            positions = [position for position in positions if id(params[position]) not in repeated]
        if positions := [position for position in positions if params[position].grad is not None]:
            if current.step is None:
                current.step = StepInParts(optimizer, self._paths, optimizer._stepper.is_compiled)
            self._update(optimizer, current.step, positions, device)

    def _update(self, optimizer: Any, step: StepInParts, positions: list[int], device: int) -> None:
        step.update(optimizer, positions, device)
        for position in positions:
            self._members.free_gradient(position, self._refuse_for)

    # When something uses a gradient that has been freed.

    def _refuse_for(self, position: int) -> Refuse:
        return partial(_refuse_use, weakref.ref(self), position)

    def error_for_use(self, position: int, op: str) -> Exception:
        optimizer, current = self._optimizer(), self._round
        is_in_backward = autograd.current_pass_number() >= 0
        if op in ("zero_", "_foreach_zero_"):
            return refusal(refusals.ZEROED_IN_PLACE)
        if op.startswith("_amp_"):
            return refusal(refusals.SCALER)
        if optimizer is None or (current is None and is_in_backward):
            return refusal(refusals.NOT_ZEROED)
        name = optimizer._stepper.work(optimizer).describe(position)
        if current is None or not is_in_backward:
            return refusal(
                f"has applied and freed the gradient of {name}, so `{op}` cannot read or change it. Clip or "
                "log a gradient in a hook on its parameter, and call zero_grad() before moving the model"
            )
        self._round = None
        if not self._continues(current, autograd.running_calls()[0]):
            return refusal(refusals.SECOND_BACKWARD)
        current.arrivals.note_repeat(id(self._members.params[position]))
        return refusal(
            f"had already updated {name} when this backward pass came back to its gradient. If reentrant "
            "checkpoints share that weight, name it in `exclude`, or checkpoint with use_reentrant=False. "
            "Hooks that exchange gradients between ranks, as DistributedDataParallel's do, cannot work"
        )

    # At `step`.

    def step(self, optimizer: Any, is_compiled: bool, /, closure: Closure | None = None) -> None:
        """Updates the parameters that still have a gradient. A refused step can be tried again."""
        if closure is not None:
            raise refusal(refusals.CLOSURE)
        if "found_inf" in vars(optimizer) or any(
            autograd.is_scaling_for(s, optimizer) for s in self._scalers
        ):
            raise refusal(refusals.SCALER)
        current, stepper = self._round, optimizer._stepper
        stepper.refuse_step_on_average()
        if current and current.step and current.updated:
            self._check_unchanged(optimizer, current.step, is_compiled)
        self._follow(optimizer)
        updated = current.updated if current else {}
        rest = [
            at
            for at, param in enumerate(self._members.params)
            if param.grad is not None and at not in updated
        ]
        if any(type(self._members.params[position].grad) is FreedGradient for position in rest):
            raise refusal(refusals.NOT_ZEROED)
        if current is None:  # The gradients were set by hand, or come from paused passes alone.
            return stepper.step(optimizer, is_compiled)
        if current.step and updated:
            current.step.take_in_new_groups(optimizer)
        else:
            current.step = StepInParts(optimizer, self._paths, is_compiled)
        for device, positions in self._in_buckets(rest, current):
            self._update(optimizer, current.step, positions, device)
        current.step.finish(optimizer)
        current.arrivals.learn()
        self._round, self._has_stepped = None, True
        self._scalers.clear()

    def _check_unchanged(self, optimizer: Any, step: StepInParts, is_compiled: bool) -> None:
        if changed := step.what_changed(optimizer):
            raise refusal(
                f"has already updated parameters, but {changed} has changed between backward() and step(). "
                "Change it before backward() or after step()"
            )
        if optimizer._stepper.uses_kernels(optimizer, is_compiled) != step.uses_kernels:
            raise refusal(refusals.OTHER_PATH)
        for position in step.versions:
            if type(self._members.params[position].grad) is not FreedGradient:
                name = optimizer._stepper.work(optimizer).describe(position)
                raise refusal(
                    f"has already applied the gradient of {name}, which was cleared or replaced before step()"
                )

    def _in_buckets(self, positions: list[int], current: _Round) -> list[tuple[int, list[int]]]:
        """A first step then frees gradients as fast as it makes state.

        They go in the order of their arrival, so that each path gets the same bucket as in later steps.
        """
        members, turns = self._members, current.arrivals.seen
        full, filling = [], defaultdict[int, _Bucket](_Bucket)
        for position in sorted(positions, key=lambda at: turns.get(id(members.params[at]), len(turns))):
            param = members.params[position]
            assert param.grad is not None
            if id(param) in members.positions:
                bucket = filling[param.get_device()]
                bucket.positions.append(position)
                bucket.size += core.stored_bytes(param.grad)
                if bucket.size >= self._bucket_bytes:
                    full.append((param.get_device(), filling.pop(param.get_device()).positions))
        for position in positions:  # Those that share memory must be in one part, which keeps their order.
            if id(param := members.params[position]) not in members.positions:
                filling[param.get_device()].positions.append(position)
        return full + [(device, bucket.positions) for device, bucket in filling.items()]
