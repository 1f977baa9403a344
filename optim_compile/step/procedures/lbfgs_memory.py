"""What L-BFGS carries from one iteration to the next, and its form in `torch.optim.LBFGS`'s state."""

from functools import cached_property
from operator import is_
from typing import Any

import torch
from torch import Tensor

from optim_compile.runtime.lists import Lists

from .flat_vectors import Layout, Vector
from .inverse_hessian import InverseHessian

_HISTORY_KEYS = ("old_stps", "old_dirs", "ro")
_KEYS = ("d", "t", "H_diag", "prev_flat_grad", "prev_loss", *_HISTORY_KEYS)


def _contents(state: dict[str, Any]) -> list[Any]:
    history = (item for key in _HISTORY_KEYS for item in state.get(key) or ())
    return [*map(state.get, _KEYS), *history]


def _check(state: dict[str, Any], size: int) -> None:
    for key in _KEYS:
        if state.get(key) is None:
            raise KeyError(f"the state of LBFGS has no `{key}`, though it has taken an iteration")
    if len({len(state[key]) for key in _HISTORY_KEYS}) > 1:
        raise RuntimeError(f"the lists {', '.join(_HISTORY_KEYS)} in the state of LBFGS differ in length")
    for key in ("d", "prev_flat_grad", "old_stps", "old_dirs"):
        for vector in state[key] if key in _HISTORY_KEYS else [state[key]]:
            if not isinstance(vector, Tensor) or vector.shape != (size,):
                raise RuntimeError(
                    f"state {key!r} of LBFGS must hold vectors of the parameters' {size} real numbers; "
                    "was it saved for other parameters?"
                )


class Memory:
    """All of it can be made again from the state, to the bit."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.hessian, self.direction = layout, InverseHessian(layout), layout.new_vector()
        # The latest move: its length, and the gradient and loss where it began.
        self.length: Any = 0.0
        self.gradient: Vector | None = None
        self.loss = 0.0
        self._gradients: list[Vector] = []
        self._saved = _contents({})

    @cached_property
    def origin(self) -> Vector:
        """The parameters where a line search began."""
        return self.layout.new_vector()

    def spare_gradient(self, in_use: Vector | None = None) -> Vector:
        for vector in self._gradients:
            if vector is not self.gradient and vector is not in_use:
                return vector
        self._gradients.append(self.layout.new_vector())
        return self._gradients[-1]

    def is_saved_in(self, state: dict[str, Any]) -> bool:
        """False once the state has been loaded, cleared or edited."""
        contents = _contents(state)
        is_started = bool(state.get("n_iter"))
        is_same = len(contents) == len(self._saved) and all(map(is_, contents, self._saved))
        return is_same and is_started == (self.gradient is not None)

    def save(self, state: dict[str, Any], history_size: int) -> None:
        if self.gradient is None:
            return
        hessian = self.hessian
        if hessian.weights is not None:  # torch only writes these, but expects the list
            weights = torch.from_numpy(hessian.weights).to(self.direction.flat).unbind()
            state["al"] = [*weights, *[None] * (history_size - len(weights))]
        state.update(
            d=self.direction.flat,
            t=self.length,
            old_dirs=list(hessian.changes.rows),
            old_stps=list(hessian.steps.rows),
            ro=list(hessian.inverse_curvatures),
            H_diag=hessian.scale,
            prev_flat_grad=self.gradient.flat,
            prev_loss=self.loss,
        )
        self._saved = _contents(state)

    @classmethod
    def loaded(cls, state: dict[str, Any], layout: Layout, lists: Lists) -> "Memory":
        if not state.get("n_iter"):
            return cls(layout)
        _check(state, layout.size)
        memory = cls(layout)
        memory.gradient = memory.spare_gradient()
        memory.gradient.flat.copy_(state["prev_flat_grad"])
        memory.direction.flat.copy_(state["d"])
        memory.length, memory.loss, memory.hessian.scale = state["t"], state["prev_loss"], state["H_diag"]
        steps, changes = state["old_stps"], state["old_dirs"]
        for index, inverse_curvature in enumerate(map(torch.as_tensor, state["ro"])):
            # Rows get written over, so the checkpoint's will not do. Each is let go as it is copied.
            for rows in (steps, changes):
                rows[index] = layout.new_flat().copy_(rows[index])
            memory.hessian.add_pair(
                lists, steps[index], changes[index], inverse_curvature, memory.direction.flat
            )
        return memory
