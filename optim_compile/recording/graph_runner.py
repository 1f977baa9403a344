"""Runs one Dynamo graph: its early reductions, what is left as eager calls, and a launch for each body."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from optim_compile.adapters import dynamo
from optim_compile.lowerings.ir.table import Shape
from optim_compile.runtime import memory
from optim_compile.runtime.backend import Kernel
from optim_compile.runtime.checks import OverlapCheck, checks
from optim_compile.runtime.eligibility import Column, Extent, Signature
from optim_compile.runtime.kernels import backend_for, load_kernel, no_backend
from optim_compile.runtime.launch import Launch

from .body import Body, body_of
from .dataflow import Dataflow
from .early_reductions import find_early_reductions, take_out
from .remainder import Group, Remainder
from .strands import Strand, find_strands, spread_obstacles


def _is_addressable(tensor: Tensor) -> bool:
    return memory.has_address(tensor) and not (tensor.is_conj() or tensor.is_neg() or tensor.is_inference())


def _fusable_groups(strands: list[Strand], backend: str | None) -> list[Group]:
    members: dict[tuple[Body, torch.device], list[tuple[Strand, list[Any]]]] = defaultdict(list)
    spread_obstacles(strands)
    for strand in strands:
        if not strand.obstacle and strand.has_effect:
            body, scalars = body_of(strand)
            members[body, strand.operands[0].example.device].append((strand, scalars))
    kernels = {}
    for (body, device), found in members.items():
        name = backend_for(device, backend)
        kernel = load_kernel(body, name, device) if name else no_backend(device)
        if isinstance(kernel, str):
            for strand, _ in found:
                strand.obstacle = kernel
        else:
            kernels[body, device] = replace(kernel, source=body)  # with this step's variable names
    spread_obstacles(strands)
    kept = (
        (kernel, [pair for pair in members[key] if not pair[0].obstacle]) for key, kernel in kernels.items()
    )
    return [Group(kernel, [s for s, _ in pairs], [v for _, v in pairs]) for kernel, pairs in kept if pairs]


def _shape_of(tensor: Tensor, kernel: Kernel) -> Shape:
    if not kernel.manifest["uses_axes"]:
        return Shape(tensor.numel())
    return Shape(math.prod(tensor.shape[:-2]), *tensor.shape[-2:])


class _GroupLaunch:
    """Dynamo's guards answer for the shapes. The graph bumps version counters, since `.data` has none."""

    def __init__(self, group: Group, scalar_rows: list[int]) -> None:
        examples, self._count = [cell.example for cell in group.strands[0].operands], len(group.strands)
        columns = tuple(Column(Extent.ANY_SHAPE, x.dtype, False, at) for at, x in enumerate(examples))
        self._launch = Launch([group.kernel], Signature(columns, examples[0].device), measures_rows=False)
        self._launch.set_rows(range(self._count), scalar_rows)
        self._launch.set_shapes([_shape_of(strand.largest, group.kernel) for strand in group.strands])

    def __call__(self, operands: list[Tensor], scalars: Sequence[float | Tensor]) -> None:
        count = self._count
        try:
            if rejected := self._launch.bind(
                [operands[at : at + count] for at in range(0, len(operands), count)]
            ):
                raise RuntimeError(f"a tensor is not what the traced step expects: {min(rejected.values())}")
            self._launch.run(scalars)
        finally:
            self._launch.release()


class GraphRunner:
    def __init__(self, module: GraphModule, inputs: Sequence[Any], backend: str | None) -> None:
        placeholders = list(module.graph.find_nodes(op="placeholder"))
        wrapped = {
            node
            for node in module.graph.nodes
            if dynamo.is_wrapped_input(node) or dynamo.is_wrapped_output(node)
        }
        self._module, self._flow = module, Dataflow.of(module.graph, wrapped)
        cells = {
            index: self._flow.values[node]
            for index, node in enumerate(placeholders)
            if node in self._flow.values
        }
        self.input_index = {cell: index for index, cell in cells.items()}
        self.strands: list[Strand] = []
        self._groups: list[Group] = []
        self._early_groups: list[Group] = []
        self._fused: list[Strand] = []
        self.obstacle: str | None = "a tensor changes shape"  # why some parameter's ops run eagerly
        if all(type(n) is int for cell in cells.values() for n in cell.example.shape):
            unaddressable = {cell for index, cell in cells.items() if not _is_addressable(inputs[index])}
            early_groups = _fusable_groups(find_early_reductions(self._flow, unaddressable), backend)
            early = [strand for group in early_groups for strand in group.strands]
            take_out(self._flow, early)
            strands = find_strands(self._flow, unaddressable)
            self._groups = _fusable_groups(strands, backend)
            if self._groups:  # alone they would not make up for the cost of a graph
                self._early_groups, strands = early_groups, early + strands
            self.strands = strands
            self._fused = [strand for strand in strands if not strand.obstacle]
            self.obstacle = next((s.obstacle for s in strands if s.obstacle and s.touches_memory), None)
        placed = [index for index in cells if memory.has_address(inputs[index]) and inputs[index].numel()]
        self._written = [index for index in placed if cells[index].is_written]
        self._read, self._overlap = [index for index in placed if not cells[index].is_written], OverlapCheck()
        self._integers = {
            index: node
            for index, node in enumerate(placeholders)
            if isinstance(node.meta.get("example_value"), torch.SymInt)
        }
        self._forms: dict[tuple[bool, bool], tuple[Remainder, list[_GroupLaunch]]] = {}

    @property
    def has_kernels(self) -> bool:
        return bool(self._groups)

    def spans_of(self, inputs: Sequence[Any]) -> tuple[bytes, bytes] | None:
        """Of the inputs that it writes, and of the others. None if the storage of one is gone."""
        written, read = (
            checks().spans_of(list(map(inputs.__getitem__, x))) for x in (self._written, self._read)
        )
        return None if written is None or read is None else (written, read)

    def can_launch(self, written: bytes, read: bytes) -> bool:
        """Strands are independent only if no two inputs overlap."""
        return not self._groups or not self._overlap.finds_overlap([written], [read])

    def run(self, inputs: Sequence[Any], launches_kernels: bool, on_start: Callable[[], None]) -> Any:
        # Every parameter has its own step count, but they mostly agree; then the maths is done once.
        agree = len(set(map(inputs.__getitem__, self._integers))) == 1
        if (agree, launches_kernels) not in self._forms:
            fused, early, groups = (
                (self._fused, self._early_groups, self._groups) if launches_kernels else ([], [], [])
            )
            equal = list(self._integers.values()) if agree else []
            remainder = Remainder(self._module, self._flow, fused, early, groups, equal)
            self._forms[agree, launches_kernels] = (
                remainder,
                list(map(_GroupLaunch, early + groups, remainder.scalar_rows)),
            )
        remainder, launches = self._forms[agree, launches_kernels]
        outputs, arguments, bumped = remainder.run(on_start, launches, *inputs)
        checks().bump_versions(bumped)
        for launch, (operands, scalars) in zip(launches[len(launches) - len(arguments) :], arguments):
            launch(operands, scalars)
        return outputs
