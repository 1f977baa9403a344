"""Refuses to capture a step in a CUDA graph if a replay would leave out a part of it.

A replay repeats the work on the card, and nothing that the host did. Each `check_` function is for a caller
that has seen `core.is_capturing()`.
"""

from collections.abc import Container, Iterable, Mapping

from torch import Tensor
from torch.optim import Optimizer

from optim_compile.rules.new_state import converted_state
from optim_compile.rules.options import EMA, StepOptions
from optim_compile.rules.precision import variant_for
from optim_compile.rules.rule import Group, Variant

from .blank_averages import states_of
from .work import Work, describe_parameter

_STEP_FIRST = "take one step before capturing"
_ON_CPU = "is on the CPU, where a replay would not update it; step it outside the graph"
_WAITS = "needs the host to read a value from the card"


def refusal(optimizer: Optimizer, subject: str, cause: str) -> RuntimeError:
    return RuntimeError(f"{type(optimizer).__name__} cannot be captured in a CUDA graph: {subject} {cause}")


def _refusal_of(optimizer: Optimizer, param: Tensor, cause: str) -> RuntimeError:
    names = (
        describe_parameter(group, group_index, position)
        for group_index, group in enumerate(optimizer.param_groups)
        for position, member in enumerate(group["params"])
        if member is param
    )
    return refusal(optimizer, next(names, "a parameter"), cause)


def _starts(key: str) -> str:
    return f"would start its `{key}` anew at each replay; {_STEP_FIRST}"


def _uses_card(params: Iterable[Tensor]) -> bool:
    return not all(param.is_cpu for param in params)


def _stands_in_for_card(params: Iterable[Tensor], backend: str | None) -> bool:
    """Triton runs on CPU tensors only to test what a card would do."""
    return backend == "triton" and not _uses_card(params)


def _is_on_card(flag: object) -> bool:
    return isinstance(flag, Tensor) and not flag.is_cpu


def _stepped(optimizer: Optimizer, has_closure: bool) -> list[Tensor]:
    """The parameters that a step may update."""
    return [
        param
        for param, _ in states_of(optimizer)
        if param.grad is not None or (has_closure and param.requires_grad)
    ]


def steps_on_card(optimizer: Optimizer, has_closure: bool) -> bool:
    return _uses_card(_stepped(optimizer, has_closure))


def _active(work: Work) -> list[int]:
    return [index for index, grad in enumerate(work.grads) if grad is not None]


def _active_on_card(work: Work) -> list[int]:
    active = _active(work)
    return active if _uses_card(work.params[index] for index in active) else []


def _runs_eagerly(reason: str | None) -> str:
    return "runs eagerly" if reason is None else f"runs eagerly ({reason})"


def _fault_in_state(work: Work, index: int, group: Group, variant: Variant) -> str | None:
    param, state = work.params[index], work.states[index] or {}
    converted = converted_state(variant.rule, group, param, state)
    for key in variant.state_keys:
        if state.get(key) is None or key in converted or id(state) in work.unstarted:
            return _starts(key)
    return None


def _fault_in_counter(key: str, group: Group, uses_kernels: bool, reason: str | None) -> str:
    fault = f"keeps its `{key}` on the CPU, where a replay would not advance it"
    if uses_kernels and reason is None:
        return f"{fault}; {_STEP_FIRST}, so that a kernel moves it to the card"
    options = "`capturable=True` or `fused=True`" if "capturable" in group else "`fused=True`"
    return f"{_runs_eagerly(reason)} and {fault}; create the optimizer with {options}"


def _check_devices(work: Work, backend: str | None) -> None:
    active = _active(work)
    for index in () if _stands_in_for_card((work.params[i] for i in active), backend) else active:
        if work.params[index].is_cpu:
            raise refusal(work.optimizer, work.describe(index), _ON_CPU)


def _check_state(work: Work, uses_kernels: bool, reasons: Mapping[int, str]) -> None:
    """All the state that a rule changes must exist already, on the device of its parameter."""
    variants, group_indices = work.variants(), work.group_indices()
    for index in _active(work):
        group, state = work.groups[group_indices[index]], work.states[index]
        variant = variant_for(variants[group_indices[index]], work.params[index], work.grads[index], state)
        fault = _fault_in_state(work, index, group, variant)
        for key in () if work.params[index].is_cpu else variant.counter_keys:
            if not fault and isinstance(state[key], Tensor) and state[key].is_cpu:
                fault = _fault_in_counter(key, group, uses_kernels, reasons.get(index))
        if fault:
            raise refusal(work.optimizer, work.describe(index), fault)


