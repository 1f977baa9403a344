"""Private APIs of eager torch. Nothing here imports Dynamo, Inductor or Triton."""

import importlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from types import CodeType, FunctionType
from typing import Any, TypeGuard, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.optim import Optimizer
from torch.utils._foreach_utils import _get_foreach_kernels_supported_devices

Function = TypeVar("Function", bound=Callable[..., Any])

# torch.optim deletes its attribute for this module.
_base: Any = importlib.import_module("torch.optim.optimizer")
_HOOK_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__

bump_versions: Callable[[Sequence[Tensor]], None] = torch._C._increment_version
profiler_is_on: Callable[[], bool] = torch._C._autograd._profiler_enabled
foreach_devices = _get_foreach_kernels_supported_devices


def versions_of(tensors: Sequence[Tensor]) -> list[int]:
    """An inference tensor has no counter."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def capturable_devices() -> list[str]:
    return _base._get_capturable_supported_devices()


def metadata_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A fast test that other tensors have these types, dtypes, devices, sizes, strides and view bits.

    It holds no reference to the tensors, and fails on a tensor that is passed twice.
    """
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def has_plain_storage(tensor: Tensor) -> bool:
    """Whether the bytes at `data_ptr()` are the tensor's values and no subclass alters its ops."""
    kind: Any = type(tensor)
    if kind is not Tensor and kind is not torch.nn.Parameter:
        function = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
        standard = (torch._C._disabled_torch_function_impl, vars(Tensor)["__torch_function__"].__func__)
        if function not in standard or kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
            return False
    return (
        tensor.layout is torch.strided
        and not tensor.is_nested
        and torch._C._has_storage(tensor)
        and not torch._is_functional_tensor(tensor)
        and not tensor._is_zerotensor()
    )


def is_ordinary_tensor(value: Any) -> TypeGuard[Tensor]:
    """A quick test that passes the usual tensors, and none that has no storage to ask about."""
    is_exact = type(value) is Tensor or type(value) is torch.nn.Parameter
    return (
        is_exact and (value.is_cpu or value.is_cuda) and torch._C._has_storage(value) and not value.is_nested
    )


def may_share_storage(tensor: Tensor) -> bool:
    """False only if no other tensor has its memory. A storage that cannot be resized may be borrowed."""
    if not is_ordinary_tensor(tensor):
        return True
    storage = tensor.untyped_storage()  # This Python object is one user, and the tensor is another.
    return not storage.resizable() or torch._C._storage_Use_Count(storage._cdata) > 2


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a COO tensor that need not be coalesced."""
    return tensor._indices(), tensor._values()


def stored_bytes(tensor: Tensor) -> int:
    values = sparse_parts(tensor)[1] if tensor.is_sparse else tensor
    return values.numel() * values.element_size()


@contextmanager
def global_step_hooks(before: Callable[..., None], after: Callable[..., None]) -> Iterator[None]:
    with _base.register_optimizer_step_pre_hook(before), _base.register_optimizer_step_post_hook(after):
        yield


@contextmanager
def without_global_step_hooks() -> Iterator[None]:
    saved = [
        (hooks, dict(hooks))
        for hooks in (_base._global_optimizer_pre_hooks, _base._global_optimizer_post_hooks)
    ]
    try:
        for hooks, _ in saved:
            hooks.clear()
        yield
    finally:
        for hooks, before in saved:
            hooks.update(before)


def has_step_hooks(optimizer: Optimizer) -> bool:
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _base._global_optimizer_pre_hooks
        or _base._global_optimizer_post_hooks
    )


def without_hooks(step: object) -> Any:
    """A class's `step` as it was written, before torch wrapped it to run hooks."""
    while type(step) is FunctionType and step.__code__ is _HOOK_WRAPPER:  # A proxy has that code too.
        step = step.__wrapped__  # type: ignore[attr-defined]
    return step


_step_codes: list[CodeType] = []
_step_numbers = count()


def copy_of_step(step: Any, cls: type) -> Any:
    """A `step` for one class, marked so that neither torch nor a scheduler wraps it.

    Dynamo cannot trace a scheduler's wrapper. It also counts recompiles for each code object, so
    classes that shared one would reach its limit together.
    """
    code = step.__code__.replace(co_name=f"{cls.__name__}_step_{next(_step_numbers)}")
    _step_codes.append(code)
    own: Any = FunctionType(code, step.__globals__, "step")
    own.__qualname__, own.__doc__ = f"{cls.__qualname__}.step", step.__doc__
    own.hooked = own._wrapped_by_lr_sched = True
    return own


def is_step_code(code: CodeType | None) -> bool:
    return code in _step_codes


def is_scheduler_wrapper(step: object) -> bool:
    code = getattr(step, "__code__", None)
    return code is not None and code.co_filename == torch.optim.lr_scheduler.__file__


def without_scheduler(step: Any) -> Any:
    """The function as it was written, behind an instance's `step`."""
    return without_hooks(step.__wrapped__ if is_scheduler_wrapper(step) else getattr(step, "__func__", step))


def constant_while_tracing(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without its import of Dynamo."""
    function._dynamo_marked_constant = True
    return function


def never_traced(function: Function) -> Function:
    """`torch.compiler.disable`, with Dynamo imported at the first call."""
    lazy: Any = torch._disable_dynamo
    return lazy(function)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
