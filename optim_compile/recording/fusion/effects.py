"""What a form of call does. It is found by making the call on scratch tensors, and so is never a guess."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optim_compile.adapters import dispatching, tracing
from optim_compile.errors import first_line
from optim_compile.lowerings.cpp import maths
from optim_compile.rules.rule import REAL_DTYPES

from . import elementwise, reducing
from .elementwise import Call
from .forms import SPELLINGS, Form, NumberSlot, TensorSlot, Unrecordable
from .layout import Layout
from .rounding import rounded_operands

# Beside pointwise ops and views, these never fail on a value, and their results' shapes depend on none.
_SAFE_OP_NAMES = """
    mm bmm addmm baddbmm addbmm mv addmv dot vdot addr linalg_qr trace tril triu diag_embed flip roll repeat
    sum mean amax amin aminmax max min prod var std var_mean std_mean linalg_vector_norm norm cumsum all any
    count_nonzero argmax argmin sort topk median cat stack constant_pad_nd _softmax _unsafe_view
    _foreach_mul squeeze unsqueeze t transpose _to_copy lift_fresh lift_fresh_copy eye arange empty new_empty
"""
_SAFE_OPS = elementwise.NAMES.union(_SAFE_OP_NAMES.split())
_FAIL_ON_INTEGERS = ("div", "remainder", "fmod", "floor_divide", "pow")  # Some operands make these raise.
# Torch reads a 0-d tensor that is given for a scale or a bound. A kernel takes it as an operand.
_TAKE_TENSOR_AS_NUMBER = ("add", "sub", "addcmul", "addcdiv", "clamp", "clip", "fill", "full_like")
_SCALAR_MATHS = ("sin", "cos", "erf", "atan2")
_SMALL = 4096  # A tensor of more elements is tried in miniature, if its size cannot matter.


class Result(NamedTuple):
    layout: Layout
    source: int | None = None  # It shares the memory of this operand.
    is_source: bool = False  # If so, it is that very object.


@dataclass(frozen=True, eq=False)
class Effect:
    form: Form
    results: tuple[Result, ...]
    container: Any  # The results come in one of this type, or alone if it is None.
    written: tuple[int, ...]
    call: Call | None  # It is None unless a kernel can compute the first result. Its leaves are slots.
    common_dtype: torch.dtype | None  # This is the dtype to which the operands of `call` are promoted.
    rounded: frozenset[Any]  # These slots of `call` are rounded to that dtype first.

    @property
    def name(self) -> str:
        return str(getattr(self.form.function, "__name__", "?")).strip("_")

    @cached_property
    def caller(self) -> Callable[..., Any]:
        return self.form.caller

    @property
    def reduces(self) -> bool:
        return self.call is not None and self.call.name in reducing.FUNCTIONS

    @cached_property
    def returns_first_operand(self) -> bool:
        """Whether it does nothing else, as `float()` does for a tensor that has that dtype."""
        is_alone = self.container is None and not self.written
        return is_alone and self.results[0].is_source and self.results[0].source == 0

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """This is the shape over which an elementwise op or a reduction loops."""
        return max((self.results[0].layout.shape, *(x.shape for x in self.form.layouts)), key=len)

    @cached_property
    def read_by_call(self) -> list[int]:
        """Leaves out an operand that only gives a shape or a dtype, or is overwritten whole."""
        leaves = self.call.leaves if self.call else ()
        return [leaf.index for leaf in leaves if isinstance(leaf, TensorSlot)]

    @cached_property
    def differentiated(self) -> Collection[int]:
        """Autograd takes note of the call if one of these operands requires a gradient."""
        return {*self.read_by_call, *self.written} if self.call else range(len(self.form.layouts))

    @cached_property
    def takes_number(self) -> Callable[[Any], bool]:
        """Torch refuses a scale, a bound or a fill that the tensor's dtype cannot hold."""
        return _range_test(self.results[0].layout.dtype if self.results else torch.float64)

    @cached_property
    def is_quicker_in_torch(self) -> bool:
        """A C++ kernel would call the C library for each element, where torch computes a vector at once."""
        if self.call is None or (result := self.results[0].layout).device.type != "cpu" or result.size == 1:
            return False
        is_literal_power = self.call.name == "pow" and isinstance(self.call.args[1], (int, float))
        is_vectorised = self.common_dtype != torch.float64 or is_literal_power
        return self.call.name in _SCALAR_MATHS or (self.call.name in maths.OPS and not is_vectorised)

    @cached_property
    def is_fusable(self) -> bool:
        """Whether a kernel can take it, if each of its tensors belongs to one parameter."""
        if self.call is None or self.is_quicker_in_torch:
            return False
        result = self.results[0].layout
        large = [layout for layout in (result, *self.form.layouts) if layout.shape]
        # A 0-d operand can come in as a number, also if it is an integer or lies on the CPU.
        return all(
            x.is_like(large[0]) and x.dtype in (*REAL_DTYPES, torch.bool) and x.device == result.device
            if x.shape
            else not x.dtype.is_complex and (x.device == result.device or x.device.type == "cpu")
            for x in (result, *self.form.layouts)
        )


