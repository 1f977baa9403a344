"""Runs one function's instructions. What an operation means is left to the interpreter."""

import builtins
import inspect
from dataclasses import dataclass
from typing import Any, Protocol

from ..fusion.forms import NUMBER_TYPES
from .attributes import Attributes
from .bytecode import VERSION, bytecode_of
from .dicts import Dicts
from .lists import Lists
from .loops import Loops
from .operators import Operators
from .stacks import Stacks
from .values import (
    DONE,
    MISSING,
    NULL,
    Function,
    GradMode,
    Method,
    ObjectValue,
    Refusal,
    Scoped,
    SetValue,
    TensorValue,
    Variable,
    is_data,
    unsupported,
    value_now,
)

_UNKNOWN = {
    "STORE_GLOBAL": "it sets a global variable",
    "IMPORT_NAME": "it imports a module",
}
# These take a value off the stack, or none, and do not look at what lies below it.
_POPPING = (
    "jump",
    "jump_if",
    "jump_unless",
    "jump_if_or_pop",
    "jump_unless_or_pop",
    "pop",
    "store",
    "store_cell",
)


def _is_number(value: Any) -> bool:
    return type(value_now(value)) in NUMBER_TYPES


class Machine(Protocol):
    loops: Loops
    lists: Lists
    dicts: Dicts
    operators: Operators
    stacks: Stacks
    attributes: Attributes

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any: ...

    def iterator(self, value: Any) -> Any: ...

    def advance(self, iterator: Any) -> Any: ...

    def sequence(self, value: Any) -> Any: ...

    def drop(self, value: Any) -> None: ...

    def count_instruction(self) -> None: ...


@dataclass(eq=False)
class _SetAside:
    """An inlined comprehension puts the function's own variable of that name back afterwards."""

    variable: Variable


@dataclass(eq=False)
class Generator(Scoped):
    frame: "Frame"
    is_spent: bool = False
    has_ended: bool = False


