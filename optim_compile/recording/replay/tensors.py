"""Records the step's torch calls on tapes, and answers its questions about tensors."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from optim_compile.adapters.dispatching import default_device
from optim_compile.runtime import memory
from optim_compile.runtime.checks import checks

from ..account import Frames
from ..fusion import elementwise, reducing
from ..fusion.effects import Effect, effect_of
from ..fusion.forms import SPELLINGS, Reader, form_of
from ..fusion.layout import Layout, is_plain
from ..fusion.tape import Cell, Op
from .counters import Counters
from .descriptions import stands_for_any_shape
from .loops import CARRIED, Loops, Terms
from .probes import Probes
from .program import Entry, Gather
from .script import Expression
from .values import (
    ListValue,
    Outside,
    Refusal,
    Scope,
    Stage,
    TensorValue,
    Var,
    Variable,
    unsupported,
    value_now,
)

_NO_LAYOUT = Layout((), (), torch.float32, torch.device("meta"))
_MOST_SHARED_TENSORS = 400
_SUMS = {Tensor.add_: 1, Tensor.sub_: -1}


class FreedStorage(Exception):
    """The step would read or write memory that is gone."""


class Tensors:
    def __init__(self, loops: Loops, frames: Callable[[], Frames], late_values: Sequence[Any]) -> None:
        self.loops, self.script, self._frames = loops, loops.script, frames
        self.entries: list[Entry] = []
        self.counters, self.probes = Counters(self.script), Probes(self.script, self.entries, late_values)
        self._inputs: dict[object, TensorValue] = {}
        self._reader = Reader(self.layout_if_tensor, value_now, self._fixed)
        self.frozen: set[Cell] = set()  # Two copies stand for one tensor here, so neither may change.
        # For a tensor of a kind, this has those of the step as a whole that are the same memory.
        self.twins: dict[Cell, list[Cell]] = defaultdict(list)
        self._read_by_kinds: set[Cell] = set()
        self._outdated: set[Cell] = set()  # A kind has written to a twin of each.
        self.latest_op: Op | None = None
        loops.add_total = self._add_total

    def add_input(self, scope: Scope, name: str, real: Tensor) -> TensorValue:
        cell = scope.tape.new_cell(Layout.of(real) if is_plain(real) else _NO_LAYOUT)
        tensor = self._inputs[cell] = TensorValue(scope, cell, name=name, real=real)
        scope.inputs.append(tensor)
        if scope is self.script.whole:
            if len(scope.inputs) > _MOST_SHARED_TENSORS:
                raise Refusal("it works on many tensors outside any loop over parameters")
            self.script.guard("{}({}) == {}", checks().layouts, tensor, checks().layouts(real))
        elif len(scope.inputs) == 1:
            scope.is_pinned = is_plain(real) and not stands_for_any_shape(cell.layout)
        if is_plain(real) and memory.fits_storage(real):
            self.counters.add_input(tensor)
        return tensor

    def layout_of(self, tensor: TensorValue) -> Layout:
        if tensor.cell.layout is _NO_LAYOUT:
            real = self._inputs[tensor.cell].real
            kind = "a sparse tensor" if real.layout is not torch.strided else f"a {type(real).__name__}"
            raise Refusal(f"it uses {kind} that has no plain storage on a CPU or a CUDA card")
        return tensor.cell.layout

    def layout_if_tensor(self, value: Any) -> Layout | None:
        return self.layout_of(value) if isinstance(value, TensorValue) else None

    def _fixed(self, value: Any) -> Any:
        if isinstance(value, ListValue) and value.parts is not None and not value.has_blocks:
            self.loops.note_read(value, value)
            return value.type(value.parts)
        if isinstance(value, (ListValue, Outside)):
            raise Refusal("a torch call is given tensors of several parameters")
        return value if type(value) is tuple else self.script.fix(value)

    def _has_any_shape(self, scope: Scope, layout: Layout) -> bool:
        return scope.group is not None and not scope.is_pinned and layout.is_like(scope.inputs[0].cell.layout)

    def shape_of(self, tensor: TensorValue) -> Any:
        shape, scope = torch.Size(self.layout_of(tensor).shape), tensor.scope
        if not self._has_any_shape(scope, tensor.cell.layout):
            return shape
        return self.script.result(Expression("verdict[0]", scope, Stage.READ), shape)

    def requires_grad(self, tensor: TensorValue) -> bool:
        if tensor.views:
            return self.requires_grad(tensor.views)
        if not tensor.name:
            return False
        return self.script.result(
            self.script.expression("{}.requires_grad", tensor), tensor.real.requires_grad
        )

    def renamed(self, tensor: TensorValue, how: str) -> TensorValue:
        """`how` is `.data` or `.detach()`."""
        self.layout_of(tensor)
        is_unversioned = tensor.is_unversioned or how == ".data"
        return TensorValue(tensor.scope, tensor.cell, tensor.derived_by + how, is_unversioned)

    def _check_operands(self, effect: Effect, operands: list[TensorValue]) -> None:
        for at, tensor in enumerate(operands):
            source = self._inputs.get(tensor.cell.base)
            self._check_storage(tensor)
            if self.loops.grad_mode and at in effect.differentiated and self.requires_grad(tensor):
                raise Refusal("autograd records the step")
            self.loops.note_read(tensor, tensor.cell.base)
            if self.loops.is_outer(tensor):
                self._read_by_kinds.add(tensor.cell.base)
            if at in effect.written:
                self.loops.note_change(tensor)
                self._outdated.update(twins := self.twins.get(tensor.cell.base, ()))
                # A plan takes twins for unrelated, so it could move this write ahead of such a read.
                if tensor.cell.base in self.frozen or not self._read_by_kinds.isdisjoint(twins):
                    raise Refusal(
                        "it changes a tensor that serves both one parameter and the step as a whole"
                    )
                if source and source.real.is_inference() and not torch.is_inference_mode_enabled():
                    raise Refusal("it writes to an inference tensor")
                if any(x.cell.base is tensor.cell.base and x.cell is not tensor.cell for x in operands):
                    raise Refusal("an op reads and writes two views of one tensor")

    def _place_of(self, number: Any, effect: Effect) -> int:
        """A number that is known only after the members have been sorted has a place counted from the end."""
        if isinstance(number, Var):
            self.script.fix_type(number)
        if not self.script.compute(effect.takes_number, number):
            raise Refusal("a number is too large for its tensor's dtype")
        scope = (
            self.script.whole if isinstance(number, Var) and number.stage is Stage.LATE else self.loops.scope
        )
        scope.numbers.append(self.script.expression("{}", number).text)
        scope.number_values.append(value_now(number))
        return len(scope.numbers) - 1 if scope is self.loops.scope else -len(scope.numbers)

    def value_of(self, tensor: TensorValue) -> Any:
        """What `.item()` gives."""
        self.layout_of(tensor)
        self._check_storage(tensor)
        self.loops.note_read(tensor, tensor.cell.base)
        value = self.counters.value_of(tensor.cell)
        if value is None:
            value = self.probes.read(tensor.scope, tensor.cell)
            self.counters.remember(tensor.cell, value)
        return value

    def existed_before(self, cell: Cell) -> bool:
        return cell.base in self._inputs

    def check_readable(self, tensor: TensorValue) -> None:
        """For work that is no torch call of the step's, and that autograd must therefore not miss."""
        self._check_storage(tensor)
        if self.requires_grad(tensor):
            raise Refusal("it stacks tensors that require a gradient")

    def _check_storage(self, tensor: TensorValue) -> None:
        if tensor.cell.base in self._outdated:
            raise Refusal("it uses a stack again after its parameters have changed their parts of it")
        if (source := self._inputs.get(tensor.cell.base)) and not memory.fits_storage(source.real):
            raise FreedStorage

    def _holds_for_any_shape(self, effect: Effect, operands: list[TensorValue]) -> bool:
        scope, form = self.loops.scope, effect.form
        own = [x.cell.layout for x in operands if not _is_number(x.cell.layout) and x.scope is scope]
        made = [result.layout for result in effect.results if not _is_number(result.layout)]
        if not own and not made:
            return True
        if not own or not all(self._has_any_shape(scope, layout) for layout in (*own, *made)):
            return False
        if not all(_is_number(x.cell.layout) for x in operands if x.scope is not scope):
            return False
        literals = [value for _, value in (*form.args, *(arg for _, arg in form.kwargs))]
        if any(isinstance(x, torch.memory_format) and x is not torch.preserve_format for x in literals):
            return False
        if effect.reduces:  # A dimension that covers all of this tensor may not cover another.
            return not made and _names_no_dim(effect)
        name = SPELLINGS[form.function].name if form.function in SPELLINGS else "contiguous"
        is_sized = name in elementwise.SIZED_FILLS or name in elementwise.FROM_NUMBER
        return (
            name in elementwise.NAMES | {"max", "min"}
            and name != "contiguous"
            and not is_sized
            and bool(made)
        )

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        name = SPELLINGS[function].name if function in SPELLINGS else ""
        if function in _SUMS and isinstance(first, TensorValue) and self.loops.is_outer(first):
            return self._add_to_shared(function, args, kwargs)
        if function in (torch.dot, Tensor.dot) and not kwargs and (factors := _unflattened(args)):
            return self.call(Tensor.sum, [self.call(Tensor.mul, factors)])
        if name in reducing.NAMES and isinstance(first, TensorValue):
            args, kwargs = (
                (first, *map(self._fixed, args[1:])),
                {k: self._fixed(x) for k, x in kwargs.items()},
            )
            if kept := reducing.keeping_dims(name, args, kwargs, len(self.layout_of(first).shape)):
                return self.call(Tensor.squeeze, [self.call(function, [first], kept), kept["dim"]])
        form, operands, numbers = form_of(function, args, kwargs, self._reader)
        if not operands and kwargs.get("device") is None:
            device = self.script.result(self.script.expression("{}()", default_device), default_device())
            return self.call(function, args, kwargs | {"device": device})
        effect = effect_of(form)
        scope = self.loops.scope
        if scope.group and not self._holds_for_any_shape(effect, operands):
            scope.is_pinned = True
        if effect.container is None and not effect.written and (at := effect.results[0].source) is not None:
            source = operands[at]
            if effect.results[0].is_source:
                return source
            is_renaming = effect.results[0].layout == source.cell.layout and source.scope is scope
            if is_renaming and not (source.cell.base in self._inputs and self.requires_grad(source)):
                return TensorValue(scope, source.cell, ".detach()", source.is_unversioned)
        self._check_operands(effect, operands)
        places = [self._place_of(number, effect) for number in numbers]
        unversioned = [at for at, x in enumerate(operands) if x.is_unversioned and _touches(effect, at)]
        op = self.latest_op = scope.tape.op(effect, [x.cell for x in operands], places, unversioned)
        op.frames, self.loops.effects = self._frames(), self.loops.effects + 1
        self.entries.append((scope, op))
        self.counters.follow(op, args, kwargs)
        results = [
            operands[at]
            if at is not None and is_source
            else TensorValue(scope, cell, views=None if at is None else operands[at])
            for cell, (_, at, is_source) in zip(op.results, effect.results)
        ]
        if any(x.cell.base.tape is not scope.tape for x in results):
            raise Refusal("its loop over parameters takes a view of a tensor that all iterations share")
        if effect.container in (None, type(None)):
            return results[0] if results else None
        return ListValue(scope, results) if effect.container is list else tuple(results)

    def can_be_term(self, value: Any) -> bool:
        if not isinstance(value, TensorValue) or self.loops.is_outer(value):
            return False
        return value.cell.is_scalar and value.cell.layout.dtype.is_floating_point

    def add_term(self, total: Variable | TensorValue, term: TensorValue, scale: Any = 1) -> None:
        """The loop adds a value of each member to a total. The product is a copy that nothing can change."""
        assert self.loops.loop is not None
        self.loops.loop.totals[total].append((self.loops.scope, self.call(Tensor.mul, [term, scale])))

    def _add_to_shared(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> TensorValue:
        if (
            not self.loops.loop
            or len(args) != 2
            or kwargs.keys() - {"alpha"}
            or not self.can_be_term(args[1])
        ):
            self.loops.note_change(args[0])
        scale = kwargs.get("alpha", 1)
        if _SUMS[function] < 0:
            scale = (
                self.call(Tensor.neg, [scale]) if isinstance(scale, TensorValue) else self._negative(scale)
            )
        self.add_term(args[0], args[1], scale)
        return args[0]

    def _negative(self, number: Any) -> Any:
        return self.script.compute(lambda x: -x, number, template="-{}")

    def _gather(
        self, stretches: list[Terms], shape: tuple[int, ...], at_least: Any = torch.bool
    ) -> TensorValue:
        terms = [term for stretch in stretches for _, term in stretch]
        if not all(isinstance(x, TensorValue) and x.cell.is_scalar for x in terms):
            raise Refusal("it stacks whole tensors of several parameters")
        if any(term.scope is not scope for stretch in stretches for scope, term in stretch):
            raise Refusal("it stacks a tensor that all parameters share")
        if self.loops.grad_mode and any(map(self.requires_grad, terms)):
            raise Refusal("autograd records the step")
        layouts, whole = list(map(self.layout_of, terms)), self.script.whole
        if len({layout.device for layout in layouts}) > 1:
            raise Refusal("it combines values from several devices")
        dtype = reduce(torch.promote_types, [layout.dtype for layout in layouts], at_least)
        dtypes = dict.fromkeys(layout.dtype for layout in layouts)
        # If there are several, the result's dtype depends on which kinds have members.
        for own in dtypes if len(dtypes) > 1 else ():
            owners = [term.scope for term in terms if term.cell.layout.dtype == own]
            if whole not in owners:
                self.script.require_members(owners)
        result = whole.tape.new_cell(Layout(shape, (1,) * len(shape), dtype, layouts[0].device))
        self.entries.append(
            (whole, Gather([[(scope.number, x.cell) for scope, x in own] for own in stretches], result))
        )
        return TensorValue(whole, result)

    def stack(self, items: ListValue) -> TensorValue:
        if self.loops.scope is not self.script.whole:
            raise Refusal("it loops over all parameters for each parameter")
        stretches = items.stretches
        owners = [scope for stretch in stretches for scope, _ in stretch]
        count = self.script.count_of([(x, 1) for x in owners if x.group], sum(not x.group for x in owners))
        return self._gather(stretches, (self.script.fix(count),))

    def _add_total(self, total: Variable | TensorValue, terms: Terms) -> None:
        start = self.loops.read(total) if isinstance(total, Variable) else total
        if isinstance(total, Variable) and self.script.is_plain((start, *(term for _, term in terms))):
            total.value = self.probes.total(start, terms)
            return
        if not all(isinstance(term, TensorValue) for _, term in terms):
            raise Refusal(CARRIED)
        is_tensor = isinstance(start, TensorValue)
        if not (is_tensor or type(value_now(start)) in (int, float)):
            raise unsupported("adds tensors to", start)
        self.script.require_members([kind for kind, _ in terms])
        dtypes = [x.cell.layout.dtype for x in ([start] if is_tensor else [term for _, term in terms])]
        if any(dtype.itemsize < 4 for dtype in dtypes):
            raise Refusal("it keeps a running total in half precision, where the order of the terms matters")
        found = self._gather([terms], (), torch.float32)
        if isinstance(total, Variable):
            total.value = self.call(Tensor.add, [start, found] if is_tensor else [found, start])
        else:
            self.call(Tensor.add_, [total, found])


def _unflattened(vectors: Sequence[Any]) -> list[TensorValue] | None:
    """The tensors behind a dot product of two flattened ones, which a kernel can take as they are."""
    if len(vectors) != 2 or not all(
        isinstance(x, TensorValue) and len(x.cell.layout.shape) == 1 for x in vectors
    ):
        return None
    tensors = [vector.views or vector for vector in vectors]
    model, layouts = tensors[0].cell.layout, [x.cell.layout for x in (*tensors, *vectors)]
    is_whole = all(
        x.order == () and (x.size, x.dtype, x.device) == (model.size, model.dtype, model.device)
        for x in layouts
    )
    is_wide = model.dtype in (torch.float32, torch.float64)  # Half precision would round each product.
    return tensors if is_whole and is_wide and layouts[0].shape == layouts[1].shape else None


def _is_number(layout: Layout) -> bool:
    """Whether broadcasting it leaves any other shape as it is, apart from that of a 0-d tensor."""
    return layout.shape in ((), (1,))


def _touches(effect: Effect, operand: int) -> bool:
    """Whether it writes or views that operand."""
    return operand in effect.written or any(result.source == operand for result in effect.results)


def _names_no_dim(effect: Effect) -> bool:
    args, kwargs = effect.form.arguments([None] * len(effect.form.layouts), [])
    return reducing.dim_of(SPELLINGS[effect.form.function].name, args, kwargs) is None
