"""Finds which single values torch rounds to the tensors' dtype before it computes with them.

That varies with the op, the order of its operands and the device, so each form of call is tried.
"""

from typing import Any

import torch

from . import elementwise
from .forms import Form, NumberSlot, TensorSlot

_PROBE = 0.7123456  # Half precision holds it badly.


def _result(form: Form, common: torch.dtype, rounded: TensorSlot | NumberSlot | None) -> torch.Tensor:
    def single(slot: TensorSlot | NumberSlot) -> float:
        return torch.tensor(_PROBE, dtype=common, device="cpu").item() if slot == rounded else _PROBE

    tensors = [
        torch.linspace(0.5 + at, 1.5 + 2 * at, 509, dtype=torch.float32, device=x.device).to(x.dtype)
        if x.shape or x.dtype == common
        else torch.tensor(single(TensorSlot(at)), dtype=torch.float64, device=x.device).to(x.dtype)
        for at, x in enumerate(form.layouts)
    ]
    args, kwargs = form.arguments(tensors, [single(NumberSlot(at)) for at in range(len(form.number_types))])
    return form.function(*args, **kwargs)


def rounded_operands(form: Form, call: elementwise.Call, common: torch.dtype) -> frozenset[Any]:
    singles = [
        leaf
        for leaf in (*call.args, *call.kwargs.values())
        if isinstance(leaf, NumberSlot)
        or (
            isinstance(leaf, TensorSlot)
            and not (x := form.layouts[leaf.index]).shape
            and x.dtype not in (common, torch.bool)
        )
    ]
    if call.name in elementwise.COMPARISONS:
        return frozenset(singles if common.is_floating_point and common != torch.float64 else ())
    if common.itemsize != 2 or call.name == "same" or not singles:
        return frozenset()
    exact = _result(form, common, None)
    return frozenset(slot for slot in singles if torch.equal(exact, _result(form, common, slot)))
