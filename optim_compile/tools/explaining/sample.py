"""Cuts an optimizer down to a few parameters for Dynamo, whose time grows with their number."""

import sys
from collections.abc import Callable, Hashable
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from ..harness.locating import is_users
from ..harness.trial import Trial

_FEW = 6
_COMPARED_STEPS = 3


def _kind(param: Tensor, group: dict[str, Any]) -> Hashable:
    flags = [(key, value) for key, value in group.items() if isinstance(value, (bool, type(None)))]
    is_sparse = None if param.grad is None else param.grad.is_sparse
    return param.dim(), param.dtype, param.device, param.requires_grad, is_sparse, *flags


def _cut_down(trial: Trial) -> Trial:
    """Keeps the smallest and the largest parameter of each kind."""
    kinds: dict[Hashable, list[Tensor]] = {}
    for group in trial.optimizer.param_groups:
        for param in group["params"]:
            kinds.setdefault(_kind(param, group), []).append(param)
    by_size = (sorted(params, key=torch.numel) for params in kinds.values())
    kept = {param for params in by_size for param in (params[0], params[-1])}
    for group in trial.optimizer.param_groups:
        positions = [at for at, param in enumerate(group["params"]) if param in kept]
        for key in group.keys() & {"params", "param_names"}:
            group[key] = [group[key][at] for at in positions]
    for param in set(trial.params) - kept:
        trial.optimizer.state.pop(param, None)
    return trial


def _lines_run(trial: Trial) -> set[tuple[CodeType, int]]:
    lines = set()

    def on_line(frame: FrameType, event: str, argument: object) -> Any:
        lines.add((frame.f_code, frame.f_lineno))
        return on_line

    for _ in range(_COMPARED_STEPS):
        with trial.next_step() as step:
            before = sys.gettrace()
            sys.settrace(lambda frame, *_: on_line if is_users(frame.f_code.co_filename) else None)
            try:
                step()
            finally:
                sys.settrace(before)
    return lines


def on_a_sample(make_trial: Callable[[], Trial]) -> Callable[[], Trial]:
    """Returns `make_trial` itself, unless the step runs the very same lines on a few of its parameters."""
    whole = make_trial()
    if len(whole.params) <= _FEW:
        return make_trial
    lines = _lines_run(whole)
    del whole  # It is as large as the model.
    try:
        is_faithful = _lines_run(_cut_down(make_trial())) == lines
    except Exception:  # The step needs the others, for instance through a list of its own.
        return make_trial
    return (lambda: _cut_down(make_trial())) if is_faithful else make_trial
