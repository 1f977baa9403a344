"""`compile`: turns an optimizer's step into a kernel, in place."""

import warnings
from collections.abc import Mapping
from functools import cache
from typing import Any, Literal, TypeVar

import torch
from torch.optim import Optimizer
from typing_extensions import Unpack

from optim_compile import optimizers
from optim_compile.adapters import core
from optim_compile.adapters.stock_steps import StepCode, has_attributes
from optim_compile.errors import FallbackError, FallbackWarning
from optim_compile.frontend.inner_optimizers import inner_optimizers
from optim_compile.frontend.optimizer import SteppedOptimizer, bypasses_our_step, options_of, stepper_of
from optim_compile.frontend.other_methods import guards_for
from optim_compile.frontend.subclass_stepper import SubclassStepper, interposer
from optim_compile.frontend.wrapper_stepper import SoleWrapperStepper, WrapperStepper, have_same_parameters
from optim_compile.frontend.wrappers import rebind, rebind_before_scaling, unwrapped
from optim_compile.recording.traced_stepper import TracedStepper
from optim_compile.rules.options import OptionKeywords, StepOptions
from optim_compile.rules.rule import Rule
from optim_compile.runtime.checks import checks
from optim_compile.runtime.kernels import BACKENDS
from optim_compile.step.method_code import methods_naming, stepping_methods
from optim_compile.step.stepper import CompileSettings, Stepper, groups_of, inside

from .base import RuleOptimizer, stepper_for

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)

_COUNTERPARTS: dict[type, Any] = {
    getattr(torch.optim, name): getattr(optimizers, name)
    for name in optimizers.__all__
    if hasattr(torch.optim, name)
}
_step_codes: dict[type[Optimizer], StepCode] = {}


def _step_code(cls: type[Optimizer]) -> StepCode:
    code = _step_codes.get(cls)
    if code is None or not has_attributes(code.attributes):
        stock = next((base for base in cls.__mro__ if base in _COUNTERPARTS), None)
        code = _step_codes[cls] = StepCode(cls, stock)
    return code


def rule_of(cls: type[Optimizer]) -> Rule | None:
    """Without the options. For a stock class it is that of ours, unless its step has been patched."""
    if issubclass(cls, RuleOptimizer):
        return cls.rule
    code = _step_code(getattr(cls, "_uncompiled", None) or cls)
    return getattr(_COUNTERPARTS[code.stock], "rule", None) if code.stock and code.is_stock else None


@cache
def _inherited_stock(cls: type) -> Any:
    """The `torch.optim` class whose step a method of `cls` may reach through `super()`, or None."""
    stock = _step_code(cls).stock
    if stock is None or issubclass(cls, SteppedOptimizer):
        return None
    return stock if methods_naming(cls.__mro__[: cls.__mro__.index(stock)], "super", "step") else None


def _wrapper_stepper(
    optimizer: SteppedOptimizer, settings: CompileSettings, held: list[Optimizer]
) -> Stepper:
    """Compiles the inner optimizers on the way."""
    for inner in held:
        own = getattr(stepper_of(unwrapped(inner)), "settings", None) or CompileSettings()
        backend: Any = settings.backend or own.backend
        with inside(optimizer):
            compile(inner, strict=settings.strict or own.strict, backend=backend)
    is_sole = len(held) == 1 and stepper_of(unwrapped(held[0])) and have_same_parameters(optimizer, held[0])
    kind = SoleWrapperStepper if is_sole else WrapperStepper
    return kind(optimizer, settings, optimizer._uncompiled.step, held)


def _foreign_stepper(optimizer: SteppedOptimizer, settings: CompileSettings) -> Stepper:
    """That of our class which does exactly what this one's step does now, or else one around its Python."""
    base = optimizer._uncompiled
    code, stock, held = _step_code(base), _inherited_stock(base), inner_optimizers(optimizer)
    helpers, attributes, inherits_stock = code.helpers, code.attributes, False
    if stock is not None and not code.is_stock:
        inherited = _step_code(stock)
        helpers = inherited.helpers
        overrides = [item for name in helpers for item in (base, name, getattr(base, name))]
        attributes = [*attributes, *inherited.attributes, *overrides]
        inherits_stock = inherited.is_stock and all(getattr(base, x) is getattr(stock, x) for x in helpers)
    is_unshadowed = vars(optimizer).keys().isdisjoint(helpers)  # An instance can replace a helper too.
    may_wrap = False
    if code.stock and code.is_stock and is_unshadowed:
        stepper = stepper_for(_COUNTERPARTS[code.stock], optimizer, settings)
    elif stock and inherits_stock and is_unshadowed:
        inner = stepper_for(_COUNTERPARTS[stock], optimizer, settings)
        stepper = SubclassStepper(optimizer, settings, base.step, inner)
    elif (may_wrap := bool(stepping_methods(base))) and held:
        stepper = _wrapper_stepper(optimizer, settings, held)
    else:
        stepper = TracedStepper(optimizer, settings, base.step)

    def is_current(own: Optimizer) -> bool:
        if may_wrap and inner_optimizers(own) != held:
            return False
        is_as_shadowed = not helpers or own.__dict__.keys().isdisjoint(helpers) is is_unshadowed
        return is_as_shadowed and checks().has_attributes(attributes)

    stepper.is_current = is_current
    return stepper


