"""`compile`: turns an optimizer's step into a kernel, in place."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from typing import Any, Literal, TypeVar

import torch
from torch.optim import Optimizer
from typing_extensions import Unpack

from . import optimizers
from .adapters import core
from .adapters.stock_steps import StepCode
from .errors import FallbackError, FallbackWarning
from .frontend.checkpoints import refuse_cast_state
from .frontend.optimizer import ManagedStep
from .frontend.stepping import RuleStep
from .frontend.wrappers import rebind, unwrapped
from .recording.traced_stepper import TracedStep
from .rules.options import NO_OPTIONS, OptionKeywords
from .rules.rule import Rule
from .runtime.kernels import BACKENDS
from .step.kernel_path import Options
from .step.procedure_stepper import ProcedureStep

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)

_COUNTERPARTS: dict[type, Any] = {
    getattr(torch.optim, name): getattr(optimizers, name)
    for name in optimizers.__all__
    if hasattr(torch.optim, name)
}


_step_codes: dict[type[Optimizer], StepCode] = {}


def _implementation(cls: type[Optimizer], attributes: Iterable[str] = ()) -> Any:
    """Our class that does exactly what this one's step does now, or else that step itself.

    `attributes` are those of an instance, where a helper of the step can be replaced too.
    """
    code = _step_codes.get(cls)
    if code is None or not code.is_current():
        stock = next((base for base in cls.__mro__ if base in _COUNTERPARTS), None)
        code = _step_codes[cls] = StepCode(cls, stock)
    if code.stock and code.is_stock and code.helpers.isdisjoint(attributes):
        return _COUNTERPARTS[code.stock]
    return core.without_hooks(code.step)


def rule_of(cls: type[Optimizer]) -> Rule | None:
    return getattr(cls if issubclass(cls, RuleStep) else _implementation(cls), "rule", None)


def _blank(base: type, options: Options) -> Optimizer:
    """Pickles name this function and `Options`."""
    cls: Any = _compiled_class(base, options)
    return cls.__new__(cls)


def _compiled_class(base: Any, options: Options, attributes: Iterable[str] = ()) -> type:
    return _class_for(
        base, options, None if issubclass(base, ManagedStep) else _implementation(base, attributes)
    )


def _follow_patches(optimizer: Any) -> bool:
    """Changes the class again if a patch on its step has come or gone since. Returns whether it did."""
    cls = type(optimizer)
    if _implementation(cls._uncompiled, vars(optimizer)) is cls._implementation:
        return False
    if "_uncompiled" not in vars(cls):
        raise RuntimeError(
            f"the step of {cls._uncompiled.__name__} has changed since {cls.__name__} was derived"
        )
    options = replace(cls._compile_options, step=optimizer._step_options)
    _change_class(optimizer, _compiled_class(cls._uncompiled, options, vars(optimizer)))
    return True


def _step_untraced(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], compiled: bool) -> Any:
    _follow_patches(optimizer)
    return ManagedStep._step_untraced(optimizer, args, kwargs, compiled)


@cache
def _class_for(base: type[Optimizer], options: Options, ours: Any) -> type:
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
    namespace |= {
        "_implementation": staticmethod(ours),
        "_follow_patches": _follow_patches,
        "_step_untraced": _step_untraced,
    }
    if ours not in _COUNTERPARTS.values():
        return metaclass(base.__name__, (base, TracedStep), namespace)
    if issubclass(ours, RuleStep):
        return metaclass(base.__name__, (base, RuleStep), namespace | {"rule": ours.rule})
    return metaclass(base.__name__, (base, ProcedureStep), namespace | {"procedure": ours.procedure})


def _change_class(optimizer: Any, cls: Any) -> None:
    attributes, options = vars(optimizer), cls._compile_options.step
    cls._refuse(options)
    refuse_cast_state(optimizer, options, getattr(optimizer, "_step_options", NO_OPTIONS))
    attributes["_step_options"] = getattr(optimizer, "_step_options", NO_OPTIONS)
    earlier = attributes.get("_runtime") if isinstance(optimizer, RuleStep) else None
    optimizer.__class__ = cls
    optimizer._attach_runtime()
    optimizer._set_options(options)
    if earlier is not None and isinstance(optimizer, RuleStep):
        optimizer._runtime.unstarted = earlier.unstarted
    elif earlier is not None:
        for state in earlier.unstarted.values():  # Any other step would take it for state that has begun.
            state.clear()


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
        cls = _compiled_class(base, Options(strict, backend, step_options), vars(optimizer))
        _change_class(optimizer, cls)
        if "step" in vars(cls):
            vars(optimizer).pop("step", None)  # a scheduler's wrapper, bound to the old step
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
