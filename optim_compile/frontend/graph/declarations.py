"""Decides, while Dynamo traces a function that holds a step, which tensors the op must declare.

Declaring a tensor is what orders the op against the rest of the graph, and it is also what makes
compiling slow. So the op starts with none, and the trace restarts if the function turns out to need
more. These functions run at trace time, on the real optimizer.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from optim_compile.adapters import core
from optim_compile.adapters.distributed import is_dtensor
from optim_compile.rules.new_state import apply_changes, converted_state, initial_state, late_state
from optim_compile.rules.packed import scale_key
from optim_compile.rules.precision import variant_for
from optim_compile.rules.rule import Variant
from optim_compile.step.slots import lacks_state
from optim_compile.step.stepper import optimizer_of
from optim_compile.step.work import Work

from .aliases import guard_aliases, storage_of
from .ops import fresh_state

if TYPE_CHECKING:
    from optim_compile.adapters.dynamo import Trace


# The key of some state, whether a first step makes it, and its shape, strides, dtype and device.
Form = tuple[str, bool, tuple[int, ...], tuple[int, ...], torch.dtype, torch.device]


@dataclass
class _Needs:
    arguments: bool = False
    state_of: set[int] = field(default_factory=set)


def _begin(handle: Tensor) -> tuple["Trace", Work, _Needs]:
    from optim_compile.adapters.dynamo import Trace

    trace, optimizer = Trace(), optimizer_of(handle)
    return trace, optimizer._stepper.work(optimizer), trace.notes.setdefault(id(optimizer), _Needs())


def _has_new_groups(trace: "Trace", work: Work) -> bool:
    containers = (work.groups, *(group["params"] for group in work.groups))
    return trace.has_set(work.optimizer, "state", "param_groups") or any(map(trace.has_changed, containers))


def _has_new_structure(trace: "Trace", work: Work) -> bool:
    return _has_new_groups(trace, work) or trace.has_changed(work.optimizer.state)


def _has_new_settings(trace: "Trace", group: dict[str, Any]) -> bool:
    return any(
        map(trace.has_changed, (group, *(value for value in group.values() if isinstance(value, list))))
    )


def _touched_state(trace: "Trace", work: Work) -> set[int]:
    inputs = set(map(storage_of, trace.input_nodes().values()))
    return {
        index
        for index, state in enumerate(work.states)
        if state is not None
        and (
            trace.has_read(state)
            or any(storage_of(v) in inputs for v in state.values() if isinstance(v, Tensor))
        )
    }


def _variants(work: Work, indices: Iterable[int]) -> dict[int, Variant]:
    variants, groups = work.variants(), work.group_indices()
    # The function may set a gradient that is not there yet. In a graph it can only be a dense one.
    grads = [param if grad is None else grad for param, grad in zip(work.params, work.grads)]
    return {i: variant_for(variants[groups[i]], work.params[i], grads[i], None) for i in indices}


def _active(work: Work) -> list[int]:
    return [index for index, grad in enumerate(work.grads) if grad is not None]


def _depends_on_parameter(work: Work) -> bool:
    """Whether parameters may differ in the state that they have, or in its form."""
    return bool(work.group_rules or work.rule.storage)


def _has_other_form(variant: Variant, param: Tensor, state: dict[str, Any] | None) -> bool:
    buffers = ((item, (state or {}).get(item.key)) for item in variant.buffers)
    return any(x.dtype is not item.dtype_for(param.dtype) for item, x in buffers if isinstance(x, Tensor))


def _stateless(work: Work, active: list[int]) -> set[int]:
    """Those that lack some or all of their state, or have it packed in another way than they need."""
    found = set()
    for index, variant in _variants(work, active).items():
        state, late_keys = work.states[index], {item.key for item in variant.rule.state if item.start}
        is_partial = lacks_state(variant, state) or late_keys.difference(state or ())
        if is_partial or (
            _depends_on_parameter(work) and _has_other_form(variant, work.params[index], state)
        ):
            found.add(index)
    return found


@torch.no_grad()
def _reserve_state(work: Work, indices: set[int]) -> None:
    """Code after the step may look its state up, so it has to exist while that code is traced."""
    groups = work.group_indices()
    for index, variant in _variants(work, sorted(indices)).items():
        rule, param, group = variant.rule, work.params[index], work.groups[groups[index]]
        state = work.states[index] = work.optimizer.state[param]
        if lacks_state(variant, state):
            state.update(initial_state(rule, group, work.optimizer.defaults, param, param.grad))
            work.unstarted[id(state)] = state
        elif _depends_on_parameter(work):
            apply_changes(state, converted_state(rule, group, param, state))
        state.update(late_state(rule, group, param, index, state))


@core.constant_while_tracing
def is_whole_function() -> bool:
    from optim_compile.adapters.dynamo import Trace

    return core.is_step_code(Trace().root_code)


@core.constant_while_tracing
def state_forms(handle: Tensor, indices: tuple[int, ...]) -> tuple[tuple[Form, ...], ...] | None:
    """What state each of these parameters needs. None if the optimizer's one rule describes that."""
    work = _begin(handle)[1]
    if not _depends_on_parameter(work):
        return None
    forms, groups = [], work.group_indices()
    for index, variant in _variants(work, indices).items():
        state = fresh_state(work, index, work.groups[groups[index]], variant)
        forms.append(
            tuple(
                (key, key in variant.initial_keys, tuple(x.shape), x.stride(), x.dtype, x.device)
                for key, x in state.items()
            )
        )
    return tuple(forms)


