"""Muon (Jordan et al., 2024): momentum, orthogonalized by a Newton-Schulz iteration in bfloat16."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import Unpack

from optim_compile.adapters import core
from optim_compile.rules.options import OptionKeywords
from optim_compile.rules.scalars import as_python
from optim_compile.runtime.lists import Lists
from optim_compile.step import capture
from optim_compile.step.obstacles import refuse_fused_on_meta
from optim_compile.step.procedures.newton_schulz import Iteration, Scratch, batches
from optim_compile.step.stepper import Closure, loss_of

from .base import Number, Params, ProcedureOptimizer, arguments, require_one_element

_LR_FACTORS: dict[str, Callable[[int, int], float]] = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
    "spectral_unclamped": lambda rows, columns: math.sqrt(rows / columns),
}


def decay_and_average(
    param: Tensor, grad: Tensor, average: Tensor, lr: Any, weight_decay: Any, momentum: Any
) -> None:
    average.lerp_(grad, 1 - momentum)
    param.mul_(1 - lr * weight_decay)


def look_ahead(update: Tensor, grad: Tensor, average: Tensor, momentum: Any) -> None:
    update.copy_(grad.lerp(average, momentum))


def take_average(update: Tensor, average: Tensor) -> None:
    update.copy_(average)


def descend(param: Tensor, update: Tensor, lr: Any, factor: Any) -> None:
    param.add_(update, alpha=-(lr * factor))


class _Matrices(NamedTuple):
    params: list[Tensor]
    grads: list[Tensor]
    averages: list[Tensor]

    def at(self, positions: list[int]) -> "_Matrices":
        return _Matrices(*([column[position] for position in positions] for column in self))


def _require_matrix(param: Tensor) -> None:
    if param.dim() != 2:
        raise ValueError(f"Muon only supports 2D parameters, but one has shape {tuple(param.shape)}")


def _require_lr_factor(name: str | None) -> None:
    if name is not None and name not in _LR_FACTORS:
        raise ValueError(
            f"Adjust learning rate function {name} is not supported; use {', '.join(_LR_FACTORS)}"
        )


def _checked_matrices(optimizer: Optimizer, group: dict[str, Any]) -> _Matrices:
    """Those with a gradient. A new average is not in the optimizer's state yet."""
    matrices = _Matrices([], [], [])
    for param in group["params"]:
        if (grad := param.grad) is None:
            continue
        _require_matrix(param)
        refuse_fused_on_meta(group, param)
        if param.is_complex():
            raise RuntimeError("Muon does not support complex parameters")
        if grad.layout is not torch.strided:
            raise RuntimeError("Muon does not support sparse gradients")
        average = optimizer.state.get(param, {}).get("momentum_buffer")
        if average is None:
            if core.is_capturing():
                capture.check_start(optimizer, param, "momentum_buffer")
            average = torch.zeros_like(grad)
        elif not isinstance(average, Tensor) or average.shape != param.shape:
            raise RuntimeError(
                f"Muon's `momentum_buffer` must have its parameter's shape, {tuple(param.shape)}"
            )
        elif average.dtype != grad.dtype or average.device != grad.device:
            raise RuntimeError(
                f"Muon's `momentum_buffer` is {average.dtype} on {average.device}, "
                f"but the gradient is {grad.dtype} on {grad.device}"
            )
        for column, tensor in zip(matrices, (param, grad, average)):
            column.append(tensor)
    if matrices.params:
        _require_lr_factor(group["adjust_lr_fn"])
        if group["ns_steps"] >= 100:
            raise ValueError(f"Number of steps must be less than 100, but ns_steps is {group['ns_steps']}")
        if len(group["ns_coefficients"]) != 3:
            raise ValueError(f"Coefficients must be a tuple of exactly 3 values: {group['ns_coefficients']}")
    return matrices


def _scalar(value: Number) -> Number:
    return value.reshape(()) if isinstance(value, Tensor) else as_python(value)


class MuonProcedure:
    searches: ClassVar[bool] = False

    def __init__(self) -> None:
        self._scratch = Scratch()

    def step(self, optimizer: Optimizer, lists: Lists, closure: Closure | None) -> Any:
        loss = loss_of(closure)
        with torch.no_grad():
            checked = [(group, _checked_matrices(optimizer, group)) for group in optimizer.param_groups]
            for group, matrices in checked:
                if matrices.params:
                    self._step_group(optimizer, lists, group, matrices)
        return loss

    def _step_group(
        self, optimizer: Optimizer, lists: Lists, group: dict[str, Any], matrices: _Matrices
    ) -> None:
        lr, weight_decay, momentum = (_scalar(group[key]) for key in ("lr", "weight_decay", "momentum"))
        # This pass takes all the matrices, so that `strict` refuses a layout before any has changed.
        lists.apply(decay_and_average, matrices, (lr, weight_decay, momentum))
        for param, average in zip(matrices.params, matrices.averages):
            optimizer.state[param]["momentum_buffer"] = average

        factor_of = _LR_FACTORS[group["adjust_lr_fn"] or "original"]
        iteration = Iteration(group["ns_coefficients"], group["ns_steps"], group["eps"])
        for positions, batch in batches(matrices.params, self._scratch):
            params, grads, averages = matrices.at(positions)
            if group["nesterov"]:
                lists.apply(look_ahead, (batch.inputs, grads, averages), (momentum,))
            else:
                lists.apply(take_average, (batch.inputs, averages))
            updates = batch.orthogonalized(iteration)
            lists.apply(descend, (params, updates), (lr, [factor_of(*param.shape) for param in params]))


class Muon(ProcedureOptimizer, torch.optim.Muon):
    """Takes the arguments of `torch.optim.Muon`. `fused=True` runs its elementwise work as kernels."""

    procedure = MuonProcedure

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        fused: bool | None = None,
        **options: Unpack[OptionKeywords],
    ) -> None:
        defaults = arguments(locals())
        require_one_element("lr", lr)
        for label, value in (("Learning rate", lr), ("momentum", momentum), ("weight decay", weight_decay)):
            if not value >= 0:
                raise ValueError(f"{label} should be >= 0 but is: {value}")
        _require_lr_factor(adjust_lr_fn)
        super().__init__(params, defaults, **options)
        for group in self.param_groups:
            for param in group["params"]:
                _require_matrix(param)
