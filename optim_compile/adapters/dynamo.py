"""Private APIs of Dynamo. Importing this imports Dynamo, as constructing any torch optimizer does."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from types import CodeType, FunctionType
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch._dynamo import config, utils
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.utils import counters
from torch._dynamo.variables.builder import VariableBuilder

_copies = count()
_GRAD_MODE_SWITCH = torch._C._set_grad_enabled


def graph_count() -> int:
    """Graphs that Dynamo has compiled in this process, recompiles included."""
    return counters["stats"]["unique_graphs"]


def graph_break_count() -> int:
    return sum(counters["graph_break"].values())


def trace_as_plain_object(cls: type) -> None:
    """Keeps Dynamo's special treatment of optimizers from this one class.

    That treatment guards on the optimizer's id and on every parameter's address, and writes
    `capturable=True` into the user's groups.
    """
    builder: Any = VariableBuilder
    for trace_numpy in (False, True):
        builder._type_dispatch_impl(trace_numpy)[cls] = builder.wrap_user_defined


def compile_whole(function: Any, backend: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as one graph or an error, with a cache of its own and ops as they were written."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(_copies)}")
    compiled = torch.compile(FunctionType(code, function.__globals__), backend=backend, fullgraph=True)
    settings = config._make_closure_patcher(
        enable_dynamo_decompositions=False,
        capture_scalar_outputs=True,
        use_numpy_random_stream=True,  # or NumPy's random numbers would come from torch's generator
        recompile_limit=64,
        suppress_errors=False,
    )

    def call(*args: Any) -> Any:
        restore = settings()
        try:
            return compiled(*args)
        finally:
            restore()

    return call


@contextmanager
def indexed_keys(state: dict[Any, Any]) -> Iterator[None]:
    """Compiled code finds the n-th key of a dict by walking there, which for all of them is quadratic."""
    keys, walk = list(state), utils.dict_keys_getitem

    def look_up(mapping: Any, position: int) -> Any:
        return keys[position] if mapping is state and len(state) == len(keys) else walk(mapping, position)

    with patch.object(utils, "dict_keys_getitem", look_up):
        yield


def is_bypassed() -> bool:
    """Dynamo does not trace under a dispatch mode, and here that is no reason to give up for good."""
    return torch._C._len_torch_dispatch_stack() > 0


def makes_tensor_from_data(target: Any) -> bool:
    return target is torch.tensor or target is torch._refs.tensor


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

    def input_tensors(self) -> list[torch.Tensor]:
        examples = (argument.example for argument in self._output.graphargs)
        return [example for example in examples if isinstance(example, torch.Tensor)]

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

    def restart_at_end_if(self, learned_more: Callable[[], bool]) -> None:
        """Asks once the whole function has been seen, and traces it again on a yes."""

        def finalize(graph: object) -> None:
            if learned_more():
                self._translator.speculation_log.clear()  # the next pass takes other branches
                raise RestartAnalysis(restart_reason="the optimizer step must declare more of its tensors")

        self._output.add_graph_finalizer(finalize)
