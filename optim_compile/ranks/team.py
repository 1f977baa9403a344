"""What one optimizer knows about the ranks that share its step."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from optim_compile.adapters import core
from optim_compile.adapters.distributed import sharding_of
from optim_compile.frontend import zero
from optim_compile.rules.options import LeftBehind
from optim_compile.step.readings import dtype_and_device

from .layout import Layout
from .refusals import HostCopy
from .roll_call import RollCall

if TYPE_CHECKING:
    from optim_compile.frontend.optimizer import ManagedStep

_is_initialized: Callable[[], bool] = dist.is_initialized if dist.is_available() else bool


def may_have_ranks(optimizer: "ManagedStep") -> bool:
    """This is all that a step without `torch.distributed` pays."""
    if zero.hooks:
        zero.stop_watching(optimizer)
    return _is_initialized() or optimizer._step_options.process_group is not None


class Team:
    """Kept by the optimizer as `_team`."""

    layout: Layout
    roll_call: RollCall
    device: torch.device
    has_process_group: bool

    def __init__(self) -> None:
        self.has_stepped = False
        # Shards that some ranks cannot update in a kernel. The two paths issue different collectives.
        self.eager: frozenset[int] = frozenset()
        # The faults of a step that did not wait for them, and the call that raises its error.
        self.unread: tuple[HostCopy, Callable[[], None]] | None = None
        self._facts: tuple[object, ...] = ()
        self._shardings: list[object] = []

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """Some classes save all their attributes, but each copy of an optimizer starts afresh."""
        return Team, ()

    def _shardings_of(self, params: Sequence[Tensor]) -> list[object]:
        return list(map(sharding_of, map(params.__getitem__, self.layout.dtensors)))

    def has_other_ranks(self, optimizer: "ManagedStep", params: Sequence[Tensor]) -> bool:
        """Brings the layout up to date, and says whether other ranks share the step."""
        group, peers = optimizer._step_options.process_group, vars(optimizer).get("_peers")
        if isinstance(group, LeftBehind):
            raise ValueError(
                "this optimizer had a `process_group`, which a pickle cannot hold; "
                "give it one with set_options(optimizer, process_group=...)"
            )
        device = peers.device if peers else dtype_and_device(optimizer, "grad_norm")[1]
        device = torch.device("cpu") if device.type == "meta" else device
        facts = group, peers, device, list(map(type, params))
        if facts != self._facts or self._shardings_of(params) != self._shardings:
            splits = [split for split in (peers and peers.group, group) if split is not None]
            self.layout, self.device = Layout(params, splits), device
            self.has_process_group = group is not None
            self._facts, self._shardings = facts, self._shardings_of(params)
            # Torch's back end for dry runs sums nothing, so no roll call would ever add up.
            self._has_other_ranks = (
                bool(self.layout.meshes or self.layout.splits) and dist.get_backend() != "fake"
            )
            if self._has_other_ranks:
                self.roll_call = RollCall(self.layout, device)
        return self._has_other_ranks

    def raise_unread_refusal(self) -> None:
        if self.unread is not None and not core.is_capturing():
            (faults, refuse), self.unread = self.unread, None
            if faults.read():
                refuse()
