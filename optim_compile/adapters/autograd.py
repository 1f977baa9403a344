"""Private APIs of autograd: what a hook can learn about the backward pass that calls it."""

import inspect
import sys
from collections.abc import Callable, Iterable
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import _engine_run_backward

# Each backward pass has its own number, also one that is nested in another. Outside of any it is -1.
current_pass_number: Callable[[], int] = torch._C._current_graph_task_id
without_autocast = torch._C._DisableAutocast
no_torch_function = torch._C._disabled_torch_function_impl

_CALLS_ENGINE = _engine_run_backward.__code__
_CALLS_FUNCTION = {
    method.__code__ for method in vars(BackwardCFunction).values() if inspect.isfunction(method)
}
_NOTE = "_optim_compile_backward_call"


def _names_backward(code: CodeType) -> bool:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return "backward" in code.co_names or any(map(_names_backward, inner))


@lru_cache(maxsize=1024)
def _is_reentrant(node_type: Any) -> bool:
    """Whether such a node runs a backward pass of its own, through a graph that does not exist yet."""
    if not issubclass(node_type, BackwardCFunction):
        return False
    code = getattr(inspect.unwrap(node_type._forward_cls.backward), "__code__", None)
    return code is None or _names_backward(code)


def _count_reentrant_nodes(roots: Iterable[Any]) -> int:
    starts: set[Any] = {root.grad_fn if isinstance(root, Tensor) else root.node for root in roots}
    nodes = list(starts - {None})
    seen = {None, *nodes}
    for node in nodes:  # The list grows on the way.
        for following, _ in node.next_functions:
            if following not in seen:
                seen.add(following)
                nodes.append(following)
    return sum(map(_is_reentrant, map(type, nodes)))


class BackwardCall:
    """One call of `backward` by the user, with all the passes that are nested in it. It holds no graph."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.reentrant_nodes = _count_reentrant_nodes(roots)


def _call_in(frame: FrameType) -> BackwardCall:
    """The engine tells a hook nothing of the outer graph, so the roots are read from the caller's frame."""
    variables = frame.f_locals
    if _NOTE not in variables:
        variables[_NOTE] = BackwardCall(variables[_CALLS_ENGINE.co_varnames[0]])
    return variables[_NOTE]


def _search_stack(frame: FrameType | None) -> tuple[FrameType | None, bool]:
    """The frame that began the outermost pass, if this stack has it, and whether a custom node is running."""
    outermost, is_nested = None, False
    while frame is not None:
        if frame.f_code is _CALLS_ENGINE:
            outermost = frame
        elif frame.f_code in _CALLS_FUNCTION:
            outermost, is_nested = None, True
        frame = frame.f_back
    return outermost, is_nested


def running_calls() -> tuple[list[BackwardCall], bool]:
    """The calls to which the running hook may belong, and whether its own pass is a nested one.

    On a CPU there is one. A card's hooks run in another thread, and then any thread's call may be theirs.
    """
    own, is_nested = _search_stack(sys._getframe(1))
    frames = [own] if own else [_search_stack(frame)[0] for frame in sys._current_frames().values()]
    return [_call_in(frame) for frame in frames if frame], is_nested


def accumulation_hooks(param: Tensor) -> list[Callable[..., None]]:
    """In the order in which they run."""
    return list((param._post_accumulate_grad_hooks or {}).values())


def current_stream(tensor: Tensor) -> int:
    """That of the tensor's card, or 0."""
    return torch._C._cuda_getCurrentRawStream(tensor.get_device()) if tensor.is_cuda else 0


def tensor_without_memory(cls: type, like: Tensor) -> Any:
    """`cls` has to define `__torch_dispatch__`."""
    make: Any = Tensor._make_wrapper_subclass
    return make(cls, like.shape, dtype=like.dtype, device=like.device)


def has_scaled(scaler: Any) -> bool:
    return scaler.is_enabled() and scaler._scale is not None


def is_scaling_for(scaler: Any, optimizer: object) -> bool:
    """Whether a `GradScaler` has begun to unscale or step this optimizer since its last `update`."""
    return id(optimizer) in scaler._per_optimizer_states
