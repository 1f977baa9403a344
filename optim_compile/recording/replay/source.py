"""Prints a finished script as one Python function, which checks a step and returns what it is to do."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from optim_compile.runtime.checks import checks

from ..fusion.tape import Cell
from .descriptions import Verdicts
from .script import FAIL, Script
from .values import (
    SINGLETON_TYPES,
    DictValue,
    Group,
    ListValue,
    Loaded,
    ObjectValue,
    Refusal,
    Scope,
    Stage,
    TensorValue,
    Var,
    is_data,
    unsupported,
)

_ARGUMENTS = "optimizer, args, kwargs"


def _indented(lines: list[str], depth: int = 1) -> list[str]:
    return ["    " * depth + line for line in lines]


def _listed(names: Any) -> str:
    return "(" + "".join(f"{name}, " for name in names) + ")"


def _new_object(cls: type, attributes: dict[str, object]) -> object:
    made: object = object.__new__(cls)
    vars(made).update(attributes)
    return made


@dataclass
class Commit:
    """The statements that make a scope's writes, once its tensors have been computed."""

    script: Script
    scope: Scope
    outer: "Commit | None" = None
    lines: list[str] = field(default_factory=list)
    names: dict[str, None] = field(default_factory=dict)  # It needs these of the scope's variables.
    cells: dict[Cell, str] = field(default_factory=dict)  # It needs these of the tensors that the step makes.
    built: dict[Any, str] = field(default_factory=dict)

    def spell(self, value: Any) -> str:
        if type(value) is tuple:
            return _listed(map(self.spell, value))
        if isinstance(value, Var) or (isinstance(value, Loaded) and value.name):
            if value.scope is self.scope:
                self.names[str(value.name)] = None
            return str(value.name)
        if isinstance(value, Loaded):
            if value.scope is not self.scope and self.outer:
                return self.outer.spell(value)
            return self.built.get(value) or self._build(value)
        if not (is_data(value) or isinstance(value, SINGLETON_TYPES)):
            raise unsupported("stores or returns", value)
        return self.script.constant(value)

    def _build(self, value: Loaded) -> str:
        if isinstance(value, TensorValue):
            source = next((x for x in self.scope.inputs if x.cell is value.cell), None)
            name = self.spell(source) if source else self.cells.setdefault(value.cell, self.script.new_name())
            text = name + value.derived_by
        elif isinstance(value, DictValue) and not value.makes_lists:
            text = (
                "{"
                + ", ".join(f"{self.spell(key)}: {self.spell(x)}" for key, x in value.entries.items())
                + "}"
            )
        elif isinstance(value, ListValue) and not value.has_blocks and value.type is list:
            text = f"[{', '.join(map(self.spell, value.parts or ()))}]"
        elif isinstance(value, ObjectValue):
            attributes = self.spell(DictValue(value.scope, value.attributes))
            text = f"{self.script.constant(_new_object)}({self.spell(value.type)}, {attributes})"
        else:
            raise Refusal("it keeps a list of all parameters")
        name = self.built[value] = self.script.new_name()
        self.lines.append(f"{name} = {text}")
        return name

    def add_writes(self) -> None:
        for write in self.scope.writes:
            self.lines.append(write.statement.format(*map(self.spell, (write.target, *write.operands))))


@dataclass
class KindSource:
    """A member's record holds its position, its row of numbers, its tensors, and then other variables."""

    commit: Commit
    verdicts: Verdicts
    fields: list[str]
    written: list[int]  # These fields hold the objects that it changes.
    read: list[int]


def _identity(value: Loaded) -> str:
    """An object and its `__dict__` count as one."""
    return str(getattr(value, "dict_name", None) or value.name)


def _objects(scope: Scope) -> tuple[list[str], list[str]]:
    """The names of the objects that it changes, and of those that it only reads."""
    loaded = scope.loaded.values()
    written = dict.fromkeys(write.target for write in scope.writes)
    written |= dict.fromkeys(x for x in loaded if isinstance(x, DictValue) and x.has_parameter_keys)
    read = [x for x in loaded if x not in written and (not isinstance(x, TensorValue) or x.is_asked)]
    return list(map(_identity, written)), list(map(_identity, read))


def _kind_source(kind: Scope, commit: Commit) -> KindSource:
    written, read = _objects(kind)
    tensors = [str(tensor.name) for tensor in kind.inputs]
    fields = list(dict.fromkeys(["at", "row", *tensors, *written, *read, *commit.names]))
    verdicts = Verdicts([tensor.real for tensor in kind.inputs], kind.is_pinned)
    return KindSource(
        commit, verdicts, fields, list(map(fields.index, written)), list(map(fields.index, read))
    )


