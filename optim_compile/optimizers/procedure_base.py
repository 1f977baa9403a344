"""The base class of our optimizers that have a procedure instead of a rule."""

from typing import Any

from ..procedure import ProcedureStep


class ProcedureOptimizer(ProcedureStep):
    def __setstate__(self, state: dict[str, Any]) -> None:
        was_fused = iter([group.get("fused") for group in vars(self).get("param_groups", ())])
        super().__setstate__(state)
        # A checkpoint from torch must not silently turn the kernels off.
        for group in self.param_groups:
            group["fused"] = next(was_fused, None) or group.get("fused")
