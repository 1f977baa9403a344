"""A copy of an optimizer and of all that it holds, which can be stepped without touching the original."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from optim_compile.adapters import core
from optim_compile.frontend.inner_optimizers import inner_optimizers
from optim_compile.frontend.optimizer import SteppedOptimizer, options_of, stepper_of
from optim_compile.optimizers.compiling import compile, has_foreign_step, rule_of
from optim_compile.rules.options import NO_OPTIONS
from optim_compile.step.stepper import CompileSettings

from ..harness.trial import Trial, needs_closure, params_of, seeded, with_inner_optimizers
from .schedules import CompiledAs, Course, Memo


def _copy_parameter(param: Tensor, memo: Memo) -> None:
    """Unlike a parameter's own `deepcopy`, this keeps strides, shared memory and the gradient."""
    if torch.nn.parameter.is_lazy(param):
        copy.deepcopy(param, memo)
    elif id(param) not in memo:
        data = copy.deepcopy(param.detach(), memo)
        new = memo[id(param)] = Parameter(data) if isinstance(param, Parameter) else data
        vars(new).update(vars(param))
        new.requires_grad_(param.requires_grad)
        if param.is_leaf and param.grad_dtype is not param.dtype:
            new.grad_dtype = param.grad_dtype
        new.grad = None if param.grad is None else copy.deepcopy(param.grad.detach(), memo)


def _is_own(hook: object, cls: type) -> bool:
    """Whether it is a method of the optimizer's class. Any other hook might reach the user's model."""
    owner = getattr(hook, "__qualname__", "").rpartition(".")[0]
    return any(owner == base.__qualname__ for base in cls.__mro__)


def replicate(optimizer: Optimizer, memo: Memo) -> Optimizer:
    """Returns an uncompiled copy. `deepcopy` would keep only the groups, the state and the defaults."""
    cls = vars(type(optimizer)).get("_uncompiled", type(optimizer))
    replica = memo[id(optimizer)] = cls.__new__(cls)
    for param in params_of(optimizer):
        _copy_parameter(param, memo)
    attributes = {name: value for name, value in vars(optimizer).items() if name not in ("_stepper", "step")}
    for held in (*attributes.values(), *inner_optimizers(optimizer)):
        if isinstance(held, Optimizer) and id(held) not in memo:
            replicate(held, memo)
    for name, value in attributes.items():
        if name.startswith("_optimizer_") and name.endswith("_hooks"):
            attributes[name] = OrderedDict(item for item in value.items() if _is_own(item[1], cls))
    vars(replica).update(copy.deepcopy(attributes, memo))
    if isinstance(replica, SteppedOptimizer):
        replica._set_options(options_of(optimizer), before=options_of(optimizer))
        replica._stepper.after_loading(replica)
    if has_foreign_step(optimizer):
        replica.step = partial(cls.step, replica)
    return replica


def _blank_gradient(param: Tensor, dtype: torch.dtype, is_sparse: bool) -> Tensor:
    if not is_sparse or not param.dim():
        return torch.empty_like(param, dtype=dtype)
    rows = torch.arange(0, len(param), 4, device=param.device)
    return torch.sparse_coo_tensor(
        rows[None], param.detach()[rows].to(dtype), param.shape, check_invariants=True
    )


def usual_gradients(params: list[Tensor]) -> bytes:
    """Which parameters have a gradient, or before any backward pass, which will."""
    present = bytes(param.grad is not None for param in params)
    return present if any(present) else bytes(param.requires_grad for param in params)


