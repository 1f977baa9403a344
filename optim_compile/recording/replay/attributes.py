"""Attributes of objects, classes, modules and tensors."""

import inspect
import keyword
from abc import ABCMeta
from collections.abc import Callable
from enum import Enum
from operator import attrgetter
from types import CellType, FunctionType, MemberDescriptorType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from . import prelude
from .heap import Heap
from .script import Expression
from .values import (
    MISSING,
    DictValue,
    GradMode,
    ListValue,
    Method,
    ObjectValue,
    Outside,
    Refusal,
    Stacked,
    Stage,
    Super,
    TensorValue,
    Var,
    is_data,
    type_of,
    unsupported,
)

_PLAIN_ACCESS = (object, SimpleNamespace, CellType)
_BINDING = (FunctionType, staticmethod, classmethod)
_DEVICE_TESTS = ("cpu", "cuda", "meta", "mps", "xpu", "xla")
_ALWAYS_FALSE = ("is_sparse", "is_sparse_csr", "is_nested", "is_quantized", "is_mkldnn")
_VIEWS = {name: attrgetter(name) for name in ("T", "mT", "H", "mH")}
# These can be asked of one member, because a guard makes the answer hold for its whole kind.
_KIND_METHODS = ("is_complex", "is_floating_point", "element_size", "dim", "ndimension")


def _in_class(classes: tuple[type, ...], name: str) -> Any:
    return next((vars(cls)[name] for cls in classes if name in vars(cls)), MISSING)