@cache
def _range_test(dtype: torch.dtype) -> Callable[[Any], bool]:
    if not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool):
        least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        return lambda number: least <= number <= most
    largest_float = math.inf if dtype == torch.bool else torch.finfo(dtype).max
    largest_integer = min(largest_float, 2.0**62)

    def is_in_range(number: Any) -> bool:
        limit = largest_float if isinstance(number, float) else largest_integer
        return not limit < abs(number) < math.inf

    return is_in_range


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()


def _try_out(form: Form, layouts: tuple[Layout, ...]) -> tuple[list[Result], Any, list[int]]:
    tensors, written = [layout.ones() for layout in layouts], set[int]()
    names = set[str]()

    def inspect(call: dispatching.AtenCall) -> None:
        name = call.name.removesuffix("_")
        if call.is_random:
            raise Unrecordable(f"`{name}` draws random numbers")
        if name == "_local_scalar_dense":
            if form.function in SPELLINGS and SPELLINGS[form.function].name in _TAKE_TENSOR_AS_NUMBER:
                return
            raise Unrecordable("it reads a tensor's value")
        if not (call.is_pointwise_or_view or name in _SAFE_OPS):
            raise Unrecordable(f"what `{name.strip('_')}` does depends on a tensor's values")
        names.add(name)
        written.update(at for x in call.written for at, own in enumerate(tensors) if _shares_memory(x, own))

    args, kwargs = form.arguments(tensors, [kind(1) for kind in form.number_types])
    try:
        with dispatching.watching_aten(inspect):
            returned = form.function(*args, **kwargs)
    except Unrecordable:
        raise
    except Exception as error:
        raise Unrecordable(f"it raises {first_line(error)}") from None
    container = None if isinstance(returned, Tensor) else type(returned)
    outputs = [returned] if container is None else returned or ()
    name = getattr(form.function, "__name__", "?")
    is_unseen_write = name.endswith("_") and not name.endswith("__") and not written
    if (
        is_unseen_write
        or (returned is None and not written)
        or not isinstance(outputs, (list, tuple))
        or not all(type(x) is Tensor and x.layout is torch.strided for x in outputs)
        or any(x.requires_grad or x.is_conj() or x.is_neg() or x.is_meta for x in outputs)
        or tuple(map(Layout.of, tensors)) != layouts
    ):
        raise Unrecordable(f"`{name}` does more than compute a tensor")
    gives_integers = any(not (x.is_floating_point() or x.is_complex()) for x in outputs)
    has_second_value = len(tensors) + len(form.number_types) > 1
    if gives_integers and has_second_value and not names.isdisjoint(_FAIL_ON_INTEGERS):
        raise Unrecordable(f"what `{name.strip('_')}` does depends on a tensor's values")
    results = []
    for output in outputs:
        source = next((at for at, own in enumerate(tensors) if _shares_memory(output, own)), None)
        results.append(Result(Layout.of(output), source, source is not None and output is tensors[source]))
    return results, container, sorted(written)


