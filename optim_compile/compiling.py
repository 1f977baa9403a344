"""`compile`: turns an optimizer's step into a kernel, in place."""

import warnings
from dataclasses import replace
from functools import cache
from typing import Any, Literal, TypeVar

import torch
from torch.optim import Optimizer
from typing_extensions import Unpack

from . import optimizers
from .adapters import core
from .errors import FallbackError, FallbackWarning
from .managed import ManagedStep
from .options.settings import NO_OPTIONS, OptionKeywords
from .procedures.stepping import ProcedureStep
from .reroll.stepping import TracedStep
from .rule import Rule
from .runtime.engine import Options
from .runtime.kernels import BACKENDS
from .stepping import RuleStep
from .wrappers import rebind, unwrapped

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)

_COUNTERPARTS: dict[type, Any] = {
    getattr(torch.optim, name): getattr(optimizers, name)
    for name in optimizers.__all__
    if hasattr(torch.optim, name)
}


def _counterpart(cls: type[Optimizer]) -> Any:
    """Our class that does exactly what this one's step does, if we have one."""
    stock: Any = next((base for base in cls.__mro__ if base in _COUNTERPARTS), None)
    if stock is None or core.without_hooks(cls.step) is not core.without_hooks(stock.step):
        return None
    # The private methods that a stock step calls are part of it.
    helpers = (name for name in dir(stock) if name.startswith("_") and not hasattr(Optimizer, name))
    return _COUNTERPARTS[stock] if all(getattr(cls, n) is getattr(stock, n) for n in helpers) else None


def rule_of(cls: type[Optimizer]) -> Rule | None:
    return getattr(cls if issubclass(cls, RuleStep) else _counterpart(cls), "rule", None)


def _blank(base: type, options: Options) -> Optimizer:
    """Pickles name this function and `Options`."""
    cls: Any = _compiled_class(base, options)
    return cls.__new__(cls)


@cache
def _compiled_class(base: type[Optimizer], options: Options) -> type:
    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        state = self.__getstate__()
        if isinstance(state, dict):  # some classes save all their attributes; each copy makes its own runtime
            state = {key: value for key, value in state.items() if key != "_runtime"}
        return _blank, (base, replace(options, step=self._step_options)), state

    namespace = {
        "_compile_options": options,
        "_step_options": options.step,
        "_uncompiled": base,
        "__reduce_ex__": reduce,
        "__doc__": base.__doc__,
        "__module__": __name__,
    }
    metaclass: Any = type(base)
    # The base comes first: `__class__` can be assigned only if the two have one memory layout.
    if issubclass(base, ManagedStep):
        return metaclass(base.__name__, (base,), namespace)
    ours = _counterpart(base)
    if ours is None:
        return metaclass(base.__name__, (base, TracedStep), namespace)
    if issubclass(ours, RuleStep):
        return metaclass(base.__name__, (base, RuleStep), namespace | {"rule": ours.rule})
    return metaclass(base.__name__, (base, ProcedureStep), namespace | {"procedure": ours.procedure})


def _change_class(optimizer: Any, cls: Any) -> None:
    attributes, options = vars(optimizer), cls._compile_options.step
    cls._refuse(options)
    attributes["_step_options"] = getattr(optimizer, "_step_options", NO_OPTIONS)
    earlier = attributes.get("_runtime") if isinstance(optimizer, RuleStep) else None
    optimizer.__class__ = cls
    optimizer._attach_runtime()
    optimizer._set_options(options)
    if earlier is not None:
        optimizer._runtime.unstarted = earlier.unstarted
    if "step" in vars(cls):
        attributes.pop("step", None)  # a scheduler's wrapper, bound to the old step


def compile(
    optimizer: AnyOptimizer,
    *,
    strict: bool = False,
    backend: Literal["cpp", "triton"] | None = None,
    **options: Unpack[OptionKeywords],
) -> AnyOptimizer:
    """Makes `optimizer.step` run as a generated kernel, and returns the same optimizer.

    With `strict`, a step that would run any parameter eagerly raises `FallbackError` instead.
    `backend` defaults to C++ for CPU tensors and Triton for CUDA tensors; "triton" runs CPU tensors
    in Triton's interpreter, which is for tests. `options` are added to those that it has.
    """
    outer, optimizer = optimizer, unwrapped(optimizer)
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"compile() takes a torch.optim.Optimizer instance, not {optimizer!r}")
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"backend must be one of {sorted(BACKENDS)} or None, not {backend!r}")
    base = vars(type(optimizer)).get("_uncompiled", type(optimizer))
    step_options = getattr(optimizer, "_step_options", NO_OPTIONS).changed(options)
    if getattr(optimizer, "defaults", {}).get("differentiable"):
        reason = "a kernel cannot be differentiated, and it has differentiable=True"
    elif has_foreign_step(optimizer):
        reason = "something has replaced `step` on this instance; compile it before that"
    else:
        _change_class(optimizer, _compiled_class(base, Options(strict, backend, step_options)))
        rebind(outer)
        return outer
    message = f"{base.__name__} stays eager: {reason}"
    if step_options != getattr(optimizer, "_step_options", NO_OPTIONS):
        raise ValueError(f"{base.__name__} cannot take {', '.join(options)}: {reason}")
    if strict:
        raise FallbackError(message)
    warnings.warn(message, FallbackWarning, stacklevel=2)
    return outer


def has_foreign_step(optimizer: Optimizer) -> bool:
    """Whether something other than a scheduler has replaced `step` on the instance."""
    step = vars(optimizer).get("step")
    if step is None or not core.is_scheduler_wrapper(step):
        return step is not None
    return core.without_hooks(step.__wrapped__) is not core.without_hooks(type(optimizer).step)
