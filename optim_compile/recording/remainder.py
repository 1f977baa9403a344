"""A graph without its fused ops. It computes its own outputs and the arguments of each launch."""

from collections.abc import Callable
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from optim_compile.adapters import dynamo
from optim_compile.runtime.backend import Kernel

from .dataflow import Cell, Dataflow, map_aggregate
from .strands import Strand


class Group(NamedTuple):
    """The strands of one launch."""

    kernel: Kernel
    strands: list[Strand]
    scalars: list[list[Any]]  # for each strand


class _Number(NamedTuple):
    """Dynamo hands a float out of a graph as a tensor, only to call `.item()` on it."""

    value: float

    def item(self) -> float:
        return self.value


def _as_output(value: float) -> _Number:
    return _Number(value)


def _is_number(node: Node) -> bool:
    return isinstance(node.meta.get("example_value"), (torch.SymInt, torch.SymFloat))


class Remainder:
    """`run(on_start, launches, *inputs)` makes the early reductions' launches, which come first in that list.

    It returns (outputs, each later launch's operands and scalars, tensors to bump).

    Maths on numbers alone comes first, then `on_start()`, then whatever touches a tensor. So if that
    maths raises, which the step may be ready to catch, nothing has been written.
    """

    def __init__(
        self,
        module: GraphModule,
        flow: Dataflow,
        fused: list[Strand],
        early: list[Group],
        groups: list[Group],
        equal: list[Node],
    ) -> None:
        """A fused strand in no group has no effect. The placeholders in `equal` hold one number."""
        self._flow, self._graph = flow, torch.fx.Graph()
        self._nodes: dict[Node, Node] = {}
        self._homes: dict[Cell, Node] = {}
        fused_ops = [op for strand in fused for op in strand.ops]
        self._fused_nodes = {op.node for op in fused_ops}
        self._fused_cells = {cell for op in fused_ops for cell in op.writes}

        self.scalar_rows: list[list[int]] = []  # for each launch, the row of scalars that each strand reads
        on_start, launches = self._graph.placeholder("on_start"), self._graph.placeholder("launches")
        self._copy_numbers(module.graph, equal)
        self._graph.call_method("__call__", (on_start,))
        for number, early_group in enumerate(early):
            launch = self._graph.call_function(getitem, (launches, number))
            self._graph.call_method("__call__", (launch, *self._launch_arguments(early_group)))
        self._copy_rest(module.graph)
        outputs = map_arg(module.graph.output_node().args[0], self._translated)
        arguments = [self._launch_arguments(group) for group in groups]
        bumped = [self._home(cell) for cell in self._fused_cells if cell.placeholder and cell.bumps_version]
        self._graph.output((outputs, arguments, bumped))
        for node in reversed(flow.renamings):
            if node in self._nodes and not self._nodes[node].users:
                self._graph.erase_node(self._nodes[node])
        self.run: Callable[..., Any] = GraphModule(module, self._graph).forward

    def _copy(self, node: Node) -> None:
        copy = self._nodes[node] = self._graph.node_copy(node, self._translated)
        copy.type, value = None, self._flow.values.get(node)
        if isinstance(value, Cell):
            self._homes.setdefault(value, copy)
        for index, item in enumerate(value if isinstance(value, (list, tuple)) else ()):
            if isinstance(item, Cell) and item.is_scalar and item not in self._homes:
                self._homes[item] = self._graph.call_function(getitem, (copy, index))

    def _copy_numbers(self, graph: torch.fx.Graph, equal: list[Node]) -> None:
        """Each distinct calculation once, however many parameters repeat it."""
        for node in graph.find_nodes(op="placeholder"):
            self._copy(node)
        self._nodes.update({node: self._nodes[equal[0]] for node in equal})
        seen: dict[str, Node] = {}
        for node in graph.nodes:
            is_ready = all(
                arg in self._nodes and arg not in self._flow.values for arg in node.all_input_nodes
            )
            if node not in self._nodes and _is_number(node) and node.all_input_nodes and is_ready:
                key = repr((node.target, map_arg((node.args, node.kwargs), self._translated)))
                if key not in seen:
                    self._copy(node)
                self._nodes[node] = seen.setdefault(key, self._nodes.get(node, node))

    def _copy_rest(self, graph: torch.fx.Graph) -> None:
        renamings = set(self._flow.renamings)
        for node in graph.nodes:
            if node.op == "output" or node in self._nodes or node in self._fused_nodes:
                continue
            if dynamo.is_wrapped_output(node):
                self._nodes[node] = self._graph.call_function(
                    _as_output, map_arg(node.args, self._translated)
                )
            elif node not in renamings or self._flow.values[node] not in self._fused_cells:
                self._copy(node)

    def _translated(self, node: Node) -> Any:
        if node in self._nodes:
            return self._nodes[node]
        # A fused tensor that leaves the graph. It keeps its name's identity: `p.data` is not `p`.
        value, first = self._flow.values[node], node.args[0] if node.args else None
        renames_first = isinstance(first, Node) and self._flow.values.get(first) is value
        if not renames_first:
            return map_aggregate(value, self._home)
        if node in self._fused_nodes:
            return self._translated(first)  # type: ignore[arg-type]
        self._copy(node)
        return self._nodes[node]

    def _home(self, cell: Cell) -> Node:
        if cell not in self._homes:  # a kernel's result that outlives the step
            example = cell.example
            geometry = tuple(example.shape), example.stride()
            options: dict[str, Any] = {"dtype": example.dtype, "device": example.device}
            self._homes[cell] = self._graph.call_function(torch.empty_strided, geometry, options)
        return self._homes[cell]

    def _launch_arguments(self, group: Group) -> tuple[list[Node], list[Any]]:
        rows: dict[str, tuple[int, list[Any]]] = {}
        self.scalar_rows.append([])
        for scalars in group.scalars:
            values = [self._home(v) if isinstance(v, Cell) else self._nodes.get(v, v) for v in scalars]
            self.scalar_rows[-1].append(rows.setdefault(repr(values), (len(rows), values))[0])
        columns = zip(*(strand.operands for strand in group.strands))
        operands = [self._home(cell) for column in columns for cell in column]
        return operands, [value for _, values in rows.values() for value in values]
