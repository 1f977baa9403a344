"""The options that a parameter group overrides by having a key of that name."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import replace
from typing import Any

from .options import GROUP_OPTIONS, StepOptions, is_decay
from .rule import Group, Rule
from .transforms import EMA_WEIGHT, composed, shared_scalars

Choices = tuple[tuple[str, type, Any], ...]  # The type tells 1 from True.


def has_option_keys(groups: Iterable[Any]) -> bool:
    """A class without a rule may have groups that are not dictionaries."""
    return any([isinstance(group, dict) and not group.keys().isdisjoint(GROUP_OPTIONS) for group in groups])


def overrides_in(group: Group, own_keys: Container[str]) -> dict[str, Any]:
    """A key among `own_keys` is a hyperparameter of the optimizer's class, and no option."""
    return {name: group[name] for name in GROUP_OPTIONS if name in group and name not in own_keys}


def choices_in(group: Group, own_keys: Container[str]) -> Choices:
    """The overrides, less the number of a decay, which selects nothing and may follow a schedule."""
    overrides = overrides_in(group, own_keys)
    if "ema_decay" in overrides and is_decay(overrides["ema_decay"]):
        overrides["ema_decay"] = 1.0
    return tuple([(name, type(value), value) for name, value in overrides.items()])


def on_storage(choices: Choices) -> Choices:
    return tuple(choice for choice in choices if choice[0] != "ema_decay")


def with_own_overrides(saved: Group, own: Group, own_keys: Container[str]) -> dict[str, Any]:
    """A checkpoint's group as it is loaded. Options are the optimizer's, also where a group has its own."""
    theirs = overrides_in(saved, own_keys)
    return {key: value for key, value in saved.items() if key not in theirs} | overrides_in(own, own_keys)


def _with_weight(rule: Rule) -> Rule:
    return replace(rule, shared=(*rule.shared, EMA_WEIGHT))


def _in_one_layout(rule: Rule) -> Rule:
    """All groups share a matrix of scalars, so each has a place for the weight of an average."""
    return rule if EMA_WEIGHT in rule.shared else rule.derived(EMA_WEIGHT, _with_weight)


class GroupRules:
    """The rule of each group, for an optimizer in which some group overrides an option."""

    def __init__(self, plain_rule: Rule, options: StepOptions, own_keys: Container[str]) -> None:
        self._plain_rule, self._options, self._own_keys = plain_rule, options, own_keys
        self.rule = _in_one_layout(composed(plain_rule, options))
        self._rules: dict[Choices, Rule] = {}

    def rule_of(self, group: Group) -> Rule:
        choices = choices_in(group, self._own_keys)
        try:
            return self._rules[choices]
        except (KeyError, TypeError):
            options = self._options.changed(overrides_in(group, self._own_keys))
        return self._rules.setdefault(choices, _in_one_layout(composed(self._plain_rule, options)))

    def shared_of(self, group: Group, shared: Mapping[str, Any]) -> Mapping[str, Any]:
        decay = None if "ema_decay" in self._own_keys else group.get("ema_decay")
        return {EMA_WEIGHT: 0.0, **shared, **shared_scalars(None, decay)}
