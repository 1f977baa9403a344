"""What one step acts on, as flat lists that the kernel path can check at C speed."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from .rule import Group

_grad_of = attrgetter("grad")


@dataclass(slots=True)
class Work:
    optimizer: Optimizer
    groups: list[Any]
    group_sizes: list[int]
    # The optimizer's own parameters, which key its state. Inside a compiled function `params` may be
    # temporaries that stand for them.
    owners: list[Tensor]
    params: list[Tensor]
    grads: list[Any]
    states: list[Any]
    # From GradScaler.
    grad_scale: Tensor | None
    found_inf: Tensor | int | None
    # State that was allocated ahead of its first step, by the id of its dict.
    unstarted: dict[int, Any]

    @classmethod
    def of(cls, optimizer: Optimizer, unstarted: dict[int, Any]) -> "Work":
        groups, attributes = optimizer.param_groups, optimizer.__dict__
        params: list[Tensor] = []
        sizes = []
        for group in groups:
            params += group["params"]
            sizes.append(len(group["params"]))
        grads, states = list(map(_grad_of, params)), list(map(optimizer.state.get, params))
        amp = attributes.get("grad_scale"), attributes.get("found_inf")
        return cls(optimizer, groups, sizes, params, params, grads, states, *amp, unstarted)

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
