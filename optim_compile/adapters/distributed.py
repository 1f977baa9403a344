"""Private APIs of DTensor, FSDP and ZeRO. None of those is imported unless the user has done so."""

import inspect
import math
import sys
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.optim.optimizer import register_optimizer_step_pre_hook

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_ZERO_MODULE = "torch.distributed.optim.zero_redundancy_optimizer"

is_initialized: Callable[[], bool] = dist.is_initialized if dist.is_available() else bool
before_every_step = register_optimizer_step_pre_hook
shard_of = attrgetter("_local_tensor")
sharding_of = attrgetter("_spec")  # equal only for one mesh, placement, dtype and global shape


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    return shard_of(tensor) if is_dtensor(tensor) else tensor


def device_for(group: ProcessGroup, device: torch.device) -> torch.device:
    """Where a tensor on `device` must be for the group to send it. NCCL cannot send from a CPU."""
    served = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return device if device.type in served else group.bound_device_id or torch.device(served[0])


def is_offloaded(tensor: Tensor) -> bool:
    """Whether it is a DTensor on a device from which its own collectives cannot send."""
    return any(device_for(group, tensor.device) != tensor.device for group in groups_of(tensor))


def whole(tensor: Any) -> Tensor:
    if not is_dtensor(tensor):
        return tensor
    if is_offloaded(tensor):
        return tensor.to(device_for(groups_of(tensor)[0], tensor.device)).full_tensor().to(tensor.device)
    return tensor.full_tensor()


def with_shard(like: Any, shard: Tensor) -> Tensor:
    return type(like).from_local(
        shard, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def like_shard(like: Tensor, shard: Tensor) -> Tensor:
    """`shard` itself, unless `like` is a DTensor. Unlike `with_shard`, it leaves it on its device."""
    if not is_dtensor(like):
        return shard
    result = torch.empty_like(like, dtype=shard.dtype)
    local(result).copy_(shard)
    return result


def sharded_like(like: Any, tensor: Tensor) -> Tensor:
    """`tensor` is whole, and the same on every rank. It stays as it is unless `like` is a DTensor."""
    if not is_dtensor(like):
        return tensor
    # `from_local` moves the tensor to the mesh's device, where an offloaded shard is not.
    return (
        type(like)
        .from_local(tensor, like.device_mesh)
        .redistribute(placements=like.placements)
        .to(like.device)
    )


def are_sharded_alike(first: Any, second: Any) -> bool:
    return is_dtensor(second) and (first.device_mesh, first.placements) == (
        second.device_mesh,
        second.placements,
    )


def is_pending_sum(tensor: Any) -> bool:
    return any(placement.is_partial() for placement in tensor.placements)


def groups_of(tensor: Any) -> tuple[Any, ...]:
    """The process groups across which its elements are divided."""
    if (mesh := mesh_of(tensor)) is None:
        return ()
    placements = enumerate(tensor.placements)
    return tuple(
        mesh.get_group(dim) for dim, how in placements if not how.is_replicate() and mesh.size(dim) > 1
    )


def mesh_of(tensor: Any) -> "DeviceMesh | None":
    """None for a plain tensor, and for a DTensor of which this rank holds nothing."""
    is_member = is_dtensor(tensor) and tensor.device_mesh.get_coordinate() is not None
    return tensor.device_mesh if is_member else None


def has_empty_shard(tensor: Any) -> bool:
    """On any rank. Each shard but the last is rounded up, so the last is the smallest."""
    sizes = list(tensor.shape)
    for mesh_dim, placement in enumerate(tensor.placements):
        if (dim := getattr(placement, "dim", None)) is not None:
            parts = tensor.device_mesh.size(mesh_dim)
            sizes[dim] -= math.ceil(sizes[dim] / parts) * (parts - 1)
            if sizes[dim] <= 0:
                return True
    return False


def shard_count(tensor: Tensor) -> int:
    return math.prod(group.size() for group in groups_of(tensor))


def has_fsdp1_shards(params: Sequence[Tensor]) -> bool:
    """Such a shard looks like a whole tensor."""
    if "torch.distributed.fsdp" not in sys.modules:
        return False
    return any(
        own.get("_is_flat_param") or own.get("_fsdp_flattened") for own in filter(None, map(vars, params))
    )


def reshard(model: Any) -> None:
    """FSDP2 may hold gathered copies of the weights, and show those as the model's parameters."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for module in model.modules() if fsdp else ():
        if isinstance(module, fsdp.FSDPModule):  # type: ignore[union-attr]
            module.reshard()


def zero_is_imported() -> bool:
    return _ZERO_MODULE in sys.modules


def is_zero(thing: object) -> bool:
    module = sys.modules.get(_ZERO_MODULE)
    return module is not None and isinstance(thing, module.ZeroRedundancyOptimizer)


def zero_under_construction() -> Any:
    """The ZeroRedundancyOptimizer that is making its inner optimizer in this thread, or None."""
    frame = inspect.currentframe() if zero_is_imported() else None
    while frame is not None and frame.f_code.co_name != "_init_local_optimizer":
        frame = frame.f_back
    return owner if frame is not None and is_zero(owner := frame.f_locals.get("self")) else None


def inside_zero(optimizer: Any) -> Any:
    """The optimizer of this rank's share, if it is a ZeroRedundancyOptimizer that steps one."""
    return optimizer.optim if is_zero(optimizer) and not optimizer._overlap_with_ddp else None


def owning_ranks(zero: Any) -> dict[Tensor, int]:
    """Within its process group."""
    return zero._param_to_rank
