"""Decides, while Dynamo traces a function that holds a step, which tensors the op must declare.

Declaring a tensor is what orders the op against the rest of the graph, and it is also what makes
compiling slow. So the op starts with none, and the trace restarts if the function turns out to need
more. These functions run at trace time, on the real optimizer.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from optim_compile.adapters import core
from optim_compile.adapters.distributed import is_dtensor
from optim_compile.rules.new_state import initial_state, late_state
from optim_compile.step.slots import lacks_state
from optim_compile.step.stepper import optimizer_of
from optim_compile.step.work import Work

from .aliases import guard_aliases, storage_of

if TYPE_CHECKING:
    from optim_compile.adapters.dynamo import Trace


@dataclass
class _Needs:
    arguments: bool = False
    state_of: set[int] = field(default_factory=set)


def _begin(handle: Tensor) -> tuple["Trace", Work, _Needs]:
    from optim_compile.adapters.dynamo import Trace

    trace, optimizer = Trace(), optimizer_of(handle)
    return trace, optimizer._stepper.work(optimizer), trace.notes.setdefault(id(optimizer), _Needs())


def _has_new_structure(trace: "Trace", work: Work) -> bool:
    optimizer = work.optimizer
    containers = (optimizer.state, work.groups, *(group["params"] for group in work.groups))
    return trace.has_set(optimizer, "state", "param_groups") or any(map(trace.has_changed, containers))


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


def _lacks_state(work: Work, index: int, group: int) -> bool:
    variant = work.rule.variant_of(work.groups[group]).for_parameter(work.params[index])
    return lacks_state(variant, work.states[index])


def _stateless(work: Work, active: list[int]) -> set[int]:
    """Those that lack some or all of their state."""
    groups, late_keys = work.group_indices(), {item.key for item in work.rule.state if item.start}
    return {
        index
        for index in active
        if _lacks_state(work, index, groups[index]) or late_keys.difference(work.states[index] or ())
    }


@torch.no_grad()
def _reserve_state(work: Work, indices: set[int]) -> None:
    """Code after the step may look its state up, so it has to exist while that code is traced."""
    groups = work.group_indices()
    for index in sorted(indices):
        param, group = work.params[index], work.groups[groups[index]]
        state = work.states[index] = work.optimizer.state[param]
        if _lacks_state(work, index, groups[index]):
            state.update(initial_state(work.rule, group, work.optimizer.defaults, param, param.grad))
            work.unstarted[id(state)] = state
        state.update(late_state(work.rule, group, param, index, state))


@core.constant_while_tracing
def is_whole_function() -> bool:
    from optim_compile.adapters.dynamo import Trace

    return core.is_step_code(Trace().root_code)


@core.constant_while_tracing
def has_dtensors(handle: Tensor) -> bool:
    return any(map(is_dtensor, _begin(handle)[1].params))


@core.constant_while_tracing
def needs_arguments(handle: Tensor) -> bool:
    """False if the step is all that the graph does, and no held-back write concerns it."""
    trace, work, needs = _begin(handle)
    guard_aliases(trace, handle)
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
    _reserve_state(
        work, _stateless(work, [index for index, grad in enumerate(work.grads) if grad is not None])
    )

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
    if _has_new_structure(trace, work):
        return tuple(active), tuple((group, key) for group in range(group_count) for key in keys)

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
    return tuple(index for index in active if index in declared), tuple(settings)
