"""What the tensors of two parameters must have in common for one trace to serve both."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from optim_compile.runtime import memory
from optim_compile.runtime.checks import checks

from ..fusion.layout import Layout, is_plain

_MOST_VERDICTS = 1 << 14


def stands_for_any_shape(layout: Layout) -> bool:
    """Torch broadcasts and promotes a single element in its own way."""
    return layout.size > 1 and layout.order is not None


def describe(tensors: Sequence[Any], is_pinned: bool) -> Hashable:
    """The parameter comes first. Unless `is_pinned`, this tells only which tensors are laid out as it is."""
    model = Layout.of(tensors[0]) if not is_pinned and is_plain(tensors[0]) else None

    def of(x: Any) -> object:
        if not is_plain(x):
            return type(x)
        layout = Layout.of(x)
        is_like = model is not None and stands_for_any_shape(model) and layout.is_like(model)
        geometry = None if is_like else (layout.shape, layout.strides)
        return type(x), x.dtype, x.device, geometry, x.is_inference(), memory.fits_storage(x)

    return tuple(map(of, tensors))


class Verdicts(dict[Hashable, Any]):
    """For each result of `layouts`, this has a tuple with the parameter's shape, or False for a misfit."""

    def __init__(self, tensors: Sequence[Tensor], is_pinned: bool) -> None:
        self._is_pinned, self._expected = is_pinned, describe(tensors, is_pinned)

    def judge(self, *tensors: Any) -> Any:
        key = checks().layouts(*tensors)
        if key not in self:
            if len(self) > _MOST_VERDICTS:
                self.clear()
            fits = describe(tensors, self._is_pinned) == self._expected
            self[key] = fits and (tensors[0].shape if is_plain(tensors[0]) else None,)
        return self[key]

    def difference(self, *tensors: Any) -> Hashable:
        return describe(tensors, self._is_pinned)
