"""Turns a function that updates one parameter in place into a `Program`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from . import inductor_adapter
from .program import Input, Kind, LoweringError, Program
from .recorder import Recorder

# Elements are traced with a dimension and scalars without, so torch's own promotion rule makes
# scalar maths float64 and rounds a scalar only where it meets an element.
_TRACED_SHAPE = (2,)

_SHAPE_QUERIES = {"shape", "ndim", "size", "dim", "ndimension", "numel", "nelement", "stride", "__len__"}


class _ElementsOnly(TorchFunctionMode):
    """The traced shape is made up, so a function that asks for it would bake in a wrong answer."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(
            getattr(func, "__self__", func) if func.__name__ == "__get__" else func, "__name__", ""
        )
        if name in _SHAPE_QUERIES:
            raise LoweringError("it reads a tensor's shape")
        return func(*args, **(kwargs or {}))


Update = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]


@inductor_adapter.outside_user_modes()
def lower_update(update: Update, inputs: Sequence[Input]) -> Program:
    """`update` takes a tensor for each input and returns what each holds afterwards."""
    examples = [
        torch.ones(
            _TRACED_SHAPE if item.kind is Kind.ELEMENTS else (), dtype=item.compute_dtype, device="cpu"
        )
        for item in inputs
    ]

    def on_copies(*tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        copies = [tensor.clone() for tensor in tensors]
        with _ElementsOnly():
            return update(copies)

    try:
        module = inductor_adapter.trace(on_copies, examples)
    except RuntimeError as error:
        raise LoweringError(f"it cannot be traced: {str(error).splitlines()[0]}") from error
    recorder = Recorder()
    loads = [
        recorder.record("load", (), item.compute_dtype, position) for position, item in enumerate(inputs)
    ]
    results = inductor_adapter.lower(module, loads, recorder)
    stores = {position: result for position, result in enumerate(results) if result is not loads[position]}
    program = Program(tuple(inputs), recorder.values, stores)
    if program.stores_of(Kind.SCALAR):
        raise LoweringError("it writes to a hyperparameter")
    if program.varying.intersection(program.stores_of(Kind.COUNTER).values()):
        raise LoweringError("a counter depends on the elements")
    return program
