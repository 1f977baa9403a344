"""Finds the inputs of a compiled function that are an optimizer's own under another name.

The op uses tensors that the graph does not know of, and Dynamo has no guard for views. So a graph is
right only for as long as the same inputs stand for the same parts of the optimizer.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, count
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.optim import Optimizer

from optim_compile.adapters import core
from optim_compile.runtime.memory import has_address
from optim_compile.step.stepper import optimizer_of

if TYPE_CHECKING:
    from optim_compile.adapters.dynamo import Trace


def storage_of(tensor: Tensor) -> int:
    """A number that tensors have in common if they share a storage."""
    has_storage = core.is_ordinary_tensor(tensor) or has_address(tensor)
    return (has_storage and tensor.untyped_storage().data_ptr()) or id(tensor)


class _Parts:
    """The containers and values that a step uses, in one list. A guard makes it at every call."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._groups = groups = optimizer.param_groups
        self.params = params = [*chain.from_iterable(group["params"] for group in groups)]
        self._states = states = list(map(optimizer.state.get, params))
        settings = [value for group in groups for value in group.values()]
        self.all: list[Any] = [
            *params,
            *map(attrgetter("grad"), params),
            *states,
            *chain.from_iterable(map(dict.values, filter(None, states))),
            *(groups, optimizer.state, *groups, *settings),
            *chain.from_iterable(x for x in settings if isinstance(x, (tuple, list))),
            *map(vars(optimizer).get, ("grad_scale", "found_inf")),
        ]

    def keys(self) -> list[list[object]]:
        """These tell what lies at each position after the parameters and their gradients."""
        return [list(container or ()) for container in (*self._states, *self._groups)]


def _geometry(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _aliases_among(handle: Tensor, inputs: Sequence[object]) -> list[object]:
    """The position among the optimizer's parts of each input that has one. A view also gets its geometry."""
    parts = _Parts(optimizer_of(handle))
    positions = dict(zip(map(id, parts.params), count()))
    found: list[object] = [(at, positions[id(x)]) for at, x in enumerate(inputs) if id(x) in positions]
    others = {id(x) for x in inputs} - positions.keys()
    is_shared = (core.may_share_storage(x) for x in inputs if id(x) in others and isinstance(x, Tensor))
    if not any(is_shared) and others.isdisjoint(map(id, parts.all)):
        return found

    positions = dict(zip(map(id, parts.all), count()))
    storages = {storage_of(x): at for at, x in enumerate(parts.all) if isinstance(x, Tensor)}
    aliases: list[object] = []
    for at, x in enumerate(inputs):
        if id(x) in others and id(x) in positions:
            aliases.append((at, positions[id(x)]))
        elif id(x) in others and isinstance(x, Tensor) and (own := storages.get(storage_of(x))) is not None:
            aliases.append((at, own, parts.all[own].storage_offset(), _geometry(x)))
    return [*found, *aliases, parts.keys()] if aliases else found


class _Cut(NamedTuple):
    """A view as a box out of a contiguous tensor. A graph may write through this, unlike `as_strided`."""

    grid: list[int]  # The original is first viewed in this shape.
    box: tuple[slice | int, ...]
    order: list[int]
    shape: tuple[int, ...]

    @classmethod
    def of(cls, view: Tensor, original: Tensor) -> "_Cut | None":
        is_plain = all(has_address(x) and not (x.is_conj() or x.is_neg()) for x in (view, original))
        if not is_plain or view.requires_grad or view.dtype != original.dtype or not original.is_contiguous():
            return None
        axes = [(1, view.numel())] if view.is_contiguous() else list(zip(view.stride(), view.shape))
        axes = [(stride, size) for stride, size in axes if size != 1]
        outermost_first = sorted(axes, reverse=True)
        period, offset = original.numel(), int(view.storage_offset() - original.storage_offset())
        grid, box = [], list[slice | int]()
        for stride, size in outermost_first:
            if not stride or period % stride or not 0 <= offset < period - (size - 1) * stride:
                return None
            start, offset = divmod(offset, stride)
            grid.append(period // stride)
            box.append(slice(start, start + size))
            period = stride
        if not 0 <= offset < period:
            return None
        return cls([*grid, period], (*box, offset), list(map(outermost_first.index, axes)), tuple(view.shape))


def _take(original: Tensor, cut: tuple[Any, ...]) -> Tensor:
    grid, box, order, shape = cut
    return original.detach().view(grid)[box].permute(order).view(shape)


def _derive_views(graph: Graph, inputs: dict[Node, Tensor], own_ids: set[int]) -> None:
    """Makes the graph take each view from its original, since AOTAutograd refuses many as inputs."""
    originals = defaultdict(list)
    for node, tensor in inputs.items():
        if id(tensor) in own_ids:
            originals[storage_of(tensor)].append(node)
    first_op = next(node for node in graph.nodes if node.op != "placeholder")
    for node, view in inputs.items():
        for original in originals[storage_of(view)] if id(view) not in own_ids else ():
            if cut := _Cut.of(view, inputs[original]):
                with graph.inserting_before(first_op):
                    derived = graph.call_function(_take, (original, tuple(cut)))
                derived.meta["example_value"] = node.meta["example_value"]
                node.replace_all_uses_with(derived)
                graph.erase_node(node)
                break


def guard_aliases(trace: "Trace", handle: Tensor) -> None:
    """Once the function has been traced, ties its graph to the aliases that its inputs have now."""

    def finish(module: GraphModule) -> None:
        optimizer = optimizer_of(handle)
        own_ids = set(map(id, _Parts(optimizer).all))
        aliases = trace.guard_inputs(handle, _aliases_among, own_ids)
        if not aliases:
            return
        _derive_views(module.graph, trace.input_nodes(), own_ids)
        # The key of AOTAutograd's cache ignores shared storage, so the op's layout gets a comment on it.
        for node in module.graph.find_nodes(op="call_function", target=torch.ops.optim_compile.update_given):
            *tensors, layout = node.args
            node.args = *tensors, f"{layout}  # {aliases}"
        module.recompile()

    trace.at_end(finish)
