"""Turns a function that updates one parameter in place into a `Program`."""

from collections.abc import Callable, Sequence

import torch

from . import inductor_adapter
from .program import Input, Kind, LoweringError, Program
from .recorder import Recorder

# Elements are traced with a dimension and scalars without, so torch's own promotion rule makes
# scalar maths float64 and rounds a scalar only where it meets an element.
_TRACED_SHAPE = (2,)

Update = Callable[[list[torch.Tensor]], Sequence[torch.Tensor]]


def lower_update(update: Update, inputs: Sequence[Input]) -> Program:
    """`update` takes a tensor for each input and returns what each holds afterwards."""
    examples = [
        torch.ones(
            _TRACED_SHAPE if item.kind is Kind.ELEMENTS else (), dtype=item.compute_dtype, device="cpu"
        )
        for item in inputs
    ]
    try:
        module = inductor_adapter.trace(lambda *tensors: update([t.clone() for t in tensors]), examples)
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
