"""L-BFGS (Liu and Nocedal, 1989), with a fixed step length or a strong-Wolfe line search."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import Unpack

from optim_compile.rules.options import OptionKeywords
from optim_compile.runtime.lists import Lists
from optim_compile.step.procedures.flat_vectors import FlatParameters, Vector, columns_of, largest_of
from optim_compile.step.procedures.lbfgs_memory import Memory
from optim_compile.step.procedures.line_search import Point, StrongWolfe
from optim_compile.step.stepper import Closure, loss_of

from .base import Number, Params, ProcedureOptimizer, arguments, require_non_negative


def scale_and_measure(direction: Tensor, gradient: Tensor, scale: Any) -> tuple[Tensor, ...]:
    sizes = direction.mul_(scale).abs()
    return (direction * gradient).sum(), sizes.amax(), sizes.sum()


class _Gradient(NamedTuple):
    vector: Vector
    largest: float


def _as_number(loss: Any) -> float:
    if loss is None:
        raise TypeError("the closure of LBFGS must return the loss, but returned None")
    return float(loss)


class _Step:
    """One call of `step`."""

    def __init__(
        self,
        group: dict[str, Any],
        state: dict[str, Any],
        closure: Closure,
        lists: Lists,
        params: FlatParameters,
        memory: Memory,
    ) -> None:
        self._group, self._state, self._closure = group, state, closure
        self._lists, self._params, self._memory = lists, params, memory
        self._sign = -1.0 if group.get("maximize") else 1.0
        self._evaluations = 0

    def _observe(self, loss: Any, length: float = 0.0, keep: Point | None = None) -> Point:
        """Reads what the closure left. Only a line search, which has a point to keep, needs the slope."""
        value = self._sign * _as_number(loss)
        vector = self._memory.spare_gradient(keep.gradient.vector if keep else None)
        largest, slope = self._params.read_gradient(
            vector, self._sign, self._memory.direction if keep else None
        )
        self._evaluations += 1
        self._state["func_evals"] = self._state.get("func_evals", 0) + 1
        return Point(length, value, slope, _Gradient(vector, largest))

    def _turn(self, point: Point) -> tuple[float, float, Number]:
        """Finds the next direction. Returns its slope, its largest magnitude and the length to try."""
        memory, length = self._memory, self._group["lr"]
        direction, gradient, previous = memory.direction.flat, point.gradient.vector, memory.gradient
        if previous is None:
            torch.neg(gradient.flat, out=direction)
        else:
            capacity = self._group["history_size"]
            memory.hessian.turn(
                self._lists, direction, float(memory.length), gradient.flat, previous.flat, capacity
            )
        # Until the parameters move, there is nothing to learn from this direction.
        memory.gradient, memory.loss, memory.length = gradient, point.loss, 0.0
        self._state["n_iter"] += 1
        columns, scale = columns_of(direction, gradient.flat), float(memory.hessian.scale)
        slopes, reaches, totals = self._lists.apply(scale_and_measure, columns, (scale,)).tolist()
        if previous is None and sum(totals) > 1:
            length = memory.layout.scalar(float(length) / sum(totals))
        return sum(slopes), largest_of(reaches), length

    def _search(self, start: Point, first_length: Number, reach: float) -> Point:
        memory, params, has_moved = self._memory, self._params, False

        def evaluate(length: float, keep: Point) -> Point:
            nonlocal has_moved
            (params.move_from if has_moved else params.save_and_move)(memory.origin, memory.direction, length)
            has_moved = True
            return self._observe(loss_of(self._closure), length, keep)

        found = start
        try:
            search = StrongWolfe(evaluate, start, self._group["max_eval"] - self._evaluations)
            found = search.search(float(first_length), reach)
        finally:
            if found is not start:  # even to the latest length: the closure may have changed the parameters
                params.move_from(memory.origin, memory.direction, found.length)
                is_first = found.length == float(first_length)
                memory.length = first_length if is_first else memory.layout.scalar(found.length)
            elif has_moved:
                params.restore(memory.origin)
        return found

    def run(self, first_loss: Any) -> None:
        group, memory = self._group, self._memory
        point, tolerance = self._observe(first_loss), group["tolerance_change"]
        self._state.setdefault("n_iter", 0)
        for remaining in reversed(range(group["max_iter"])):
            if point.gradient.largest <= group["tolerance_grad"]:
                return
            slope, reach, length = self._turn(point)
            if slope > -tolerance:
                memory.length = length
                return
            if group["line_search_fn"] is not None:
                point = self._search(point._replace(length=0.0, slope=slope), length, reach)
            else:
                self._params.move(memory.direction, float(length))
                memory.length = length
                if not remaining:
                    return
                point = self._observe(loss_of(self._closure))
            has_stalled = (
                reach * abs(float(memory.length)) <= tolerance or abs(point.loss - memory.loss) < tolerance
            )
            if has_stalled or self._evaluations >= group["max_eval"]:
                return


def _only_group(optimizer: Optimizer) -> dict[str, Any]:
    if len(optimizer.param_groups) != 1:
        count = len(optimizer.param_groups)
        raise ValueError(f"LBFGS doesn't support per-parameter options: it takes one group, not {count}")
    return optimizer.param_groups[0]


class LBFGSProcedure:
    searches: ClassVar[bool] = True

    def __init__(self) -> None:
        self._memory: Memory | None = None

    def step(self, optimizer: Optimizer, lists: Lists, closure: Closure | None) -> Any:
        group = _only_group(optimizer)
        if closure is None:
            raise TypeError("LBFGS.step() needs a closure that computes the loss and its gradients")
        if group["line_search_fn"] not in (None, "strong_wolfe"):
            raise RuntimeError(f"only 'strong_wolfe' is supported, not {group['line_search_fn']!r}")
        if group["history_size"] < 1:
            raise ValueError(f"history_size must be at least 1, not {group['history_size']}")
        loss = loss_of(closure)  # first, since it gives lazy modules their parameters
        if not group["params"]:
            return loss
        with torch.no_grad():
            params, state = FlatParameters(group["params"], lists), optimizer.state[group["params"][0]]
            if not (
                self._memory and self._memory.layout == params.layout and self._memory.is_saved_in(state)
            ):
                self._memory = None  # freed before its successor is made
                self._memory = Memory.loaded(state, params.layout, lists)
            try:
                _Step(group, state, closure, lists, params, self._memory).run(loss)
            finally:
                self._memory.save(state, group["history_size"])
        return loss


class LBFGS(ProcedureOptimizer, torch.optim.LBFGS):
    """Takes the arguments of `torch.optim.LBFGS`. `fused=True` runs its vector work as kernels."""

    procedure = LBFGSProcedure

    def __init__(
        self,
        params: Params,
        lr: Number = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
        *,
        maximize: bool = False,
        fused: bool | None = None,
        **options: Unpack[OptionKeywords],
    ) -> None:
        max_eval = max_iter * 5 // 4 if max_eval is None else max_eval
        defaults = arguments(locals())
        require_non_negative(defaults, "lr")
        super().__init__(params, defaults, **options)
        _only_group(self)
