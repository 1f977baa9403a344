"""The code that Dynamo traces in place of the update, when the step is part of a larger function."""

from typing import Any

import torch
from torch import Tensor

from optim_compile.adapters import core
from optim_compile.rules.new_state import initial_state, late_state
from optim_compile.rules.options import GROUP_OPTIONS
from optim_compile.rules.rule import nan_for_none
from optim_compile.step.readings import dtype_and_device

from . import ops
from .declarations import (
    Form,
    declarations,
    ignored_keys,
    must_leave_graph,
    needs_arguments,
    state_forms,
    state_keys,
)


@core.constant_while_tracing
def _layout_text(*fields: object) -> str:
    return repr(fields)


def _as_tensor(value: Any) -> Tensor:
    # A product keeps a changing float symbolic; `torch.scalar_tensor` would recompile for each value.
    return value if isinstance(value, Tensor) else torch.ones((), dtype=torch.float64, device="cpu") * value


def _real_copy(tensor: Tensor) -> Tensor:
    return torch.stack([tensor.real, tensor.imag], -1) if tensor.is_complex() else tensor


_update_outside_graph = core.never_traced(ops.update)


def _overrides(optimizer: Any, handle: Tensor) -> list[list[tuple[str, object]]]:
    """Reading them makes Dynamo guard them. So it leaves out the number of a decay, which may change."""
    names = [name for name in GROUP_OPTIONS if name not in ignored_keys(handle)]
    # With torch 2.11, `name in group` would guard the value too.
    return [
        [(name, None if name == "ema_decay" else group[name]) for name in names if name in list(group)]
        for group in optimizer.param_groups
    ]


def _blanks(forms: tuple[Form, ...], state: dict[str, Any]) -> tuple[dict[str, Tensor], bool]:
    """Empty tensors for the state that is missing, which the op fills, and whether all of it is."""
    initial = [form[0] for form in forms if form[1]]
    is_created = len(initial) > 0 and all(state.get(key) is None for key in initial)
    blanks = {
        key: torch.empty_strided(shape, strides, dtype=dtype, device=device)
        for key, is_initial, shape, strides, dtype, device in forms
        if state.get(key) is None and (is_created or not is_initial)
    }
    return blanks, is_created


def update_in_graph(optimizer: Any) -> None:
    handle = optimizer._stepper.handle
    if needs_arguments(handle):
        if must_leave_graph(handle, _overrides(optimizer, handle)):
            return _update_outside_graph(handle)
        with torch.no_grad():
            _update_with_arguments(optimizer, handle)
    else:
        torch.ops.optim_compile.update(handle)
    _read_outcome(optimizer)


def _read_outcome(optimizer: Any) -> None:
    """The op sets these attributes behind Dynamo's back, so code after it gets them from the graph."""
    for name in optimizer._stepper.readings:
        dtype, device = dtype_and_device(optimizer, name)
        setattr(
            optimizer, name, torch.ops.optim_compile.reading(optimizer._stepper.handle, name, dtype, device)
        )


def _update_with_arguments(optimizer: Any, handle: Tensor) -> None:
    rule, groups = optimizer._stepper.rule, optimizer.param_groups
    members = [(param, group) for group in groups for param in group["params"]]
    active = [index for index, (param, _) in enumerate(members) if param.grad is not None]
    with_state, settings = declarations(handle, active, len(groups))
    grad_scale, found_inf = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)

    written: list[Tensor] = []
    read: list[Tensor] = []
    for index in active:
        param = members[index][0]
        written.append(param)
        (read if grad_scale is None else written).append(param.grad)

    scalars, flags = [], []
    for group_index, key in settings:
        value = groups[group_index].get(key, False)
        if key in rule.pairs or key in rule.scalars or (key == "ema_decay" and value is not None):
            scalars.append((group_index, key))
            numbers = value if key in rule.pairs else [value]
            read += [_as_tensor(nan_for_none(x) if key in rule.optional else x) for x in numbers]
        else:
            flags.append((group_index, key, value))
    read += [_as_tensor(value) for value in (grad_scale, found_inf) if value is not None]

    states, forms, known_keys = [], state_forms(handle, with_state), state_keys(handle)
    for number, index in enumerate(with_state):
        param, group = members[index]
        state = optimizer.state.get(param, {})
        if forms is None:
            is_created = all(state.get(item.key) is None for item in rule.state if item.start is None)
            added = initial_state(rule, group, optimizer.defaults, param) if is_created else {}
            is_created = len(added) > 0
            added.update(late_state(rule, group, param, index, state))
        else:
            added, is_created = _blanks(forms[number], state)
        if added:
            state = optimizer.state[param]
            state.update(added)
        keys = [key for key in known_keys if isinstance(state.get(key), Tensor)]
        if keys:
            states.append((index, keys, is_created, [] if forms is None else list(added)))
            written += [state[key] for key in keys]
    if rule.clock:
        written += [group[rule.clock] for group in groups]

    # Inductor cannot handle a complex argument of an op that writes, so those travel as real copies.
    complex_written = [index for index, tensor in enumerate(written) if tensor.is_complex()]
    complex_read = [index for index, tensor in enumerate(read) if tensor.is_complex()]
    real_written, real_read = [_real_copy(t) for t in written], [_real_copy(t) for t in read]
    # Inductor moves a read of a 0-d tensor past an op that writes it, so those travel as a pair of copies.
    paired = [index for index, tensor in enumerate(real_written) if tensor.dim() == 0]
    for index in paired:
        real_written[index] = torch.stack([written[index], written[index]])

    sizes = [len(group["params"]) for group in groups]
    amp = grad_scale is not None, found_inf is not None
    layout = _layout_text(sizes, active, states, scalars, flags, *amp, complex_written, complex_read, paired)
    torch.ops.optim_compile.update_given(handle, real_written, real_read, layout)
    for index in complex_written:
        written[index].copy_(torch.view_as_complex(real_written[index]))
    for index in paired:
        # Torch 2.11 drops a plain `copy_` into a 0-d float64 tensor.
        written[index].view(1).copy_(real_written[index][:1])
