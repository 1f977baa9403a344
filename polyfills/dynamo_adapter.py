"""Registers the polyfills with Dynamo."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._dynamo.trace_rules import get_torch_obj_rule_map
from torch._dynamo.variables import (
    BuiltinVariable,
    ListVariable,
    SymNodeVariable,
    TensorVariable,
    TorchInGraphFunctionVariable,
    TupleVariable,
    VariableTracker,
)
from torch._dynamo.variables.torch_function import can_dispatch_torch_function
from torch._subclasses import FakeTensor
from torch.multiprocessing.reductions import StorageWeakRef

from . import foreach_ops, routing, scalar_ops
from .patching import SharedPatch, replaced_item

# Dynamo's stand-in for a value, and the interpreter of the frame that it is tracing.
Variable = Any
Translator = Any
# Returns the call's result, or None to leave the call to torch.
Handler = Callable[[Translator, list[Variable], dict[str, Variable]], Variable | None]


def _handled(function: Callable[..., Any], handler: Handler) -> AbstractContextManager[None]:
    handlers = TorchInGraphFunctionVariable._get_handlers()
    stock = handlers.get(function)

    def handle(variable: Variable, tx: Translator, /, *args: Variable, **kwargs: Variable) -> Variable | None:
        result = handler(tx, list(args), kwargs)
        return stock(variable, tx, *args, **kwargs) if result is None and stock else result

    return replaced_item(handlers, function, handle)


def _scalar_handler(polyfill: Callable[..., Any]) -> Handler:
    def handler(tx: Translator, args: list[Variable], kwargs: dict[str, Variable]) -> Variable | None:
        symbolic = [isinstance(arg, SymNodeVariable) for arg in args]
        if (
            kwargs
            or not any(symbolic)
            or not all(s or a.is_python_constant() for s, a in zip(symbolic, args))
        ):
            return None
        proxy = tx.output.create_proxy("call_function", polyfill, tuple(arg.as_proxy() for arg in args), {})
        return SymNodeVariable.create(tx, proxy, None)

    return handler


@contextmanager
def _patch_scalar_maths() -> Iterator[None]:
    with ExitStack() as patches:
        for function, polyfill in scalar_ops.BY_FUNCTION.items():
            patches.enter_context(_handled(function, _scalar_handler(polyfill)))
        yield


_SCALAR_MATHS = SharedPatch(_patch_scalar_maths)


def scalar_maths() -> AbstractContextManager[None]:
    """While inside, Dynamo keeps `math.pow`, `math.log` and the like symbolic. Re-entrant."""
    return _SCALAR_MATHS


def _example(variable: Variable) -> Any:
    """The fake tensor, number or list behind a variable. Anything else stays a variable."""
    variable = variable.realize()
    if isinstance(variable, (ListVariable, TupleVariable)):
        return [_example(item) for item in variable.items]
    if type(variable) in (TensorVariable, SymNodeVariable):
        example = variable.as_proxy().node.meta["example_value"]
        return variable if isinstance(example, Tensor) and type(example) is not FakeTensor else example
    return variable.as_python_constant() if variable.is_python_constant() else variable


def _leaves(variables: Sequence[Variable]) -> list[Any]:
    return [x for value in map(_example, variables) for x in (value if isinstance(value, list) else [value])]


def _is_integer(x: object) -> bool:
    if isinstance(x, Tensor):
        return not (x.is_floating_point() or x.is_complex())
    return isinstance(x, (int, torch.SymInt))


def _inline(
    tx: Translator, function: Callable[..., Any], args: Sequence[Variable], kwargs: dict[str, Variable]
) -> Variable:
    return tx.inline_user_function_return(VariableTracker.build(tx, function), list(args), kwargs)


def _call_polyfill(
    tx: Translator, name: str, args: list[Variable], kwargs: dict[str, Variable]
) -> Variable | None:
    found = routing.route(name, args, kwargs, _example)
    if not found or any(isinstance(x, Tensor) and x.dim() for x in found.scalars):
        return None
    leaves = _leaves([*args, *kwargs.values()])
    if any(isinstance(x, VariableTracker) for x in leaves):
        return None  # a tensor subclass or a NumPy value has rules of its own
    if "pow" in name and all(map(_is_integer, leaves)):
        return None  # whether this is an error depends on the exponent's value
    return _inline(tx, found.polyfill, found.args, found.kwargs)


def _unpack_scalars(
    tx: Translator, args: list[Variable], kwargs: dict[str, Variable]
) -> tuple[list[Variable], dict[str, Variable]]:
    """`_foreach_addcmul` and `_foreach_addcdiv` also take their list of scalars as a 1-d tensor."""

    def unpack(variable: Variable) -> Variable:
        example = _example(variable)
        is_packed = isinstance(example, Tensor) and example.dim() == 1
        return variable.call_method(tx, "unbind", [], {}) if is_packed else variable

    return [*args[:3], *map(unpack, args[3:])], {
        k: unpack(v) if k == "scalars" else v for k, v in kwargs.items()
    }


def _rows_share_memory(args: Sequence[Variable]) -> bool:
    """Whether a row of an in-place foreach op reads or writes the storage of an earlier row's target."""
    columns = [_example(arg) for arg in args]
    if not columns or not isinstance(columns[0], list):
        return False
    if any(isinstance(column, list) and len(column) != len(columns[0]) for column in columns):
        return False
    written: set[StorageWeakRef] = set()
    for row, target in enumerate(columns[0]):
        for x in (column[row] if isinstance(column, list) else column for column in columns):
            if isinstance(x, Tensor) and StorageWeakRef(x.untyped_storage()) in written:
                return True
        if isinstance(target, Tensor):
            written.add(StorageWeakRef(target.untyped_storage()))
    return False


