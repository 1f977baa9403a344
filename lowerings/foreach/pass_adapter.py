"""Gives Inductor the foreach ops that it lacks, as a pass over its graph."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.utils import counters, detect_fake_mode
from torch._inductor import ir, lowering
from torch._inductor.codecache import FxGraphHashDetails
from torch._inductor.codegen.common import BackendFeature
from torch._inductor.fx_passes import post_grad, reinplace
from torch._inductor.pattern_matcher import fwd_only
from torch._inductor.utils import is_dynamic
from torch._inductor.virtualized import V
from torch._subclasses.fake_impls import op_implementations_dict
from torch.fx import Graph, Node, map_arg

from . import table


def overload_name(target: object) -> str | None:
    """`add.List` for `aten._foreach_add.List`, and None for what is not a foreach overload."""
    prefix, _, name = str(target).partition("._foreach_")
    return name if prefix == "aten" and isinstance(target, torch._ops.OpOverload) else None


def launch_together(results: Sequence[Any]) -> list[Any]:
    """Marks elementwise results as one foreach kernel, on the back ends that have those."""
    groups = defaultdict(list)
    for result in results:
        storage = getattr(result, "data", None)
        if not isinstance(storage, ir.StorageBox) or not isinstance(storage.data, ir.Pointwise):
            continue
        if V.graph.has_feature(result.get_device(), BackendFeature.FOREACH) and not is_dynamic(result):
            result.realize()
            groups[result.get_device()].append(result.get_operation_name())
    for names in groups.values():
        V.graph.register_operation_list(names)
    return list(results)


# Inductor calls such a target on its IR, so no op has to be registered with torch.
launch_together._inductor_lowering_function = True  # type: ignore[attr-defined]


def _row_function(node: Node) -> Callable[..., torch.Tensor] | None:
    name = overload_name(node.target)
    if name is None or lowering.fallback_node_due_to_unsupported_type(node):
        return None
    return table.FALLBACKS.get(name) or (table.WITH_KEYWORDS.get(name) if node.kwargs else None)


def _expand(node: Node, row: Callable[..., torch.Tensor]) -> None:
    """Replaces a foreach node with Inductor's own decomposition of each row."""
    inputs = node.all_input_nodes

    def rows(*values: Any) -> list[torch.Tensor]:
        args, kwargs = map_arg((node.args, node.kwargs), dict(zip(inputs, values)).__getitem__)
        return table.apply(row, *args, **kwargs)

    examples = [x.meta["val"] for x in inputs]
    with detect_fake_mode(examples) or V.fake_mode, torch.no_grad():
        traced = fwd_only(rows, examples, run_functional_passes=False).graph
    traced.eliminate_dead_code()

    graph = node.graph
    with graph.inserting_before(node):
        results = graph.graph_copy(traced, dict(zip(traced.find_nodes(op="placeholder"), inputs)))
        together = graph.call_function(launch_together, (results,))
    together.meta["val"] = node.meta["val"]
    node.replace_all_uses_with(together)
    graph.erase_node(node)
    counters["optim_compile"][f"lowered _foreach_{overload_name(node.target)}"] += 1


def _lower_foreach_ops(graph: Graph) -> None:
    for node in list(graph.nodes):
        if row := _row_function(node):
            _expand(node, row)


def _is_safe_in_place(graph: Graph) -> bool:
    """Whether Inductor may turn this graph's foreach ops back into their in-place forms.

    It computes an operand in the loop that overwrites the target, so an operand made from a target may
    read new values. And it cannot take the results of an in-place op that it leaves to ATen.
    """
    sources: dict[Node, int] = {}  # one bit for each input of the graph that a node is made from
    for position, node in enumerate(graph.nodes):
        sources[node] = 1 << position if node.op == "placeholder" else 0
        for x in node.all_input_nodes:
            sources[node] |= sources[x]
        if node.op != "call_function" or node.target not in reinplace.inplaceable_foreach_ops:
            continue
        if lowering.fallback_node_due_to_unsupported_type(node):
            return False
        targets = sum(sources[x] for x in set(node.args[0]) if x.op == "placeholder")
        operands: list[Node] = []
        map_arg(node.args[1:], operands.append)
        if any(sources[x] & targets for x in operands):
            return False
    return True


def _fake_results(fake_mode: Any, op: Any, *args: object, **kwargs: object) -> list[torch.Tensor]:
    with fake_mode:
        return table.apply(table.FALLBACKS[str(overload_name(op))], *args, **kwargs)


@contextmanager
def _traceable_overloads() -> Iterator[None]:
    """Torch's shape functions for these read the scalars' values, or need static sizes."""
    aten = torch.ops.aten
    ops = {aten._foreach_addcmul.Tensor, aten._foreach_addcdiv.Tensor, aten._foreach_max.default}
    added = ops - op_implementations_dict.keys()
    op_implementations_dict.update(dict.fromkeys(added, _fake_results))
    try:
        yield
    finally:
        for op in added:
            del op_implementations_dict[op]


@contextmanager
def foreach_lowerings(cache_tag: str) -> Iterator[None]:
    """While inside, Inductor lowers foreach ops, and keeps what it caches apart under `cache_tag`.

    Torch's settings for a custom pass and a cache tag stay the user's: either could be overwritten
    later, or by the options of one `torch.compile`.
    """
    stock_reinplace, stock_describe = post_grad.reinplace_inplaceable_ops, FxGraphHashDetails.__init__

    def reinplace_and_lower(fake_tensor_updater: Any, graph: Graph, **kwargs: Any) -> None:
        allowed = reinplace.inplaceable_foreach_ops if _is_safe_in_place(graph) else {}
        with patch.object(reinplace, "inplaceable_foreach_ops", allowed):
            stock_reinplace(fake_tensor_updater, graph, **kwargs)
        _lower_foreach_ops(graph)

    def describe(details: Any, *args: Any, **kwargs: Any) -> None:
        stock_describe(details, *args, **kwargs)
        details.optim_compile = cache_tag  # AOTAutograd's key extends this one

    with (
        _traceable_overloads(),
        patch.object(post_grad, "reinplace_inplaceable_ops", reinplace_and_lower),
        patch.object(FxGraphHashDetails, "__init__", describe),
    ):
        yield
