"""Runs a step's bytecode on the real optimizer's values, without changing anything.

It knows a small, safe part of Python and torch. At anything else, and at any exception, it refuses.
"""

import inspect
from collections.abc import Sequence
from operator import itemgetter
from types import FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch
from torch import Tensor

from optim_compile.adapters import core, dispatching

from ..account import Frames
from . import foreach, prelude
from .arguments import bound_arguments
from .attributes import Attributes
from .dicts import Dicts
from .frames import Frame, Generator
from .heap import Heap, Samples
from .known_functions import handler_of
from .lists import ListIterator, Lists
from .loops import CARRIED, Loops
from .methods import call_method
from .operators import Operators
from .script import OWN_PACKAGE, Script
from .stacks import Stacks
from .tensors import Tensors
from .values import (
    DONE,
    Closure,
    DictValue,
    DictView,
    Function,
    GradMode,
    ListValue,
    Method,
    ObjectValue,
    Refusal,
    Scoped,
    Stacked,
    Super,
    TensorValue,
    unsupported,
)

_MOST_INSTRUCTIONS = 400_000
_DEEPEST = 48
_GRAD_MODE_DECORATOR = torch.no_grad()(lambda: None).__code__
_GRAD_MODES = {torch.no_grad: False, torch.enable_grad: True}
_ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
# The Python functions of these modules are torch ops.
_OP_MODULES = ("torch.functional", "torch.nn.functional", "torch._tensor")


class ReachedClosure(Exception):
    pass