def restore_compiled(
    base: type, strict: bool, backend: str | None, options: StepOptions | Mapping[str, Any]
) -> Optimizer:
    """A compiled optimizer without groups or state. Pickles name this function, and then fill those in."""
    optimizer: Any = Optimizer.__new__(_compiled_class(base))
    optimizer._attach(optimizer._new_stepper(CompileSettings(strict, backend)))
    optimizer._stepper.configure(StepOptions.of(options))
    return optimizer


restore_compiled.__module__ = "optim_compile"


def _reduce(optimizer: Any, protocol: int) -> tuple[Any, ...]:
    state, stepper = optimizer.__getstate__(), optimizer._stepper
    if isinstance(
        state, dict
    ):  # Some classes save all their attributes, but each copy makes its own stepper.
        state = {key: value for key, value in state.items() if key != "_stepper"}
    return restore_compiled, (optimizer._uncompiled, *stepper.settings, stepper.options), state


@cache
def _compiled_class(base: Any) -> type[SteppedOptimizer]:
    namespace = {
        "_uncompiled": base,
        "__reduce_ex__": _reduce,
        "__doc__": base.__doc__,
        "__module__": __name__,
    }
    metaclass: Any = type(base)
    if issubclass(base, SteppedOptimizer):
        return metaclass(base.__name__, (base,), namespace)
    namespace |= {"_new_stepper": _foreign_stepper, "_step_supports_amp_scaling": rebind_before_scaling}
    stock = _inherited_stock(base)
    between = () if stock is None else (interposer(stock),)
    # The base comes first: `__class__` can be assigned only if the two have one memory layout.
    return metaclass(base.__name__, (base, *between, SteppedOptimizer), namespace | guards_for(base))


def _change_class(optimizer: Any, base: type, settings: CompileSettings, options: StepOptions) -> None:
    before, optimizer.__class__ = type(optimizer), _compiled_class(base)
    try:
        optimizer._replace_stepper(settings, options)
    except BaseException:
        optimizer.__class__ = before
        raise
    if optimizer._has_own_step:
        vars(optimizer).pop("step", None)  # This is a scheduler's wrapper, which is bound to the old step.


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
    step_options = options_of(optimizer).changed(options)
    if getattr(optimizer, "defaults", {}).get("differentiable"):
        reason = "a kernel cannot be differentiated, and it has differentiable=True"
    elif has_foreign_step(optimizer):
        reason = "something has replaced `step` on this instance; compile it before that"
    elif bypasses_our_step(base):
        reason = "its `step` replaces ours, and never calls `super().step()`"
    else:
        _change_class(optimizer, base, CompileSettings(strict, backend), step_options)
        rebind(outer)
        return outer
    message = f"{base.__name__} stays eager: {reason}"
    if step_options != options_of(optimizer):
        raise ValueError(f"{base.__name__} cannot take {', '.join(options)}: {reason}")
    if stepper_of(optimizer) is None and (names := _options_in_groups(optimizer)):
        raise ValueError(f"{base.__name__} cannot take {', '.join(names)} in a group: {reason}")
    if strict:
        raise FallbackError(message)
    warnings.warn(message, FallbackWarning, stacklevel=2)
    return outer


def _options_in_groups(optimizer: Optimizer) -> list[str]:
    stepper = Stepper(optimizer, None)
    return sorted({name for group in groups_of(optimizer) for name in stepper.overrides_of(group)})


def has_foreign_step(optimizer: Optimizer) -> bool:
    """Whether something other than a scheduler has replaced `step` on the instance."""
    step = vars(optimizer).get("step")
    if step is None or not core.is_scheduler_wrapper(step):
        return step is not None
    return core.without_scheduler(step) is not core.without_hooks(type(optimizer).step)