def _sorter(kind: Scope, source: KindSource, script: Script) -> list[str]:
    """It takes the members that pass the kind's guards, and notes for the others which guard failed."""
    tensors = ", ".join(str(tensor.name) for tensor in kind.inputs)
    verdicts, inputs = script.constant(source.verdicts), list(kind.maths_inputs)
    inputs += [x for x in kind.numbers if x in _early_names(kind) and x not in inputs]
    has_changed = " or ".join(
        ["True" if kind.has_probes else "row < 0", *(f"{name} is not last_{name}" for name in inputs)]
    )
    body = [
        *kind.lines[Stage.LOAD],
        f"verdict = {verdicts}.get(layouts({tensors})) or {verdicts}.judge({tensors})",
        f"if not verdict: failed[at].append({verdicts}.difference({tensors})); continue",
        *kind.lines[Stage.READ],
        *[f"tensors = ({tensors},)"] * kind.has_probes,
        # Each read of a counter makes a new object, which the test for a change would take for a new number.
        *(f"if {x} and {x} == last_{x}: {x} = last_{x}" for x in inputs if x in _counter_names(kind)),
        f"if {has_changed}:",
        *_indented(["row = -1", *kind.lines[Stage.MATHS], f"numbers.append({_listed(kind.numbers)})"]),
        *_indented(["row = len(numbers) - 1", *(f"last_{name} = {name}" for name in inputs)]),
    ]
    body = [line.replace(FAIL, f"failed[at].append({number}); continue") for number, line in enumerate(body)]
    return [
        f"def sort_{kind.number}(positions, params, grads, states, members, numbers, failed, reader):",
        *_indented([*(f"last_{name} = None" for name in inputs), "row = -1", "for at in positions:"]),
        *_indented(["try:", *_indented(body), "except Exception as error:"], 2),
        *_indented(
            [
                "    failed[at].append(type(error))",
                "else:",
                f"    members.append({_listed([*source.fields, _listed(kind.terms)])})",
            ],
            2,
        ),
    ]


def _assigned(lines: list[str]) -> set[str]:
    return {line.partition(" ")[0] for line in lines}


def _early_names(kind: Scope) -> set[str]:
    return {"at"} | _assigned(kind.lines[Stage.LOAD] + kind.lines[Stage.READ])


def _counter_names(kind: Scope) -> set[str]:
    return _assigned([line for line in kind.lines[Stage.READ] if line.endswith(".item()")])


def _kind_commit(kind: Scope, source: KindSource) -> list[str]:
    if not source.commit.lines:
        return []
    columns = [f"batches[{kind.number}].columns[{cell.index}]" for cell in source.commit.cells]
    record = _listed(name if name in source.commit.names else "_" for name in (*source.fields, "_"))
    records = f"members[{kind.number}]"
    loop = f"{record} in {records}"
    if columns:
        loop = f"{record}, {', '.join(source.commit.cells.values())} in zip({records}, {', '.join(columns)})"
    return [f"if {records}:", *_indented([f"for {loop}:", *_indented(source.commit.lines)])]


def _function(script: Script, lines: list[str]) -> Callable[..., Any]:
    whole = [line.replace(FAIL, "return None") for line in (*script.whole.lines[Stage.LOAD], *lines)]
    names = script.constants | {"layouts": checks().layouts}
    exec(compile("\n".join([f"def replay({_ARGUMENTS}):", *_indented(whole)]), "<trace>", "exec"), names)
    return names.pop("replay")


def prologue_of(script: Script) -> Callable[..., Any]:
    """A function that gives all that the script has read so far, or None if a guard fails."""
    values = [x for x in script.whole.known.values() if isinstance(x, (Var, Loaded))]
    loads = [x.name for x in values if not isinstance(x, Var) or x.has_known_type]
    return _function(script, [f"return {_listed(loads)}"])


@dataclass
class Source:
    function: Callable[..., Any]
    commits: list[Commit]  # That of the step as a whole comes first.
    kinds: list[KindSource]


def source_of(script: Script, groups: list[Group], result: Any) -> Source:
    whole = script.whole
    commit = Commit(script, whole)
    commit.add_writes()
    returned = commit.spell(result)
    commits = [Commit(script, kind, commit) for kind in script.kinds]
    for own in commits:
        own.add_writes()
    sources = list(map(_kind_source, script.kinds, commits))
    lines = [line for kind, source in zip(script.kinds, sources) for line in _sorter(kind, source, script)]
    made = [f"{name} = shared.columns[{cell.index}][0]" for cell, name in commit.cells.items()]
    of_kinds = [line for kind, source in zip(script.kinds, sources) for line in _kind_commit(kind, source)]
    committing = _indented([*made, *commit.lines, *of_kinds, f"return {returned}"])
    finishing = [*whole.lines[Stage.LATE], "def commit(shared, batches, members):", *committing]
    lines += [
        "def finish(counts, firsts, reader):",
        *_indented([*finishing, f"return {_listed(whole.numbers)}, commit"]),
    ]
    written, read = _objects(whole)
    parts = [
        _listed(f"({x.name}, {x.state.name if x.state else script.constant({})})" for x in groups),
        _listed(f"sort_{kind.number}" for kind in script.kinds),
        *("finish", _listed(x.name for x in whole.inputs)),
        *(_listed(written), _listed(read)),
        _listed(_listed(mapping.name for _, mapping in kind.insertions) for kind in script.kinds),
    ]
    return Source(_function(script, [*lines, f"return {', '.join(parts)}"]), [commit, *commits], sources)
