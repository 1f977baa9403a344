"""Finds the inputs of a compiled function that are an optimizer's own under another name.

The op uses tensors that the graph does not know of, and Dynamo has no guard for views. So a graph is
right only for as long as the same inputs stand for the same parts of the optimizer.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.optim import Optimizer

from ..adapters import core
from ..runtime.handle import optimizer_of
from ..runtime.memory import has_address

if TYPE_CHECKING:
    from ..adapters.dynamo import Trace


def storage_of(tensor: Tensor) -> int:
    """A number that tensors have in common if they share a storage."""
    has_storage = core.is_ordinary_tensor(tensor) or has_address(tensor)
    return (has_storage and tensor.untyped_storage().data_ptr()) or id(tensor)


def _parts_of(optimizer: Optimizer) -> dict[Hashable, object]:
    """The containers and tensors that a step uses, each by its place."""
    groups, states = optimizer.param_groups, optimizer.state
    parts: dict[Hashable, object] = {"groups": groups, "states": states}
    for name in ("grad_scale", "found_inf"):
        parts[name] = vars(optimizer).get(name)
    for number, group in enumerate(groups):
        parts[number] = group
        for key, value in group.items():
            if isinstance(value, (Tensor, list)):
                parts[number, key] = value
            if key != "params" and isinstance(value, (tuple, list)):
                parts.update({(number, key, at): x for at, x in enumerate(value) if isinstance(x, Tensor)})
        for index, param in enumerate(group["params"]):
            parts[number, index, "param"], parts[number, index, "grad"] = param, param.grad
            parts[number, index] = state = states.get(param)
            for key, value in state.items() if state else ():
                parts[number, index, "state", key] = value
    return parts


def _geometry(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _aliases_among(handle: Tensor, inputs: Sequence[object]) -> dict[int, Hashable]:
    """The place in the optimizer of each input that has one. A view also gets its geometry."""
    parts = _parts_of(optimizer_of(handle))
    places = dict(zip(map(id, parts.values()), parts))
    found = {at: places[id(x)] for at, x in enumerate(inputs) if id(x) in places}
    others = {at: x for at, x in enumerate(inputs) if at not in found and isinstance(x, Tensor)}
    if others:
        sharing = {storage_of(x): (place, x) for place, x in parts.items() if isinstance(x, Tensor)}
        for at, tensor in others.items():
            if shared := sharing.get(storage_of(tensor)):
                found[at] = shared[0], shared[1].storage_offset(), _geometry(tensor)
    return found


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
        own_ids = set(map(id, _parts_of(optimizer).values()))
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
