"""Runs one Dynamo graph: its surveys, what is left over as eager calls, and then a launch for each body."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from optim_compile.adapters import core, dynamo
from optim_compile.runtime import memory
from optim_compile.runtime.addresses import addresses_of
from optim_compile.runtime.kernels import backend_for, load_kernel
from optim_compile.runtime.pointer_table import PointerTable

from .body import Body, body_of
from .dataflow import Dataflow
from .early_reductions import find_surveys, take_out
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
        kernel = (
            load_kernel(body, name, device) if name else f"there is no back end for {device.type} tensors"
        )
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


class _Launch:
    def __init__(self, group: Group, scalar_rows: list[int]) -> None:
        shapes = [group.kernel.shape_of(strand.largest) for strand in group.strands]
        self._table = PointerTable(shapes, scalar_rows, len(group.strands[0].operands))
        self._launch = group.kernel.bind(self._table.words, shapes)

    def __call__(self, operands: Sequence[Tensor], scalars: Sequence[Any]) -> None:
        self._table.point_at(map(Tensor.data_ptr, operands))
        self._launch(scalars, None)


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
        self._surveys: list[Group] = []
        self._fused: list[Strand] = []
        self.obstacle: str | None = "a tensor changes shape"  # why some parameter's ops run eagerly
        if all(type(n) is int for cell in cells.values() for n in cell.example.shape):
            unaddressable = {cell for index, cell in cells.items() if not _is_addressable(inputs[index])}
            survey_groups = _fusable_groups(find_surveys(self._flow, unaddressable), backend)
            surveys = [strand for group in survey_groups for strand in group.strands]
            take_out(self._flow, surveys)
            strands = find_strands(self._flow, unaddressable)
            self._groups = _fusable_groups(strands, backend)
            if self._groups:  # alone they would not make up for the cost of a graph
                self._surveys, strands = survey_groups, surveys + strands
            self.strands = strands
            self._fused = [strand for strand in strands if not strand.obstacle]
            self.obstacle = next((s.obstacle for s in strands if s.obstacle and s.touches_memory), None)
        placed = [index for index in cells if memory.has_address(inputs[index]) and inputs[index].numel()]
        self._overlap = memory.OverlapCheck(inputs, {i: cells[i].is_written for i in placed})
        self._integers = {
            index: node
            for index, node in enumerate(placeholders)
            if isinstance(node.meta.get("example_value"), torch.SymInt)
        }
        self._forms: dict[tuple[bool, bool], tuple[Remainder, list[_Launch]]] = {}

    @property
    def has_kernels(self) -> bool:
        return bool(self._groups)

    def addresses_of(self, inputs: Sequence[Any]) -> Sequence[int] | None:
        """Dynamo's guards cover all but these. None if the storage of an input is gone."""
        return addresses_of(map(inputs.__getitem__, self._overlap.indices))

    def can_launch(self, addresses: Sequence[int]) -> bool:
        """Strands are independent only if no two inputs overlap."""
        return not self._groups or self._overlap.passes(addresses)

    def run(self, inputs: Sequence[Any], launches_kernels: bool, on_start: Callable[[], None]) -> Any:
        # Every parameter has its own step count, but they mostly agree; then the maths is done once.
        agree = len(set(map(inputs.__getitem__, self._integers))) == 1
        if (agree, launches_kernels) not in self._forms:
            fused, surveys, groups = (
                (self._fused, self._surveys, self._groups) if launches_kernels else ([], [], [])
            )
            equal = list(self._integers.values()) if agree else []
            remainder = Remainder(self._module, self._flow, fused, surveys, groups, equal)
            self._forms[agree, launches_kernels] = (
                remainder,
                list(map(_Launch, surveys + groups, remainder.scalar_rows)),
            )
        remainder, launches = self._forms[agree, launches_kernels]
        outputs, arguments, bumped = remainder.run(on_start, launches, *inputs)
        core.bump_versions(bumped)
        for launch, (operands, scalars) in zip(launches[len(launches) - len(arguments) :], arguments):
            launch(operands, scalars)
        return outputs
