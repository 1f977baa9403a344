"""Keeps a hook on each of an optimizer's parameters, and knows which of them may be updated early."""

from collections.abc import Callable, Iterable
from operator import is_
from weakref import WeakMethod

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from optim_compile.adapters import autograd, core
from optim_compile.runtime import memory

from . import refusals
from .stand_ins import FreedGradient, Refuse


class _Hook:
    """Parameters outlive their optimizer, so this must not keep it alive."""

    def __init__(self, on_gradient: Callable[[Tensor], None]) -> None:
        self.target = WeakMethod(on_gradient)

    @core.never_traced
    def __call__(self, param: Tensor) -> None:
        if on_gradient := self.target():
            on_gradient(param)


def _can_have_gradient(param: Tensor) -> bool:
    return not is_lazy(param) and (param.is_floating_point() or param.is_complex()) and param.is_leaf


def _register(param: Tensor, hook: _Hook) -> RemovableHandle:
    """Torch refuses a hook on a frozen parameter, but keeps one that is there for when it thaws."""
    required, param.requires_grad = param.requires_grad, True
    try:
        return param.register_post_accumulate_grad_hook(hook)
    finally:
        param.requires_grad = required


def _addresses(params: list[Tensor]) -> list[int]:
    try:
        return list(map(Tensor.data_ptr, params))
    except (RuntimeError, ValueError):
        return [param.data_ptr() if memory.has_address(param) else 0 for param in params]


def _sharing_memory(params: list[Tensor]) -> set[int]:
    spans = (span for param in params for span in memory.spans_of([param], id(param), is_written=True))
    return memory.overlapping_owners(spans)


class Members:
    """It knows a parameter by its id, which stays good because it holds them all."""

    def __init__(self, on_gradient: Callable[[Tensor], None], exclude: Iterable[Tensor]) -> None:
        self.params: list[Tensor] = []
        self.positions: dict[int, int] = {}  # It has only those that may be updated before `step`.
        self._hook, self._excluded = _Hook(on_gradient), list(exclude)
        self._handles: dict[int, RemovableHandle] = {}
        self._addresses: list[int] = []
        self._stand_ins: dict[int, FreedGradient] = {}

    def __del__(self) -> None:
        self.release_all()

    def follow(self, params: list[Tensor]) -> None:
        """Catches up with parameters that have been added, replaced or moved."""
        addresses = _addresses(params)
        if addresses == self._addresses and all(map(is_, params, self.params)):
            return
        refusals.check_whole(params)
        hookable = {id(param): param for param in params if _can_have_gradient(param)}
        new = [param for key, param in hookable.items() if key not in self._handles]
        if any(isinstance(hook, _Hook) for param in new for hook in autograd.accumulation_hooks(param)):
            raise refusals.refusal(
                "already updates one of these parameters. Remove that handle first", ValueError
            )
        self._release([param for param in self.params if id(param) not in hookable])
        self._handles |= {id(param): _register(param, self._hook) for param in new}
        # An update of one would move the other, whose gradient may be yet to come.
        waiting = _sharing_memory(params).union(map(id, self._excluded))
        self.positions = {id(param): at for at, param in enumerate(params) if id(param) not in waiting}
        self.params, self._addresses, self._stand_ins = params, addresses, {}

    def runs_last(self, param: Tensor) -> bool:
        """If not, another hook has yet to see the gradient that has just arrived."""
        return autograd.accumulation_hooks(param)[-1] is self._hook

    def free_gradient(self, position: int, refuse_for: Callable[[int], Refuse]) -> None:
        param, stand_in = self.params[position], self._stand_ins.get(position)
        grad = param.grad
        assert grad is not None
        if stand_in is None or stand_in.dtype is not grad.dtype or stand_in.shape != grad.shape:
            stand_in = self._stand_ins[position] = FreedGradient.standing_for(grad, refuse_for(position))
        param.grad = stand_in

    def _release(self, params: list[Tensor]) -> None:
        for param in params:
            if handle := self._handles.pop(id(param), None):
                handle.remove()
                if type(param.grad) is FreedGradient:
                    param.grad = None

    def release_all(self) -> None:
        self._release(self.params)
        self.params, self.positions, self._addresses, self._stand_ins = [], {}, [], {}
