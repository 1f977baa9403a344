"""Private APIs of Dynamo. Importing this imports Dynamo, as constructing any torch optimizer does."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from itertools import count
from types import CodeType, FunctionType
from typing import Any, NamedTuple
from unittest.mock import patch

import filelock  # noqa: F401  (see the fork handlers below)
import torch
from torch._dynamo import config, optimize, utils
from torch._dynamo.codegen import PyCodegen
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import counters
from torch._dynamo.variables.builder import VariableBuilder
from torch._guards import Source
from torch.fx import GraphModule

_copies = count()
_GRAD_MODE_SWITCH = torch._C._set_grad_enabled
_SETTINGS = {
    "enable_dynamo_decompositions": False,
    "capture_scalar_outputs": True,
    "use_numpy_random_stream": True,  # or NumPy's random numbers would come from torch's generator
    "recompile_limit": 64,
    "suppress_errors": False,
}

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


def compile_whole(
    function: Any,
    backend: Callable[..., Any],
    while_tracing: Callable[[], AbstractContextManager[None]] = nullcontext,
) -> Callable[..., Any]:
    """`function` as one graph or an error, with a cache of its own and ops as they were written."""
    context: Any = optimize(backend, nopython=True)
    converter = context.callback._torchdynamo_orig_backend
    stock: Any = type(converter)

    # Dynamo calls its converter with the compile lock held, so no other thread traces with these settings.
    def convert(*args: object, **kwargs: object) -> Any:
        with config.patch(_SETTINGS), _calling_key_at(), while_tracing():
            return stock.__call__(*args, **kwargs)

    converter.__class__ = type(stock.__name__, (stock,), {"__call__": convert})
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_copies)}")
    compiled = context(FunctionType(code, function.__globals__))

    def call(*args: object) -> Any:
        try:
            return compiled(*args)
        except RuntimeError as error:
            if not str(error).startswith("Detected that you are using FX"):
                raise
        # Some versions refuse to start while any thread traces with FX, so wait for that one.
        with compile_lock:
            return compiled(*args)

    return call


# The dict that this thread's step walks, and its keys.
_indexed: ContextVar[tuple[object, Sequence[object]]] = ContextVar("indexed", default=(None, ()))


def key_at(mapping: dict[Any, Any], position: int) -> object:
    state, keys = _indexed.get()
    is_indexed = mapping is state and len(mapping) == len(keys)
    return keys[position] if is_indexed else utils.dict_keys_getitem(mapping, position)


skip_code(key_at.__code__)  # Generated code calls it while Dynamo is on.


def _calling_key_at() -> AbstractContextManager[object]:
    """Code that is generated inside calls `key_at` in place of Dynamo's function."""
    stock = PyCodegen.load_import_from

    def load(codegen: PyCodegen, module: str, name: str) -> None:
        is_walk = (module, name) == (utils.__name__, "dict_keys_getitem")
        stock(codegen, *((__name__, key_at.__name__) if is_walk else (module, name)))

    return patch.object(PyCodegen, "load_import_from", load)


@contextmanager
def indexed_keys(state: dict[Any, Any]) -> Iterator[None]:
    """Compiled code finds the n-th key of a dict by walking there, which for all of them is quadratic."""
    token = _indexed.set((state, list(state)))
    try:
        yield
    finally:
        _indexed.reset(token)


def is_bypassed() -> bool:
    """Dynamo does not trace under a dispatch mode, and here that is no reason to give up for good."""
    return torch._C._len_torch_dispatch_stack() > 0


def makes_tensor_from_data(target: object) -> bool:
    return target is torch.tensor or target is torch._refs.tensor


def resizes_storage(graph: torch.fx.Graph) -> bool:
    return any("resize_storage_bytes_" in str(node.target) for node in graph.nodes)


def is_wrapped_input(node: torch.fx.Node) -> bool:
    """A changing Python float enters a graph as a tensor."""
    return bool(getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False))


def is_wrapped_output(node: torch.fx.Node) -> bool:
    """It leaves as one too. That node is made as the outermost frame returns, so no user's frame is on it."""
    return node.target is torch.scalar_tensor and (node.meta.get("stack_trace") or "").count('File "') == 1


class Break(NamedTuple):
    """Why Dynamo stopped. It holds no frame, and so no tensor."""

    kind: str
    explanation: str
    frames: list[tuple[str, int]]  # the user's, from the outermost
    message: str

    @classmethod
    def of(cls, error: BaseException) -> "Break":
        message = str(error).strip() or type(error).__name__
        kind = message.partition("\n")[0].removeprefix(
            "Consider annotating your code using torch._check*(). "
        )
        explanation = re.search(r"Explanation: (.*)", message)
        frames = [(frame.filename, frame.lineno) for frame in getattr(error, "real_stack", None) or ()]
        return cls(kind.partition(" (unhinted")[0], explanation[1] if explanation else "", frames, message)

    def __str__(self) -> str:
        place = " at {}:{}".format(*self.frames[-1]) if self.frames else ""
        return f"Dynamo cannot trace it{place}: {self.kind}"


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