class Frame:
    def __init__(self, machine: Machine, function: Function, arguments: dict[str, Any]) -> None:
        code = self.code = function.code
        self.machine, self.loops, self.lists, self.dicts = (
            machine,
            machine.loops,
            machine.lists,
            machine.dicts,
        )
        self.operators, self.heap = machine.operators, machine.lists.heap
        self.bytecode, self.globals, self.scope = bytecode_of(code), function.globals, self.loops.scope
        self.variables: dict[str, Any] = dict(zip(code.co_freevars, function.closure))
        for name in dict.fromkeys((*code.co_varnames, *code.co_cellvars)):
            self.variables.setdefault(name, Variable(self.scope, arguments.get(name, MISSING)))
        self.stack, self.at, self.keywords = list[Any](), 0, tuple[str, ...]()
        self.blocks: list[bool] = []  # In Python 3.10, this tells of each open block whether it is a `try`.
        # By their places on the stack, it has the outer variables whose values nothing has looked at yet.
        self._loaded_from: dict[int, Variable] = {}
        self._exits: list[Method] = []  # These are the `__exit__` methods of each `with` that it has reached.

    @property
    def is_generator(self) -> bool:
        return bool(self.code.co_flags & inspect.CO_GENERATOR)

    @property
    def line(self) -> int:
        return self.bytecode.instructions[max(self.at - 1, 0)].line

    @property
    def is_inside_try(self) -> bool:
        return any(self.blocks) or self.at - 1 in self.bytecode.tried

    @property
    def open_managers(self) -> list[Any]:
        """The context managers that it is inside, from the outermost."""
        return [value.receiver for value in self.stack if any(value is method for method in self._exits)]

    def run(self) -> tuple[Any, bool]:
        """Returns the value that it returns or yields, and whether it has returned."""
        instructions = self.bytecode.instructions
        while True:
            name, argument, _ = instructions[self.at]
            self.at += 1
            self.machine.count_instruction()
            if name in ("return", "yield"):
                for value in reversed(self.stack[:-1]) if name == "return" else ():
                    self.machine.drop(value)
                return self.stack.pop(), name == "return"
            depth, waiting = len(self.stack), list(self._loaded_from)
            getattr(self, f"_{name}")(argument)
            for place in waiting:
                if not self._is_untouched(place, name, argument, depth):
                    self._loaded_from.pop(place, None)

    def _is_untouched(self, place: int, name: str, argument: Any, depth: int) -> bool:
        """Whether the latest instruction, which found `depth` values on the stack, left this one alone."""
        if name in ("copy", "swap", "rotate"):
            return place < depth - argument
        return place < (depth if name in _POPPING else len(self.stack)) - 1

    def _take(self, count: int) -> list[Any]:
        taken = self.stack[len(self.stack) - count :]
        del self.stack[len(self.stack) - count :]
        return taken

    def _unknown(self, name: str) -> None:
        raise Refusal(_UNKNOWN.get(name, f"it uses Python's instruction {name}"))

    def _raise(self, _: object) -> None:
        raise Refusal("it raises an exception")

    # The stack.

    def _constant(self, value: Any) -> None:
        self.stack.append(value)

    def _push_null(self, _: object) -> None:
        self.stack.append(NULL)

    def _pop(self, _: object) -> None:
        self.machine.drop(self.stack.pop())

    def _copy(self, depth: int) -> None:
        self.stack.append(self.stack[-depth])

    def _swap(self, depth: int) -> None:
        self.stack[-1], self.stack[-depth] = self.stack[-depth], self.stack[-1]

    def _rotate(self, depth: int) -> None:
        self.stack.insert(len(self.stack) - depth, self.stack.pop())

    # Variables.

    def read(self, name: str) -> Any:
        variable = self.variables[name]
        if isinstance(variable, ObjectValue):
            value = self.machine.attributes.get(variable, "cell_contents")
        else:
            value = self.loops.read(variable)
        if value is MISSING:
            raise Refusal("it uses a variable that is not set")
        return value

    def _load(self, name: str) -> None:
        """From Python 3.13 on, this instruction also loads a cell itself, to build a closure."""
        variable = self.variables[name]
        if isinstance(variable, ObjectValue) or variable.is_cell:
            self._load_variable(name)
        else:
            self._load_cell(name)

    def _load_cell(self, name: str) -> None:
        variable, loop = self.variables[name], self.loops.loop
        if (
            loop
            and isinstance(variable, Variable)
            and self.loops.is_outer(variable)
            and variable not in loop.current
        ):
            self._loaded_from[len(self.stack)] = variable
        self.stack.append(self.read(name))

    def _load_variable(self, name: str) -> None:
        self.stack.append(self.variables[name])

    def _store(self, name: str) -> None:
        if isinstance(self.stack[-1], _SetAside):
            self.variables[name] = self.stack.pop().variable
        else:
            self._store_cell(name)

    def _store_cell(self, name: str) -> None:
        variable, value, op = self.variables[name], self.stack.pop(), self.heap.tensors.latest_op
        if isinstance(value, TensorValue) and op and op.label is None and value.cell in op.results:
            op.label = name
        if isinstance(variable, ObjectValue):
            self.machine.attributes.set(variable, "cell_contents", value)
        else:
            self.loops.write(variable, value)

    def _delete(self, name: str) -> None:
        self.read(name)
        if not isinstance(self.variables[name], Variable):
            raise Refusal("it deletes a variable of an outer function")
        self.loops.write(self.variables[name], MISSING)

    def _make_cell(self, name: str) -> None:
        self.variables[name].is_cell = True

    def _set_aside(self, name: str) -> None:
        self.stack.append(_SetAside(self.variables[name]))
        self.variables[name] = Variable(self.loops.scope)

    def _load_global(self, name: str) -> None:
        value = self.dicts.get(self.heap.load(self.globals, "{}", self.globals), name)
        if value is MISSING:
            value = self.heap.load(vars(builtins)[name], "{}[{}]", vars(builtins), name)
        self.stack.append(value)

    # Operators.

    def _unary(self, symbol: str) -> None:
        self.stack.append(self.operators.unary(symbol, self.stack.pop()))

    def _negate(self, _: object) -> None:
        self.stack.append(not self.operators.truth(self.stack.pop()))

    def _binary(self, symbol: str) -> None:
        left, right = self._take(2)
        if not self._adds_to_total(symbol, left, right):
            self.stack.append(self.operators.binary(symbol, left, right))

    _compare = _binary

    def _adds_to_total(self, symbol: str, left: Any, right: Any) -> bool:
        """`total = total + term` is the one way in which an iteration may build on the last."""
        variable, loop = self._loaded_from.pop(len(self.stack), None), self.loops.loop
        name, target, _ = self.bytecode.instructions[self.at]
        if not (loop and variable and name in ("store", "store_cell") and self.variables[target] is variable):
            return False
        if symbol not in ("+", "+=") or (symbol == "+=" and isinstance(left, TensorValue)):
            return False
        if left is not variable.value or variable in loop.current:
            return False
        if self.heap.tensors.can_be_term(right):
            self.heap.tensors.add_term(variable, right)
        elif _is_number(left) and _is_number(right):
            loop.totals[variable].append((self.loops.scope, right))
        else:
            return False
        loop.read[variable] -= 1
        self.at += 1
        return True

    def _identical(self, is_negated: int) -> None:
        self.stack.append(self.operators.is_same(*self._take(2)) != bool(is_negated))

    def _contains(self, is_negated: int) -> None:
        value, container = self._take(2)
        self.stack.append(self.operators.contains(container, value) != bool(is_negated))

    def _subscript(self, _: object) -> None:
        self.stack.append(self.operators.item(*self._take(2)))

    def _store_subscript(self, _: object) -> None:
        value, container, key = self._take(3)
        self.operators.set_item(container, key, value)

    def _delete_subscript(self, _: object) -> None:
        container, key = self._take(2)
        self.operators.set_item(container, key, MISSING)

    def _attribute(self, name: str) -> None:
        if (value := self.machine.attributes.get(self.stack.pop(), name)) is MISSING:
            raise Refusal("it raises AttributeError")
        self.stack.append(value)

    def _store_attribute(self, name: str) -> None:
        value, owner = self._take(2)
        self.machine.attributes.set(owner, name, value)

    # Containers.

    def _build_tuple(self, count: int) -> None:
        self.stack.append(tuple(self._take(count)))

    def _build_list(self, count: int) -> None:
        self.stack.append(self.lists.new(self._take(count)))

    def _build_set(self, count: int) -> None:
        self.stack.append(SetValue(self._frozen(self._take(count))))

    def _frozen(self, items: Any) -> frozenset[Any]:
        items = self.heap.script.fix(tuple(items))
        if not all(map(is_data, items)):
            raise Refusal("it builds a set of more than constants")
        return frozenset(items)

    def _set_update(self, depth: int) -> None:
        more = self.stack.pop()
        self.stack[-depth].items |= self._frozen(more if type(more) is frozenset else self.lists.flat(more))

    def _build_dict(self, count: int) -> None:
        items = self._take(2 * count)
        self.stack.append(self.dicts.new(zip(items[::2], items[1::2])))

    def _build_keyed_dict(self, count: int) -> None:
        *values, keys = self._take(count + 1)
        self.stack.append(self.dicts.new(zip(keys, values)))

    def _build_slice(self, count: int) -> None:
        self.stack.append(slice(*self._take(count)))

    def _format(self, _: object) -> None:
        self.stack.append(self.heap.script.compute(format, *self.heap.script.fix(tuple(self._take(2)))))

    def _build_string(self, count: int) -> None:
        self.stack.append("".join(self._take(count)))

    def _list_append(self, depth: int) -> None:
        value = self.stack.pop()
        self.lists.append(self.stack[-depth], value)

    def _list_extend(self, depth: int) -> None:
        more = self.machine.sequence(self.stack.pop())
        self.lists.extend(self.stack[-depth], more)

    def _list_to_tuple(self, _: object) -> None:
        self.stack.append(self.lists.new(self.lists.parts(self.stack.pop()), tuple))

    def _dict_add(self, depth: int) -> None:
        key, value = self._take(2)
        self.dicts.set(self.stack[-depth], key, value)

    def _dict_update(self, depth: int, allows_repeats: bool = True) -> None:
        for key, value in self.dicts.pairs(self.stack.pop()):
            if not allows_repeats and key in self.stack[-depth].entries:
                raise Refusal("it gives a keyword twice")
            self.dicts.set(self.stack[-depth], key, value)

    def _dict_merge(self, depth: int) -> None:
        self._dict_update(depth, allows_repeats=False)

    def _unpack(self, count: int) -> None:
        items = self.lists.flat(self.machine.sequence(self.stack.pop()))
        if len(items) != count:
            raise Refusal("it raises ValueError")
        self.stack += reversed(items)

    def _unpack_starred(self, counts: int) -> None:
        items = self.lists.flat(self.machine.sequence(self.stack.pop()))
        before, end = counts & 0xFF, len(items) - (counts >> 8)
        if end < before:
            raise Refusal("it raises ValueError")
        self.stack += reversed([*items[:before], self.lists.new(items[before:end]), *items[end:]])

    # Control.

    def _jump(self, target: int) -> None:
        self.at = target

    def _jump_if(self, target: int) -> None:
        self.at = target if self.operators.truth(self.stack.pop()) else self.at

    def _jump_unless(self, target: int) -> None:
        self.at = self.at if self.operators.truth(self.stack.pop()) else target

    def _jump_if_or_pop(self, target: int, wanted: bool = True) -> None:
        if self.operators.truth(self.stack[-1]) is wanted:
            self.at = target
        else:
            self.stack.pop()

    def _jump_unless_or_pop(self, target: int) -> None:
        self._jump_if_or_pop(target, wanted=False)

    def _get_iterator(self, _: object) -> None:
        self.stack.append(self.machine.iterator(self.stack.pop()))

    def _iterate(self, end: int) -> None:
        self.stack[-1] = self.machine.iterator(self.stack[-1])
        if (value := self.machine.advance(self.stack[-1])) is DONE:
            self.stack.pop()
            self.at = end
        else:
            self.stack.append(value)

    def _begin_try(self, _: object) -> None:
        self.blocks.append(True)

    def _end_block(self, _: object) -> None:
        self.blocks.pop()

    def _enter(self, _: object) -> None:
        manager = self.stack[-1]
        self._manager_method("__exit__")
        self.stack.append(manager)
        self._manager_method("__enter__")
        self.stack.append(self.machine.call(self.stack.pop(), [], {}))
        self.blocks += [False] * (VERSION == (3, 10))

    def _manager_method(self, name: str) -> None:
        manager = self.stack.pop()
        method = (
            self.machine.attributes.get(manager, name)
            if isinstance(manager, (ObjectValue, GradMode))
            else None
        )
        if not (isinstance(method, Method) and method.receiver is manager):
            raise unsupported("enters", manager)
        self.stack.append(method)
        if name == "__exit__":
            self._exits.append(method)

    # Functions.

    def _name_keywords(self, _: object) -> None:
        self.keywords = self.stack.pop()

    def _call(self, count: int) -> None:
        names, self.keywords = self.keywords, ()
        taken = self._take(count + 2)
        function, *args = [value for value in taken[:2] if value is not NULL] + taken[2:]
        split = len(args) - len(names)
        self.stack.append(self.machine.call(function, args[:split], dict(zip(names, args[split:]))))

    def _call_unpacked(self, _: object) -> None:
        *heads, args, keywords = self._take(4)
        function = next(value for value in heads if value is not NULL)
        kwargs = dict(self.dicts.pairs(keywords)) if keywords is not NULL else {}
        if not all(type(key) is str for key in kwargs):
            raise Refusal("it raises TypeError")
        args = self.lists.as_list(self.machine.sequence(args))
        if function is zip and args.has_blocks and not kwargs:
            self.stack.append(self.machine.iterator(self.lists.transposed(args)))
        else:
            self.stack.append(self.machine.call(function, list(self.lists.flat(args)), kwargs))

    def _make_function(self, _: object) -> None:
        self.stack.append(Function(self.loops.scope, self.stack.pop(), self.globals))

    def _set_function_part(self, bit: int) -> None:
        function, part = self.stack[-1], self.stack.pop(-2)
        if bit == 8:
            function.closure = part
        elif bit == 2:
            function.keyword_defaults = dict(self.dicts.pairs(part))
        elif bit == 1:
            function.defaults = part
