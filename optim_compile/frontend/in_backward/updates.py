"""Takes one step of a rule in several parts, with the result of taking it at once."""

import weakref
from collections.abc import Iterator
from dataclasses import replace
from operator import is_
from typing import Any

from torch import Tensor

from optim_compile.adapters import autograd, core
from optim_compile.rules.options import OptionKeywords
from optim_compile.rules.rule import is_on_host
from optim_compile.step.eager.path import EagerPath
from optim_compile.step.kernel_path import KernelPath
from optim_compile.step.rule_stepper import RuleStepper
from optim_compile.step.totals import advance_clocks
from optim_compile.step.work import Work

_OTHER_GROUP_KEYS = "foreach", "fused", "capturable", *OptionKeywords.__annotations__


class Paths:
    """The nth bucket of each step has a path of its own, whose plan then fits it from step to step."""

    def __init__(self, stepper: RuleStepper) -> None:
        self._stepper = weakref.ref(stepper)  # It owns these.
        self._settings = stepper.backend, stepper.fallbacks
        self._paths: dict[tuple[bool, int, int], KernelPath | EagerPath] = {}

    def were_made_for(self, stepper: object) -> bool:
        return self._stepper() is stepper

    def path_for(self, uses_kernels: bool, device: int, number: int) -> KernelPath | EagerPath:
        if (key := (uses_kernels, device, number)) not in self._paths:
            self._paths[key] = KernelPath(*self._settings) if uses_kernels else EagerPath()
        return self._paths[key]


def _comparable(value: Any) -> Any:
    """Reading a tensor on a card would wait for it, so there any write counts as a change."""
    if isinstance(value, Tensor):
        return value.tolist() if is_on_host(value) else (id(value), core.versions_of([value]))
    return list(map(_comparable, value)) if isinstance(value, list | tuple) else value


def _settings_of(work: Work) -> list[dict[str, Any]]:
    keys = *work.rule.group_keys, *work.rule.own_scalars, *_OTHER_GROUP_KEYS
    return [{key: _comparable(group.get(key)) for key in keys} for group in work.groups]


class StepInParts:
    """Every part lists all parameters and leaves out only gradients, so each keeps its position."""

    def __init__(self, optimizer: Any, paths: Paths, is_compiled: bool) -> None:
        self._paths, stepper = paths, optimizer._stepper
        self.uses_kernels = stepper.uses_kernels(optimizer, is_compiled)
        stepper.follow_groups(optimizer)
        self._work = work = self._list_work(optimizer)
        self._state, self._settings = optimizer.state, _settings_of(work)
        self._parts_on: dict[int, int] = {}  # It counts them by the index of their device.
        self.versions: dict[int, int] = {}  # It has each updated parameter's, by position.
        if stepper.has_blank_averages:
            stepper.start_averages(optimizer, zip(work.params, work.states))

    def _list_work(self, optimizer: Any) -> Work:
        """Without the optimizer, which a step that is never finished must not keep alive."""
        work = optimizer._stepper.work(optimizer, self.uses_kernels)
        absent: Any = None
        return replace(work, optimizer=absent, groups=list(work.groups), grads=[])

    def update(self, optimizer: Any, positions: list[int], device: int) -> None:
        whole = self._work
        part = replace(whole, optimizer=optimizer, grads=[None] * len(whole.params))
        params = [whole.params[position] for position in positions]
        for position, param in zip(positions, params):
            part.grads[position] = param.grad
        if clock := whole.rule.clock:  # A kernel may advance the clocks that it is given.
            part.groups = [group | {clock: group[clock].clone()} for group in whole.groups]
        number = self._parts_on[device] = self._parts_on.get(device, 0) + 1
        with autograd.without_autocast():
            self._paths.path_for(self.uses_kernels, device, number).step(part)
        self.versions.update(zip(positions, core.versions_of(params)))

    def _changed_settings(self, now: Work) -> Iterator[str]:
        for number, (before, after) in enumerate(zip(self._settings, _settings_of(now))):
            for key, value in before.items():
                if value is not after[key] and value != after[key]:
                    yield f'param_groups[{number}]["{key}"]'

    def what_changed(self, optimizer: Any) -> str | None:
        """Names something that the parts so far have used, and that is different now."""
        before = self._work
        if not self._paths.were_made_for(optimizer._stepper) or optimizer._stepper.options != before.options:
            return "an option of the optimizer"
        if optimizer.state is not self._state:
            return "the optimizer's state"
        now = self._list_work(optimizer)
        if now.group_sizes[: len(before.groups)] != before.group_sizes or not all(
            map(is_, now.params, before.params)
        ):
            return "the list of parameters"
        versions = core.versions_of([now.params[position] for position in self.versions])
        for (position, version), current in zip(self.versions.items(), versions):
            if current != version:
                return now.describe(position)
        return next(self._changed_settings(now), None)

    def take_in_new_groups(self, optimizer: Any) -> None:
        self._work = self._list_work(optimizer)

    def finish(self, optimizer: Any) -> None:
        if self._work.rule.clock:
            advance_clocks(replace(self._work, optimizer=optimizer), None)
