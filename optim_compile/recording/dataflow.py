"""Reads a Dynamo graph as single-tensor ops on cells of memory, with foreach calls unrolled."""

import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from . import reducing
from .elementwise import Call, canonical, name_of

# FX types it for nodes and literals only; here the leaves may be cells.
map_aggregate: Any = torch.fx.node.map_aggregate


@dataclass(eq=False)
class Cell:
    """A tensor, under all the names that the graph has for it."""

    example: Tensor
    placeholder: Node | None = None
    is_written: bool = False  # or made by the graph, or seen through a view
    is_output: bool = False
    bumps_version: bool = False  # a write through `.data` does not

    @property
    def is_scalar(self) -> bool:
        return self.example.dim() == 0


@dataclass(eq=False)
class Op:
    """`call` is None unless a kernel can run the op. Its arguments are cells, scalar nodes and literals."""

    node: Node
    call: Call | None
    reads: list[Cell]
    writes: list[Cell]

    @property
    def reduces(self) -> bool:
        return self.call is not None and self.call.name in reducing.FUNCTIONS


def _instances(tree: object, kind: type) -> list[Any]:
    found: list[Any] = []
    map_aggregate(tree, lambda leaf: found.append(leaf) if isinstance(leaf, kind) else None)
    return found


def _shares_storage(a: Tensor, b: Tensor) -> bool:
    return a.layout is b.layout is torch.strided and a.untyped_storage() is b.untyped_storage()


def _geometry(tensor: Tensor) -> str:
    return repr(
        (
            tensor.dtype,
            tensor.shape,
            tensor.stride(),
            tensor.storage_offset(),
            tensor.is_conj(),
            tensor.is_neg(),
        )
    )


@dataclass
class Dataflow:
    ops: list[Op] = field(default_factory=list)
    # A cell, or a list of them, for each node that gives tensors. Any other node stands for itself.
    values: dict[Node, Any] = field(default_factory=dict)
    renamings: list[Node] = field(default_factory=list)  # nodes that only give a cell another name
    _through_data: set[Node] = field(default_factory=set)

    @classmethod
    def of(cls, graph: torch.fx.Graph, wrapped_numbers: set[Node]) -> "Dataflow":
        flow = cls()
        for node in graph.nodes:
            example = node.meta.get("example_value")
            args, kwargs = map_arg((node.args, node.kwargs), lambda arg: flow.values.get(arg, arg))
            if node in wrapped_numbers:
                continue
            if node.op in ("placeholder", "get_attr"):
                if isinstance(example, Tensor):
                    flow.values[node] = Cell(example, node)
            elif node.op == "output":
                for cell in _instances(args, Cell):
                    cell.is_output = True
            elif _instances((args, kwargs), Cell) or _instances(example, Tensor):
                flow._add_call(node, example, tuple(args), dict(kwargs))
        return flow

    def _add_call(self, node: Node, example: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        name, first = name_of(node), args[0] if args else None
        if node.target is operator.getitem and isinstance(first, (list, tuple)):
            self.values[node] = first[args[1]]
            self.renamings.append(node)
        elif (
            not name.endswith("_")
            and "out" not in kwargs
            and isinstance(first, Cell)
            and self._is_alias(example, first.example)
        ):
            self.values[node] = first
            self.renamings.append(node)
            if name == "_get_data_attr" or node.args[0] in self._through_data:
                self._through_data.add(node)
        elif name.startswith("_foreach_") and args:
            self._add_foreach(node, name.removeprefix("_foreach_"), example, args, kwargs)
        else:
            self.values[node] = self._add_op(
                node, name, example, args, kwargs, node.args[0] if args else None
            )

    @staticmethod
    def _is_alias(result: object, source: Tensor) -> bool:
        return (
            isinstance(result, Tensor)
            and _shares_storage(result, source)
            and _geometry(result) == _geometry(source)
        )

    def _add_foreach(
        self, node: Node, name: str, example: Any, args: tuple[object, ...], kwargs: dict[str, Any]
    ) -> None:
        if name.startswith("addc"):  # the scale has its own place and names here
            scale = [*args[3:], *(kwargs.pop(key) for key in ("value", "scalars") if key in kwargs)]
            args, kwargs = args[:3], kwargs | dict(zip(["value"], scale))
            if any(isinstance(value, Cell) for value in scale):
                name = f"{name} (with a tensor of scales)_"
        elif name == "mm":
            name = f"{name} (of each)"
        count = max(len(value) for value in (*args, *kwargs.values()) if isinstance(value, (list, tuple)))

        def at(value: object, index: int) -> Any:
            return value[index] if isinstance(value, (list, tuple)) else value

        self.values[node] = [
            self._add_op(
                node,
                name,
                at(example, index),
                tuple(at(arg, index) for arg in args),
                {key: at(value, index) for key, value in kwargs.items()},
                at(node.args[0], index),
            )
            for index in range(count)
        ]

    def _add_op(
        self, node: Node, name: str, example: Any, args: tuple[Any, ...], kwargs: dict[str, Any], target: Any
    ) -> Any:
        given = _instances((args, kwargs), Cell)
        call = canonical(name, args, kwargs, node.op == "call_method") or reducing.canonical(
            name, args, kwargs, example
        )
        destination = kwargs.get("out", args[0] if name.endswith("_") and args else None)
        if call is not None and (isinstance(destination, Cell) or isinstance(example, Tensor)):
            result = destination or Cell(example)
            reads, writes = _instances(tuple(call), Cell), [result]
            if destination is None and any(_shares_storage(example, cell.example) for cell in given):
                call, reads, writes = None, given, [result, *given]
            elif destination is not None and ("out" in kwargs or target not in self._through_data):
                result.bumps_version = True
        else:
            call, reads = None, given
            result = map_aggregate(example, lambda leaf: Cell(leaf) if isinstance(leaf, Tensor) else node)
            writes = _instances(result, Cell)
            # What it changes is not known exactly, and a view may be written later.
            may_write = name.endswith("_") or "out" in kwargs
            writes += [
                c for c in given if may_write or any(_shares_storage(c.example, w.example) for w in writes)
            ]
        for cell in writes:
            cell.is_written = True
        self.ops.append(Op(node, call, reads, writes))
        if isinstance(target, Node) and target in self._through_data and result is destination:
            self._through_data.add(node)
        return result
