"""Shows the step to Dynamo, as one graph, and notes where that breaks and what recompiles.

`compile` does not use Dynamo, so none of this changes what it does with the step.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.optim import Optimizer

from optim_compile.adapters import core, dynamo, dynamo_records
from optim_compile.frontend.optimizer import SteppedOptimizer, stepper_of
from optim_compile.recording.traced_stepper import TracedStepper

from .breaks import breaks_of
from .findings import Findings
from .recompiles import RecompileLog, values_of
from .trial import Trial, with_inner_optimizers

_MOST_GRAPHS = 7  # Dynamo's own limit is one more.
STEPS = 10  # These are enough to reach that limit.


def is_worth_probing(compiled: Optimizer) -> bool:
    """Whether any of its step is the user's Python. Ours is one op to Dynamo."""
    if not isinstance(compiled, SteppedOptimizer):
        return False
    return isinstance(stepper_of(compiled), TracedStepper) or not compiled._has_own_step


@cache
def _plain_class(cls: type) -> type[Optimizer]:
    """Dynamo's special treatment of optimizers would add guards and breaks that are not the step's own."""
    metaclass: Any = type(cls)
    plain = metaclass(cls.__name__, (cls,), {})
    dynamo.trace_as_plain_object(plain)
    return plain


def _call_step(step: Callable[..., object], optimizer: Optimizer, args: tuple[object, ...]) -> object:
    # If Dynamo first meets a parameter as a key of `state`, it guards on the identity of its gradient.
    for group in optimizer.param_groups:
        for param in group["params"]:
            param.grad  # noqa: B018
    return step(optimizer, *args)


def _through(tracer: Callable[..., object], trial: Trial) -> Trial:
    """Makes the trial hand `_call_step`'s arguments to `tracer`, with the optimizer's hooks around that."""
    optimizer, written = trial.optimizer, core.without_hooks(type(trial.optimizer).step)
    for each in with_inner_optimizers(optimizer):
        if not isinstance(each, SteppedOptimizer):
            cls: type = type(each)
            each.__class__ = _plain_class(cls)

    def step(optimizer: Optimizer, *closures: Callable[[], object]) -> object:
        # A backward pass always breaks the graph, so the trial's closure runs ahead of the step.
        losses, grads = [closure() for closure in closures], [param.grad for param in trial.params]

        def evaluated() -> object:
            for param, grad in zip(trial.params, grads):
                param.grad = grad
            return losses[0]

        return tracer(written, optimizer, (evaluated,) * len(closures))

    has_hooks = written is not type(optimizer).step
    trial.step_function = partial(Optimizer.profile_hook_step(step) if has_hooks else step, optimizer)
    return trial


def _steps_until_break(trial: Trial, steps: int, found: Findings) -> dynamo_records.Break | None:
    graphs, log, values = 0, RecompileLog("dynamo"), [values_of(trial.optimizer)]

    def run_as_it_is(module: torch.fx.GraphModule, examples: object) -> Callable[..., Any]:
        nonlocal graphs
        graphs += 1
        return module.forward

    compiled = dynamo_records.compile_whole(_call_step, run_as_it_is)

    def trace(*args: Any) -> object:
        values.append(values_of(trial.optimizer))
        with dynamo_records.recording_guard_failures() as guards:
            result = compiled(*args)
        if guards:
            log.add_guard(trial.steps, guards[0], *values[-2:])
        return result

    first = None
    _through(trace, trial)
    try:
        while trial.steps < steps and graphs <= _MOST_GRAPHS:
            trial.train(1)
    except Exception as error:  # Dynamo has many kinds of error, and the step is known to run without it.
        first = dynamo_records.Break.of(error)
    found.recompiles = log.findings(gave_up=graphs > _MOST_GRAPHS)
    return first


def probe(make_trial: Callable[[], Trial], steps: int = STEPS) -> Findings:
    """`make_trial` gives a new trial of the optimizer before `compile`, which is known to step eagerly."""
    found = Findings()
    with dynamo_records.forgetting_new_frames():
        if first := _steps_until_break(make_trial(), steps, found):
            found.breaks = breaks_of(first, _call_step, lambda tracer: _through(tracer, make_trial()))
    return found
