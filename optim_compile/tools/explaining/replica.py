"""A copy of an optimizer and of all that it holds, which can be stepped without touching the original."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.optim import Optimizer

from optim_compile.adapters import core
from optim_compile.frontend.optimizer import SteppedOptimizer, options_of, stepper_of
from optim_compile.optimizers.compiling import compile, has_foreign_step, rule_of
from optim_compile.rules.options import NO_OPTIONS

from ..harness.trial import seeded

# Given a copy and the memo of `deepcopy` that made it, returns what changes its settings between steps.
Schedule = Callable[[Optimizer, dict[int, Any]], Callable[[], Any]]


def params_of(optimizer: Optimizer) -> list[Any]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _copy_parameter(param: Tensor, memo: dict[int, Any]) -> None:
    """Unlike a parameter's own `deepcopy`, this keeps strides, shared memory and the gradient."""
    if torch.nn.parameter.is_lazy(param):
        copy.deepcopy(param, memo)
    elif id(param) not in memo:
        data = copy.deepcopy(param.detach(), memo)
        new = memo[id(param)] = Parameter(data) if isinstance(param, Parameter) else data
        vars(new).update(vars(param))
        new.requires_grad_(param.requires_grad)
        new.grad = None if param.grad is None else copy.deepcopy(param.grad.detach(), memo)


def _is_own(hook: Any, cls: type) -> bool:
    """Any other hook might reach the user's model."""
    owner = getattr(hook, "__qualname__", "").rpartition(".")[0]
    return any(owner == base.__qualname__ for base in cls.__mro__)


def replicate(optimizer: Any, memo: dict[int, Any]) -> Any:
    """Uncompiled. `deepcopy` would keep only the groups, the state and the defaults."""
    cls = vars(type(optimizer)).get("_uncompiled", type(optimizer))
    replica = memo[id(optimizer)] = cls.__new__(cls)
    for param in params_of(optimizer):
        _copy_parameter(param, memo)
    attributes = {name: value for name, value in vars(optimizer).items() if name not in ("_stepper", "step")}
    for name, value in attributes.items():
        if isinstance(value, Optimizer) and id(value) not in memo:
            replicate(value, memo)
        elif name.startswith("_optimizer_") and name.endswith("_hooks"):
            attributes[name] = OrderedDict(item for item in value.items() if _is_own(item[1], cls))
    vars(replica).update(copy.deepcopy(attributes, memo))
    if isinstance(replica, SteppedOptimizer):
        replica._set_options(options_of(optimizer), before=options_of(optimizer))
        replica._stepper.after_loading(replica)
    if has_foreign_step(optimizer):
        replica.step = partial(cls.step, replica)
    return replica


def _blank_gradient(param: Tensor, is_sparse: bool) -> Tensor:
    if not is_sparse or not param.dim():
        return torch.empty_like(param)
    rows = torch.arange(0, len(param), 4, device=param.device)
    return torch.sparse_coo_tensor(rows[None], param.detach()[rows], param.shape, check_invariants=True)


class Replica:
    """Every replica of one optimizer sees the same gradients, settings and random numbers."""

    def __init__(self, original: Optimizer, schedule: Schedule, needs_closure: bool) -> None:
        memo: dict[int, Any] = {}
        self.optimizer = replicate(original, memo)
        self.params, self.steps = params_of(self.optimizer), 0
        self._options = options_of(original)
        self._backend = getattr(stepper_of(original), "backend", None)
        self.needs_closure = needs_closure
        self.has_real_gradients = any(param.grad is not None for param in self.params)
        if not self.has_real_gradients:
            rule = rule_of(type(self.optimizer))
            for param in self.params:
                if param.requires_grad and not torch.nn.parameter.is_lazy(param):
                    param.grad = _blank_gradient(param, rule is not None and rule.sparse == "only")
        self._advance, self._grads = schedule(self.optimizer, memo), [param.grad for param in self.params]
        self.step_function: Callable[..., Any] = self.optimizer.step
        self.device = self.params[0].device

    def compiled(self) -> "Replica":
        self.step_function = compile(self.optimizer, backend=self._backend, **vars(self._options)).step
        return self

    def eager(self) -> "Replica":
        optimizer = self.optimizer
        if not isinstance(optimizer, SteppedOptimizer) and self._options != NO_OPTIONS:
            compile(optimizer, **vars(self._options))  # only a compiled class has the options
        if isinstance(optimizer, SteppedOptimizer):
            for group in optimizer.param_groups:
                group.update({key: False for key in ("fused", "capturable") if key in group})
            self.step_function = lambda *args: optimizer._step_untraced(args, {}, is_compiled=False)
        return self

    def widened(self) -> "Replica":
        """In float64, to learn how much rounding alone changes."""

        def wide(value: Any) -> Any:
            return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value

        for param in self.params:
            param.grad, param.data = None, wide(param.data)
            state = self.optimizer.state.get(param, {})
            state.update({key: wide(value) for key, value in state.items()})
        return self

    def _closure(self) -> Tensor:
        self.optimizer.zero_grad()
        active = (param for param in self.params if param.requires_grad)
        loss = torch.stack([(param - 1).abs().square().add(1).log().sum() for param in active]).sum()
        loss.backward()
        return loss

    @torch.no_grad()
    def _set_gradients(self) -> None:
        """The user's own at the first step. Later ones are never near zero, where rounding decides a sign."""
        generator = torch.Generator(self.device).manual_seed(self.steps)
        for param, grad in zip(self.params, self._grads):
            if grad is not None and (self.steps > 1 or not self.has_real_gradients):
                values = core.sparse_parts(grad)[1] if grad.is_sparse else grad
                draw = torch.rand(values.shape, generator=generator, device=self.device).sub_(0.5)
                values.copy_(draw.sign().add_(draw).mul_(0.1))
            param.grad = grad if grad is None or grad.dtype == param.dtype else grad.to(param.dtype)

    def call(self) -> None:
        """The step alone, on the gradients that are there."""
        self.step_function(*[self._closure] * self.needs_closure)

    @contextmanager
    def next_step(self) -> Iterator[Callable[[], None]]:
        """Advances the schedule, sets gradients, and gives the call that takes the step."""
        self.steps += 1
        with seeded(self.steps, self.device.type):
            if self.steps > 1:
                self._advance()
            self._set_gradients()
            yield self.call

    def step(self) -> None:
        with self.next_step() as call:
            call()


def replicator(original: Optimizer, schedule: Schedule) -> Callable[[], Replica]:
    """Its replicas get a closure only if they cannot step without one."""
    try:
        Replica(original, schedule, needs_closure=False).eager().step()
    except Exception as without_closure:
        try:
            Replica(original, schedule, needs_closure=True).eager().step()
        except Exception:
            raise without_closure from None
        return partial(Replica, original, schedule, needs_closure=True)
    return partial(Replica, original, schedule, needs_closure=False)
