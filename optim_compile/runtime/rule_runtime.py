"""Takes the step of an optimizer with a rule, on either path."""

from typing import Any

from ..eager.engine import EagerEngine
from ..options.ema import refuse_step_on_average
from ..options.pieces import composed, shared_scalars
from ..options.settings import StepOptions
from ..rule import Rule
from ..totals import advance_clocks
from ..work import Work
from .engine import Engine, Options
from .handle import Runtime


class RuleRuntime(Runtime):
    def __init__(self, optimizer: object, rule: Rule, options: Options, step_options: StepOptions) -> None:
        super().__init__(optimizer)
        self._plain_rule = rule
        self.engine, self._eager = Engine(options), EagerEngine()
        self.unstarted: dict[int, Any] = {}  # see `Work.unstarted`
        self.configure(step_options)

    def configure(self, options: StepOptions) -> None:
        self.rule = composed(self._plain_rule, options)
        self.readings = options.readings  # here, so that Dynamo guards none of the numbers
        self._shared = dict.fromkeys(self.rule.totals, 0.0) | shared_scalars(options)

    def work(self, optimizer: Any) -> Work:
        return Work.of(optimizer, self.rule, dict(self._shared), self.unstarted)

    def step(self, work: Work, uses_kernels: bool) -> None:
        refuse_step_on_average(work.optimizer)
        (self.engine if uses_kernels else self._eager).step(work)
        if work.rule.clock:
            advance_clocks(work)
