"""Private APIs of DTensor, FSDP and ZeRO. None of those is imported unless the user has done so."""

import sys
from operator import attrgetter
from typing import Any

from torch import Tensor

shard_of = attrgetter("_local_tensor")
sharding_of = attrgetter("_spec")  # equal only for one mesh, placement, dtype and global shape


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Tensor) -> Tensor:
    return shard_of(tensor) if is_dtensor(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def with_shard(like: Any, shard: Tensor) -> Tensor:
    return type(like).from_local(
        shard, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def sharded_like(like: Any, tensor: Tensor) -> Tensor:
    """`tensor` is whole, and the same on every rank. It stays as it is unless `like` is a DTensor."""
    if not is_dtensor(like):
        return tensor
    return type(like).from_local(tensor, like.device_mesh).redistribute(placements=like.placements)


def are_sharded_alike(first: Any, second: Any) -> bool:
    return is_dtensor(second) and (first.device_mesh, first.placements) == (
        second.device_mesh,
        second.placements,
    )


def is_pending_sum(tensor: Any) -> bool:
    return any(placement.is_partial() for placement in tensor.placements)


def groups_of(tensor: Any) -> tuple[Any, ...]:
    """The process groups across which its elements are divided."""
    if not is_dtensor(tensor):
        return ()
    mesh, placements = tensor.device_mesh, enumerate(tensor.placements)
    return tuple(
        mesh.get_group(dim) for dim, how in placements if not how.is_replicate() and mesh.size(dim) > 1
    )


def is_flattened_by_fsdp1(param: Tensor) -> bool:
    """Such a shard looks like a whole tensor."""
    return getattr(param, "_is_flat_param", False) or getattr(param, "_fsdp_flattened", False)


def reshard(model: Any) -> None:
    """FSDP2 may hold gathered copies of the weights, and show those as the model's parameters."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    for module in model.modules() if fsdp else ():
        if isinstance(module, fsdp.FSDPModule):  # type: ignore[union-attr]
            module.reshard()


def _is_zero(thing: object) -> bool:
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return module is not None and isinstance(thing, module.ZeroRedundancyOptimizer)


def inside_zero(optimizer: Any) -> Any:
    """The optimizer of this rank's share, if it is a ZeroRedundancyOptimizer that steps one."""
    return optimizer.optim if _is_zero(optimizer) and not optimizer._overlap_with_ddp else None


def constructing_zero() -> Any:
    """The ZeroRedundancyOptimizer that is making its inner optimizer right now. It tells that one nothing."""
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "_init_local_optimizer":
        frame = frame.f_back
    return frame.f_locals["self"] if frame is not None and _is_zero(frame.f_locals.get("self")) else None


def owning_ranks(zero: Any) -> dict[Tensor, int]:
    """Within its process group."""
    return zero._param_to_rank
