"""Says why a kernel cannot take a parameter."""

import torch

from ..adapters import core
from ..slots import LAZY_VIEW, Slot
from ..work import Work
from . import memory
from .kernels import backend_for

_COUNTER_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_ELEMENT_DTYPES = (*_COUNTER_DTYPES, torch.complex128, torch.complex64, torch.complex32)

OVERLAP = "it shares memory with another tensor of the step"


def obstacle(work: Work, slot: Slot, backend: str | None) -> str | None:
    """None if nothing is in the way. Overlap takes all slots to judge, so it is not looked for here."""
    param, state, variant = slot.param, slot.state, slot.variant
    elements = [param, slot.grad, *(state[key] for key in variant.buffer_keys)]
    counters = [state[key] for key in variant.counter_keys]
    reason = None
    for tensor in (*elements, *counters):
        if tensor.layout is not torch.strided:
            reason = "its gradient or state is sparse"
        elif not core.has_plain_storage(tensor):
            reason = f"a {type(tensor).__name__} has no plain storage"
        elif not memory.fits_storage(tensor):
            raise RuntimeError(
                f"the storage of {work.describe(slot.index)}, its gradient or its state was freed"
            )
        elif tensor.is_conj() or tensor.is_neg():
            reason = LAZY_VIEW
        elif tensor is not slot.grad and tensor.is_inference() and not torch.is_inference_mode_enabled():
            slot.doubt = "it or its state is an inference tensor"
    if slot.doubt or reason:
        return slot.doubt or reason
    if backend_for(param.device, backend) is None:
        return f"there is no back end for {param.device.type} tensors"
    if param.dtype not in _ELEMENT_DTYPES or any(c.dtype not in _COUNTER_DTYPES for c in counters):
        return "it or a counter in its state has a dtype that kernels do not take"
    if any(counter.is_meta for counter in counters):
        slot.doubt = "a counter in its state is on the meta device"
        return slot.doubt
    orders = set(map(memory.element_order, elements))
    if len(orders) > 1 or None in orders:
        return "it, its gradient and its state do not share one dense layout"
    return None
