"""What the interpreter holds in place of the step's values.

A constant stands for itself, and a tuple is a tuple of values. Everything else belongs to a *scope*: the
step as a whole, or one kind of parameter, for which it stands for a value of each member.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, IntEnum
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType, ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor

from ..account import Frames
from ..fusion.forms import NUMBER_TYPES
from ..fusion.layout import Layout
from ..fusion.tape import Cell, Tape


class Refusal(Exception):
    """No trace can stand in for this step. The message says why, as a clause."""

    def __init__(self, reason: str, frames: Frames = ()) -> None:
        super().__init__(reason)
        self.frames = frames


class Marker(Enum):
    MISSING = "a key, an attribute or a variable is not there"
    DONE = "an iterator has ended"
    NULL = "a place on the stack is empty"


MISSING, DONE, NULL = Marker.MISSING, Marker.DONE, Marker.NULL

# A guard compares these by equality, and those after them by identity.
EQUAL_TYPES = (str, bytes, frozenset, torch.device, range, complex)
SINGLETON_TYPES = (
    *(type(None), bool, type(...), torch.dtype, torch.layout, torch.memory_format, Enum, numpy.ufunc),
    *(type, ModuleType, FunctionType, BuiltinFunctionType, MethodDescriptorType),
)
_DATA_TYPES = NUMBER_TYPES | {*EQUAL_TYPES, *SINGLETON_TYPES[:6], torch.Size, torch.finfo, torch.iinfo}


def _is_plain_enum(cls: type) -> bool:
    """Whether its special methods are all Python's own."""
    return cls is not Marker and all(
        method.__module__ == Enum.__module__
        for base in cls.__mro__
        for name, method in vars(base).items()
        if name.startswith("__") and type(method) is FunctionType and name != "__annotate_func__"
    )


def is_data(value: object) -> bool:
    """Whether it is a constant on which no operator runs the user's code."""
    if isinstance(value, Enum):
        return _is_plain_enum(type(value))
    return type(value) in _DATA_TYPES or type(value) in (
        type,
        FunctionType,
        type(Tensor),
        type(torch.nn.Parameter),
    )


def is_key(key: Any) -> bool:
    """Whether a trace may hold it as a key of a dictionary or as an item of a set."""
    return all(map(is_key, key)) if type(key) is tuple else is_data(key)


class Stage(IntEnum):
    """When a replay computes a value. Each stage of a kind can use those before it."""

    LOAD = 0
    READ = 1  # The member's tensors have been checked by now.
    MATHS = 2  # A member skips this if its numbers are those of the member before it.
    LATE = 3  # All members have been sorted into kinds, and counted.


@dataclass(eq=False)
class Scope:
    group: "Group | None" = None  # It is None for the step as a whole.
    outer: "Scope | None" = None
    position: int = 0  # This member of the group is the one that the interpreter follows.
    count: int = 1
    number: int = -1
    lines: dict[Stage, list[str]] = field(default_factory=lambda: {stage: [] for stage in Stage})
    known: dict[object, Any] = field(default_factory=dict)  # A replay writes nothing, so expressions repeat.
    loaded: dict[int, "Loaded"] = field(default_factory=dict)  # It has each object by its id.
    maths_inputs: dict[str, None] = field(default_factory=dict)
    tape: Tape = field(default_factory=Tape)
    inputs: list["TensorValue"] = field(default_factory=list)
    numbers: list[str] = field(default_factory=list)  # Its ops take these.
    number_values: list[Any] = field(default_factory=list)
    terms: list[str] = field(default_factory=list)  # Its members add these numbers to totals.
    has_probes: bool = False
    is_pinned: bool = False  # If so, its members have one shape.
    writes: list["Write"] = field(default_factory=list)
    entries: dict["DictValue", Any] = field(default_factory=dict)  # Those whose key is the parameter.
    insertions: list[tuple[int, "DictValue"]] = field(default_factory=list)


@dataclass(eq=False)
class Group:
    """A list of parameters, sorted into kinds."""

    name: str
    params: list[Tensor]
    kinds: list[Scope] = field(default_factory=list)
    state: "DictValue | None" = None  # This dictionary is looked up for all of them at once.


@dataclass(eq=False)
class Scoped:
    scope: Scope


@dataclass(eq=False)
class Loaded(Scoped):
    """It may have existed before the step. If so, `real` is that object, and `name` holds it in a replay."""

    name: str | None = field(default=None, kw_only=True)
    real: Any = field(default=None, kw_only=True)


@dataclass(eq=False)
class Var(Scoped):
    """A number or a shape, which a replay computes again."""

    name: str
    value: Any
    stage: Stage
    has_known_type: bool = False
    length_of: "ListValue | None" = None
    position: "Position | None" = None


@dataclass(eq=False)
class TensorValue(Loaded):
    cell: Cell
    derived_by: str = ""  # This is how it is got from the cell's tensor, such as `.data`.
    is_unversioned: bool = False
    views: "TensorValue | None" = None  # It requires a gradient if that one does.
    attributes: dict[str, Any] = field(default_factory=dict)
    is_read: bool = False  # If so, a replay reads its value before any op runs.
    is_asked: bool = False  # If so, the step has read an attribute of it that can be set.