def _function_handler(name: str) -> Handler:
    def handler(tx: Translator, args: list[Variable], kwargs: dict[str, Variable]) -> Variable | None:
        if name.startswith("_foreach_addc"):
            args, kwargs = _unpack_scalars(tx, args, kwargs)
        is_in_place_foreach = name.startswith("_foreach_") and name.endswith("_")
        has_list_keyword = any(isinstance(_example(x), list) for x in kwargs.values())
        if is_in_place_foreach and not has_list_keyword and _rows_share_memory(args):
            op = TorchInGraphFunctionVariable(getattr(torch, name))
            return _inline(tx, foreach_ops.row_by_row, [op, *args], kwargs)
        return _call_polyfill(tx, name, args, kwargs)

    return handler


def _patch_methods() -> AbstractContextManager[Any]:
    stock = TensorVariable.call_method

    def call_method(self: Variable, tx: Translator, name: str, args: Any, kwargs: Any) -> Variable:
        if name in routing.NAMES and not can_dispatch_torch_function(tx, (self, *args), kwargs):
            result = _call_polyfill(tx, name, [self, *args], kwargs)
            if result is not None:
                return result
        return stock(self, tx, name, args, kwargs)

    return patch.object(TensorVariable, "call_method", call_method)


def _patch_power_operator() -> AbstractContextManager[Any]:
    stock = BuiltinVariable.call_function

    def call_function(self: Variable, tx: Translator, args: Any, kwargs: Any) -> Variable:
        is_power = self.fn is operator.pow or self.fn is pow or self.fn is operator.ipow
        if is_power and len(args) == 2 and not kwargs and any(arg.is_tensor() for arg in args):
            in_place = self.fn is operator.ipow and args[0].is_tensor()
            result = _call_polyfill(tx, "pow_" if in_place else "pow", list(args), {})
            if result is not None:
                return result
            if self.fn is pow:  # some versions trace only the operator
                return stock(BuiltinVariable(operator.pow), tx, args, kwargs)
        return stock(self, tx, args, kwargs)

    return patch.object(BuiltinVariable, "call_function", call_function)


@contextmanager
def tensor_polyfills() -> Iterator[None]:
    """While inside, Dynamo traces the polyfill of an op that is given a run-time scalar."""
    foreach = [name for name in dir(torch) if name.startswith("_foreach_")]
    rules = get_torch_obj_rule_map()
    with ExitStack() as patches:
        for function in {getattr(torch, name) for name in foreach} - rules.keys():
            # Dynamo's list of ops lacks a few, `_foreach_max` among them, and breaks the graph at those.
            patches.enter_context(replaced_item(rules, function, TorchInGraphFunctionVariable))
        for name in routing.NAMES | {name for name in foreach if name.endswith("_")}:
            if hasattr(torch, name):
                patches.enter_context(_handled(getattr(torch, name), _function_handler(name)))
        patches.enter_context(_patch_methods())
        patches.enter_context(_patch_power_operator())
        yield
