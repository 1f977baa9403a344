"""The first collective of a step, in which the ranks of a mesh count who has what."""

import zlib
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .layout import Layout

# The header of the message: a total, GradScaler's flag, and the number of reasons to refuse the step.
TOTAL, FOUND_INF, FAULTS, HEADER = range(4)
# Ranks may list different plain tensors, so only a checksum of those that have a gradient travels.
_CHECKSUM_BITS = 32


class Answer(NamedTuple):
    """What one rank says about its parameters, by their positions."""

    has_gradient: Sequence[bool] = ()
    misplaced: Collection[int] = ()  # DTensors that are not sharded as their gradient and state are
    eager: Collection[int] = ()  # shards that this rank cannot update in a kernel
    compares_plain: bool = False


class Counts(NamedTuple):
    """For each DTensor, the number of ranks that gave each answer."""

    has_gradient: list[float]
    misplaced: list[float]
    eager: list[float]


def _upload(numbers: Sequence[float], device: torch.device) -> Tensor:
    tensor = torch.tensor(numbers, dtype=torch.float64, device="cpu")
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class RollCall:
    """Its message has one length whatever the ranks answer. Between steps it holds no parameter."""

    def __init__(self, layout: Layout, device: torch.device) -> None:
        self._layout, self._device = layout, device
        # The copies of an element must answer alike, so each count must be a multiple of their number.
        self._multiples = [
            *map(layout.copies, layout.dtensors),
            *(layout.copies(index, is_whole=True) for index in layout.dtensors),
            *[1] * len(layout.dtensors),
            *[layout.plain_copies] * _CHECKSUM_BITS,
        ]
        self._divisors = _upload(self._multiples, device)
        self._last: tuple[Answer, Tensor] | None = None

    def _numbers(self, answer: Answer, params: Sequence[Tensor]) -> list[float]:
        layout, checksum = self._layout, 0
        if not (layout.meshes and answer.has_gradient):
            return [0] * len(self._multiples)
        if answer.compares_plain:
            shapes = [params[index].shape if answer.has_gradient[index] else None for index in layout.plain]
            checksum = zlib.crc32(repr(shapes).encode()) if any(shape is not None for shape in shapes) else 0
        return [
            *(answer.has_gradient[index] for index in layout.dtensors),
            *(index in answer.misplaced for index in layout.dtensors),
            *(index in answer.eager for index in layout.dtensors),
            *(checksum >> bit & 1 for bit in range(_CHECKSUM_BITS)),
        ]

    def message(self, answer: Answer, params: Sequence[Tensor]) -> Tensor:
        """A new tensor with an empty header. A steady step uploads nothing."""
        if self._last is None or self._last[0] != answer:
            self._last = answer, _upload([0] * HEADER + self._numbers(answer, params), self._device)
        return self._last[1].clone()

    def mismatches(self, summed: Tensor) -> Tensor:
        """Not zero wherever ranks that must answer alike did not."""
        return summed[HEADER:] % self._divisors

    def counts(self, summed: Tensor) -> Counts:
        return Counts(*summed[HEADER:-_CHECKSUM_BITS].view(len(Counts._fields), -1).tolist())

    def disagreement(self, summed: Tensor, params: Sequence[Tensor]) -> ValueError | None:
        """The error for the first mismatch, if there is one."""
        if not (positions := self.mismatches(summed).nonzero().flatten().tolist()):
            return None
        dtensors = self._layout.dtensors
        if positions[0] >= len(self._multiples) - _CHECKSUM_BITS:
            return ValueError(
                "the ranks have gradients for different plain tensors, which count as copies of each other. "
                "Give all copies a gradient or none, or pass `process_group=` if the tensors differ by rank"
            )
        question, position = divmod(positions[0], len(dtensors))
        name = f"parameter {dtensors[position]}, of shape {tuple(params[dtensors[position]].shape)},"
        if question == Counts._fields.index("misplaced"):
            return ValueError(f"{name} is placed unlike its gradient or state on only some ranks")
        return ValueError(f"{name} has a gradient on only some of the ranks that hold a copy of it")
