"""Traces a function and runs Inductor's decompositions and lowerings on it. Uses private torch APIs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import sympy
import torch
from torch._guards import TracingContext, tracing
from torch._inductor import ir
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.lowering import lowerings
from torch._inductor.virtualized import V, ops
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.utils._python_dispatch import _disable_current_modes

from .program import ACROSS, DOWN, STACK, LoweringError, Value
from .recorder import Recorder
from .rounding import round_stochastically, round_to_level


@contextmanager
def outside_user_modes() -> Iterator[None]:
    """A kernel is built inside the user's step, whose modes must not reach the trace."""
    key, keys = torch._C.DispatchKey, torch._C.DispatchKeySet
    # A fresh thread's dispatch keys. Inside a custom op or a dispatch mode, those that tracing needs are off.
    include, exclude = keys(key.BackendSelect).add(key.ADInplaceOrView), keys(key.AutocastCPU)
    reset_keys = torch._C._ForceDispatchKeyGuard(include, exclude)
    with _disable_current_modes(), torch.inference_mode(False), torch.no_grad(), reset_keys:
        yield


def trace(function: Callable[..., Any], examples: Sequence[torch.Tensor]) -> torch.fx.GraphModule:
    """Returns `function` as a graph of decomposed ATen ops that mutates nothing."""
    functional = torch.func.functionalize(function, remove="mutations_and_views")
    # Without a tracing context, `make_fx` builds a new fake mode for each op.
    with tracing(TracingContext(FakeTensorMode(allow_fallback_kernels=True))):
        return make_fx(functional, decomposition_table=select_decomp_table())(*examples)


def last_node() -> torch.fx.Node:
    """Of the graph that is being traced."""
    mode: Any = get_proxy_mode()
    return next(iter(reversed(mode.tracer.graph.nodes)))


def has_reduced_since(earlier: torch.fx.Node) -> bool:
    newer = takewhile(lambda node: node is not earlier, reversed(earlier.graph.nodes))
    return any(node.target in _REDUCTIONS for node in newer)


def name_last_node(name: str, assignment: object = None) -> None:
    """While tracing. Of the nodes in a row that lead to one assignment, only the last keeps the name."""
    node = last_node()
    for earlier in node.all_input_nodes:
        if assignment is not None and earlier.meta.get("variable") == (name, assignment):
            del earlier.meta["variable"]
    node.meta.setdefault("variable", (name, assignment))


def _as_pointwise(value: Any, example: torch.Tensor) -> Any:
    return ir.Pointwise.create(
        device=example.device,
        dtype=value.dtype,
        inner_fn=lambda index: ops.placeholder(value),
        ranges=[sympy.Integer(size) for size in example.shape],
    )


_RECORDED_AS_IS = (
    torch.ops.aten.copy,
    torch.ops.aten.full,
    torch.ops.aten.scalar_tensor,
    torch.ops.prims.convert_element_type,
)
_IDENTITIES = (torch.ops.aten.alias_copy, torch.ops.aten.detach_copy, torch.ops.aten.lift_fresh_copy)
_REDUCTIONS = {torch.ops.aten.sum.dim_IntList: "sum", torch.ops.aten.amax.default: "max"}
_ROUNDINGS: dict[object, Callable[..., Value]] = {
    round_stochastically: Recorder.record_stochastic_rounding,
    round_to_level: Recorder.record_rounding_to_level,
}


def _lower_reduction(node: Any, known: dict[torch.fx.Node, Value], recorder: Recorder) -> Value:
    shape, reduced = node.args[0].meta["val"].shape, node.meta["val"]
    if len(shape) not in (0, 3) or reduced.dim() not in (0, 3):
        raise LoweringError(f"{node.target} changes the number of dimensions")
    sizes = zip((STACK, DOWN, ACROSS), shape, reduced.shape or (1, 1, 1))
    axes = sum(axis for axis, before, after in sizes if before != after)
    if reduced.dim() and axes & STACK:
        raise LoweringError(f"{node.target} reduces along a leading dimension")
    return recorder.record_reduction(_REDUCTIONS[node.target], known[node.args[0]], axes, reduced.dtype)


def _lower_node(node: Any, known: dict[torch.fx.Node, Value], recorder: Recorder) -> Value:
    target = node.target
    if target in _REDUCTIONS:
        return _lower_reduction(node, known, recorder)
    if target in _ROUNDINGS:
        x, counter, *stream = node.args
        axes = sum(axis for axis, size in zip((STACK, DOWN, ACROSS), x.meta["val"].shape) if size > 1)
        return _ROUNDINGS[target](recorder, axes, known[x], known[counter], *stream)
    packet = getattr(target, "overloadpacket", None)
    if packet in _IDENTITIES:
        return known[node.all_input_nodes[0]]
    elementwise = packet in _RECORDED_AS_IS or torch.Tag.pointwise in getattr(target, "tags", ())
    if not elementwise or target not in lowerings:
        raise LoweringError(f"{target} is not an elementwise op")
    args, kwargs = torch.fx.node.map_arg(
        (node.args, node.kwargs), lambda arg: _as_pointwise(known[arg], arg.meta["val"])
    )
    with V.graph.set_current_node(node), V.set_current_node(node):
        result = lowerings[target](*args, **kwargs)
    lowered = result.make_loader()([sympy.Integer(0)] * len(result.get_size()))
    return getattr(lowered, "value", lowered)


def lower(module: torch.fx.GraphModule, arguments: Sequence[Value], recorder: Recorder) -> list[Value]:
    """Replays the graph's loop body on `recorder` and returns its results."""
    known = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
    handler: Any = recorder
    with V.set_graph_handler(GraphLowering(module, example_inputs=[])), V.set_ops_handler(handler):
        for node in module.graph.nodes:
            if node.op == "call_function":
                known[node] = _lower_node(node, known, recorder)
                if "variable" in node.meta:
                    recorder.labels.setdefault(known[node], node.meta["variable"][0])
            elif node.op == "get_attr":
                raise LoweringError("it uses a tensor that is neither a parameter, a gradient nor state")
    results: Any = module.graph.output_node().args[0]
    return [known[node] for node in results]
