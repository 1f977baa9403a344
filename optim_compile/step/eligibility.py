"""Says why a kernel cannot take a parameter."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from optim_compile.adapters import core
from optim_compile.adapters.distributed import are_sharded_alike, is_dtensor, is_pending_sum, local
from optim_compile.rules.rule import Group
from optim_compile.runtime import memory
from optim_compile.runtime.kernels import backend_for

from .slots import LAZY_VIEW, Slot
from .work import Work

_COUNTER_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_ELEMENT_DTYPES = (*_COUNTER_DTYPES, torch.complex128, torch.complex64, torch.complex32)

OVERLAP = "it shares memory with another tensor of the step"
_NO_LAYOUT = "it, its gradient and its state do not share one dense layout"


def _storage_obstacle(tensor: Tensor) -> str | None:
    if tensor.layout is not torch.strided:
        return "its gradient or state is sparse"
    if not core.has_plain_storage(tensor):
        return f"a {type(tensor).__name__} has no plain storage"
    return LAZY_VIEW if tensor.is_conj() or tensor.is_neg() else None


def _layout_obstacle(elements: Sequence[Tensor], backend: str | None) -> str | None:
    if backend_for(elements[0].device, backend) is None:
        return f"there is no back end for {elements[0].device.type} tensors"
    if any(tensor.dtype not in _ELEMENT_DTYPES for tensor in elements):
        return "it has a dtype that kernels do not take"
    orders = set(map(memory.element_order, elements))
    return _NO_LAYOUT if len(orders) > 1 or None in orders else None


def row_obstacle(row: Sequence[Tensor], backend: str | None) -> str | None:
    """For tensors that are to be walked together."""
    for tensor in row:
        if reason := _storage_obstacle(tensor):
            return reason
        if tensor.shape != row[0].shape or tensor.device != row[0].device or tensor.is_complex():
            return "its operands are complex, or differ in shape or device"
        if not memory.fits_storage(tensor) or (
            tensor.is_inference() and not torch.is_inference_mode_enabled()
        ):
            return "an operand was freed, or is an inference tensor"
    return _layout_obstacle(row, backend)


def _sparse_obstacle(work: Work, slot: Slot) -> str | None:
    if work.rule.finish is not None:
        return "its gradient is sparse, and its average needs every element"
    if work.grad_scale is not None or not slot.grad.sparse_dim() or not slot.param.numel():
        return "its gradient is sparse, and is scaled, empty or has no sparse dimension"
    if slot.param.is_complex() or not slot.param.is_contiguous():
        return "its gradient is sparse, and it is complex or not contiguous"
    if work.rule.sparse == "whole" and slot.variant.buffers:
        return "its gradient is sparse, and its state needs every element"
    return None


def _sharded_obstacle(work: Work, slot: Slot, backend: str | None) -> str | None:
    """What all ranks can see comes first, so that they agree on which tensors go in a kernel."""
    elementwise = (item.key for item in slot.variant.buffers if item.per == "element")
    tensors = [slot.param, slot.grad, *map(slot.state.__getitem__, elementwise)]
    if not all(are_sharded_alike(slot.param, tensor) for tensor in tensors):
        return slot.doubt or "it, its gradient and its state are not sharded alike"
    if is_pending_sum(slot.param):
        return slot.doubt or "its value is a sum that the ranks have yet to take"
    state = {key: local(value) for key, value in slot.state.items()}
    shards = replace(slot, param=local(slot.param), grad=local(slot.grad), state=state)
    reason = obstacle(work, shards, backend)
    slot.doubt = shards.doubt
    if reason is None and len({local(tensor).shape for tensor in tensors}) > 1:
        raise RuntimeError(
            f"the shards of {work.describe(slot.index)}, its gradient and its state differ in shape"
        )
    return reason


def refuse_fused_on_meta(group: Group, param: Tensor) -> None:
    """As torch does. A model that was never given memory would otherwise seem to train."""
    if param.is_meta and group.get("fused"):
        raise RuntimeError("`fused=True` needs parameters with memory, but one is on the meta device")


def obstacle(work: Work, slot: Slot, backend: str | None) -> str | None:
    """None if nothing is in the way. Overlap takes all slots to judge, so it is not looked for here."""
    refuse_fused_on_meta(work.groups[slot.group], slot.param)
    if is_dtensor(slot.param):
        return _sharded_obstacle(work, slot, backend)
    param, state, variant = slot.param, slot.state, slot.variant
    grad = dense_part(slot.grad) if slot.grad.is_sparse else slot.grad
    elements, vectors = [param] if slot.grad.is_sparse else [param, grad], list[Tensor]()
    for item in variant.buffers:
        (elements if item.per == "element" else vectors).append(state[item.key])
    counters = [state[key] for key in variant.counter_keys]
    reason = None
    for tensor in (grad, *elements, *vectors, *counters):
        if found := _storage_obstacle(tensor):
            reason = found
        elif not memory.fits_storage(tensor):
            raise RuntimeError(
                f"the storage of {work.describe(slot.index)}, its gradient or its state was freed"
            )
        elif tensor is not grad and tensor.is_inference() and not torch.is_inference_mode_enabled():
            slot.doubt = "it or its state is an inference tensor"
    if reason := slot.doubt or reason or _layout_obstacle(elements, backend):
        return reason
    if any(counter.dtype not in _COUNTER_DTYPES for counter in counters):
        return "a counter in its state has a dtype that kernels do not take"
    if any(counter.is_meta for counter in counters):
        slot.doubt = "a counter in its state is on the meta device"
        return slot.doubt
    if not all(map(Tensor.is_contiguous, vectors)):
        return _NO_LAYOUT
    return _sparse_obstacle(work, slot) if slot.grad.is_sparse else None


def dense_part(grad: Tensor) -> Tensor:
    return core.sparse_parts(grad)[1] if grad.is_sparse else local(grad)
