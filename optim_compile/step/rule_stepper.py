"""Takes the step of an optimizer with a rule, in kernels or eagerly."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optim_compile.adapters import core
from optim_compile.ranks.agreement import Needs, agreement_for
from optim_compile.rules.group_options import GroupRules
from optim_compile.rules.new_state import apply_changes, convert_buffer, converted_state, late_state
from optim_compile.rules.options import GROUP_OPTIONS, MASTER_KEYS, NO_OPTIONS, StepOptions
from optim_compile.rules.precision import variant_for
from optim_compile.rules.rule import Buffer, Rule
from optim_compile.rules.transforms import composed, shared_scalars
from optim_compile.runtime.checks import checks, look_up

from . import capture
from .eager.path import EagerPath
from .eager.reductions import reduces_tensors
from .kernel_path import KernelPath
from .stepper import Closure, CompileSettings, Enclosure, Stepper, loss_of
from .totals import advance_clocks
from .work import Work

_DICTS = dict, defaultdict


def _members(optimizer: Optimizer) -> Iterator[tuple[dict[str, Any], Tensor]]:
    return ((group, param) for group in optimizer.param_groups for param in group["params"])


def _buffers_in(rule: Rule, state: dict[str, Any]) -> list[Buffer]:
    buffers = (item for item in rule.state if isinstance(item, Buffer))
    return [item for item in buffers if isinstance(state.get(item.key), Tensor)]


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
        sizes, has_overrides = [], False
        for group in groups:
            params += group["params"]
            sizes.append(len(group["params"]))
            has_overrides = has_overrides or not group.keys().isdisjoint(GROUP_OPTIONS)
        # The eager paths need no compiler.
        grads, states = (checks().look_up if uses_kernels and type(state) in _DICTS else look_up)(
            params, state
        )
        scale, flag, shared = attributes.get("grad_scale"), attributes.get("found_inf"), self._shared.copy()
        work = Work(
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
        if has_overrides:
            work.group_rules = self._group_rules
            work.rule = work.group_rules.rule
        return work

    def step(self, optimizer: Optimizer, is_compiled: bool, /, closure: Closure | None = None) -> Any:
        loss = None if closure is None else loss_of(closure)
        uses_kernels = self.uses_kernels(optimizer, is_compiled)
        self.update(self.work(optimizer, uses_kernels), uses_kernels)
        return loss

    def update(self, work: Work, uses_kernels: bool) -> None:
        path = self.kernel_path if uses_kernels else self._eager_path
        if work.group_rules or self.followed:
            self.follow_groups(work.optimizer)
        averages = work.rule.finish or (work.group_rules and self._may_average(work))
        is_dummy = averages and self.start_averages(work.optimizer, zip(work.params, work.states))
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

    def _may_average(self, work: Work) -> bool:
        return "ema_decay" not in self._ignored_keys and any(["ema_decay" in group for group in work.groups])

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
        self._shared = dict.fromkeys(self.rule.totals, 0.0) | shared_scalars(
            options.max_grad_norm, options.ema_decay
        )
        self._forget_group_rules()

    def enclose(self, enclosure: Enclosure) -> None:
        if enclosure != self.enclosure:
            super().enclose(enclosure)
            self._forget_group_rules()

    def _forget_group_rules(self) -> None:
        for name in ("_ignored_keys", "_group_rules"):
            vars(self).pop(name, None)

    @cached_property
    def _ignored_keys(self) -> frozenset[str]:
        return super().ignored_keys()

    def ignored_keys(self) -> frozenset[str]:
        return self._ignored_keys

    @cached_property
    def _group_rules(self) -> GroupRules:
        return GroupRules(self.plain_rule, self.options, self._ignored_keys)

    def _rule_of(self, group: dict[str, Any]) -> Rule:
        return self.rule if group.keys().isdisjoint(GROUP_OPTIONS) else self._group_rules.rule_of(group)

    def _rule_for(self, group: dict[str, Any], param: Tensor, state: dict[str, Any]) -> Rule:
        """The rule that says what state the parameter has, and in which form."""
        if not (rule := self._rule_of(group)).storage:
            return rule
        # Buffers that follow a sparse gradient are sparse themselves. Others show that it is dense.
        is_dense = rule.sparse == "whole" and not any(
            state[x.key].is_sparse for x in _buffers_in(rule, state)
        )
        return variant_for(rule.variant_of(group), param, param if is_dense else None, None).rule

    @property
    def spans_ranks(self) -> bool:
        return super().spans_ranks or bool(self.rule.totals)

    def _convert(self, rule: Rule, group: dict[str, Any], param: Tensor, state: dict[str, Any]) -> None:
        apply_changes(state, converted_state(rule, group, param, state))
        for key in set(MASTER_KEYS.values()).difference(item.key for item in rule.state):
            state.pop(key, None)

    def conform_parameter(self, optimizer: Optimizer, group: dict[str, Any], param: Tensor) -> None:
        if state := optimizer.state.get(param):
            with torch.no_grad():
                self._convert(self._rule_for(group, param, state), group, param, state)

    def conform_state(self, optimizer: Optimizer) -> None:
        for group in optimizer.param_groups:
            self.conform_group(optimizer, group)

    def conform_group(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        params = [param for param in group["params"] if optimizer.state.get(param)]
        if core.is_capturing():
            capture.check_conversion(optimizer, params)
        for param in params:
            self.conform_parameter(optimizer, group, param)
            state = optimizer.state[param]
            for item in _buffers_in(self._rule_for(group, param, state), state):
                if not item.has_own_dtype(param):  # It follows its parameter.
                    state[item.key] = convert_buffer(item, state, param.dtype)

    def take_uncast_state(
        self, group: dict[str, Any], param: Tensor, state: dict[str, Any]
    ) -> dict[str, Any]:
        own = [item for item in _buffers_in(self._rule_of(group), state) if item.has_own_dtype(param)]
        return {item.key: state.pop(item.key) for item in own}

    def after_loading(self, optimizer: Optimizer) -> None:
        super().after_loading(optimizer)
        self.unstarted.clear()

    def reserve_state(self, optimizer: Optimizer) -> None:
        super().reserve_state(optimizer)
        for position, (group, param) in enumerate(_members(optimizer)):
            if param.requires_grad and (state := optimizer.state.get(param)):
                state.update(late_state(self._rule_for(group, param, state), group, param, position, state))

    @property
    def kernel_count(self) -> int:
        return len(self.kernel_path.plan.buckets)

    @property
    def eager_parameters(self) -> dict[int, str]:
        return self.kernel_path.plan.eager

    @property
    def eager_reason(self) -> None:
        return None
