"""Dictionaries, among them the optimizer's state, whose keys are parameters."""

from collections import defaultdict
from typing import Any

from .heap import Heap
from .script import Expression
from .values import MISSING, DictValue, ListValue, Refusal, Stage, TensorValue, Var, is_key, unsupported


class Dicts:
    def __init__(self, heap: Heap) -> None:
        self.heap, self.loops, self.script = heap, heap.loops, heap.script

    def new(self, pairs: Any = ()) -> DictValue:
        return DictValue(self.loops.scope, {self._constant(key): value for key, value in pairs})

    def _constant(self, key: Any) -> Any:
        if isinstance(key, TensorValue):
            raise Refusal(
                "it uses a tensor as a key, other than its loop's parameter in a lasting dictionary"
            )
        if not is_key(key := self.script.fix(key)):
            raise unsupported("uses as a key", key)
        return key

    def _is_parameter_key(self, mapping: DictValue, key: Any) -> bool:
        scope = self.loops.scope
        is_own = scope.group is not None and key is scope.inputs[0]
        return is_own and mapping.name is not None and mapping.scope is self.script.whole

    def _entry_of(self, mapping: DictValue, param: TensorValue) -> Any:
        kind, group = param.scope, param.scope.group
        assert group is not None
        if mapping not in kind.entries:
            param.is_asked = True  # A write to its entry counts as one to the parameter.
            real = mapping.real.get(param.real, MISSING)
            if group.state in (None, mapping) and real is not MISSING and real is not None:
                group.state = mapping
                kind.entries[mapping] = self.heap.value_of(real, Expression("states[at]", kind, Stage.LOAD))
            else:
                kind.entries[mapping] = self.heap.load(real, "{}.get({}, {})", mapping, param, MISSING)
        return kind.entries[mapping]

    def get(self, mapping: DictValue, key: Any) -> Any:
        """Returns MISSING if there is no such key."""
        self.loops.note_read(mapping, mapping)
        if self._is_parameter_key(mapping, key):
            return self._entry_of(mapping, key)
        is_unchanged = mapping.name and not any(write.target is mapping for write in mapping.scope.writes)
        if isinstance(key, Var) and is_unchanged:
            mapping.has_unknown_reads = True
            return self.heap.load(
                mapping.real.get(key.value, MISSING), "{}.get({}, {})", mapping, key, MISSING
            )
        key = self._constant(key)
        if key in mapping.entries or not mapping.name:
            return mapping.entries.get(key, MISSING)
        real = mapping.real.get(key, MISSING)
        is_quick = real is not MISSING and type(mapping.real) is not defaultdict
        return self.heap.load(real, "{}[{}]" if is_quick else "{}.get({}, {})", mapping, key, MISSING)

    def _is_grouping(self, mapping: DictValue) -> bool:
        """Whether a loop over parameters may be sorting them into lists in this dictionary."""
        return mapping.name is None and self.loops.loop is not None and self.loops.is_outer(mapping)

    def _group(self, mapping: DictValue, key: Any) -> Any:
        """Gives the list for a key. The iteration goes on alike whether or not that list is new."""
        loop, key = self.loops.loop, self._constant(key)
        assert loop is not None
        if key not in mapping.entries:
            self.script.require_order(loop.kinds)  # That is the order of the keys.
            self.loops.effects += 1
            loop.changed.add(mapping)
            mapping.entries[key] = ListValue(mapping.scope, [])
        return mapping.entries[key]

    def item(self, mapping: DictValue, key: Any) -> Any:
        if mapping.makes_lists:
            is_grouping, key = self._is_grouping(mapping), self._constant(key)
            if not is_grouping and key not in mapping.entries:
                self.set(mapping, key, ListValue(self.loops.scope, []))
            return self._group(mapping, key) if is_grouping else mapping.entries[key]
        if (value := self.get(mapping, key)) is not MISSING:
            return value
        factory = getattr(mapping.real, "default_factory", None)
        if factory not in (dict, list):
            raise Refusal("it raises KeyError")
        self.heap.load(factory, "{}.default_factory", mapping)
        self.set(mapping, key, value := self.new() if factory is dict else ListValue(self.loops.scope, []))
        return value

    def set(self, mapping: DictValue, key: Any, value: Any) -> None:
        """MISSING deletes the key."""
        statement = "del {}[{}]" if value is MISSING else "{}[{}] = {}"
        operands = () if value is MISSING else (value,)
        if not self._is_parameter_key(mapping, key):
            key = self._constant(key)
            self.heap.write(mapping, statement, key, *operands)
            if value is MISSING:
                mapping.deleted.add(key)
                mapping.entries.pop(key, None)
            if value is not MISSING or mapping.name:
                if mapping.entries.get(key) is MISSING:
                    del mapping.entries[key]  # It goes to the end again.
                mapping.entries[key] = value
            return
        if value is MISSING or mapping.is_counted:
            raise Refusal("it goes through the state of all parameters at once")
        if self._entry_of(mapping, key) is MISSING:
            # The keys of a dictionary keep the order in which they came, and a replay adds parameters first.
            if any(write.target is mapping for write in mapping.scope.writes):
                raise Refusal("it adds both parameters and other keys to one dictionary")
            key.scope.insertions.append((self.loops.count, mapping))
        mapping.has_parameter_keys, key.scope.entries[mapping] = True, value
        self.heap.write(key, "{1}[{0}] = {2}", mapping, value)

    def keys(self, mapping: DictValue, in_order: bool = True) -> list[Any]:
        self.loops.note_read(mapping, mapping)
        if not mapping.name:
            return list(mapping.entries)
        real = list(mapping.real)
        if mapping.has_parameter_keys or not all(map(is_key, real)):
            raise Refusal("it goes through the state of all parameters at once")
        if in_order:
            self.script.guard("list({}) == {}", mapping, real, is_load=True)
        else:
            self.script.guard("len({}) == {}", mapping, len(real), is_load=True)
            for key in mapping.entries:
                self.script.guard("({} in {}) is {}", key, mapping, key in real, is_load=True)
        mapping.is_counted = True
        kept = [key for key in real if key not in mapping.deleted]
        return kept + [
            key for key, value in mapping.entries.items() if value is not MISSING and key not in kept
        ]

    def pairs(self, mapping: Any) -> list[tuple[Any, Any]]:
        if not isinstance(mapping, DictValue):
            raise unsupported("takes for a dictionary", mapping)
        return [(key, self.get(mapping, key)) for key in self.keys(mapping)]
