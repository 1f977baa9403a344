"""`step` for an algorithm that is more than a rule: Python around matrix products and kernels."""

from functools import partial
from typing import Any, ClassVar, Protocol

from torch import Tensor
from torch.optim import Optimizer

from optim_compile.frontend import zero
from optim_compile.frontend.ema import refuse_step_on_average
from optim_compile.frontend.optimizer import Closure, ManagedStep, loss_of, opaque_step
from optim_compile.rules.options import NO_OPTIONS, StepOptions
from optim_compile.rules.rule import FLOAT16
from optim_compile.runtime.addresses import refuse_freed_in
from optim_compile.runtime.lists import EagerLists, KernelLists, Lists

from . import preflight, unfused
from .kernel_path import Options
from .stepper import Runtime


class Procedure(Protocol):
    """One for each optimizer. It may keep scratch memory, but no state: a copy starts with a new one."""

    # Whether it evaluates its closure at points of its own choosing, and not just once at the start.
    searches: ClassVar[bool]

    def step(self, optimizer: Optimizer, lists: Lists, closure: Closure | None) -> Any: ...


class ProcedureRuntime(Runtime):
    def __init__(self, optimizer: "ProcedureStep", options: Options) -> None:
        super().__init__(optimizer)
        self.procedure = optimizer.procedure()
        self.kernels = KernelLists(type(optimizer).__name__, options)


def _signature(self: Optimizer, closure: Closure | None = None) -> Any: ...


class ProcedureStep(ManagedStep):
    procedure: ClassVar[type[Procedure]]
    _runtime: ProcedureRuntime

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._runs_hooks = cls._keeps_step_of(ProcedureStep)
        if cls._runs_hooks:
            cls._adopt_step(opaque_step, _signature)

    def _make_runtime(self) -> ProcedureRuntime:
        return ProcedureRuntime(self, self._compile_options or Options())

    def _run_step(self, compiled: bool, /, closure: Closure | None = None) -> Any:
        runtime = self._runtime
        lists = runtime.kernels if self._uses_kernels(compiled) else EagerLists()
        refuse_step_on_average(self)
        if self.procedure.searches:
            zero.stop_watching(self)
            if lists is runtime.kernels:
                refuse_freed_in(self, gradients=False)  # The closure makes new gradients.
            return unfused.averaged(self, lambda: runtime.procedure.step(self, lists, closure))
        loss = loss_of(closure)
        # Without options, the first launch of a group checks all its tensors before anything uses them.
        reads_first = len(self.param_groups) > 1 or self._step_options is not NO_OPTIONS
        check_storage = partial(refuse_freed_in, self) if reads_first and lists is runtime.kernels else None
        with unfused.Admission(self, self._check_step, check_storage, gathers=True) as admission:
            if admission.admits_gradients():
                unfused.averaged(self, lambda: runtime.procedure.step(self, lists, None))
        return loss

    def _take_buffers(self, param: Tensor, state: dict[str, Any]) -> dict[str, Any]:
        if not self.procedure.searches or param.dtype not in FLOAT16:
            return {}
        return {key: state.pop(key) for key in list(state)}  # LBFGS keeps those in float32.

    def _check_step(self, is_first: bool) -> None:
        if is_first:
            preflight.require_kernels(self, self._compile_options)
        preflight.run_checks(lambda lists: self._runtime.procedure.step(self, lists, None))
        preflight.require_layouts(self, self._compile_options)

    @classmethod
    def _refuse(cls, options: StepOptions) -> None:
        super()._refuse(options)
        if options.needs_norm and cls.procedure.searches:
            raise ValueError(
                f"{cls.__name__} searches along its gradients, so it can neither clip nor skip them"
            )
        if options.process_group is not None and cls.procedure.searches:
            raise ValueError(f"{cls.__name__} searches on one rank alone, so it cannot take `process_group`")
