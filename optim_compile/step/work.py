"""What one step acts on, as flat lists."""

from dataclasses import dataclass
from itertools import chain, count, repeat
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from optim_compile.ranks.agreement import Agreement
from optim_compile.rules.group_options import GroupRules
from optim_compile.rules.options import StepOptions
from optim_compile.rules.rule import Group, Rule, Variant


def describe_parameter(group: Group, group_index: int, position: int) -> str:
    if len(group.get("param_names", ())) > position:
        return f"parameter {group['param_names'][position]!r}"
    return f'param_groups[{group_index}]["params"][{position}]'


@dataclass(slots=True)
class Work:
    optimizer: Optimizer
    rule: Rule
    options: StepOptions
    shared: dict[str, Any]  # These are the values of `Rule.shared_names`.
    groups: list[dict[str, Any]]
    group_sizes: list[int]
    # The optimizer's own parameters, which key its state. Inside a compiled function `params` may be
    # temporaries that stand for them.
    owners: list[Tensor]
    params: list[Tensor]
    grads: list[Any]
    states: list[Any]
    # GradScaler sets these two.
    grad_scale: Tensor | None
    found_inf: Tensor | None
    # State that was allocated ahead of its first step, by the id of its dict.
    unstarted: dict[int, Any]
    agreement: Agreement | None = None  # It is there if other ranks take part in this step.
    has_advanced_clocks: bool = False
    group_rules: GroupRules | None = None  # It is there if a group overrides an option.

    def variants(self) -> list[Variant]:
        """Of each group."""
        if self.group_rules is None:
            return list(map(self.rule.variant_of, self.groups))
        return [self.group_rules.rule_of(group).variant_of(group) for group in self.groups]

    def scalars_of(self, group: Group) -> list[Any]:
        shared = self.shared if self.group_rules is None else self.group_rules.shared_of(group, self.shared)
        return self.rule.scalars_of(group, shared)

    def is_decided_alone(self) -> bool:
        """False if a total or another rank has yet to say whether the step is taken."""
        return not self.rule.totals and self.agreement is None

    def group_indices(self) -> list[int]:
        """The group of each parameter."""
        return list(chain.from_iterable(map(repeat, count(), self.group_sizes)))

    def describe(self, index: int) -> str:
        group_index = self.group_indices()[index]
        position = index - sum(self.group_sizes[:group_index])
        return describe_parameter(self.groups[group_index], group_index, position)
