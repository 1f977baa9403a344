"""What `param.grad` holds once its gradient has been applied and freed.

With None there, `clip_grad_norm_` would clip a part of the gradients and say nothing.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from optim_compile.adapters import autograd

Refuse = Callable[[str], Exception]  # It is given the name of the op that was tried.


class FreedGradient(Tensor):
    """It has the gradient's shape and dtype but no memory, and any op on it raises."""

    refuse: Refuse
    __torch_function__ = autograd.no_torch_function  # type: ignore[assignment]

    @staticmethod
    def standing_for(grad: Tensor, refuse: Refuse) -> "FreedGradient":
        stand_in = autograd.tensor_without_memory(FreedGradient, grad)
        stand_in.refuse = refuse
        return stand_in

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        operands = [*args, *(kwargs or {}).values()]
        operands += [item for operand in operands if isinstance(operand, list | tuple) for item in operand]
        raise next(item for item in operands if isinstance(item, cls)).refuse(op.overloadpacket.__name__)

    def data_ptr(self) -> int:
        """Someone's own kernel would otherwise read from address zero."""
        raise self.refuse("data_ptr")

    def __deepcopy__(self, memo: object) -> None:
        """The copy of a tensor simply has no gradient."""

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<gradient of shape {tuple(self.shape)}, freed by step_in_backward>"
