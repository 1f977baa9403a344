"""Private APIs of Dynamo. Importing this imports Dynamo, as constructing any torch optimizer does."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from types import CodeType
from typing import Any

import filelock  # noqa: F401  (see the fork handlers below)
import torch
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.source import AttrSource, GradSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import counters
from torch._dynamo.variables.builder import VariableBuilder
from torch._guards import Source
from torch.fx import GraphModule

_GRAD_MODE_SWITCH = torch._C._set_grad_enabled

# A fork waits for a thread that is compiling. The child would otherwise inherit that thread's locks, its
# patches and its half-finished imports, without the thread that ends them. The handler that is registered
# last runs first, and filelock's must come after this one, or it would stall the thread that is awaited.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=compile_lock.acquire, after_in_parent=compile_lock.release, after_in_child=compile_lock.release
    )


def graph_count() -> int:
    """Graphs that Dynamo has compiled in this process, recompiles included."""
    return counters["stats"]["unique_graphs"]


def trace_as_plain_object(cls: type) -> None:
    """Keeps Dynamo's special treatment of optimizers from this one class.

    That treatment guards on the optimizer's id and on every parameter's address, and writes
    `capturable=True` into the user's groups.
    """
    builder: Any = VariableBuilder
    for trace_numpy in (False, True):
        builder._type_dispatch_impl(trace_numpy)[cls] = builder.wrap_user_defined


def _ancestry(source: Source | None) -> Iterator[Source]:
    """`a.b[0]`, then `a.b`, then `a`."""
    while source is not None:
        yield source
        source = getattr(source, "base", None)


def _comes_from_caller(source: Source) -> bool:
    """Whether it starts at a local or a global variable, and not at a value that Dynamo has made up."""
    *_, root = _ancestry(source)
    return root.name.startswith(("L[", "G["))


class Trace:
    """The function that Dynamo is tracing right now."""

    def __init__(self) -> None:
        self._translator: Any = InstructionTranslator.current_tx()
        self._output = self._translator.output

    @property
    def root_code(self) -> CodeType:
        return self._translator.f_code

    @property
    def notes(self) -> dict[Any, Any]:
        """Survives a restart, and ends with this compilation."""
        return vars(self._translator.speculation_log).setdefault("optim_compile_notes", {})

    def count_ops(self) -> int:
        calls = (node for node in self._output.graph.nodes if node.op.startswith("call_"))
        return sum(node.target is not _GRAD_MODE_SWITCH for node in calls)

    def input_nodes(self) -> dict[torch.fx.Node, torch.Tensor]:
        """The graph's inputs that are tensors, each with its value in this call."""
        arguments = {node: node.meta["grapharg"] for node in self._output.placeholders}
        return {
            node: argument.example
            for node, argument in arguments.items()
            if argument.is_tensor and isinstance(argument.example, torch.Tensor)
        }

    def has_read(self, container: object) -> bool:
        return container in self._output.side_effects

    def has_changed(self, thing: object) -> bool:
        """Whether there is a write that Dynamo holds back until the graph has run."""
        effects = self._output.side_effects
        return thing in effects and effects.is_modified(effects[thing])

    def has_set(self, thing: object, *attributes: str) -> bool:
        effects = self._output.side_effects
        return thing in effects and any(
            effects.has_pending_mutation_of_attr(effects[thing], a) for a in attributes
        )

    def _inputs(self) -> dict[Source, object]:
        """The tensors that the function reads and the containers that it changes, by where it finds them."""
        effects = self._output.side_effects
        inputs: list[tuple[Source | None, object]]
        inputs = [(node.meta["grapharg"].source, x) for node, x in self.input_nodes().items()]
        for thing in effects.keepalive:
            if isinstance(thing, (dict, list, torch.Tensor)) and self.has_changed(thing):
                inputs.append((effects[thing].source, thing))
        return {source: x for source, x in inputs if source and _comes_from_caller(source)}

    def guard_inputs(
        self,
        handle: torch.Tensor,
        describe: Callable[[torch.Tensor, list[object]], object],
        own_ids: set[int],
    ) -> object:
        """Keeps the graph to the calls for which `describe(handle, inputs)` gives what this returns.

        It leaves out the optimizer's own objects where the function reaches them through the optimizer.
        If no input is left, there is no guard and the result is None.
        """
        inputs = self._inputs()
        found = next((source for source, x in inputs.items() if x is handle), None)
        if found is None:
            return None
        optimizer = list(_ancestry(found))[2]  # The handle is `optimizer._stepper.handle`.
        others = {
            source: x
            for source, x in inputs.items()
            if source != found and (id(x) not in own_ids or optimizer not in _ancestry(source))
        }
        if not others:
            return None
        expected = describe(handle, list(others.values()))
        code = f"___describe({found.name}, [{', '.join(source.name for source in others)}]) == ___expected"

        def add(builder: Any, guard: object) -> None:
            names = _get_closure_vars() | {"___describe": describe, "___expected": expected}
            builder.add_python_lambda_leaf_guard_to_root([code], ["other inputs alias the optimizer"], names)

        install_guard(found.make_guard(add))
        return expected

    def untie_gradients(self) -> None:
        """Lets the finished graph take new gradients for parameters that it found as keys of a dictionary.

        Dynamo ties a graph to the identity of such a key, and of its attributes unless it knows them for
        gradients. So a function that has read `optimizer.state` would compile again at every step.
        """
        guards, sizes = self._output.guards, self._output.input_source_to_sizes_strides
        earlier = list(guards)
        guards.inner.clear()
        for guard in earlier:
            source: Any = guard.originating_source
            is_gradient = type(source) is AttrSource and source.member == "grad" and source.is_dict_key()
            if is_gradient and guard.create_fn_name() == "TENSOR_MATCH" and source in sizes:
                guard = replace(guard, originating_source=GradSource(source.base), _hash=None)
                sizes[guard.originating_source] = sizes[source]
            guards.inner.add(guard)

    def at_end(self, finalize: Callable[[GraphModule], None]) -> None:
        """Calls it with the finished graph, before a back end gets that."""
        self._output.add_graph_finalizer(finalize)

    def restart_at_end_if(self, learned_more: Callable[[], bool]) -> None:
        """Asks once the whole function has been seen, and traces it again on a yes."""

        def finalize(graph: object) -> None:
            if learned_more():
                self._translator.speculation_log.clear()  # the next pass takes other branches
                raise RestartAnalysis(restart_reason="the optimizer step must declare more of its tensors")

        self.at_end(finalize)
