"""Private APIs for running real ops in the middle of a trace, and for telling fake tensors from real."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves
_FAKE_MODE = torch._C._TorchDispatchModeKey.FAKE


def map_leaves(function: Callable[[Any], Any], tree: object, kind: type) -> Any:
    return _pytree.tree_map_only(kind, function, tree)


def is_fake(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def is_faking() -> bool:
    """Whether this thread is inside `FakeTensorMode`, where no op touches memory."""
    return torch._C._get_dispatch_mode(_FAKE_MODE) is not None


def is_set(flag: Tensor | float | None) -> bool:
    """A fake tensor has no value, and counts as not set."""
    return flag is not None and not isinstance(flag, FakeTensor) and bool(flag)


def is_view(tensor: Tensor) -> bool:
    with untraced():
        return tensor._is_view()


def was_written(tensor: Tensor) -> bool:
    return tensor._version > 0


@contextmanager
def untraced() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch(), _disable_current_modes():
        yield


class refusing_random_ops(TorchDispatchMode):
    """Calls `refuse`, which must raise, in place of an op that draws from a generator."""

    def __init__(self, refuse: Callable[[], None]) -> None:
        super().__init__()
        self._refuse = refuse

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            self._refuse()
        return func(*args, **(kwargs or {}))


@contextmanager
def reporting_lookups(tensors: Sequence[Tensor], report: Callable[[str], None]) -> Iterator[None]:
    """Reports two questions that no mode sees: an attribute that a tensor lacks, and its use as a key."""

    class Reporting(Tensor):
        __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

        def __getattr__(self, name: str) -> Any:
            if not name.startswith("__"):
                report(f"`{name}`")
            raise AttributeError(name)

        def __hash__(self) -> int:
            report("its identity")
            return id(self)

    for tensor in tensors:
        tensor.__class__ = Reporting
    try:
        yield
    finally:
        for tensor in tensors:
            tensor.__class__ = Tensor