def _is_spellable(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


def _has_plain(cls: type, method: str) -> bool:
    return any(getattr(cls, method) is getattr(plain, method) for plain in _PLAIN_ACCESS)


class Attributes:
    def __init__(self, heap: Heap, call: Callable[..., Any], alone: Callable[[Any], Any]) -> None:
        self._alone = alone
        self.heap, self.script, self.tensors, self._call = heap, heap.script, heap.tensors, call

    def _load(self, owner: Any, real_owner: Any, name: str) -> Any:
        real = getattr(real_owner, name, MISSING)
        if real is not MISSING and _is_spellable(name):
            return self.heap.load(real, f"{{}}.{name}", owner)
        return self.heap.load(real, "getattr({}, {}, {})", owner, name, MISSING)

    def get(self, owner: Any, name: str) -> Any:
        """Returns MISSING if there is no such attribute."""
        if isinstance(owner, TensorValue):
            return self._of_tensor(owner, name)
        if isinstance(owner, Outside) and isinstance(owner.value, TensorValue):
            if name in _KIND_METHODS:
                return Method(owner, name)
            if (
                name == "grad"
                or name in ("dtype", "device", "ndim", "shape", "layout")
                or name.startswith("is_")
            ):
                found = self.script.fix(self._of_tensor(owner.value, name))
                return self.heap.loops.from_outside(found)
            if isinstance(alone := self._alone(owner), TensorValue):
                return self._of_tensor(alone, name)
        if isinstance(owner, Stacked) and name in ("dtype", "device"):
            return getattr(owner.layout, name)
        if isinstance(owner, Stacked) and callable(getattr(Tensor, name, None)):
            return Method(owner, name)
        if isinstance(owner, ObjectValue):
            return self._of_object(owner, name)
        if isinstance(owner, Super):
            return self._of_super(owner, name)
        if type(owner) is ModuleType or (isinstance(owner, ModuleType) and name in vars(owner)):
            return self._load(owner, owner, name)
        if isinstance(owner, (type, FunctionType)):
            found = inspect.getattr_static(owner, name, MISSING)
            if (
                name == "__name__"
                or owner is Tensor
                or isinstance(found, _BINDING)
                or not hasattr(found, "__get__")
            ):
                return self._load(owner, owner, name)
        elif isinstance(owner, Method) and name == "__name__" and isinstance(owner.function, FunctionType):
            return self.get(owner.function, name)
        elif isinstance(owner, Enum):  # Anything else may be the user's code, or may change.
            if name in ("name", "value") and type(_in_class(type(owner).__mro__, name)) is not property:
                return self._load(owner, owner, name)
        elif isinstance(owner, (ListValue, DictValue, Var, tuple)) or is_data(owner):
            if isinstance(owner, Var):
                self.script.fix_type(owner)
            found = getattr(owner if is_data(owner) else type_of(owner), name, MISSING)
            if found is MISSING or callable(found):
                return MISSING if found is MISSING else Method(owner, name)
            return self.script.compute(getattr, owner, name)
        elif isinstance(owner, GradMode) and name in ("__enter__", "__exit__"):
            return Method(owner, name)
        raise unsupported(f"reads `{name}` of", owner)

    def _of_object(self, owner: ObjectValue, name: str) -> Any:
        cls = owner.type
        found = _in_class(cls.__mro__, name)
        if name == "__class__" and found is vars(object)[name]:
            return cls
        if name in owner.attributes:
            return owner.attributes[name]
        if type(found) is property and _has_plain(cls, "__getattribute__"):
            getter = self.heap.load(found.fget, "{}.fget", self._load(cls, cls, name))
            return self._call(getter, [owner], {})
        is_own = name in getattr(owner.real, "__dict__", ())
        is_plain = not hasattr(found, "__get__") or isinstance(found, (*_BINDING, MemberDescriptorType))
        is_hidden = found is MISSING and not is_own and hasattr(cls, "__getattr__")
        is_shadowed = is_own and not hasattr(found, "__set__")
        if cls is not CellType and (
            is_hidden or not (is_plain or is_shadowed) or not _has_plain(cls, "__getattribute__")
        ):
            raise unsupported(f"reads `{name}` of", owner)
        if owner.name:
            return self._load(owner, owner.real, name)
        if found is MISSING and hasattr(cls, name):  # Instances cannot see the metaclass's attributes.
            return MISSING
        value = self._load(cls, cls, name)
        return Method(owner, value) if type(found) is FunctionType else value

    def _of_super(self, owner: Super, name: str) -> Any:
        classes = owner.receiver.type.__mro__
        found = _in_class(classes[classes.index(owner.cls) + 1 :], name)
        if not isinstance(found, _BINDING) and found is not object.__init__:
            raise Refusal(f"it reads `{name}` through `super()`")
        if found is object.__init__:
            return Method(owner.receiver, prelude.initialise)
        real = getattr(super(owner.cls, owner.receiver.type), name)
        value = self.heap.load(real, "getattr(super({}, {}), {})", owner.cls, owner.receiver.type, name)
        return Method(owner.receiver, value) if type(found) is FunctionType else value

    def new_object(self, cls: type, args: list[Any], kwargs: dict[str, Any]) -> ObjectValue:
        """For a class whose instances are no more than their attributes."""
        hooks = ("__del__", "__slots__", "__getattr__")
        is_plain = type(cls) in (type, ABCMeta) and cls.__new__ is object.__new__ and cls is not object
        if not is_plain or inspect.isabstract(cls) or any(hasattr(cls, hook) for hook in hooks):
            raise Refusal(f"it makes a `{cls.__name__}`, which a trace cannot stand in for")
        made, initialise = ObjectValue(self.heap.loops.scope, cls), cls.__init__  # type: ignore[misc]
        initialise = prelude.initialise if initialise is object.__init__ else self._load(cls, cls, "__init__")
        if self._call(initialise, [made, *args], kwargs) is not None:
            raise Refusal("it raises TypeError")
        return made

    def _of_tensor(self, tensor: TensorValue, name: str) -> Any:
        if name in tensor.attributes:
            return tensor.attributes[name]
        cls, scope = type_of(tensor), tensor.scope
        found = _in_class(cls.__mro__, name)
        if name == "grad" or found is MISSING or name in getattr(tensor.real, "__dict__", ()):
            if not tensor.name:
                return None if name == "grad" else MISSING
            if hasattr(cls, "__getattr__") or not tensor.real.is_leaf:
                raise unsupported(f"reads `{name}` of", tensor)
            tensor.is_asked = True
            if name == "grad" and scope.group and tensor is scope.inputs[0]:
                return self.heap.value_of(tensor.real.grad, Expression("grads[at]", scope, Stage.LOAD))
            return self._load(tensor, tensor.real, name)
        if name == "requires_grad":
            return self.tensors.requires_grad(tensor)
        if name == "__class__":
            return cls
        layout = self.tensors.layout_of(tensor)
        if found is not _in_class(Tensor.__mro__, name):
            raise unsupported(f"reads `{name}` of", tensor)
        if name in ("dtype", "device"):
            return getattr(layout, name)
        if name in _ALWAYS_FALSE or (name.removeprefix("is_") in _DEVICE_TESTS and name.startswith("is_")):
            return name == f"is_{layout.device.type}"
        if name in ("shape", "ndim"):
            shape = self.tensors.shape_of(tensor)
            return shape if name == "shape" else self.script.compute(len, shape)
        if name in _VIEWS:
            return self.tensors.call(_VIEWS[name], [tensor])
        if name in ("data", "layout"):
            return self.tensors.renamed(tensor, ".data") if name == "data" else torch.strided
        if not callable(found):
            raise unsupported(f"reads `{name}` of", tensor)
        return Method(tensor, name)

    def set(self, owner: Any, name: str, value: Any) -> None:
        if not (isinstance(owner, ObjectValue) or (isinstance(owner, TensorValue) and owner.name)):
            raise unsupported(f"sets `{name}` of", owner)
        cls = type_of(owner)
        found = _in_class(cls.__mro__, name)
        is_plain = not hasattr(found, "__set__") or isinstance(found, MemberDescriptorType) or cls is CellType
        if isinstance(owner, TensorValue):
            is_plain = found is MISSING or (name == "grad" and value is None)
        if not is_plain or not _has_plain(cls, "__setattr__"):
            raise unsupported(f"sets `{name}` of", owner)
        if owner.name and not hasattr(found, "__set__") and not hasattr(owner.real, "__dict__"):
            raise Refusal("it raises AttributeError")
        self.heap.write(owner, "setattr({}, {}, {})", name, value)
        owner.attributes[name] = value
