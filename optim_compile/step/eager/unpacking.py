"""Gives an eager update float32 copies of what is packed, for a few parameters at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from optim_compile.adapters.distributed import local
from optim_compile.lowerings.ir import packing
from optim_compile.rules.packed import decoded, master_of, scale_key

from ..slots import Slot

_ELEMENTS_AT_ONCE = 1 << 22


def in_portions(slots: Sequence[Slot]) -> Iterator[Sequence[Slot]]:
    """The slots are of one variant. Copies of them all would undo what packing saves."""
    start = elements = 0
    for end, slot in enumerate(slots if slots[0].variant.rule.packing else (), 1):
        elements += slot.param.numel()
        if elements >= _ELEMENTS_AT_ONCE:
            yield slots[start:end]
            start, elements = end, 0
    if start < len(slots):
        yield slots[start:]


def unpacked(slot: Slot) -> Slot:
    if (how := slot.variant.rule.packing) is None:
        return slot
    state = slot.state | {key: decoded(slot.state, key).float() for key in how.coded}
    param = master_of(slot.param, slot.state) if how.master else slot.param
    return replace(slot, variant=slot.variant.unpacked, param=param, state=state)


@contextmanager
def updating(slots: Sequence[Slot]) -> Iterator[list[Slot]]:
    """Gives the slots to update. If that succeeds, their values are packed again."""
    copies = list(map(unpacked, slots))
    yield copies
    for slot, copy in zip(slots, copies):
        if how := slot.variant.rule.packing:
            for key in how.coded:
                packing.encode(local(copy.state[key]), local(slot.state[key]), slot.state[scale_key(key)])
            if how.master:
                packing.split(local(copy.param), local(slot.param), local(slot.state[how.master]))
