"""Finds the kernels for one parameter of a rule, or the reason that it has to run eagerly."""

import torch
from torch import Tensor

from optim_compile.adapters import core
from optim_compile.adapters.distributed import are_sharded_alike, groups_of, is_dtensor, is_pending_sum, local
from optim_compile.rules.rule import Group
from optim_compile.runtime import memory
from optim_compile.runtime.eligibility import obstacle, storage_obstacle
from optim_compile.runtime.kernels import backend_for, no_backend

from .slots import Slot
from .spec import KernelSpec, load_kernels
from .work import Work


def dense_part(grad: Tensor) -> Tensor:
    return core.sparse_parts(grad)[1] if grad.is_sparse else local(grad)


def refuse_fused_on_meta(group: Group, param: Tensor) -> None:
    """As torch does. A model that was never given memory would otherwise seem to train."""
    if param.is_meta and group.get("fused"):
        raise RuntimeError("`fused=True` needs parameters with memory, but one is on the meta device")


def _sparse_obstacle(work: Work, slot: Slot) -> str | None:
    if slot.variant.rule.finish is not None:
        return "its gradient is sparse, and its average needs every element"
    if work.grad_scale is not None or not slot.grad.sparse_dim() or not slot.param.numel():
        return "its gradient is sparse, and is scaled, empty or has no sparse dimension"
    if slot.param.is_complex() or not slot.param.is_contiguous():
        return "its gradient is sparse, and it is complex or not contiguous"
    if work.rule.sparse == "whole" and slot.variant.unpacked.buffers:
        return "its gradient is sparse, and its state needs every element"
    return None


def _sharding_obstacle(work: Work, slot: Slot) -> str | None:
    """All ranks can see these, so they agree on them."""
    elementwise = (item.key for item in slot.variant.buffers if item.per == "element")
    tensors = [slot.param, slot.grad, *map(slot.state.__getitem__, elementwise)]
    if not all(are_sharded_alike(slot.param, tensor) for tensor in tensors):
        return "it, its gradient and its state are not sharded alike"
    if is_pending_sum(slot.param):
        return "its value is a sum that the ranks have yet to take"
    if len({local(tensor).shape for tensor in tensors}) > 1:
        name = work.describe(slot.index)
        raise RuntimeError(f"the shards of {name}, its gradient and its state differ in shape")
    return None


def _row_of(slot: Slot) -> list[Tensor]:
    """What the kernel would be given. Counters move to its device once it has been chosen."""
    tensors, device = [slot.grad, *slot.written()], slot.param.device
    row = list(map(local, tensors)) if is_dtensor(slot.param) else tensors
    for at in range(2, 2 + len(slot.variant.counter_keys)):
        if storage_obstacle(row[at]) is None and row[at].device != device:
            row[at] = torch.empty_like(row[at], device=device)
    if slot.grad.is_sparse:
        indices = torch.empty(0, dtype=torch.int64, device=device)
        row = [dense_part(slot.grad), *row[1:], indices, indices]
    return row


def spec_for(work: Work, slot: Slot, chosen_backend: str | None) -> KernelSpec | str:
    param, is_sharded, is_sparse = slot.param, is_dtensor(slot.param), slot.grad.is_sparse
    refuse_fused_on_meta(work.groups[slot.group], param)
    if reason := slot.risk or (is_sharded and _sharding_obstacle(work, slot)):
        return reason
    if (backend := backend_for(param.device, chosen_backend)) is None:
        return no_backend(param.device)
    spec = KernelSpec(
        slot.variant,
        backend,
        param.device,
        param.dtype if slot.variant.rule.tells_complex_from_real else param.dtype.to_real(),
        tuple([slot.state[key].dtype for key in slot.variant.counter_keys]),
        unscales=work.grad_scale is not None,
        grad_dtype=None if slot.grad.dtype is param.dtype else slot.grad.dtype,
        is_sparse=is_sparse,
        shards=tuple(group.group_name for group in groups_of(param)) if is_sharded else None,
    )
    row = _row_of(slot)
    if reason := (is_sparse and _sparse_obstacle(work, slot)) or obstacle(spec.signature(()), row):
        return reason
    if isinstance(kernels := load_kernels(spec), str):
        return kernels
    if not any(kernel.manifest["uses_axes"] for kernel in kernels):
        return spec
    if is_sharded:
        return "its rows and columns are reduced, which a shard cannot do alone"
    if memory.is_channels_last(param):
        spec = spec._replace(is_channels_last=True)
        if isinstance(kernels := load_kernels(spec), str):
            return kernels
    return obstacle(spec.signature(kernels), row) or spec
