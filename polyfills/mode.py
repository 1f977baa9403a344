"""Applies the polyfills to ordinary eager code, and so to anything that traces it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import foreach_ops, tensor_ops


class PolyfillMode(TorchFunctionMode):
    """Reroutes a call to its polyfill when it has a tensor for a scalar."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in foreach_ops.BY_NAME and any(isinstance(x, Tensor) for x in (*args, *kwargs.values())):
            func = foreach_ops.BY_NAME[name]
        elif any(isinstance(kwargs.get(key), Tensor) for key in tensor_ops.SCALAR_KEYWORDS):
            func = tensor_ops.BY_NAME.get(name, func)
        return func(*args, **kwargs)
