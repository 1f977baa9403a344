"""Finds which single values torch rounds to the tensors' dtype before it computes with them.

That varies with the op, the order of its operands and the device, so each form of call is tried.
"""

from typing import Any

import torch

from . import elementwise
from .forms import Form, NumberSlot, TensorSlot

_PROBE = 0.7123456  # Half precision holds it badly.


def _result(form: Form, common: torch.dtype, rounded: TensorSlot | NumberSlot | None) -> torch.Tensor:
    """Makes the call on many different elements. The single value at `rounded` is rounded beforehand."""

    def single(slot: TensorSlot | NumberSlot) -> float:
        return torch.tensor(_PROBE, dtype=common, device="cpu").item() if slot == rounded else _PROBE

    has_elements, tensors = any(x.shape and x.dtype != torch.bool for x in form.layouts), []
    for at, (shape, _, dtype, device) in enumerate(form.layouts):
        if shape or (dtype == common and not has_elements):
            tensor = torch.linspace(0.5 + at, 1.5 + 2 * at, 509, dtype=torch.float32, device=device)
        else:
            tensor = torch.tensor(single(TensorSlot(at)), dtype=torch.float64, device=device)
        # An integer could not hold the probe, and torch treats a 0-d float64 in the same way.
        tensors.append(tensor.to(dtype) if dtype.is_floating_point or dtype == torch.bool else tensor)
    args, kwargs = form.arguments(tensors, [single(NumberSlot(at)) for at in range(len(form.number_types))])
    return form.function(*args, **kwargs)


def rounded_operands(form: Form, call: elementwise.Call, common: torch.dtype) -> frozenset[Any] | None:
    """Returns None if it cannot be found out."""
    singles = [
        leaf
        for leaf in call.leaves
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
    try:
        exact = _result(form, common, None)
    except (RuntimeError, TypeError):  # The call needs one of its tensors to be 0-d.
        return None
    return frozenset(slot for slot in singles if torch.equal(exact, _result(form, common, slot)))
