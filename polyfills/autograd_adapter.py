"""Mends how AOTAutograd treats a Python float that changes from call to call."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._functorch import config
from torch._functorch._aot_autograd import graph_compile
from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
from torch.fx import Graph, GraphModule, Node
from torch.fx.passes._tensorify_python_scalars import SUPPORTED_OPS
from torch.utils._sympy.reference import TensorReferenceAnalysis
from torch.utils._sympy.symbol import SymT, symbol_is_type

aten = torch.ops.aten


def _symbols(node: Node) -> set[Any]:
    value = node.meta.get("val")
    return value.node.expr.free_symbols if isinstance(value, torch.SymFloat) else set()


def _use_floats_directly(graph: Graph) -> None:
    """Gives `lr` a product of its own, later dropped as dead code, wherever `-lr` meets a tensor.

    Some versions of torch keep a float dynamic only if it meets a tensor as it is.
    """
    meetings = (node for node in graph.nodes if node.op == "call_function" and node.target in SUPPORTED_OPS)
    tensor_ops = (node for node in meetings if isinstance(node.meta.get("val"), torch.Tensor))
    used = {symbol for node in tensor_ops for arg in node.all_input_nodes for symbol in _symbols(arg)}
    for item in graph.find_nodes(op="call_function", target=aten._local_scalar_dense.default):
        if _symbols(item) & used:
            (source,) = item.all_input_nodes
            with graph.inserting_after(item):
                graph.call_function(aten.mul.Tensor, (source, item)).meta["val"] = source.meta["val"]


def _keep_derived_floats_dynamic() -> AbstractContextManager[Any]:
    stock = graph_compile.tensorify_python_scalars

    def tensorify(module: GraphModule, *args: Any, **kwargs: Any) -> None:
        _use_floats_directly(module.graph)
        stock(module, *args, **kwargs)

    return patch.object(graph_compile, "tensorify_python_scalars", tensorify)


def _divide_integers(numerator: Any, denominator: Any) -> Any:
    """Torch has no tensor form of `1 / step`, and so specialises every float that is combined with it."""
    convert = torch.ops.prims.convert_element_type.default
    return aten.div.Tensor(convert(numerator, torch.float64), convert(denominator, torch.float64))


def _depends_on_a_float_value() -> bool:
    shape_env = AOTAutogradCache._get_shape_env()
    if shape_env is None:
        return False
    guarded = {symbol for guard in shape_env.guards for symbol in guard.expr.free_symbols}
    return any(symbol_is_type(symbol, SymT.FLOAT) for symbol in (*guarded, *shape_env.replacements))


def _cache_no_float_values() -> AbstractContextManager[Any]:
    """The cache stores no guard on a float, so code built for one value would be served for all."""
    stock = AOTAutogradCache.save

    def save(*args: Any, **kwargs: Any) -> None:
        if not _depends_on_a_float_value():
            stock(*args, **kwargs)

    return patch.object(AOTAutogradCache, "save", staticmethod(save))


def _compile_backward_with_forward() -> AbstractContextManager[Any]:
    """A backward pass compiled after these patches end would be cached under their key, unchecked."""
    # `config.patch` holds for one thread only, which would also have to be the one that undoes it.
    settings: Any = config
    return patch.object(settings._config["force_non_lazy_backward_lowering"], "env_value_force", True)


@contextmanager
def changing_floats() -> Iterator[None]:
    """While inside, a changing float is a run-time input where it can be, and never goes stale."""
    with (
        _keep_derived_floats_dynamic(),
        patch.object(TensorReferenceAnalysis, "int_truediv", staticmethod(_divide_integers)),
        _cache_no_float_values(),
        _compile_backward_with_forward(),
    ):
        yield
