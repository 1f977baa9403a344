"""Counts the bytes that torch's own ops read and write. Uses private torch APIs."""

from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from . import core


def _bytes_in(tree: object) -> int:
    return sum(core.stored_bytes(leaf) for leaf in tree_leaves(tree) if isinstance(leaf, Tensor))


class ByteCounter(TorchDispatchMode):
    """An op reads each tensor that it is given, and writes each that it returns or changes."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func._opname
        if not func.is_view and "empty" not in name:
            is_overwritten = name.endswith(("_like", "copy_", "fill_", "zero_"))
            self.bytes += _bytes_in((args[is_overwritten:], kwargs))
            self.bytes += _bytes_in(args[0] if result is None and name.endswith("_") else result)
        return result
