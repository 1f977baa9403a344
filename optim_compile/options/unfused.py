"""The options as ordinary torch ops around a step that has no rule."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..adapters.distributed import groups_of, is_dtensor, is_pending_sum, local, whole
from ..rule import CLIP_EPSILON
from .pieces import at_least_float32, clip_factor, start_average
from .readings import dtype_and_device, record_norm
from .settings import EMA


def _with_gradients(optimizer: Any) -> list[Any]:
    return [param for group in optimizer.param_groups for param in group["params"] if param.grad is not None]


def _norm_of(grads: list[Any], optimizer: Any) -> Tensor:
    squares = defaultdict(list)
    for grad in grads:
        values = whole(grad) if is_dtensor(grad) and is_pending_sum(grad) else grad
        groups, values = groups_of(values), local(values.coalesce().values() if values.is_sparse else values)
        squares[groups].append(
            torch.linalg.vector_norm(values, dtype=at_least_float32(values.dtype)).square()
        )
    dtype, device = dtype_and_device(optimizer, "grad_norm")
    total: Any = torch.zeros((), dtype=dtype, device=device)
    for groups, terms in squares.items():
        part = torch.stack([term.to(device, dtype) for term in terms]).sum()
        for group in groups:
            torch.distributed.all_reduce(part, group=group)
        total += part
    peers = vars(optimizer).get("_peers")
    return (peers.sum(total) if peers else total).sqrt()


@torch.no_grad()
def admits_gradients(optimizer: Any) -> bool:
    """Clips them in place. False if the step must be skipped, which the host has to wait to know."""
    options = optimizer._step_options
    if not options.needs_norm:
        return True
    grads = [param.grad for param in _with_gradients(optimizer)]
    norm = _norm_of(grads, optimizer)
    if vars(optimizer).get("grad_scale") is not None:
        norm = norm / optimizer.grad_scale.reshape(())
    skips = record_norm(optimizer, norm, vars(optimizer).get("found_inf"))
    if options.skip_nonfinite and skips:
        return False
    if options.max_grad_norm is not None:
        factor = clip_factor(norm, options.max_grad_norm, CLIP_EPSILON)
        for grad in grads:
            grad.mul_(factor.to(grad.device))
    return True


def averaged(optimizer: Any, step: Callable[[], Any]) -> Any:
    """An average joins the state only after a step, since many steps start theirs when it is empty."""
    decay = optimizer._step_options.ema_decay
    if decay is None:
        return step()
    params = (param for group in optimizer.param_groups for param in group["params"] if param.requires_grad)
    started: dict[Tensor, Tensor] = {
        param: start_average(param) for param in params if EMA not in optimizer.state.get(param, ())
    }
    result = step()
    if not vars(optimizer).get("found_inf"):
        with torch.no_grad():
            for param in dict.fromkeys(_with_gradients(optimizer)):
                state = optimizer.state[param]
                if EMA not in state:
                    state[EMA] = started[param] if param in started else start_average(param)
                state[EMA].lerp_(param.to(state[EMA].dtype), 1 - decay)
    return result
