"""Steps an algorithm that is more than a rule: Python around matrix products and kernels."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, ClassVar, NoReturn, Protocol

from torch import Tensor
from torch.optim import Optimizer

from optim_compile.adapters import core
from optim_compile.rules.options import NO_OPTIONS, StepOptions
from optim_compile.rules.rule import FLOAT16
from optim_compile.runtime.checks import refuse_freed_in
from optim_compile.runtime.lists import Columns, EagerLists, Function, KernelLists, Lists, row_obstacle

from . import capture, unfused
from .averages import averaged
from .blank_averages import states_of
from .stepper import Closure, CompileSettings, Stepper, loss_of


class Procedure(Protocol):
    """One for each optimizer. It may keep scratch memory, but no state: a copy starts with a new one."""

    # Whether it evaluates its closure at points of its own choosing, and not just once at the start.
    searches: ClassVar[bool]

    def step(self, optimizer: Optimizer, lists: Lists, closure: Closure | None) -> Any: ...


class _FirstWrite(Exception):
    pass


class _StoppingLists:
    """Ends a procedure's step at its first write. It has checked everything by then."""

    def apply(self, function: Function, columns: Columns, scalars: Sequence[object] = ()) -> NoReturn:
        raise _FirstWrite


class ProcedureStepper(Stepper):
    def __init__(self, optimizer: Optimizer, settings: CompileSettings | None, procedure: Procedure) -> None:
        super().__init__(optimizer, settings)
        self.procedure, self._kernels = procedure, KernelLists(self.name, self.backend, self.fallbacks)

    def step(self, optimizer: Optimizer, is_compiled: bool, /, closure: Closure | None = None) -> Any:
        uses_kernels = self.uses_kernels(optimizer, is_compiled)
        lists = self._kernels if uses_kernels else EagerLists()
        self.refuse_step_on_average()
        self.follow_groups(optimizer)
        step = partial(self.procedure.step, optimizer, lists)
        if self.procedure.searches:
            if core.is_capturing():
                capture.check_search(optimizer)
            if uses_kernels:
                refuse_freed_in(optimizer, gradients=False)  # The closure makes new gradients.
            return averaged(self, optimizer, step, closure)
        loss = loss_of(closure)
        if core.is_capturing():
            backend = self.backend if uses_kernels else None
            capture.check_options(optimizer, self.options, self.takes_averages, backend, has_closure=False)
        # Without options, the first launch of a group checks all its tensors before anything uses them.
        reads_first = len(optimizer.param_groups) > 1 or self.options is not NO_OPTIONS or self.followed
        check_storage = partial(refuse_freed_in, optimizer) if reads_first and uses_kernels else None
        check = partial(self._check_step, optimizer)
        with unfused.Admission(self, optimizer, check, check_storage, gathers=True) as admission:
            if admission.admits_gradients():
                averaged(self, optimizer, step, None)
        return loss

    def _check_step(self, optimizer: Optimizer) -> None:
        """Raises now what the step would raise, so that the other ranks can be told in time."""
        with suppress(_FirstWrite):
            self.procedure.step(optimizer, _StoppingLists(), None)
        for param, state in states_of(optimizer) if self.fallbacks.strict else ():
            buffers = (x for x in (state or {}).values() if isinstance(x, Tensor) and x.shape == param.shape)
            if param.grad is not None and (
                reason := row_obstacle([param, param.grad, *buffers], self.backend)
            ):
                self.fallbacks.report(f"{self.name}: a tensor of the step", reason)

    def check_options(self, optimizer: Optimizer, options: StepOptions) -> None:
        super().check_options(optimizer, options)
        if options.needs_norm and self.procedure.searches:
            raise ValueError(
                f"{self.name} searches along its gradients, so it can neither clip nor skip them"
            )
        if options.process_group is not None and self.procedure.searches:
            raise ValueError(f"{self.name} searches on one rank alone, so it cannot take `process_group`")

    def take_uncast_state(
        self, group: dict[str, Any], param: Tensor, state: dict[str, Any]
    ) -> dict[str, Any]:
        if not self.procedure.searches or param.dtype not in FLOAT16:
            return {}
        return {key: state.pop(key) for key in list(state)}  # LBFGS keeps those in float32.
