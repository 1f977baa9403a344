"""Names the value behind each recompile, as the user would write it."""

import re
from collections import defaultdict
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from ..harness.trial import params_of
from . import advice
from .diagnosis import Recompile
from .locating import location_of_guard

# A number costs one graph as a constant and one as a symbol. A third means that each value costs one.
_ENDLESS = 3
_STATE_OF_ONE = re.compile(r"optimizer\.state\[list\(dict\.keys\(optimizer\.state\)\)\[\d+\]\]")
_PATH = re.compile(r"(len\()?optimizer\.(\w+(?:\.(?!item\b)\w+|\[[^\[\]]*\])*)")

# It holds values as text, by name. A name that starts with `state[p]` has one for each parameter.
Values = dict[str, list[str]]


def _shown(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, float) else repr(value)


def values_of(optimizer: Optimizer) -> Values:
    values: Values = defaultdict(list)

    def add(name: str, value: object, depth: int = 0) -> None:
        if isinstance(value, (int, float, str, type(None))):
            values[name].append(_shown(value))
        elif isinstance(value, (list, tuple, dict)) and depth < 2:
            values[f"len({name})"].append(str(len(value)))
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                if not isinstance(key, Tensor):
                    add(f"{name}[{key!r}]".replace("'", '"'), item, depth + 1)

    for index, group in enumerate(optimizer.param_groups):
        add(f"param_groups[{index}]", group)
    for param in params_of(optimizer):
        add("state[p]", optimizer.state.get(param, {}))
    for name, value in vars(optimizer).items():
        if name not in ("state", "param_groups"):
            add(f"self.{name}", value)
    return values


def _name_in(guard: str) -> str:
    match = _PATH.search(guard)
    if match is None:
        return guard
    path = match[2].replace("'", '"')
    path = path if re.match(r"(state|param_groups)\b", path) else f"self.{path}"
    if path in ("state", "state[p]"):
        return "state"
    return f"len({path})" if match[1] else path


class _Event(NamedTuple):
    step: int
    guard: str
    reason: str
    changes: list[tuple[str, str]]


class RecompileLog:
    def __init__(self) -> None:
        self._events: dict[str, list[_Event]] = defaultdict(list)

    def add_guard(self, step: int, reason: str, before: Values, after: Values) -> None:
        """`reason` is Dynamo's record of the guard that failed."""
        guard = re.sub(r"^\S+: ", "", reason).partition("\n")[0].partition("  #")[0].strip()
        guard = _STATE_OF_ONE.sub("optimizer.state[p]", guard)
        name = _name_in(guard)
        changes = [pair for pair in zip(before.get(name, ()), after.get(name, ())) if pair[0] != pair[1]]
        self._events[name].append(_Event(step, guard.replace("optimizer.", ""), reason, changes))

    def add_flags(self, step: int, keys: list[str], before: Values, after: Values) -> None:
        """A rule has a new kernel, so one of `keys` must have changed in some group."""
        for name, (new, *_) in after.items():
            old = before.get(name, [new])[0]
            is_flag = name.startswith("param_groups") and any(name.endswith(f'["{key}"]') for key in keys)
            if is_flag and old != new:
                self._events[name].append(_Event(step, "it selects a kernel", "", [(old, new)]))

    def findings(self, gave_up: bool) -> list[Recompile]:
        most = max(map(len, self._events.values()), default=0)
        # If the tracer gave up, the value with the most recompiles is to blame, however few they were.
        endless = min(_ENDLESS, most) if gave_up else _ENDLESS
        found = []
        for name, events in self._events.items():
            last = events[-1]
            settles = len(events) < endless
            finding = advice.on_recompile(last.guard, location_of_guard(last.reason))
            if settles:
                finding.cause, finding.rewrite = "It changed, and one more graph or kernel covers that.", None
            if last.changes:
                old = [event.changes[0][0] for event in events if event.changes]
                change = " → ".join([*old, last.changes[0][1]])
            else:
                change = "is created" if name == "state" else f"no longer {last.guard}"
            owners = len(last.changes) if "state[p]" in name else 0
            steps = [event.step for event in events]
            found.append(
                Recompile(
                    **vars(finding),
                    value=name,
                    change=change,
                    parameters=owners,
                    steps=steps,
                    settles=settles,
                )
            )
        return found
