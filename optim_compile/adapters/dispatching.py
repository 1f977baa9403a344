"""Private APIs that tell what a torch call does, and which calls pass by a function mode."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode

from .tracing import leaves

grad_mode_switch = torch._C._set_grad_enabled
dynamo_switch = torch._C._dynamo.eval_frame.set_eval_frame
dispatch_depth = torch._C._len_torch_dispatch_stack
shows_calls_to_modes = torch._C._is_torch_function_mode_enabled
shown_to_function_modes = torch._C._EnableTorchFunction
hidden_from_function_modes = torch._C.DisableTorchFunction
group_by_device_and_dtype = torch.utils._foreach_utils._group_tensors_by_device_and_dtype
OVERRIDE_TESTS = (
    torch._C._has_torch_function,
    torch._C._has_torch_function_unary,
    torch._C._has_torch_function_variadic,
    torch._C._is_torch_function_mode_enabled,
    torch._C._pop_torch_function_stack,
    torch._C._push_on_torch_function_stack,
)
# These only read a setting.
SETTINGS = (torch._C._get_privateuse1_backend_name, torch._C._get_tracing_state)
CAPTURE_CHECKS = [
    x for name, x in vars(torch.optim.Optimizer).items() if name.endswith("capture_health_check")
]
_CPU = torch.device("cpu")
_FUNCTION_HOMES = [vars(torch._C)[name] for name in ("_VariableFunctions", "_linalg", "_special", "_nn")]
_SCRIPTS: tuple[Any, ...] = (torch._C.ScriptFunction, torch._C.ScriptMethod)


class AtenCall(NamedTuple):
    name: str
    is_pointwise_or_view: bool
    is_random: bool
    written: list[Tensor]


class watching_aten(TorchDispatchMode):
    """Shows each op to `inspect` before it runs, which may raise to stop it."""

    def __init__(self, inspect: Callable[[AtenCall], None]) -> None:
        super().__init__()
        self._inspect = inspect

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, declared = kwargs or {}, func._schema.arguments
        given = dict(zip((argument.name for argument in declared), args)) | kwargs
        written = [given.get(a.name) for a in declared if a.alias_info and a.alias_info.is_write]
        name = func.overloadpacket.__name__ if func.namespace == "aten" else str(func)
        is_simple = torch.Tag.pointwise in func.tags or func.is_view
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        self._inspect(AtenCall(name, is_simple, is_random, [x for x in leaves(written) if x is not None]))
        return func(*args, **kwargs)


@lru_cache(maxsize=4096)
def _native_ops_named(name: str) -> dict[int, object]:
    return {id(op): op for home in _FUNCTION_HOMES if (op := getattr(home, name, None)) is not None}


def is_native_op(function: object) -> bool:
    """Whether it is one of torch's C++ functions on tensors, such as `torch.mm`."""
    name = getattr(function, "__name__", "")
    return type(name) is str and id(function) in _native_ops_named(name)


def default_device() -> torch.device:
    return torch.get_default_device() if torch._C._len_torch_function_stack() else _CPU


def top_function_mode() -> object:
    count = torch._C._len_torch_function_stack()
    return torch._C._get_function_stack_at(count - 1) if count else None


def holds_function_mode(mode: object) -> bool:
    return any(other is mode for other in _get_current_function_mode_stack())


def remove_function_mode(mode: object) -> None:
    """The modes above it stay in force."""
    above = []
    while holds_function_mode(mode):
        above.append(torch._C._pop_torch_function_stack())
    for other in reversed(above[:-1]):
        torch._C._push_on_torch_function_stack(other)


def autocast_dtypes() -> tuple[object, ...] | None:
    if not torch._C._is_any_autocast_enabled():
        return None
    return tuple(torch.is_autocast_enabled(x) and torch.get_autocast_dtype(x) for x in ("cpu", "cuda"))


def has_transform() -> bool:
    """Whether `torch.func`, forward-mode AD or TorchScript's tracer would alter or record the next op."""
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    return is_transformed or torch._C._is_tracing()


def alters_ops(usual_depth: int) -> bool:
    """Whether an op must run now to have its effect. The step began under `usual_depth` dispatch modes."""
    return dispatch_depth() != usual_depth or torch.is_inference_mode_enabled() or has_transform()


def is_watched(allows_dispatch_mode: bool) -> bool:
    """Whether something expects to see each op. The mode behind `torch.set_default_device` does not."""
    modes = _get_current_function_mode_stack() if torch._C._len_torch_function_stack() else None
    if modes and not all(type(mode) is DeviceContext for mode in modes):
        return True
    return (torch._C._len_torch_dispatch_stack() > 0 and not allows_dispatch_mode) or has_transform()


class _ScriptWatch:
    """TorchScript runs ops that no function mode sees, and calling it raises no profiler event."""

    def __init__(self) -> None:
        self._lock, self._callbacks = threading.Lock(), list[tuple[int, Callable[[], None]]]()
        self._originals: list[Any] = []

    def _announcing(self, call: Callable[..., Any]) -> Callable[..., Any]:
        def announce(*args: object, **kwargs: object) -> Any:
            for thread, callback in self._callbacks.copy():
                if thread == threading.get_ident():
                    callback()
            return call(*args, **kwargs)

        return announce

    @contextmanager
    def __call__(self, callback: Callable[[], None]) -> Iterator[None]:
        """Calls it before this thread runs any script."""
        entry = threading.get_ident(), callback
        with self._lock:
            if not self._callbacks:
                self._originals = [cls.__call__ for cls in _SCRIPTS]
                for cls in _SCRIPTS:
                    cls.__call__ = self._announcing(cls.__call__)
            self._callbacks.append(entry)
        try:
            yield
        finally:
            with self._lock:
                self._callbacks.remove(entry)
                for cls, call in zip(_SCRIPTS, () if self._callbacks else self._originals):
                    cls.__call__ = call


before_scripts = _ScriptWatch()