@dataclass(eq=False)
class Block:
    """A stretch of a list. For each parameter of a group in turn, it has the values of that one's kind."""

    values: dict[Scope, list[Any]]
    filled_by: object = None

    @property
    def pairs(self) -> list[tuple[Scope, Any]]:
        return [(kind, value) for kind, values in self.values.items() for value in values]

    @property
    def outline(self) -> tuple[tuple[Scope, int], ...]:
        return tuple((kind, len(values)) for kind, values in self.values.items())


@dataclass(eq=False)
class ListValue(Loaded):
    parts: list[Any] | None  # These are values and blocks. It is None until a real list has been read.
    type: Any = list
    group: Group | None = None
    has_unknown_reads: bool = False  # If so, it was read at an index that a replay computes.
    # An iterator may go through a copy, where Python's would see changes. This tells whether there are none.
    is_current: Callable[[], bool] | None = None

    @property
    def has_blocks(self) -> bool:
        return any(isinstance(part, Block) for part in self.parts or ())

    @property
    def stretches(self) -> list[list[tuple[Scope, Any]]]:
        """The values of each part, and the scope for which each stands."""
        return [part.pairs if isinstance(part, Block) else [(self.scope, part)] for part in self.parts or ()]

    @property
    def outline(self) -> tuple[Any, ...]:
        """Lists with equal outlines are equally long, and their items belong to the same parameters."""
        return tuple(part.outline if isinstance(part, Block) else None for part in self.parts or ())


@dataclass(eq=False)
class Stacked(Scoped):
    """A vector with a number of each parameter. Its items are tensors of one element."""

    items: ListValue
    layout: Layout  # This is that of an item.
    vector: TensorValue | None = None


@dataclass(eq=False)
class Position(Scoped):
    """An index into lists of one outline."""

    outline: tuple[object, ...]
    part: int
    repeat: int


@dataclass(eq=False)
class DictValue(Loaded):
    entries: dict[Any, Any]  # Of a real dictionary, it has only those that the step has touched.
    has_unknown_reads: bool = False
    makes_lists: bool = False  # If so, the step has made it as `defaultdict(list)`.
    has_parameter_keys: bool = False
    is_counted: bool = False
    deleted: set[Any] = field(default_factory=set)


@dataclass(eq=False)
class DictView(Scoped):
    mapping: DictValue
    part: str  # This is "keys", "values" or "items".


@dataclass(eq=False)
class ObjectValue(Loaded):
    type: Any
    attributes: dict[str, Any] = field(default_factory=dict)
    dict_name: str | None = None  # It holds the `__dict__` in a replay, which is another way to change it.


@dataclass(eq=False)
class SetValue:
    """A set that the step builds from constants. It can only be asked what it holds."""

    items: frozenset[Any]


class ClosureResult:
    """It is passed to a traced step in place of a closure that has run already."""

    def __init__(self, loss: object = None) -> None:
        self.loss = loss

    def __call__(self) -> object:
        return self.loss


@dataclass(eq=False)
class Closure:
    """The step's closure. A trace never sees the real one, so it can only be called or tested for None."""

    result: ObjectValue


@dataclass(eq=False)
class Write:
    target: Loaded
    statement: str  # It has a field for the target, and one for each operand.
    operands: tuple[Any, ...]


@dataclass(eq=False)
class Outside:
    """A value of one member, seen from outside its iteration. Only what holds for its kind may be asked."""

    value: Any


@dataclass(eq=False)
class Variable(Scoped):
    value: Any = MISSING
    is_cell: bool = False


@dataclass(eq=False)
class Function(Scoped):
    """One that the step defines."""

    code: CodeType
    globals: dict[str, Any]
    defaults: tuple[Any, ...] = ()
    keyword_defaults: dict[str, Any] = field(default_factory=dict)
    closure: tuple[Any, ...] = ()


@dataclass(eq=False)
class Method:
    receiver: Any
    function: Any  # This is a function, or the name of a method of a built-in type.


@dataclass(eq=False)
class Super:
    cls: type
    receiver: ObjectValue


@dataclass(eq=False)
class GradMode(Scoped):
    """A context manager that sets the grad mode, or does nothing if `mode` is None."""

    mode: bool | None
    before: bool | None = None  # It is set while the manager has a mode to restore.


def value_now(value: Any) -> Any:
    """What a variable holds in the step that is being traced. Anything else is returned as it is."""
    return value.value if isinstance(value, Var) else value


def type_of(value: Any) -> type:
    if isinstance(value, Var):
        return type(value.value)
    if isinstance(value, Loaded) and value.name:
        return type(value.real)
    if isinstance(value, (ListValue, ObjectValue)):
        return value.type
    if isinstance(value, (Stacked, TensorValue)):
        return Tensor
    if isinstance(value, DictValue):
        return defaultdict if value.makes_lists else dict
    if isinstance(value, Function):
        return FunctionType
    if isinstance(value, Outside) and isinstance(value.value, TensorValue):
        return type_of(value.value)
    if isinstance(value, SetValue):
        return set
    if isinstance(value, Closure):
        raise Refusal("it does more with its closure than call it")
    if isinstance(value, (Scoped, Outside, Method, Super)):
        raise Refusal("it asks for the type of a value that a trace does not keep")
    return type(value)


def unsupported(action: str, value: Any) -> Refusal:
    if isinstance(value, Position):
        return Refusal("it computes with a parameter's position among those that it has collected")
    if isinstance(value, Outside):
        return Refusal("it singles out one parameter")
    return Refusal(f"it {action} a {type_of(value).__name__}")
