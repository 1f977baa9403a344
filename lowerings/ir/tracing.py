"""Turns a function that updates one parameter in place into a `Program`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from . import inductor_adapter, naming, reductions
from .program import Input, Kind, LoweringError, Program
from .recorder import Recorder

_SHAPE_QUERIES = {"shape", "ndim", "size", "dim", "ndimension", "numel", "nelement", "stride", "__len__"}


class _AnyShape(TorchFunctionMode):
    """The traced shape is made up, so nothing may bake it in: neither a query nor a mean."""

    def __init__(self, reads_names: bool) -> None:
        super().__init__()
        self._reads_names = reads_names

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(
            getattr(func, "__self__", func) if func.__name__ == "__get__" else func, "__name__", ""
        )
        if name in _SHAPE_QUERIES:
            raise LoweringError("it reads a tensor's shape")
        before = inductor_adapter.last_node()
        try:
            result = reductions.BY_NAME.get(name, func)(*args, **(kwargs or {}))
        except TypeError as error:
            raise LoweringError(f"it calls `{name}` in a form that is not known here: {error}") from error
        if name not in reductions.BY_NAME and inductor_adapter.has_reduced_since(before):
            raise LoweringError(f"`{name}` reduces in a way that may depend on the shape")
        if self._reads_names and isinstance(result, torch.Tensor) and (found := naming.assignment()):
            inductor_adapter.name_last_node(*found)
        return result


Update = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]


@inductor_adapter.outside_user_modes()
def lower_update(update: Update, inputs: Sequence[Input], reads_names: bool = True) -> Program:
    """`update` takes a tensor for each input that has no owner, unpacked. It returns what each holds
    afterwards, then any results. With `reads_names`, values are named after the variables of its code.
    """
    examples = [
        torch.ones(item.domain.traced_shape, dtype=item.compute_dtype, device="cpu")
        for item in inputs
        if item.owner is None
    ]

    def on_copies(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        copies = [tensor.clone() for tensor in tensors]
        with _AnyShape(reads_names):
            return update(copies)

    try:
        module = inductor_adapter.trace(on_copies, examples)
    except (RuntimeError, TypeError) as error:
        raise LoweringError(f"it cannot be traced: {str(error).partition(chr(10))[0]}") from error
    recorder = Recorder()
    loads = [recorder.record_load(item, position) for position, item in enumerate(inputs)]
    arguments = {position: loads[position] for position, item in enumerate(inputs) if item.owner is None}
    rests = {position: item for position, item in enumerate(inputs) if item.kind is Kind.REST}
    for position, item in rests.items():
        assert item.owner is not None
        arguments[item.owner] = recorder.record_join(loads[item.owner], loads[position])
    outputs = inductor_adapter.lower(module, list(arguments.values()), recorder)
    stores = {position: new for (position, old), new in zip(arguments.items(), outputs) if new is not old}
    for position, item in rests.items():
        if item.owner in stores:
            stores[item.owner], stores[position] = recorder.record_split(stores[item.owner], loads[position])
    program = Program(
        tuple(inputs), recorder.values, stores, tuple(outputs[len(arguments) :]), recorder.labels
    )
    _check(program)
    return program


def _check(program: Program) -> None:
    if program.stores.keys() & program.positions(Kind.SCALAR):
        raise LoweringError("it writes to a hyperparameter")
    if any(value.domain & ~program.inputs[position].domain for position, value in program.stores.items()):
        raise LoweringError("a counter, or the state of a row or a column, depends on single elements")
    if any(value.domain for value in program.results):
        raise LoweringError("a total has more than one element")
    if program.is_sparse and (program.uses_axes or any(value.op == "extent" for value in program.live)):
        raise LoweringError("it takes a mean, or reduces along a dimension, and its gradient is sparse")
    if program.scales and (program.uses_axes or program.is_sparse):
        raise LoweringError("it reduces along a dimension, and its 8-bit state lies in blocks across those")
