"""What one step acts on, as flat lists that the kernel path can check at C speed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter, is_, itemgetter
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.optim import Optimizer

from optim_compile.adapters.tracing import is_set
from optim_compile.rules.rule import Group, Rule, Variant

if TYPE_CHECKING:
    from optim_compile.ranks.agreement import Agreement

_grad_of = attrgetter("grad")


@dataclass(slots=True)
class Work:
    optimizer: Optimizer
    rule: Rule
    shared: dict[str, Any]  # the values of `Rule.shared_names`
    groups: list[Any]
    group_sizes: list[int]
    # The optimizer's own parameters, which key its state. Inside a compiled function `params` may be
    # temporaries that stand for them.
    owners: list[Tensor]
    params: list[Tensor]
    grads: list[Any]
    states: list[Any]
    # From GradScaler; `skip_nonfinite` sets the second too.
    grad_scale: Tensor | None
    found_inf: Tensor | int | None
    # State that was allocated ahead of its first step, by the id of its dict.
    unstarted: dict[int, Any]
    agreement: "Agreement | None" = None  # if other ranks take part in this step

    @classmethod
    def of(
        cls, optimizer: Optimizer, rule: Rule, shared: dict[str, Any], unstarted: dict[int, Any]
    ) -> "Work":
        groups, attributes = optimizer.param_groups, optimizer.__dict__
        params: list[Tensor] = []
        sizes = []
        for group in groups:
            params += group["params"]
            sizes.append(len(group["params"]))
        grads, state = list(map(_grad_of, params)), optimizer.state
        # A tensor's hash is Python code, so look-ups are skipped when the orders agree, as they usually do.
        in_order = len(state) == len(params) and all(map(is_, state, params))
        states = (
            list(state.values() if in_order else map(state.get, params)) if state else [None] * len(params)
        )
        amp = attributes.get("grad_scale"), attributes.get("found_inf")
        return cls(optimizer, rule, shared, groups, sizes, params, params, grads, states, *amp, unstarted)

    def variants(self) -> list[Variant]:
        """Of each group."""
        return list(map(self.rule.variant_of, self.groups))

    def must_skip(self, waits: bool = True) -> bool:
        """Unless it `waits`, a flag on a device counts as not set, and is left to the kernel."""
        flag = self.found_inf
        if flag is None or isinstance(flag, int):
            return bool(flag)
        return (waits or flag.is_cpu) and is_set(flag)

    def is_decided_alone(self) -> bool:
        """False if a total or another rank has yet to say whether the step is taken."""
        return not self.rule.totals and self.agreement is None

    def has_gradient(self, indices: Sequence[int]) -> bool:
        return bool(indices) and any(self.grads[index] is not None for index in indices)

    def group_indices(self) -> list[int]:
        """The group of each parameter."""
        return [group for group, size in enumerate(self.group_sizes) for _ in range(size)]

    def describe(self, index: int) -> str:
        group_index = self.group_indices()[index]
        position = index - sum(self.group_sizes[:group_index])
        group: Group = self.groups[group_index]
        if len(group.get("param_names", ())) > position:
            return f"parameter {group['param_names'][position]!r}"
        return f'param_groups[{group_index}]["params"][{position}]'


class Selection:
    """Some of a step's parameters, by position."""

    def __init__(self, indices: Sequence[int], state_keys: Sequence[str]) -> None:
        is_run = indices[-1] - indices[0] == len(indices) - 1
        self.pick: Callable[[list[Any]], Sequence[Any]]
        self.pick = itemgetter(slice(indices[0], indices[-1] + 1)) if is_run else itemgetter(*indices)
        self._state_getters = [itemgetter(key) for key in state_keys]

    def written(self, work: Work) -> list[Tensor]:
        """The parameters, then a column of state for each key. Empty if some state is missing."""
        tensors, states = list(self.pick(work.params)), self.pick(work.states)
        try:
            for getter in self._state_getters:
                tensors += map(getter, states)
        except (KeyError, TypeError):
            return []
        return tensors
