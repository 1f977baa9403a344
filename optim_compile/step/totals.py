"""Sums over all of a step's parameters, which are taken before any of them is updated."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import zip_longest

import torch
from torch import Tensor

from optim_compile.adapters.tracing import is_set
from optim_compile.ranks.agreement import Flag, Part
from optim_compile.rules.rule import GRAD_SQUARE

from .readings import record_norm
from .work import Work


def must_skip(found_inf: Flag, waits: bool = True) -> bool:
    """Unless it `waits`, a flag on a device counts as not set, and is left to the kernel."""
    if found_inf is None or isinstance(found_inf, int):
        return bool(found_inf)
    return (waits or found_inf.is_cpu) and is_set(found_inf)


def _sum(parts_of: Callable[[str], Iterable[Part]], name: str) -> Part:
    total: Part = 0.0
    for part in parts_of(name):
        if isinstance(total, Tensor):
            total = total + (part.to(total.device) if isinstance(part, Tensor) else part)
        else:
            total = part + total if total else part
    return total


def is_additive(name: str) -> bool:
    """Whether a tensor's part of this total is the sum of its shards' parts. A rule's own need not be."""
    return name == GRAD_SQUARE


def share_of(work: Work, index: int, part: Part, is_whole: bool) -> Part:
    """Divides a part by the number of ranks that will add it. `index` is a parameter that it covers."""
    copies = 1 if work.agreement is None else work.agreement.layout.copies(index, is_whole)
    return part if copies == 1 else part / copies


def take_totals(work: Work, parts_of: Callable[[str], Iterable[Part]]) -> Flag:
    """Takes them in order, since each may use those before it. Returns whether to skip the step."""
    agreement = work.agreement
    found_inf: Flag = work.found_inf
    if agreement is not None and not work.rule.totals:
        agreement.meet()
        found_inf = agreement.found_inf
    for position, name in enumerate(work.rule.totals):
        if agreement is None:
            total = _sum(parts_of, name)
        elif position == 0:
            total = agreement.meet(partial(_sum, parts_of, name), is_additive(name))
            found_inf = agreement.found_inf
        else:
            total = agreement.later_total(_sum(parts_of, name))
        work.shared[name] = total
        if name == GRAD_SQUARE:
            found_inf = record_norm(work.optimizer, work.options, total**0.5, found_inf)
    return found_inf if agreement is None else agreement.with_refusal(found_inf)


def advance_clocks(work: Work, skipped: Flag) -> None:
    """A clock counts the steps that were not skipped, for a whole group."""
    key = str(work.rule.clock)
    for group, own in zip_longest(work.groups, work.optimizer.param_groups):
        if group is own and group["params"]:  # the model may have moved since the optimizer was made
            group[key] = group[key].to(group["params"][0].device)
        if isinstance(skipped, Tensor) and not group[key].is_cpu:
            group[key].add_((skipped == 0).reshape(()).to(group[key].device))
        elif not is_set(skipped):
            with torch.no_grad():
                group[key].add_(1)