def check_kernel_path(work: Work, backend: str | None, reasons: Mapping[int, str]) -> None:
    """`reasons` say why some parameters ran eagerly in the last step."""
    _check_devices(work, backend)
    _check_state(work, uses_kernels=True, reasons=reasons)


def _why_eager_waits(work: Work, index: int) -> str | None:
    if work.grads[index].is_sparse:
        return "merging the entries of its sparse gradient"
    if work.options.skip_nonfinite:
        return "`skip_nonfinite`"
    if _is_on_card(work.found_inf):
        return "skipping for `GradScaler`"
    return None if work.agreement is None else "agreeing with the other ranks"


def check_eager_updates(work: Work, reasons: Mapping[int, str | None]) -> None:
    """Only a kernel can skip a step, or merge sparse entries, without the host."""
    for index in _active_on_card(work):
        if index in reasons and (what := _why_eager_waits(work, index)):
            cause = f"{_runs_eagerly(reasons[index])}, and so {what} {_WAITS}"
            raise refusal(work.optimizer, work.describe(index), cause)


def check_eager_path(work: Work) -> None:
    _check_devices(work, backend=None)
    _check_state(work, uses_kernels=False, reasons={})
    check_eager_updates(work, dict.fromkeys(range(len(work.params))))
    group_indices = work.group_indices()
    for index in _active_on_card(work):
        if work.groups[group_indices[index]].get("capturable") is False:  # Torch refuses this too.
            raise refusal(work.optimizer, work.describe(index), "needs `capturable=True` or `fused=True`")


def check_clocks(work: Work) -> None:
    """A group's clock advances even if none of its parameters has a gradient."""
    for number, group in enumerate(work.groups) if _active_on_card(work) else ():
        if group["params"] and group[str(work.rule.clock)].is_cpu:
            cause = (
                "is on the CPU, where a replay would not advance it; "
                f"start the group with a parameter on the card, and {_STEP_FIRST}"
            )
            raise refusal(work.optimizer, f'param_groups[{number}]["{work.rule.clock}"]', cause)


def check_search(optimizer: Optimizer) -> None:
    if params := _stepped(optimizer, has_closure=True):
        raise _refusal_of(optimizer, params[0], "is moved by a search, whose decisions the host takes")


def check_conversion(optimizer: Optimizer, params: Iterable[Tensor]) -> None:
    """For parameters with state, whose group has new options."""
    for param in params:
        if not param.is_cpu:
            raise _refusal_of(optimizer, param, f"would convert its state at each replay; {_STEP_FIRST}")


def check_options(
    optimizer: Optimizer, options: StepOptions, averages: bool, backend: str | None, has_closure: bool
) -> None:
    """For the options around a step that has no rule."""
    params = _stepped(optimizer, has_closure)
    for param in () if _stands_in_for_card(params, backend) else params:
        if param.is_cpu:
            raise _refusal_of(optimizer, param, _ON_CPU)
    if params and options.skip_nonfinite:
        raise refusal(optimizer, "without a rule, `skip_nonfinite`", _WAITS)
    if params and averages and _is_on_card(vars(optimizer).get("found_inf")):
        raise refusal(optimizer, "without a rule, `ema_decay` under `GradScaler`", _WAITS)


def check_start(optimizer: Optimizer, param: Tensor, key: str) -> None:
    """For a parameter that is about to start the state called `key`."""
    if not param.is_cpu:
        raise _refusal_of(optimizer, param, _starts(key))


def check_averages(optimizer: Optimizer, unstarted: Container[Tensor], has_closure: bool) -> None:
    for param in _stepped(optimizer, has_closure):
        if param in unstarted:
            check_start(optimizer, param, EMA)


def check_watched(optimizer: Optimizer, idle: Iterable[Tensor]) -> None:
    """The options compare a parameter that has no gradient with a copy, to see if the step has moved it."""
    for param in idle:
        if not param.is_cpu:
            raise _refusal_of(optimizer, param, f"has no gradient, so `ema_decay` {_WAITS}; freeze it")
