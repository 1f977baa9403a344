"""Takes the step of an optimizer with a rule, in kernels or eagerly."""

from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from optim_compile.adapters import core
from optim_compile.ranks.agreement import Needs, agreement_for
from optim_compile.rules.new_state import convert_buffer, late_state
from optim_compile.rules.options import NO_OPTIONS, StepOptions
from optim_compile.rules.rule import Buffer, Rule
from optim_compile.rules.transforms import composed, shared_scalars
from optim_compile.runtime.checks import checks, look_up

from . import capture
from .blank_averages import states_of
from .eager.path import EagerPath
from .eager.reductions import reduces_tensors
from .kernel_path import KernelPath
from .stepper import Closure, CompileSettings, Stepper, loss_of
from .totals import advance_clocks
from .work import Work

_DICTS = dict, defaultdict


class RuleStepper(Stepper):
    rule: Rule

    def __init__(self, optimizer: Optimizer, settings: CompileSettings | None, rule: Rule) -> None:
        super().__init__(optimizer, settings)
        self.plain_rule = rule.for_new_optimizer()
        self.kernel_path, self._eager_path = KernelPath(self.backend, self.fallbacks), EagerPath()
        self.unstarted: dict[int, Any] = {}  # See `Work.unstarted`.
        self._reduces = True  # It stays so until a trial shows otherwise.
        self.configure(NO_OPTIONS)

    def hand_over(self, successor: Stepper) -> None:
        if isinstance(successor, RuleStepper):
            successor.unstarted = self.unstarted
        else:
            for state in self.unstarted.values():  # Any other step would take it for state that has begun.
                state.clear()

    def work(self, optimizer: Optimizer, uses_kernels: bool = False) -> Work:
        groups, state, attributes = optimizer.param_groups, optimizer.state, optimizer.__dict__
        params: list[Tensor] = []
        sizes = []
        for group in groups:
            params += group["params"]
            sizes.append(len(group["params"]))
        # The eager paths need no compiler.
        grads, states = (checks().look_up if uses_kernels and type(state) in _DICTS else look_up)(
            params, state
        )
        scale, flag, shared = attributes.get("grad_scale"), attributes.get("found_inf"), self._shared.copy()
        return Work(
            optimizer,
            self.rule,
            self.options,
            shared,
            groups,
            sizes,
            params,
            params,
            grads,
            states,
            scale,
            flag,
            self.unstarted,
        )

    def step(self, optimizer: Optimizer, is_compiled: bool, /, closure: Closure | None = None) -> Any:
        loss = None if closure is None else loss_of(closure)
        uses_kernels = self.uses_kernels(optimizer, is_compiled)
        self.update(self.work(optimizer, uses_kernels), uses_kernels)
        return loss

    def update(self, work: Work, uses_kernels: bool) -> None:
        rule, path = work.rule, self.kernel_path if uses_kernels else self._eager_path
        is_dummy = rule.finish and self.start_averages(work.optimizer, zip(work.params, work.states))
        if self.team.may_have_ranks():
            needs = self._needs(work)
            work.agreement = agreement_for(
                self.team, self.name, needs, work.owners, work.grads, work.found_inf
            )
        if work.agreement is None:
            self._attempt(work, path)
        else:
            work.agreement.run(partial(self._attempt, work, path))
        if is_dummy:
            self.make_averages_blank(work.optimizer)

    def _needs(self, work: Work) -> Needs:
        # The step itself will meet a bad hyperparameter again, at a point where it can tell the other ranks.
        with suppress(Exception):
            self._reduces = reduces_tensors(work, self.plain_rule)
        return Needs(len(work.rule.totals), self._reduces)

    def _attempt(self, work: Work, path: KernelPath | EagerPath) -> None:
        if self.shows_average:
            self.refuse_step_on_average()
        for group in work.groups if work.rule.clock else ():
            if group[str(work.rule.clock)].is_cpu and core.is_capturing():
                capture.check_clocks(work)
        skipped = path.step(work)
        if work.rule.clock and not work.has_advanced_clocks:
            advance_clocks(work, skipped)

    def check_options(self, optimizer: Optimizer, options: StepOptions) -> None:
        """A rule takes them all."""

    def configure(self, options: StepOptions) -> None:
        super().configure(options)
        self.rule = composed(self.plain_rule, options)
        self._shared = dict.fromkeys(self.rule.totals, 0.0) | shared_scalars(options)

    @property
    def spans_ranks(self) -> bool:
        return super().spans_ranks or bool(self.rule.totals)

    def _buffers_in(self, state: dict[str, Any]) -> list[Buffer]:
        buffers = (item for item in self.rule.state if isinstance(item, Buffer))
        return [item for item in buffers if isinstance(state.get(item.key), Tensor)]

    def conform_state(self, optimizer: Optimizer) -> None:
        for param, state in states_of(optimizer):
            for item in self._buffers_in(state or {}):
                state[item.key] = convert_buffer(item, state, param.dtype)

    def take_uncast_state(self, param: Tensor, state: dict[str, Any]) -> dict[str, Any]:
        own = [item for item in self._buffers_in(state) if item.has_own_dtype(param)]
        buffers = {item.key: convert_buffer(item, state, param.dtype) for item in own}
        for key in buffers:
            del state[key]
        return buffers

    def after_loading(self, optimizer: Optimizer) -> None:
        super().after_loading(optimizer)
        self.unstarted.clear()

    def reserve_state(self, optimizer: Optimizer) -> None:
        super().reserve_state(optimizer)
        members = ((group, param) for group in optimizer.param_groups for param in group["params"])
        for position, (group, param) in enumerate(members):
            if param.requires_grad and (state := optimizer.state.get(param)):
                state.update(late_state(self.rule, group, param, position, state))

    @property
    def kernel_count(self) -> int:
        return len(self.kernel_path.plan.buckets)

    @property
    def eager_parameters(self) -> dict[int, str]:
        return self.kernel_path.plan.eager

    @property
    def eager_reason(self) -> None:
        return None
