"""What one optimizer knows about the ranks that share its step."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from optim_compile.adapters import core
from optim_compile.adapters.distributed import is_initialized, sharding_of

from .layout import Layout
from .peers import Peers
from .refusals import HostCopy
from .roll_call import RollCall


class Team:
    layout: Layout
    roll_call: RollCall
    device: torch.device

    def __init__(self) -> None:
        self.process_group: dist.ProcessGroup | str | None = None
        self.peers: Peers | None = None
        self.has_stepped = False
        # Shards that some ranks cannot update in a kernel. The two paths issue different collectives.
        self.eager: frozenset[int] = frozenset()
        # The faults of a step that did not wait for them, and the call that raises its error.
        self.unread: tuple[HostCopy, Callable[[], None]] | None = None
        self._facts: tuple[object, ...] = ()
        self._shardings: list[object] = []

    def may_have_ranks(self) -> bool:
        """This is all that a step without `torch.distributed` pays."""
        return self.process_group is not None or is_initialized()

    def _shardings_of(self, params: Sequence[Tensor]) -> list[object]:
        return list(map(sharding_of, map(params.__getitem__, self.layout.dtensors)))

    def has_other_ranks(self, params: Sequence[Tensor]) -> bool:
        """Brings the layout up to date, and says whether other ranks share the step."""
        group, peers = self.process_group, self.peers
        if isinstance(group, str):
            raise ValueError(
                "this optimizer had a `process_group`, which a pickle cannot hold; "
                "give it one with set_options(optimizer, process_group=...)"
            )
        device = peers.device if peers else params[0].device if params else torch.device("cpu")
        device = torch.device("cpu") if device.type == "meta" else device
        facts = group, peers, device, list(map(type, params))
        if facts != self._facts or self._shardings_of(params) != self._shardings:
            splits = [split for split in (peers.group if peers else None, group) if split is not None]
            self.layout, self.device = Layout(params, splits), device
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
