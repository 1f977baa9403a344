"""Names the value behind each recompile, as the user would write it."""

import re
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy
from torch import Tensor
from torch.optim import Optimizer

from . import advice
from .findings import Compiler, Recompile
from .locating import location_of_guard
from .trial import params_of

# A number costs one graph as a constant and one as a symbol. A third means that each value costs one.
ENDLESS = 3
_NEW_KIND = "a kernel for another kind of parameter"
_STATE_OF_ONE = re.compile(r"(optimizer[\w.\[\]]*?\.state)\[list\(dict\.keys\(\1\)\)\[\d+\]\]")
_NUMBER = re.compile(r"\d[\d.]*(e[-+]?\d+)?")
_GRADIENT = re.compile(r"param_groups\[\d+\]\['params'\]\[\d+\]\.grad\b")
_PATH = re.compile(r"(len\()?optimizer\.(\w+(?:\.(?!item\b)\w+|\[[^\[\]]*\])*)")

# It holds values as text, by name. A name that starts with `state[p]` has one for each parameter.
Values = dict[str, list[str]]


def _shown(value: object) -> str:
    return f"{value:.6g}" if isinstance(value, (float, numpy.floating)) else repr(value)


def _add(values: Values, name: str, value: object, depth: int = 0) -> None:
    if isinstance(value, (int, float, str, type(None), numpy.generic)):
        values.setdefault(name, []).append(_shown(value))
    elif isinstance(value, (list, tuple, dict)) and depth < 2:
        values.setdefault(f"len({name})", []).append(str(len(value)))
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if not isinstance(key, Tensor) and not isinstance(item, Tensor):
                _add(values, f"{name}[{key!r}]".replace("'", '"'), item, depth + 1)


def settings_of(optimizer: Optimizer) -> Values:
    values: Values = {}
    for index, group in enumerate(optimizer.param_groups):
        _add(values, f"param_groups[{index}]", group)
    return values


def values_of(optimizer: Optimizer) -> Values:
    values = settings_of(optimizer)
    for param in params_of(optimizer):
        _add(values, "state[p]", optimizer.state.get(param, {}))
    for name, value in vars(optimizer).items():
        if name not in ("state", "param_groups"):
            _add(values, f"self.{name}", value)
    return values


def _name_in(guard: str) -> str:
    if _GRADIENT.search(guard):
        return "p.grad"
    match = _PATH.search(guard)
    if match is None:
        return guard
    path = match[2].replace("'", '"')
    path = path if re.match(r"(state|param_groups)\b", path) else f"self.{path}"
    if re.search(r"\bstate(\[p\])?$", path):
        return path.removesuffix("[p]")
    return f"len({path})" if match[1] else path


class _Event(NamedTuple):
    step: int
    guard: str
    reason: str
    changes: list[tuple[str, str]]


class RecompileLog:
    def __init__(self, by: Compiler, endless: int = ENDLESS) -> None:
        """A value that causes `endless` recompiles does not settle."""
        self._by, self._endless = by, endless
        self._events: dict[str, list[_Event]] = defaultdict(list)

    def add_guard(self, step: int, reason: str, before: Values, after: Values) -> None:
        """`reason` is Dynamo's record of the guard that failed."""
        guard = re.sub(r"^\S+: ", "", reason).partition("\n")[0].partition("  #")[0].strip()
        guard = _STATE_OF_ONE.sub(r"\1[p]", guard)
        name = _name_in(guard)
        changes = [pair for pair in zip(before.get(name, ()), after.get(name, ())) if pair[0] != pair[1]]
        self._events[name].append(_Event(step, guard.replace("optimizer.", ""), reason, changes))

    def add_kernel(self, step: int, keys: list[str], before: Values, after: Values) -> None:
        """A rule has a new kernel. The settings that select one are named by `keys`."""
        changed: dict[str, list[tuple[str, str]]] = {}
        for name, (new, *_) in after.items():
            old = before.get(name, [new])[0]
            if (
                name.startswith("param_groups")
                and name.endswith(tuple(f'["{key}"]' for key in keys))
                and old != new
            ):
                changed[name] = [(old, new)]
        for name, changes in (changed or {_NEW_KIND: []}).items():
            self._events[name].append(_Event(step, "it selects a kernel", "", changes))

    def findings(self, gave_up: bool = False) -> list[Recompile]:
        most = max(map(len, self._events.values()), default=0)
        found = []
        for name, events in self._events.items():
            last = events[-1]
            # Each branch on a value fails a guard of its own once. Only one that keeps failing counts.
            repeats = max(Counter(_NUMBER.sub("0", event.guard) for event in events).values())
            # A model has only so many kinds of parameter, however late each gets its first gradient.
            settles = repeats < self._endless or (name == _NEW_KIND and self._endless > 1)
            # If Dynamo gave up, the value with the most recompiles is to blame, however few they were.
            settles = settles and not (gave_up and len(events) >= min(most, self._endless))
            finding = advice.on_recompile(last.guard, name, location_of_guard(last.reason))
            if settles:
                finding.cause, finding.rewrite = "It changed, and one more graph or kernel covers that.", None
            if last.changes:
                old = [event.changes[0][0] for event in events if event.changes]
                change = " → ".join([*old, last.changes[0][1]])
            else:
                change = "is created" if name.endswith(("state", _NEW_KIND)) else f"no longer {last.guard}"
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
                    by=self._by,
                )
            )
        return found