class Interpreter:
    def __init__(
        self,
        samples: Samples,
        parameter_ids: set[int],
        late_values: Sequence[Any] = (),
        stops_at_closure: bool = False,
    ) -> None:
        self.script = Script()
        self.loops = Loops(self.script, torch.is_grad_enabled())
        self.tensors = Tensors(self.loops, self.place_in_source, late_values)
        self.heap = Heap(self.tensors, samples, parameter_ids)
        self.lists, self.dicts = Lists(self.heap), Dicts(self.heap)
        self.stacks = Stacks(self.lists)
        self.operators, self.attributes = (
            Operators(self.stacks, self.dicts),
            Attributes(self.heap, self.call, self.stacks.batches.alone),
        )
        self.frames: list[Frame] = []
        self.instruction_count, self._stops_at_closure, self._has_called_closure = 0, stops_at_closure, False
        self._decorators: list[tuple[int, bool]] = []  # Each has its depth, and the grad mode to restore.

    def close(self) -> None:
        """Lets go of the user's objects. Ours are in cycles, which only the collector frees."""
        for scope in (self.script.whole, *self.script.kinds):
            for value in scope.loaded.values():
                vars(value).clear()
            vars(scope).clear()
        for owner in (*self.heap.groups, *self.frames, self.tensors.probes, self):
            vars(owner).clear()

    def place_in_source(self) -> Frames:
        return tuple((x.code.co_filename, x.line) for x in self.frames if x.globals is not vars(prelude))

    def count_instruction(self) -> None:
        self.instruction_count += 1
        if self.instruction_count > _MOST_INSTRUCTIONS:
            raise Refusal("its trace is too long")

    def _run(self, frame: Frame) -> tuple[Any, bool]:
        if len(self.frames) > _DEEPEST:
            raise Refusal("its calls go too deep")
        self.frames.append(frame)
        result = frame.run()
        self.frames.pop()  # After an exception the frames stay, to tell where it came from.
        return result

    def call(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(function, Method):
            if isinstance(function.function, str):
                return call_method(self, function.receiver, function.function, args, kwargs)
            return self.call(function.function, [function.receiver, *args], kwargs)
        if isinstance(function, Function):
            return self._call_defined(function, args, kwargs)
        if isinstance(function, ObjectValue):
            return self._call_object(function, args, kwargs)
        if isinstance(function, Closure):
            return self._call_closure(function, has_arguments=bool(args or kwargs))
        if not callable(function) or isinstance(function, Scoped):
            raise unsupported("calls", function)
        if function is super:
            return self._super(*args, **kwargs)
        if handler := handler_of(function, bool(kwargs)):
            return handler(self, *args, **kwargs)
        name = getattr(function, "__name__", "?")
        if dispatching.is_native_op(function) and name.startswith("_foreach_"):
            return foreach.foreach(self.stacks.batches, function, args, kwargs)
        is_method = isinstance(function, (MethodDescriptorType, WrapperDescriptorType))
        if (
            is_method
            and getattr(Tensor, name, None) is function
            and args
            and isinstance(args[0], TensorValue)
        ):
            return self.call(self.attributes.get(args[0], name), args[1:], kwargs)
        is_python = type(function) is FunctionType
        if dispatching.is_native_op(function) or (
            is_python and function.__globals__.get("__name__") in _OP_MODULES
        ):
            return self.stacks.call(function, [*map(self._read_lists, args)], kwargs)
        if isinstance(function, type):
            return self.attributes.new_object(function, args, kwargs)
        if not is_python:
            raise Refusal(f"it calls `{name}`, which a trace cannot stand in for")
        return self._call_python(function, args, kwargs)

    def _read_lists(self, value: Any) -> Any:
        return self.lists.as_list(value) if isinstance(value, ListValue) else value

    def _call_python(self, function: FunctionType, args: list[Any], kwargs: dict[str, Any]) -> Any:
        heap, module = self.heap, str(function.__globals__.get("__name__"))
        if function.__code__ is _GRAD_MODE_DECORATOR:
            cells = inspect.getclosurevars(function).nonlocals
            mode = _GRAD_MODES.get(type(getattr(cells["ctx_factory"], "__self__", None)))
            if mode is None:
                raise Refusal("it is decorated with a context that a trace cannot stand in for")
            before, self.loops.grad_mode = self.loops.grad_mode, mode
            self._decorators.append((len(self.frames), before))
            result = self.call(cells["func"], args, kwargs)
            _, self.loops.grad_mode = self._decorators.pop()
            return result
        if (
            (written := core.without_hooks(function)) is not function
            and args
            and isinstance(args[0], ObjectValue)
        ):
            if heap.load(core.has_step_hooks(args[0].real), "{}({})", core.has_step_hooks, args[0]):
                raise Refusal("it calls a step that has hooks")
            return self.call(written, args, kwargs)
        if module.partition(".")[0] == OWN_PACKAGE and function.__globals__ is not vars(prelude):
            raise Refusal("it calls the step of another compiled optimizer")
        self.script.guard("{}.__code__ is {}", function, function.__code__)
        defined = Function(self.script.whole, function.__code__, function.__globals__)
        if function.__defaults__ and len(args) < function.__code__.co_argcount:
            defined.defaults = heap.load(function.__defaults__, "{}.__defaults__", function)
        if function.__kwdefaults__:
            mapping = heap.load(function.__kwdefaults__, "{}.__kwdefaults__", function)
            defined.keyword_defaults = dict(self.dicts.pairs(mapping))
        defined.closure = tuple(
            heap.load(cell, f"{{}}.__closure__[{at}]", function)
            for at, cell in enumerate(function.__closure__ or ())
        )
        return self._call_defined(defined, args, kwargs)

    def _call_defined(self, function: Function, args: list[Any], kwargs: dict[str, Any]) -> Any:
        frame = Frame(self, function, bound_arguments(function, args, kwargs, self.dicts))
        # Python runs the handlers of a generator that is dropped half-way.
        if function.code.co_flags & _ASYNCHRONOUS or (frame.is_generator and frame.bytecode.has_handlers):
            raise Refusal("it uses a coroutine, or a generator with `try` or `with`")
        return Generator(self.loops.scope, frame) if frame.is_generator else self._run(frame)[0]

    def _call_object(self, callee: ObjectValue, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if type(inspect.getattr_static(callee.type, "__call__", None)) is not FunctionType:
            raise unsupported("calls", callee)
        return self.call(self.attributes.get(callee.type, "__call__"), [callee, *args], kwargs)

    def _mode_after_unwinding(self) -> bool:
        """The grad mode that an exception would leave behind, if it were raised here."""
        restored = [
            (depth + 1, manager.before)
            for depth, frame in enumerate(self.frames)
            for manager in frame.open_managers
            if manager.mode is not None
        ] + self._decorators
        # A `with` lies outside the decorators of what it calls, so of two at one depth it comes first.
        return min(restored, key=itemgetter(0))[1] if restored else self.loops.grad_mode

    def _call_closure(self, closure: Closure, has_arguments: bool) -> Any:
        """Python runs the real step up to here, and an exception then ends it. Neither may leave a mark."""
        has_started = self.loops.effects or self.script.kinds or self.script.whole.inputs
        if self._has_called_closure or has_started or has_arguments:
            raise Refusal("it does not simply call its closure once, at the start")
        if any(frame.is_inside_try for frame in self.frames):
            raise Refusal("it calls its closure inside `try`")
        if not all(isinstance(x, GradMode) for frame in self.frames for x in frame.open_managers):
            raise Refusal("it calls its closure inside `with`")
        if self._mode_after_unwinding() != torch.is_grad_enabled():
            raise Refusal("it sets the grad mode for its closure without `with`")
        if self._stops_at_closure:
            raise ReachedClosure
        self._has_called_closure = True
        return self.attributes.get(closure.result, "loss")

    def _super(self, cls: Any = None, receiver: Any = None, /) -> Super:
        if cls is None:
            frame = self.frames[-1]
            cls, receiver = frame.read("__class__"), frame.read(frame.code.co_varnames[0])
        if not isinstance(receiver, ObjectValue):
            raise unsupported("calls `super()` on", receiver)
        return Super(cls, receiver)

    def iterator(self, value: Any) -> Any:
        if isinstance(value, (ListIterator, Generator)):
            return value
        if isinstance(value, Stacked):
            value = self.stacks.split(value, ())
        if isinstance(value, DictValue):
            value = DictView(self.loops.scope, value, "keys")
        if not isinstance(value, DictView):
            return self.lists.iterator(self.lists.as_list(value))
        return self.call(
            prelude.entries_of, [value.mapping, tuple(self.dicts.keys(value.mapping)), value.part], {}
        )

    def sequence(self, value: Any) -> Any:
        """Runs an iterator to its end."""
        return value if self.lists.is_sequence(value) else self.call(prelude.collect, [value], {})

    def advance(self, iterator: ListIterator | Generator) -> Any:
        """The top frame calls this from a `for`."""
        place = [(frame, frame.at) for frame in self.frames]
        if isinstance(iterator, ListIterator):
            return self.lists.advance(iterator, place, [frame.stack[-1] for frame in self._driving_frames()])
        loop = self.loops.loop
        drives_loop = loop and iterator in loop.iterators and place == loop.place[: len(place)]
        if (
            iterator.is_spent
            or iterator.frame in self.frames
            or (self.loops.is_outer(iterator) and not drives_loop)
        ):
            raise Refusal(CARRIED)
        if iterator.has_ended:
            return DONE
        iterator.frame.stack.append(None)
        value, iterator.has_ended = self._run(iterator.frame)
        return DONE if iterator.has_ended else value

    def _driving_frames(self) -> list[Frame]:
        start = max(at for at, frame in enumerate(self.frames) if not frame.is_generator)
        return self.frames[start:]

    def drop(self, value: Any) -> None:
        """A frame lets go of a value. If that drives the loop over parameters, the loop ends early."""
        loop = self.loops.loop
        if loop is None or not any(value is iterator for iterator in loop.iterators):
            return
        if not any(frame is self.frames[-1] for frame, _ in loop.place):
            raise Refusal(CARRIED)
        for iterator in loop.iterators[loop.iterators.index(value) :]:
            iterator.is_spent = True
        self.loops.leave_early()
        for frame, _ in loop.place:
            frame.stack[:] = map(self.loops.from_outside, frame.stack)
