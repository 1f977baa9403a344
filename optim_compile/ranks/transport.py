"""Collectives that take a tensor on any device, also one that the group's back end does not serve."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup


def device_for(group: ProcessGroup, device: torch.device) -> torch.device:
    """Where a tensor on `device` must be for the group to send it. NCCL cannot send from a CPU."""
    served = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return device if device.type in served else group.bound_device_id or torch.device(served[0])


@contextmanager
def _sendable(tensor: Tensor, group: ProcessGroup) -> Iterator[Tensor]:
    sent = tensor.to(device_for(group, tensor.device))
    yield sent
    if sent is not tensor:
        tensor.copy_(sent)


def all_reduce(tensor: Tensor, groups: Iterable[ProcessGroup], operation: str = "sum") -> None:
    """Reduces in place, over one group after the other."""
    for group in groups:
        with _sendable(tensor, group) as sent:
            dist.all_reduce(sent, getattr(dist.ReduceOp, operation.upper()), group)


def broadcast(tensor: Tensor, group: ProcessGroup, source: int) -> None:
    """`source` is a rank within the group."""
    with _sendable(tensor, group) as sent:
        dist.broadcast(sent, group_src=source, group=group)
