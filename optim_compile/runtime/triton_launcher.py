"""Runs the launches of a Triton module on some pointer tables, with at most one upload."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from optim_compile.adapters import core
from optim_compile.lowerings.ir.table import Shape
from optim_compile.lowerings.triton.library import DOUBLE_TAG
from optim_compile.lowerings.triton.printer import Argument, Module
from optim_compile.rules.scalars import unusual_places

from .backend import ALL_STAGES, LAUNCH_RANGES, UPLOAD_RANGE, profiled
from .cards import Binary, Card, is_captured
from .triton_memory import WORD, Places

NUMBER_DTYPES = torch.float32, torch.float64

Outputs = tuple[int, int, int]  # The last three of `printer.STEP_ARGUMENTS`.
NO_OUTPUTS = 0, 0, 0


def tagged_address(number: Tensor) -> int:
    return number.data_ptr() + DOUBLE_TAG * (number.dtype is torch.float64)


class TritonLauncher:
    """`shapes` has the rows of each kernel. The caller may edit the tables between launches."""

    def __init__(
        self,
        module: Module,
        binaries: Sequence[Binary],
        card: Card,
        tables: Sequence["array[int]"],
        shapes: Sequence[Sequence[Shape]],
    ) -> None:
        self._module, self._binaries, self._card, self._tables = module, binaries, card, tables
        self._places, self._rows = Places(module, tables, shapes), len(shapes[0])
        self._total_count, self._device = len(shapes) // len(tables) - 1, card.device
        self._settled_for: tuple[int, int] | None = None  # This is a stream and a number of scalars.
        self._uploaded = b""

    def _settle(self, stream: int, scalar_count: int) -> None:
        """Takes new memory on the card, and binds each launch to it."""
        places, self._settled_for, self._uploaded = self._places, None, b""
        changing_size = places.table_bytes + 2 * WORD * scalar_count
        uploaded_size = changing_size + len(places.fixed_bytes)
        memory = self._card.allocate(uploaded_size + places.working_size)
        self._changing, self._all_tables = memory[:changing_size], memory[:uploaded_size]
        self._working, self._no_addresses = memory[uploaded_size:], bytes(WORD * scalar_count)
        for view in ("slots", "skipped"):
            vars(self).pop(view, None)
        self._calls = defaultdict[int, list[Callable[..., object]]](list)  # They are kept by stage.
        for number, (launch, binary) in enumerate(zip(self._module.launches, self._binaries)):
            if programs := places.ends[number][-1]:
                arguments = places.arguments(self._module, number, memory.data_ptr(), scalar_count)
                call = partial(binary(programs, stream), *arguments)
                self._calls[launch.stage].append(call)
                self._calls[ALL_STAGES].append(call)

    def _words(self, argument: Argument, count: int, dtype: torch.dtype) -> Tensor:
        start = self._places.working[argument]
        with torch.inference_mode(False):
            return self._working[start : start + WORD * count].view(dtype)

    @cached_property
    def slots(self) -> Tensor:
        count = self._module.kernels[0].slots
        return self._words(Argument("slots"), count * self._rows, torch.float64).view(count, self._rows)

    @cached_property
    def skipped(self) -> Tensor:
        """Whether the last step was skipped, if the module takes the gradient norm."""
        return self._words(Argument("totals"), self._total_count + 1, torch.int64)[-1]

    def sum_of_results(self) -> Tensor:
        return self.slots[0].sum()

    def _packed(self, scalars: Sequence[Any], keep: list[Tensor]) -> tuple[Any, Any]:
        """The numbers, and the address of each that stays on the card."""
        numbers, addresses = list(scalars), array("q", self._no_addresses)
        for place in unusual_places(*map(type, scalars)):
            if not isinstance(value := scalars[place], Tensor):
                continue
            if value.numel() != 1:
                raise ValueError(f"a hyperparameter must be one number, not a tensor of {value.numel()}")
            if type(value) is not Tensor and not core.has_plain_storage(value):  # It has no address to read.
                numbers[place] = float(value.detach())
                continue
            if value.device != self._device or value.dtype not in NUMBER_DTYPES or value.is_neg():
                if value.is_cpu:
                    numbers[place] = float(value.detach())
                    continue
                keep.append(value := value.to(self._device, torch.float64).resolve_neg())
            numbers[place], addresses[place] = 0.0, tagged_address(value)
        return array("d", numbers), addresses

    def _upload(self, data: bytes, stream: int) -> None:
        is_first, self._uploaded = not self._uploaded, b""
        if is_first:
            self._card.upload(self._all_tables, data + self._places.fixed_bytes, stream)
        else:
            self._card.upload(self._changing, data, stream)
        self._uploaded = data

    def _launch(self, scalars: Sequence[Any], found_inf: Tensor | None, stage: int, outputs: Outputs) -> None:
        wanted = stream, _ = self._card.stream(), len(scalars)
        # Memory is ordered within one stream only, and what a CUDA graph uploads exists only on replay.
        if stage <= 0 and ((is_recorded := is_captured(stream)) or wanted != self._settled_for):
            self._settle(*wanted)
            self._settled_for = None if is_recorded else wanted
        keep: list[Tensor] = []  # These are converted numbers, which must last until the launches are queued.
        is_packed = type(scalars) is array and scalars.typecode == "d"
        packed = (scalars, self._no_addresses) if is_packed else self._packed(scalars, keep)
        data, flag = b"".join([*self._tables, *packed]), 0
        if found_inf is not None:
            if type(found_inf) is not Tensor:
                found_inf = torch.full((), bool(found_inf), dtype=torch.float32, device=self._device)
            elif found_inf.dtype is not torch.float32 or found_inf.device != self._device:
                found_inf = found_inf.to(self._device, torch.float32)
            flag = tagged_address(found_inf)
        calls = self._calls[stage]
        if core.profiler_is_on():
            calls = [partial(profiled, LAUNCH_RANGES["triton"], call) for call in calls]
            if data != self._uploaded:
                profiled(UPLOAD_RANGE, self._upload, data, stream)
        elif data != self._uploaded:
            self._upload(data, stream)
        norm, skips, clocks = outputs
        for call in calls:
            call(flag, norm, skips, clocks)

    def __call__(
        self,
        scalars: Sequence[Any],
        found_inf: Tensor | None,
        stage: int = ALL_STAGES,
        outputs: Outputs = NO_OUTPUTS,
    ) -> None:
        if (context := self._card.context()) is None:
            self._launch(scalars, found_inf, stage, outputs)
        else:
            with context:
                self._launch(scalars, found_inf, stage, outputs)
