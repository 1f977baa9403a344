"""The two ways in which a kernel is run: on its own, or in a joint module."""

from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

from torch import Tensor

from optim_compile.lowerings.ir.table import Shape

from .backend import ALL_STAGES, Kernel, Launcher
from .checks import checks
from .eligibility import Signature
from .observing import OBSERVER, Observer
from .pointer_table import PointerTable
from .triton_backend import LoadedModule
from .triton_launcher import NO_OUTPUTS, Outputs, TritonLauncher

_written_by = attrgetter("written")


class Launch:
    """Kernels that read one pointer table. The first is the update, and any others only read.

    `bind` checks a step's tensors and points the table at them. `run` then bumps the version counters of
    what the update writes, and launches it. In between it holds those tensors, and at other times none.
    """

    def __init__(
        self,
        kernels: Sequence[Kernel],
        signature: Signature,
        measures_rows: bool = True,
        shapes_kept: int = 1,
    ) -> None:
        """It keeps launchers for `shapes_kept` sets of shapes, for a caller that alternates between some."""
        self.kernels, self.table = kernels, PointerTable(signature, measures_rows)
        self.bind, self.release = self.table.bind, self.table.release
        self._needs_shapes = any([kernel.needs_shapes for kernel in kernels])
        self._bump_versions, self._shapes_kept = checks().bump_versions, shapes_kept
        self._given_shapes: Sequence[Shape] | None = None
        self._whole_sizes: Sequence[int] = ()
        self._launchers: list[Launcher] = []
        self._by_shapes: dict[bytes, list[Launcher]] = {}

    def set_rows(
        self, indices: Iterable[int], scalar_rows: Iterable[int], whole_sizes: Sequence[int] = ()
    ) -> None:
        """For shards, `whole_sizes` are the numbers of elements on all ranks together."""
        self.table.set_rows(indices, scalar_rows)
        self._whole_sizes, self._launchers, self._by_shapes, self._given_shapes = whole_sizes, [], {}, None

    def set_shapes(self, shapes: Sequence[Shape]) -> None:
        """For a table that does not measure its rows."""
        if shapes != self._given_shapes:
            self.table.set_sizes(shapes)
            self._given_shapes, self._launchers, self._by_shapes = shapes, [], {}

    def shapes(self, kernel: Kernel) -> Sequence[Shape]:
        if self._given_shapes is not None:
            return self._given_shapes
        shapes = self.table.shapes(with_axes=kernel.manifest["uses_axes"])
        if not self._whole_sizes:
            return shapes
        return [own._replace(elsewhere=whole - own.size()) for own, whole in zip(shapes, self._whole_sizes)]

    def _make_launchers(self) -> list[Launcher]:
        table = self.table
        key, table.is_resized = table.measures.tobytes(), False
        if key not in self._by_shapes:
            if len(self._by_shapes) >= self._shapes_kept:
                del self._by_shapes[next(iter(self._by_shapes))]
            unread = [Shape(0)] * len(table.indices)
            self._by_shapes[key] = [
                kernel.launcher(table.words, self.shapes(kernel) if kernel.needs_shapes else unread)
                for kernel in self.kernels
            ]
        return self._by_shapes[key]

    def launcher(self, number: int = 0) -> Launcher:
        """That of a kernel, for the shapes that are bound. It holds the results of the kernel's last run."""
        if not self._launchers or (self._needs_shapes and self.table.is_resized):
            self._launchers = []  # If the next line is interrupted, none for the old shapes may remain.
            self._launchers = self._make_launchers()
        return self._launchers[number]

    def run(
        self,
        scalars: Sequence[float | Tensor],
        found_inf: Tensor | None = None,
        number: int = 0,
        stage: int = ALL_STAGES,
    ) -> None:
        is_bound = self._launchers and not self._needs_shapes
        launcher = self._launchers[number] if is_bound else self.launcher(number)
        if stage <= 0:
            if number == 0:
                self._bump_versions(self.table.written)
            if observer := OBSERVER.get():
                self.show(observer, number)
        launcher(scalars, found_inf, stage)

    def show(self, observer: Observer, number: int) -> None:
        observer.launched(self.kernels[number], self.table.words, self.shapes(self.kernels[number]))


def in_turns(launch: Launch, takes_totals: bool) -> list[int]:
    """The numbers of the kernels that a joint module runs for it, in their order there."""
    return [*range(1, len(launch.kernels)), 0] if takes_totals else [0]


class JointLaunch:
    """Runs the kernels of several tables in shared launches. The tables must measure their rows."""

    def __init__(self, launches: Sequence[Launch], module: LoadedModule, takes_totals: bool) -> None:
        self._tables, self._module = [launch.table for launch in launches], module
        self._kernels = [(launch, number) for launch in launches for number in in_turns(launch, takes_totals)]
        self._bump_versions = checks().bump_versions
        self._made_for: list[object] = []
        self.device = self._tables[0].signature.device
        self.launcher: TritonLauncher

    def has_rows(self) -> bool:
        """Whether any row is present."""
        return any(map(_written_by, self._tables))

    def run(self, scalars: Sequence[Any], found_inf: Tensor | None, outputs: Outputs = NO_OUTPUTS) -> None:
        # A table gets new words with new rows. The launcher holds the old ones, so their id is not reused.
        layout: list[object] = [(id(table.words), table.measures.tobytes()) for table in self._tables]
        if layout != self._made_for:
            shapes = [launch.shapes(launch.kernels[number]) for launch, number in self._kernels]
            self._made_for = []
            self.launcher = self._module.launcher([table.words for table in self._tables], shapes)
            self._made_for = layout
        for table in self._tables:
            self._bump_versions(table.written)
        if observer := OBSERVER.get():
            for launch, number in self._kernels:
                if launch.table.written:
                    launch.show(observer, number)
        self.launcher(scalars, found_inf, ALL_STAGES, outputs)
