"""Finds out whether a rule reduces over a tensor's elements, by running it on small ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from optim_compile.rules.generators import rewound
from optim_compile.rules.rule import Rule, Variant

from ..slots import gather
from ..work import Work
from .slot_updates import update_slots


class _Watch(TorchFunctionMode):
    has_seen_reduction = False

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        operands = (*args, *(kwargs or {}).values())
        given = max((operand.numel() for operand in operands if isinstance(operand, Tensor)), default=0)
        for value in result if isinstance(result, tuple) else (result,):
            left = value.numel() if isinstance(value, Tensor) else 1 if isinstance(value, float) else given
            self.has_seen_reduction |= left < given
        return result


def _try(work: Work, variant: Variant, group: int) -> bool:
    device = work.params[0].device if work.params else torch.device("cpu")
    params = [torch.ones(shape, dtype=torch.float32, device=device) for shape in ((2,), (2, 2))]
    trial = replace(
        work,
        rule=variant.rule,
        groups=[work.groups[group] | {"foreach": False}],
        group_sizes=[len(params)],
        params=params,
        grads=list(map(torch.clone, params)),
        states=[None] * len(params),
        grad_scale=None,
        group_rules=None,
    )
    slots = gather(trial, [variant])
    cards = [] if device.type in ("cpu", "meta") else [device]
    own_draws = torch.random.fork_rng(cards, device_type=device.type if cards else "cuda")
    with torch.no_grad(), own_draws, rewound() as generators, _Watch() as watch, generators.watching():
        update_slots(trial, slots)
    return watch.has_seen_reduction


_answers: WeakKeyDictionary[Variant, bool] = WeakKeyDictionary()


def reduces_tensors(work: Work, rule: Rule) -> bool:
    """`rule` is the work's rule without the options. This needs no compiler, so every rank can tell."""
    if rule.totals or rule.sparse == "only":
        return bool(rule.totals)
    for group, variant in enumerate(map(rule.variant_of, work.groups)):
        if (answer := _answers.get(variant)) is None:
            answer = _answers[variant] = _try(work, variant, group)
        if answer:
            return True
    return False