def _gradient_setter(optimizer: Optimizer, pattern: Sequence[bytes]) -> Callable[..., None]:
    """The first step has the user's gradients, if any. Later ones are random, in the same layout."""
    params, rule = params_of(optimizer), rule_of(type(optimizer))
    grads, device = [param.grad for param in params], params[0].device
    # A run in float64 must get the very same numbers.
    dtypes = [param.grad_dtype or param.dtype for param in params]
    pattern = pattern or [usual_gradients(params)]

    @torch.no_grad()
    def set_gradients(step: int, redraws: bool = True) -> None:
        generator = torch.Generator(device).manual_seed(step)
        for at, (param, is_present) in enumerate(zip(params, pattern[(step - 1) % len(pattern)])):
            if not is_present or torch.nn.parameter.is_lazy(param):
                param.grad = None
                continue
            grad = grads[at]
            if is_new := grad is None:
                grad = grads[at] = _blank_gradient(
                    param, dtypes[at], rule is not None and rule.sparse == "only"
                )
            assert grad is not None
            if is_new or (redraws and step > 1):
                values = core.sparse_parts(grad)[1] if grad.is_sparse else grad
                draw = torch.rand(values.shape, generator=generator, device=device).sub_(0.5)
                values.copy_(draw.sign().add_(draw).mul_(0.1))  # Near zero, rounding would decide a sign.
            param.grad = grad.to(param.grad_dtype or grad.dtype)

    return set_gradients


def with_stale_gradients(trial: Trial) -> Trial:
    """Drawing gradients between timed steps would push the step's own memory out of the caches."""
    setter: Callable[..., object] = trial.set_gradients
    trial.set_gradients = partial(setter, redraws=False)
    return trial


def without_kernels(trial: Trial) -> Trial:
    """Makes the trial take the eager path, even if its optimizer is compiled."""
    for optimizer in with_inner_optimizers(trial.optimizer):
        if stepper := stepper_of(optimizer):
            stepper.is_compiled = False
            for group in optimizer.param_groups:
                group.update({key: False for key in ("fused", "capturable") if key in group})
    trial.step_function = trial.optimizer.step
    return trial


def _widened(value: object) -> object:
    return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value


def _backend_of(optimizer: Optimizer) -> str | None:
    """Like `strict`, a back end insists on kernels. Unlike it, it lets a fallback be reported."""
    strict, backend = getattr(stepper_of(optimizer), "settings", None) or CompileSettings()
    devices = "+".join({param.device.type for param in params_of(optimizer)})
    return backend or ({"cpu": "cpp", "cuda": "triton"}.get(devices) if strict else None)


def compile_settings(optimizer: Optimizer) -> list[CompiledAs]:
    """The back end and the options of it and its inner optimizers, which a replica does not keep."""
    return [(_backend_of(x), options_of(x)) for x in with_inner_optimizers(optimizer)]


class Replicator:
    """Makes trials on copies of one optimizer. All see the same gradients, settings and random numbers."""

    def __init__(self, original: Optimizer, course: Course) -> None:
        self._original, self._course, self._settings = (
            original,
            course,
            course.compiled_as or compile_settings(original),
        )
        self._needs_closure = False
        self._needs_closure = needs_closure(lambda has: replace(self.eager(), needs_closure=has))

    def uncompiled(self) -> Trial:
        memo: Memo = {}
        optimizer = replicate(self._original, memo)
        params, set_gradients = params_of(optimizer), _gradient_setter(optimizer, self._course.gradients)
        schedule = self._course.schedule(optimizer, memo)
        context = partial(seeded, device=params[0].device.type)
        return Trial(optimizer, optimizer.step, params, set_gradients, schedule, self._needs_closure, context)

    def compiled(self) -> Trial:
        trial = self.uncompiled()
        for optimizer, (backend, options) in zip(with_inner_optimizers(trial.optimizer), self._settings):
            compile(optimizer, backend=backend, **vars(options))
        trial.step_function = trial.optimizer.step
        return trial

    def eager(self) -> Trial:
        trial = self.uncompiled()
        for optimizer, (_, options) in zip(with_inner_optimizers(trial.optimizer), self._settings):
            if not isinstance(optimizer, SteppedOptimizer) and options != NO_OPTIONS:
                compile(optimizer, **vars(options))  # Only a compiled class has the options.
        return without_kernels(trial)

    def exact(self) -> Trial:
        """An eager trial in float64, which shows how much rounding alone changes."""
        trial = self.eager()
        for param in trial.params:
            param.grad = None
            if param.is_floating_point():
                param.data, param.grad_dtype = param.data.double(), torch.float64
            state = trial.optimizer.state.get(param, {})
            state.update({key: _widened(value) for key, value in state.items()})
        return trial
