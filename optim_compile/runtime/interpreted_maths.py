"""A stand-in for Triton's `libdevice`, which its interpreter lacks."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from optim_compile.lowerings.triton.ops import LIBDEVICE_NAMES

# Torch's ops would reach the user's modes and profiles, so these are NumPy's.
# Its plain `power` may take a square root instead, which differs at -0 and at -inf.
_NUMPY_NAMES = {"atan2": "arctan2", "nearbyint": "rint", "pow": "float_power"}


def _apply(function: Callable[..., Any], *operands: tl.tensor) -> tl.tensor:
    dtypes = [operand.dtype for operand in operands]
    if dtypes[0] not in (tl.float32, tl.float64) or dtypes[-1] != dtypes[0]:
        raise TypeError(f"a card has no `{function.__name__}` of {dtypes}")
    operands = tl.broadcast(*operands) if len(operands) == 2 else operands
    first = operands[0]
    # NumPy's float32 functions can be a few roundings off, and differ between processors.
    wide = function(*(operand.handle.data.astype(numpy.float64) for operand in operands))
    return tl.tensor(TensorHandle(wide.astype(first.handle.data.dtype), first.dtype), first.type)


libdevice = SimpleNamespace(
    **{name: partial(_apply, getattr(numpy, _NUMPY_NAMES.get(name, name))) for name in LIBDEVICE_NAMES}
)
