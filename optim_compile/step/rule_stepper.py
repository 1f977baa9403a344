"""Takes the step of an optimizer with a rule, on either path."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from optim_compile.frontend.ema import refuse_step_on_average
from optim_compile.ranks.agreement import Needs, agreement_for
from optim_compile.ranks.team import may_have_ranks
from optim_compile.rules.options import StepOptions
from optim_compile.rules.rule import Rule
from optim_compile.rules.transforms import composed, shared_scalars

from . import blank_averages
from .eager.path import EagerEngine
from .eager.reductions import reduces_tensors
from .kernel_path import Engine, Options
from .stepper import Runtime
from .totals import advance_clocks
from .work import Work


class RuleRuntime(Runtime):
    def __init__(self, optimizer: object, rule: Rule, options: Options, step_options: StepOptions) -> None:
        super().__init__(optimizer)
        self._plain_rule = rule
        self.engine, self._eager = Engine(options), EagerEngine()
        self.unstarted: dict[int, Any] = {}  # see `Work.unstarted`
        self._reduces = True  # until a trial shows that it does not
        self.configure(step_options)

    def configure(self, options: StepOptions) -> None:
        self.rule = composed(self._plain_rule, replace(options, process_group=None))
        self.readings = options.readings  # here, so that Dynamo guards none of the numbers
        self._shared = dict.fromkeys(self.rule.totals, 0.0) | shared_scalars(options)

    def work(self, optimizer: Any) -> Work:
        return Work.of(optimizer, self.rule, dict(self._shared), self.unstarted)

    def step(self, work: Work, uses_kernels: bool) -> None:
        optimizer: Any = work.optimizer
        is_dummy = work.rule.finish and blank_averages.before_step(optimizer, zip(work.params, work.states))
        if may_have_ranks(optimizer):
            work.agreement = agreement_for(
                optimizer, self._needs(work), work.owners, work.grads, work.found_inf
            )
        if work.agreement is None:
            self._attempt(work, uses_kernels)
        else:
            work.agreement.run(lambda: self._attempt(work, uses_kernels))
        if is_dummy:
            blank_averages.after_dummy_step(optimizer)

    def _needs(self, work: Work) -> Needs:
        # The step itself will meet a bad hyperparameter again, at a point where it can tell the other ranks.
        with suppress(Exception):
            self._reduces = reduces_tensors(work, self._plain_rule)
        return Needs(len(work.rule.totals), self._reduces)

    def _attempt(self, work: Work, uses_kernels: bool) -> None:
        refuse_step_on_average(work.optimizer)
        (self.engine if uses_kernels else self._eager).step(work)
        if work.rule.clock:
            advance_clocks(work)
