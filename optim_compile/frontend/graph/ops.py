"""The custom ops, and what they do when a compiled graph runs."""

import ast
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optim_compile.rules.new_state import initial_state, late_state
from optim_compile.rules.precision import variant_for
from optim_compile.rules.rule import Group, Variant
from optim_compile.step.stepper import optimizer_of
from optim_compile.step.work import Work


class Layout(NamedTuple):
    """What the tensors of `update_given` are. It travels in the graph as its `repr`."""

    group_sizes: list[int]
    active: list[int]  # the parameters with a gradient
    states: list[tuple[int, list[str], bool, list[str]]]  # (parameter, keys, just created, keys to fill)
    scalars: list[tuple[int, str]]  # (group, key)
    flags: list[tuple[int, str, Any]]  # (group, key, value)
    has_grad_scale: bool
    has_found_inf: bool
    complex_written: list[int]
    complex_read: list[int]
    paired: list[int]  # the written tensors that stand for their first element


@lru_cache(maxsize=256)
def _parse(text: str) -> Layout:
    return Layout(*ast.literal_eval(text))


def _step(handle: Tensor) -> None:
    """The whole step, hooks included."""
    optimizer_of(handle)._step_untraced((), {}, is_compiled=True)


def _unpatched(handle: Tensor) -> Any:
    """The optimizer, whose rule must still be what its class does. The rest of the step is in the graph."""
    optimizer = optimizer_of(handle)
    optimizer._prepare_step()
    if optimizer._stepper.rule is None:
        raise RuntimeError(
            f"the step of {type(optimizer).__name__} was patched after optim_compile.compile(), and this "
            "function was compiled without the patch. Patch first, or call compile() again after patching."
        )
    return optimizer


def update(handle: Tensor) -> None:
    """The update alone, for a graph that holds nothing else."""
    optimizer = _unpatched(handle)
    optimizer._stepper.update(optimizer._stepper.work(optimizer, uses_kernels=True), uses_kernels=True)


def _reading(handle: Tensor, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    return getattr(optimizer_of(handle), name).to(device, dtype, copy=True)


def _reader(tensors: list[Tensor], complex_positions: list[int]) -> Callable[[], Tensor]:
    tensors = list(tensors)
    for position in complex_positions:
        tensors[position] = torch.view_as_complex(tensors[position])
    return iter(tensors).__next__


def _fit(items: list[Any], length: int, filler: Any) -> list[Any]:
    return items if len(items) == length else (items + [filler] * length)[:length]


@torch.no_grad()
def fresh_state(work: Work, index: int, group: Group, variant: Variant) -> dict[str, Tensor]:
    """All the state of a parameter before its first step."""
    rule, param = variant.rule, work.params[index]
    return initial_state(rule, group, work.optimizer.defaults, param) | late_state(
        rule, group, param, index, {}
    )


def _fill(work: Work, blanks: dict[int, dict[str, Tensor]]) -> None:
    """The graph has only allocated these, since what a parameter needs depends on more than it can trace."""
    variants, groups = work.variants(), work.group_indices()
    for index, tensors in blanks.items():
        variant = variant_for(variants[groups[index]], work.params[index], work.grads[index], None)
        fresh = fresh_state(work, index, work.groups[groups[index]], variant)
        for key, tensor in tensors.items():
            tensor.copy_(fresh[key]) if key in fresh else tensor.zero_()


def _hand_back(state: dict[str, Any], tensors: dict[str, Tensor], own: dict[str, Any] | None) -> None:
    """The graph's tensors may be temporaries, so the optimizer's own state must never get one."""
    for key, value in state.items():
        given = tensors.get(key)
        if given is not None and (given.dtype is value.dtype or not given.dim()):
            if value is not given:  # a counter that moved to the kernel's device
                given.copy_(value)
        elif own is not None:  # An option has added it, or has changed its form.
            own[key] = value
    for key in tensors.keys() - state.keys() if own else ():
        own.pop(key, None)  # type: ignore[union-attr]


def _update_given(handle: Tensor, written: list[Tensor], read: list[Tensor], layout_text: str) -> None:
    """The update on the graph's own tensors, which may be temporaries; the rest is the optimizer's."""
    optimizer, layout = _unpatched(handle), _parse(layout_text)
    work = optimizer._stepper.work(optimizer)
    written = list(written)
    for position in layout.paired:
        written[position] = written[position][0]
    next_written, next_read = _reader(written, layout.complex_written), _reader(read, layout.complex_read)

    # The function may have added groups or parameters, which the optimizer does not have yet.
    count, work.group_sizes = sum(layout.group_sizes), layout.group_sizes
    work.groups = list(map(dict, _fit(work.groups, len(layout.group_sizes), {})))
    work.params, work.grads = _fit(list(work.params), count, work.params[0]), [None] * count
    work.states = _fit(work.states, count, None)
    for index in layout.active:
        work.params[index] = next_written()
        work.grads[index] = next_written() if layout.has_grad_scale else next_read()
    for group, key in layout.scalars:
        work.groups[group][key] = (next_read(), next_read()) if key in work.rule.pairs else next_read()
        if key == "ema_decay" and key not in work.rule.scalars:
            work.groups[group][key] = float(work.groups[group][key])
    for group, key, value in layout.flags:
        work.groups[group][key] = value
    work.grad_scale = next_read() if layout.has_grad_scale else None
    work.found_inf = next_read() if layout.has_found_inf else None

    given, blanks = [], {}
    for index, keys, is_created, blank_keys in layout.states:
        tensors = {key: next_written() for key in keys}
        if blank_keys:
            blanks[index] = {key: tensors[key] for key in blank_keys}
        own, work.states[index] = work.states[index], dict(tensors)
        if is_created or id(own) in work.unstarted:
            work.unstarted[id(work.states[index])] = work.states[index]
        given.append((own, tensors, work.states[index]))
    for settings in work.groups if work.rule.clock else ():
        settings[work.rule.clock] = next_written()
    try:
        if blanks:
            _fill(work, blanks)
        optimizer._stepper.update(work, uses_kernels=True)
    finally:
        for own, tensors, state in given:
            if work.unstarted.pop(id(state), None) is None:
                work.unstarted.pop(id(own), None)
            _hand_back(state, tensors, own)


def _nothing(*args: object) -> None:
    pass


def _fake_reading(handle: Tensor, name: str, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty((), dtype=dtype, device=device)


_library = torch.library.Library("optim_compile", "FRAGMENT")
# Each op claims to write its handle, which keeps it in the graph and in order.
for _function, _rest_of_schema, _fake in (
    (_step, ") -> ()", _nothing),
    (update, ") -> ()", _nothing),
    (_update_given, ", Tensor(b!)[] written, Tensor[] read, str layout) -> ()", _nothing),
    (_reading, ", str name, ScalarType dtype, Device device) -> Tensor", _fake_reading),
):
    _name = _function.__name__.lstrip("_")
    # A CUDA graph would replay the launch with the hyperparameters that it captured.
    _library.define(f"{_name}(Tensor(a!) handle{_rest_of_schema}", tags=(torch.Tag.cudagraph_unsafe,))
    _library.impl(_name, _function, "CompositeExplicitAutograd")
    # Autograd's default would stop the eager ops inside from bumping version counters.
    _library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"optim_compile::{_name}", _fake, lib=_library)