@core.constant_while_tracing
def ignored_keys(handle: Tensor) -> tuple[str, ...]:
    return tuple(optimizer_of(handle)._stepper.ignored_keys())


@core.constant_while_tracing
def must_leave_graph(handle: Tensor, overrides: list[list[tuple[str, object]]]) -> bool:
    """An op cannot take DTensors, nor convert state that the function has seen.

    `overrides` are those of each group at this point of the function. A decay has None for its value.
    """
    trace, work, _ = _begin(handle)
    if any(map(is_dtensor, work.params)):
        return True
    optimizer: Any = work.optimizer
    stepper = optimizer._stepper
    if _has_new_groups(trace, work):
        return _depends_on_parameter(work) or any(overrides)
    own = [[*stepper.overrides_of(group).items()] for group in work.groups]
    if overrides != [[(name, None if name == "ema_decay" else x) for name, x in items] for items in own]:
        return True
    if not trace.has_read(optimizer.state):
        stepper.follow_groups(optimizer)
        return False
    variants = _variants(work, range(len(work.params))) if _depends_on_parameter(work) else {}
    is_misfit = (_has_other_form(variant, work.params[i], work.states[i]) for i, variant in variants.items())
    return stepper.has_new_storage(optimizer) or any(is_misfit)


@core.constant_while_tracing
def state_keys(handle: Tensor) -> tuple[str, ...]:
    """All that a step may read or write."""
    work = _begin(handle)[1]
    rules = [work.rule, *(variant.rule for variant in _variants(work, range(len(work.params))).values())]
    keys = [item.key for rule in dict.fromkeys(rules) for item in rule.state]
    return tuple(dict.fromkeys([*keys, *map(scale_key, keys if _depends_on_parameter(work) else ())]))


@core.constant_while_tracing
def needs_arguments(handle: Tensor) -> bool:
    """False if the step is all that the graph does, and no held-back write concerns it."""
    trace, work, needs = _begin(handle)
    guard_aliases(trace, handle)
    trace.at_end(lambda graph: trace.untie_gradients())
    own_ops = 1 + len(optimizer_of(handle)._stepper.readings)
    if (
        needs.arguments
        or trace.count_ops()
        or trace.has_read(work.optimizer.state)
        or trace.has_set(work.optimizer, "grad_scale", "found_inf")
        or _has_new_structure(trace, work)
        or any(_has_new_settings(trace, group) for group in work.groups)
        or any(map(trace.has_changed, work.params))
    ):
        return True
    _reserve_state(work, _stateless(work, _active(work)))

    def learned_more() -> bool:
        needs.state_of |= _touched_state(trace, work)
        needs.arguments = trace.count_ops() > own_ops or bool(needs.state_of)
        return needs.arguments

    trace.restart_at_end_if(learned_more)
    return False


@core.constant_while_tracing
def declarations(handle: Tensor, active: list[int], group_count: int) -> tuple[object, ...]:
    """The parameters whose state is passed to the op, and the (group, key) of each setting that is."""
    trace, work, needs = _begin(handle)
    optimizer: Any = work.optimizer
    keys = work.rule.group_keys
    with_decay = [
        i for i, group in enumerate(work.groups) if "ema_decay" in optimizer._stepper.overrides_of(group)
    ]
    if _has_new_structure(trace, work):
        every_setting = [(group, key) for group in range(group_count) for key in keys]
        return tuple(active), (*every_setting, *((index, "ema_decay") for index in with_decay))

    stateless = _stateless(work, active)
    if trace.has_read(optimizer.state):
        needs.state_of |= stateless  # too late to add behind Dynamo's back, so the graph creates it
    else:
        _reserve_state(work, stateless)
    needs.state_of |= _touched_state(trace, work)
    declared = set(needs.state_of)

    def learned_more() -> bool:
        needs.state_of |= _touched_state(trace, work)
        return not needs.state_of.intersection(active) <= declared

    trace.restart_at_end_if(learned_more)

    def holds_tensor(value: Any) -> bool:
        return any(isinstance(x, Tensor) for x in (value if isinstance(value, (tuple, list)) else [value]))

    # A number that the function leaves alone is read at run time, so a scheduler never recompiles it.
    settings = [
        (index, key)
        for index, group in enumerate(work.groups)
        for key in keys
        if _has_new_settings(trace, group) or holds_tensor(group.get(key))
    ]
    settings += [(index, "ema_decay") for index in with_decay if _has_new_settings(trace, work.groups[index])]
    return tuple(index for index in active if index in declared), tuple(settings)