def _try_in_miniature(form: Form) -> tuple[list[Result], Any, list[int]] | None:
    large = [layout for layout in form.layouts if layout.shape]
    name = SPELLINGS[form.function].name if form.function in SPELLINGS else None
    if not (name and large and large[0].size > _SMALL and all(map(large[0].is_like, large))):
        return None
    if name in elementwise.SIZED_FILLS or name in elementwise.FROM_NUMBER:
        return None
    # Each op has its own way to choose the stride of a dimension of size 1, unless all are the usual ones.
    if 1 in large[0].shape and not all(x.has_usual_strides for x in large):
        return None
    if name in ("var", "std"):  # They warn if there are too few elements.
        return None
    results, container, written = _try_out(form, tuple(x.shrunk() if x.shape else x for x in form.layouts))
    for at, (layout, source, is_source) in enumerate(results):
        if layout.shape:
            if not layout.is_like(large[0].shrunk()):
                return None
            model = large[0] if source is None else form.layouts[source]
            results[at] = Result(layout._replace(shape=model.shape, strides=model.strides), source, is_source)
    return results, container, written


def _call_of(form: Form, result: Result, written: list[int]) -> Call | None:
    if form.function not in SPELLINGS or written not in ([], [result.source]):
        return None
    if result.source is not None and not written:
        return None
    name, is_method = SPELLINGS[form.function]
    tensors = [TensorSlot(at) for at in range(len(form.layouts))]
    args, kwargs = form.arguments(tensors, [NumberSlot(at) for at in range(len(form.number_types))])
    call = elementwise.canonical(name, args, kwargs, is_method, lambda x: isinstance(x, NumberSlot))
    if call is None and len(tensors) == 1:
        call = reducing.canonical(name, args, kwargs, form.layouts[0], result.layout)
    if call is None or kwargs.get("pin_memory") or not _computes_as_torch(call, result.layout):
        return None
    if kwargs.get("out") is not None and call.name not in (*elementwise.COMPARISONS, "same"):
        # Torch rounds to the operands' dtype before it stores, which a kernel does only if `out` has that.
        read = [form.layouts[x.index] for x in call.leaves if isinstance(x, TensorSlot)]
        deciding = [layout for layout in read if layout.shape] or read
        if not any(layout.dtype == result.layout.dtype for layout in deciding):
            return None
    # Torch takes a root for this exponent, which differs from a power at -0 and at -inf.
    return Call("rsqrt", call.args[:1], {}) if call.name == "pow" and call.args[1] == -0.5 else call


def _computes_as_torch(call: Call, result: Layout) -> bool:
    if result.dtype == torch.bool:
        return call.name not in ("sign", *reducing.FUNCTIONS) and "alpha" not in call.kwargs
    if call.name == "pow" and result.dtype.itemsize == 2:
        # Torch rounds within these powers, and on a CPU it takes no root of a float16.
        is_root = call.args[1] == 0.5 and result.dtype == torch.float16 and result.device.type == "cpu"
        if is_root or call.args[1] in (-0.5, 3, -2):
            return False
    return result.dtype in REAL_DTYPES


def _common_dtype(form: Form, call: Call, result: Layout) -> torch.dtype:
    if call.name not in elementwise.COMPARISONS:
        return result.dtype

    def example(leaf: object) -> Any:
        if isinstance(leaf, TensorSlot):
            return form.layouts[leaf.index].shrunk().empty()
        return form.number_types[leaf.index](1) if isinstance(leaf, NumberSlot) else leaf

    return torch.result_type(*map(example, call.args))


@lru_cache(maxsize=16384)
def _effect_or_reason(form: Form, default_dtype: torch.dtype, autocast: object) -> Effect | str:
    try:
        with tracing.untraced(), torch.inference_mode(False), torch.no_grad():
            results, container, written = _try_in_miniature(form) or _try_out(form, form.layouts)
            call = _call_of(form, results[0], written) if container is None else None
            common = _common_dtype(form, call, results[0].layout) if call else None
            rounded = rounded_operands(form, call, common) if call and common else frozenset()
    except Unrecordable as error:
        return str(error)
    if rounded is None:
        call, common, rounded = None, None, frozenset()
    return Effect(form, tuple(results), container, tuple(written), call, common, rounded)


def effect_of(form: Form) -> Effect:
    effect = _effect_or_reason(form, torch.get_default_dtype(), dispatching.autocast_dtypes())
    if isinstance(effect, str):
        raise Unrecordable(effect)
    return effect
