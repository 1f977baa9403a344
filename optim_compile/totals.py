"""Sums over all of a step's parameters, which are taken before any of them is updated."""

from collections.abc import Callable, Iterable
from itertools import zip_longest

import torch
from torch import Tensor

from .options.pieces import GRAD_SQUARE
from .options.readings import record_norm
from .work import Work

Part = float | Tensor  # a tensor if the host must not wait for it


def _sum(parts: Iterable[Part]) -> Part:
    total: Part = 0.0
    for part in parts:
        if isinstance(total, Tensor):
            total = total + (part.to(total.device) if isinstance(part, Tensor) else part)
        else:
            total = part + total if total else part
    return total


def take_totals(work: Work, parts_of: Callable[[str], Iterable[Part]]) -> None:
    """In order, since each may use those before it. The gradient norm may decide to skip the step."""
    for name in work.rule.totals:
        total, peers = _sum(parts_of(name)), vars(work.optimizer).get("_peers")
        total = work.shared[name] = peers.sum(total) if peers else total
        if name == GRAD_SQUARE:
            work.found_inf = record_norm(work.optimizer, total**0.5, work.found_inf)


def advance_clocks(work: Work) -> None:
    """A clock counts the steps that were not skipped, for a whole group."""
    skipped, key = work.found_inf, str(work.rule.clock)
    for group, own in zip_longest(work.groups, work.optimizer.param_groups):
        if group is own and group["params"]:  # the model may have moved since the optimizer was made
            group[key] = group[key].to(group["params"][0].device)
        if isinstance(skipped, Tensor) and not group[key].is_cpu:
            group[key].add_((skipped == 0).reshape(()).to(group[key].device))
        elif not skipped:
            with torch.no_grad():
                group[key].add_(1)
