"""Finds the first tensor in which a compiled replica differs from an eager one."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from optim_compile.frontend.checkpoints import with_integer_counters
from optim_compile.frontend.optimizer import stepper_of

from ..harness.parity import EAGER_ERROR_FACTOR, TOLERANCES, relative_error
from .replica import Replica
from .report import Mismatch

# An update that takes a sign can go either way where rounding decides it. So few elements may.
_STRAY_SHARE = 1e-5


def _entries(replica: Replica, position: int, rule: Any) -> dict[str | None, Any]:
    param = replica.params[position]
    state = replica.optimizer.state.get(param, {})
    state = with_integer_counters(rule, state)
    return {None: param, **{str(k): v for k, v in state.items() if isinstance(v, (Tensor, int, float, str))}}


def _strays(actual: Any, expected: Any, allowed: float) -> float:
    if not isinstance(actual, Tensor) or actual.shape != expected.shape or actual.is_sparse:
        return torch.inf
    return (~((actual - expected).abs() <= allowed * expected.abs().max())).sum().item()


class ParityCheck:
    def __init__(
        self, ours: Replica, eager: Replica, make_exact: Callable[[], Replica], names: list[str]
    ) -> None:
        self._ours, self._eager, self._make_exact, self._names = ours, eager, make_exact, names
        self._rule = getattr(stepper_of(ours.optimizer), "rule", None)
        self._exact: Replica | None = None

    def _eager_error(self, position: int, key: str | None, expected: Any) -> float:
        """Against a float64 run, which is made only once something needs it."""
        try:
            self._exact = self._exact or self._make_exact()
            while self._exact.steps < self._eager.steps:
                self._exact.step()
        except (RuntimeError, TypeError):  # the optimizer does not take doubles
            return 0.0
        error = relative_error(expected, _entries(self._exact, position, self._rule).get(key, expected))
        return error if error < torch.inf else 0.0

    def _problems(self) -> Iterator[tuple[int, str | None, str]]:
        budget = _STRAY_SHARE * sum(param.numel() for param in self._ours.params if param.grad is not None)
        for position, param in enumerate(self._ours.params):
            if param.grad is None and torch.nn.parameter.is_lazy(param):
                continue
            ours, eager = (_entries(replica, position, self._rule) for replica in (self._ours, self._eager))
            for key in ours.keys() ^ eager.keys():
                yield position, key, f"exists only in the {'compiled' if key in ours else 'eager'} run"
            # The narrowest dtype of an update limits all that it writes.
            tolerance = max(TOLERANCES.get(v.dtype, 0.0) for v in ours.values() if isinstance(v, Tensor))
            for key in [*(key for key in ours if key and key in eager), None]:
                error = relative_error(ours[key], eager[key])
                allowed = (
                    0.0 if isinstance(eager[key], (int, str)) else tolerance or TOLERANCES[torch.float32]
                )
                if error > allowed > 0:
                    allowed = max(allowed, EAGER_ERROR_FACTOR * self._eager_error(position, key, eager[key]))
                if error > allowed and (budget := budget - _strays(ours[key], eager[key], allowed)) < 0:
                    yield (
                        position,
                        key,
                        f"differs by {error:.2g} of its largest entry; {allowed:.2g} is allowed",
                    )

    @torch.no_grad()
    def first_mismatch(self) -> Mismatch | None:
        """State comes before its parameter, since a wrong state is what makes a parameter wrong."""
        found = (Mismatch(self._ours.steps, self._names[p], key, text) for p, key, text in self._problems())
        return next(found, None)
