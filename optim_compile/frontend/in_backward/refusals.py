"""What a step in backward cannot get right, and the error for each."""

import gc
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from optim_compile.adapters import distributed
from optim_compile.rules.options import StepOptions
from optim_compile.step.rule_stepper import RuleStepper

SCALER = (
    "cannot work with GradScaler, which must see all gradients before any update. "
    "Use bfloat16, which needs no scaler"
)
CLOSURE = "cannot work with a closure. Call backward() and then step()"
CREATE_GRAPH = (
    "cannot work with backward(create_graph=True), whose graph needs the weights as they are. "
    "Use torch.autograd.grad, or run that pass inside `handle.pause()`"
)
CAPTURE = "cannot be captured in a CUDA graph"
SECOND_BACKWARD = (
    "saw a second backward pass before step(). "
    "To accumulate gradients, run all passes but the last inside `handle.pause()`"
)
NOT_ZEROED = "has freed the gradients of the last step, so they cannot be used again. Call zero_grad() first"
ZEROED_IN_PLACE = (
    "cannot work with zero_grad(set_to_none=False), which keeps all gradients in memory. Call zero_grad()"
)
OTHER_PATH = (
    "updated parameters eagerly, but this step() is under torch.compile and would have used kernels. "
    "Call optim_compile.compile(optimizer) first, or create it with fused=True"
)
ZERO = "cannot work with ZeroRedundancyOptimizer, whose ranks exchange gradients before the step"


def refusal(cause: str, kind: type[Exception] = RuntimeError) -> Exception:
    return kind(f"step_in_backward {cause}")


def check_options(options: StepOptions) -> None:
    if options.needs_norm:
        name, off = ("skip_nonfinite", False) if options.skip_nonfinite else ("max_grad_norm", None)
        cause = f"cannot work with `{name}`, which needs the norm of all gradients before any update"
        raise refusal(f"{cause}. Pass {name}={off}", ValueError)
    if options.process_group is not None:
        raise refusal("cannot work with `process_group`, whose ranks agree on each whole step", ValueError)


def _fault_in_step(optimizer: Any) -> str | None:
    stepper = optimizer._stepper
    if not isinstance(stepper, RuleStepper) or not optimizer._has_own_step:
        return "its step is not just a rule, and so may need all gradients at once"
    if stepper.outer_step is not None:
        return "another optimizer wraps its step"
    if stepper.plain_rule.totals:
        return (
            f"its rule sums {next(iter(stepper.plain_rule.totals))!r} over all parameters before any update"
        )
    if optimizer.defaults.get("differentiable"):
        return "it has differentiable=True"
    return None


def check_optimizer(optimizer: Any) -> None:
    if fault := _fault_in_step(optimizer):
        raise refusal(f"cannot work with this {type(optimizer).__name__}: {fault}", ValueError)
    if optimizer._stepper.team.peers is not None:
        raise refusal(ZERO, ValueError)
    check_options(optimizer._stepper.options)


def check_whole(params: Sequence[Tensor]) -> None:
    if any(map(distributed.is_dtensor, params)) or distributed.has_fsdp1_shards(params):
        cause = (
            "cannot work with FSDP or DTensor, whose gradients are final only after the ranks exchange them"
        )
        raise refusal(cause, ValueError)


def _with_subclasses(cls: Any) -> list[type]:
    return [cls, *(each for subclass in cls.__subclasses__() for each in _with_subclasses(subclass))]


def instances_of(cls: type) -> list[Any]:
    """Neither DDP nor GradScaler leaves a mark on a parameter. This search takes tens of milliseconds."""
    return [found for found in gc.get_referrers(*_with_subclasses(cls)) if issubclass(type(found), cls)]


def check_not_replicated(params: Sequence[Tensor]) -> None:
    if not distributed.is_initialized():
        return
    own = set(map(id, params))
    for model in instances_of(DistributedDataParallel):
        if hasattr(model, "reducer") and not own.isdisjoint(map(id, model.module.parameters())):
            cause = "cannot work with DistributedDataParallel, which averages each gradient after it arrives"
            raise refusal(cause, ValueError)
