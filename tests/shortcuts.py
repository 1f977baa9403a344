"""Spares Python, torch and Triton work that cannot change a result. `make check` runs them as they come."""

import gc
import traceback
from importlib.util import find_spec
from types import SimpleNamespace

from torch._subclasses import fake_tensor


def install():
    gc.set_threshold(50_000, 20, 100)  # Importing and tracing make many objects and little garbage.
    # Tracing makes a fake mode for each op, and each mode reads the whole call stack for its error messages.
    brief = {"extract_stack": traceback.StackSummary}
    fake_tensor.traceback = SimpleNamespace(**vars(traceback) | brief)
    if find_spec("triton"):
        _speed_up_the_interpreter()


def _speed_up_the_interpreter():
    import triton.language as tl
    from triton.runtime import interpreter

    # Each op builds the table of NumPy's dtypes again.
    look_up, known = interpreter._get_np_dtype, {}

    def numpy_dtype(dtype):
        if type(dtype) is not tl.dtype:
            return numpy_dtype(dtype.scalar) if type(dtype) is tl.block_type else look_up(dtype)
        if dtype.name not in known:
            known[dtype.name] = look_up(dtype)
        return known[dtype.name]

    interpreter._get_np_dtype = numpy_dtype
