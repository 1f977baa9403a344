"""Collectives that take a tensor on any device, also one that the group's back end does not serve."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from optim_compile.adapters.distributed import device_for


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
