"""`step` for an algorithm that is more than a rule: Python around matrix products and kernels."""

from typing import Any, ClassVar, Protocol

from torch.optim import Optimizer

from .managed import Closure, ManagedStep, opaque_step
from .runtime.engine import Options
from .runtime.handle import new_handle
from .runtime.lists import EagerLists, KernelLists, Lists


class Procedure(Protocol):
    """One for each optimizer. It may keep scratch memory, but no state: a copy starts with a new one."""

    def step(self, optimizer: Optimizer, lists: Lists, closure: Closure | None) -> Any: ...


class ProcedureRuntime:
    def __init__(self, optimizer: "ProcedureStep", options: Options) -> None:
        self.procedure = optimizer.procedure()
        self.kernels = KernelLists(type(optimizer).__name__, options)
        self.handle = new_handle(optimizer)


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
        return runtime.procedure.step(self, lists, closure)
