"""Applies the polyfills to ordinary eager code, and so to anything that traces it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.overrides import TorchFunctionMode

from .routing import route


class PolyfillMode(TorchFunctionMode):
    """Reroutes a call to its polyfill when it has a tensor for a scalar."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if found := route(getattr(func, "__name__", ""), args, kwargs):
            return found.polyfill(*found.args, **found.kwargs)
        return func(*args, **kwargs)
