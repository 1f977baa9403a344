"""Raises on every rank the error with which one rank refused a step."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from optim_compile import errors

from .layout import Axis


class _Report(NamedTuple):
    order: tuple[bool, int]
    kind: type[Exception]
    message: str


def _report(error: Exception, is_own: bool) -> _Report:
    # A class that every rank can unpickle.
    kind = next(cls for cls in type(error).__mro__ if cls.__module__ in ("builtins", errors.__name__))
    rank, message = dist.get_rank(), str(error.args[0] if len(error.args) == 1 else error)
    return _Report(
        (not is_own, rank), kind, f"rank {rank} refused the step: {message}" if is_own else message
    )


def raise_everywhere(axes: Sequence[Axis], own: Exception | None, disagreement: Exception | None) -> NoReturn:
    """All ranks call it, and at least one has an error. That of the lowest rank is raised.

    A rank's own error comes first, since a rank that refuses also seems to disagree with the others.
    """
    error = own or disagreement
    first = None if error is None else _report(error, is_own=error is own)
    for group in (group for axis in axes for group in axis.groups):
        reports: list[_Report | None] = [None] * group.size()
        dist.all_gather_object(reports, first, group)
        first = min(filter(None, reports), key=lambda report: report.order, default=None)
    assert first is not None
    raise first.kind(first.message) from own


class HostCopy:
    """A tensor on its way from a device. By the next step it has arrived, so reading it stalls nothing."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        self._arrival = None
        if not tensor.is_cpu:
            self._arrival = torch.accelerator.current_stream(tensor.device).record_event()

    def read(self) -> Tensor:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._copy
