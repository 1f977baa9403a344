"""Writes down what the interpreter reads and computes, as lines of Python with guards between them."""

import weakref
from itertools import count
from types import FunctionType
from typing import Any, NamedTuple

import numpy
import torch

from ..fusion.forms import NUMBER_TYPES
from .values import SINGLETON_TYPES, ListValue, Loaded, Refusal, Scope, Stage, Var, is_data, unsupported

FAIL = "<fail>"  # Each function of a replay has its own way to give up.
OWN_PACKAGE = __name__.partition(".")[0]
_MOST_LINES = 40_000


class Expression(NamedTuple):
    text: str
    scope: Scope
    stage: Stage


def _may_be_dropped(function: FunctionType) -> bool:
    """Whether it is a lambda or a local function of the user's. Our own may have no other owner."""
    is_ours = str(function.__globals__.get("__name__")).startswith(f"{OWN_PACKAGE}.")
    return "<" in function.__qualname__ and not is_ours


class Script:
    def __init__(self) -> None:
        self.whole = Scope()
        self.kinds: list[Scope] = []
        self.constants: dict[str, Any] = {}  # The user's values and text reach a replay only through these.
        self._constant_names: dict[object, str] = {}
        self._numbers = count()

    def constant(self, value: object) -> str:
        if type(value) is FunctionType and _may_be_dropped(value):
            return self._weakly_held(value)
        key = value if type(value) is str else id(value)
        name = self._constant_names.setdefault(key, f"c{len(self._constant_names)}")
        self.constants.setdefault(name, value)
        return name

    def _weakly_held(self, function: FunctionType) -> str:
        """A function can hold tensors. If the user drops it, then the trace fails and does not keep it."""
        if function not in self.whole.known:
            call = Expression(f"{self.constant(weakref.ref(function))}()", self.whole, Stage.LOAD)
            name = self.whole.known[function] = self.assign(call)
            self.guard_that(call._replace(text=name))
        return self.whole.known[function]

    def new_name(self) -> str:
        if (number := next(self._numbers)) > _MOST_LINES:
            raise Refusal("its trace is too long")
        return f"v{number}"

    def _spell(self, value: Any, uses: list[Var | Loaded]) -> str:
        if isinstance(value, Var) or (isinstance(value, Loaded) and value.name):
            uses.append(value)
            return str(value.name)
        if isinstance(value, ListValue) and value.parts is not None and not value.has_blocks:
            return f"[{', '.join(self._spell(item, uses) for item in value.parts)}]"
        if type(value) is tuple:
            return f"({''.join(f'{self._spell(item, uses)}, ' for item in value)})"
        if type(value) is slice:
            return "slice" + self._spell((value.start, value.stop, value.step), uses)
        return self.constant(value)

    def expression(self, template: str, *operands: Any, is_load: bool = False) -> Expression:
        """A load runs for each member, as early as it can. Other expressions are maths."""
        uses: list[Any] = []
        texts = [self._spell(operand, uses) for operand in operands]
        kinds = {use.scope for use in uses} - {self.whole}
        late = [use for use in uses if isinstance(use, Var) and use.stage is Stage.LATE]
        if late and (kinds or is_load):
            operands = tuple(self._fix_late(operand) for operand in operands)
            return self.expression(template, *operands, is_load=is_load)
        text = template.format(*texts)
        if not kinds:
            return Expression(text, self.whole, Stage.LATE if late else Stage.LOAD)
        if len(kinds) > 1:
            raise Refusal("it combines values of different parameters")
        kind = kinds.pop()
        own = [use for use in uses if use.scope is kind]
        stages = [use.stage if isinstance(use, Var) else Stage.LOAD for use in own]
        stage = max(stages) if is_load or not all(isinstance(use, Var) for use in own) else Stage.MATHS
        if stage is Stage.MATHS:
            kind.maths_inputs.update({use.name: None for use, at in zip(own, stages) if at < stage})
        return Expression(text, kind, stage)

    def _fix_late(self, value: Any) -> Any:
        if isinstance(value, ListValue) and not value.name:
            return ListValue(value.scope, list(map(self._fix_late, value.parts or ())))
        if type(value) is tuple:
            return tuple(map(self._fix_late, value))
        return self.fix(value) if isinstance(value, Var) and value.stage is Stage.LATE else value

    def assign(self, expression: Expression) -> str:
        name = self.new_name()
        expression.scope.lines[expression.stage].append(f"{name} = {expression.text}")
        return name

    def guard_that(self, condition: Expression) -> None:
        line = f"if not ({condition.text}): {FAIL}"
        if line not in condition.scope.known:
            condition.scope.known[line] = None
            condition.scope.lines[condition.stage].append(line)

    def guard(self, template: str, *operands: Any, is_load: bool = False) -> None:
        self.guard_that(self.expression(template, *operands, is_load=is_load))

    def fix(self, value: Any) -> Any:
        """Makes a constant of a number or a shape. The trace then holds for that one alone."""
        if type(value) is tuple:
            return tuple(map(self.fix, value))
        if type(value) is slice:
            return slice(*self.fix((value.start, value.stop, value.step)))
        if not isinstance(value, Var):
            return value
        self.fix_type(value)
        self.guard("{} == {}", value, value.value)
        if isinstance(value.value, float) and not value.value:  # The two zeros are equal.
            self.guard("{}({}) == {}", repr, value, repr(value.value))
        return value.value

    def is_plain(self, value: Any) -> bool:
        """Whether `compute` takes it."""
        return (
            all(map(self.is_plain, value))
            if type(value) is tuple
            else isinstance(value, Var) or is_data(value)
        )

    def fix_type(self, value: Var) -> None:
        if not value.has_known_type:
            self.guard("type({}) is {}", value, type(value.value))
            value.has_known_type = True

    def compute(self, function: Any, *operands: Any, template: str = "", **keywords: Any) -> Any:
        """Calls a function that has no side effect, on numbers and other plain data."""
        has_vars = False

        def present(value: Any) -> Any:
            nonlocal has_vars
            if isinstance(value, Var):
                has_vars = True
                return value.value
            if isinstance(value, ListValue) and not (value.name or value.has_blocks):
                return list(map(present, value.parts or ()))
            if type(value) is tuple:
                return tuple(map(present, value))
            if type(value) is slice:
                return slice(*present((value.start, value.stop, value.step)))
            if not is_data(value):
                raise unsupported("computes with", value)
            return value

        if any(map(callable, keywords.values())):
            raise Refusal("it passes a function to a built-in one")
        result = function(*present(operands), **{key: present(self.fix(x)) for key, x in keywords.items()})
        if not has_vars:
            return self._as_constant(result)
        if template:
            return self.result(self.expression(template, *operands), result)
        fields = ", ".join(["{}"] * len(operands) + ["**{}"] * bool(keywords))
        named = [{key: self.fix(x) for key, x in keywords.items()}] if keywords else []
        return self.result(self.expression(f"{{}}({fields})", function, *operands, *named), result)

    def _as_constant(self, result: Any) -> Any:
        if type(result) is tuple:
            return tuple(map(self._as_constant, result))
        if type(result) is numpy.bool_ or not is_data(result):
            raise Refusal(f"it computes a {type(result).__name__}")
        return result

    def result(self, expression: Expression, value: Any) -> Any:
        """A number or a shape stays a variable. Any other result is guarded, as a branch on it would be."""
        known, text = expression.scope.known, expression.text
        if text not in known:
            if type(value) in NUMBER_TYPES or type(value) in (torch.Size, numpy.bool_):
                known[text] = Var(expression.scope, self.assign(expression), value, expression.stage)
            elif type(value) is tuple:
                name = self.assign(expression)
                test = f"type({name}) is tuple and len({name}) == {len(value)}"
                self.guard_that(expression._replace(text=test))
                items = (
                    self.result(expression._replace(text=f"{name}[{at}]"), x) for at, x in enumerate(value)
                )
                known[text] = tuple(items)
            else:
                test = "is" if isinstance(value, SINGLETON_TYPES) else "=="
                known[text] = self._as_constant(value)
                self.guard_that(expression._replace(text=f"({text}) {test} {self.constant(value)}"))
        return known[text]

    def count_of(self, outline: list[tuple[Scope, int]], extra: int = 0) -> Any:
        """The number of values, given how many each member of each kind has."""
        terms = [f"counts[{kind.number}]" + (f" * {each}" if each != 1 else "") for kind, each in outline]
        value = extra + sum(kind.count * each for kind, each in outline)
        return self.result(Expression(f"sum([{', '.join(terms)}], {extra})", self.whole, Stage.LATE), value)

    def require_members(self, kinds: list[Scope]) -> None:
        self.guard("{} > 0", self.count_of([(kind, 1) for kind in kinds]))

    def require_order(self, kinds: list[Scope]) -> None:
        """Each has members, and their first members come in this order."""
        firsts = " < ".join(f"firsts[{kind.number}]" for kind in kinds)
        self.guard_that(Expression(f"{firsts} < {self.constant(float('inf'))}", self.whole, Stage.LATE))
