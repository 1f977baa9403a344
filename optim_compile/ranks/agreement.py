"""Makes all ranks take a step with the same totals, or refuse it with the same error.

Which collectives a step opens with depends only on what all ranks share: the layout, the rule and the
options. Whatever may differ travels in the first of them, before anything is written.
"""

import warnings
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from optim_compile.adapters import core
from optim_compile.errors import first_line

from .hidden_shards import refuse_hidden_shards
from .layout import Axis, sum_over
from .refusals import HostCopy, raise_everywhere
from .roll_call import FAULTS, FOUND_INF, HEADER, TOTAL, Answer
from .team import Team

Flag = Tensor | int | None  # It says whether to skip a step.
Part = float | Tensor  # Of a total. It is a tensor if the host must not wait for it.
Result = TypeVar("Result")


class Retry(Exception):
    """The ranks have learned something that changes their plans, so all of them start the step again."""


class Needs(NamedTuple):
    """What a step asks of the ranks. It is the same on all of them."""

    totals: int = 0  # how many sums it takes over all parameters
    whole_tensors: bool = False  # whether it reduces or gathers each tensor
    waits: bool = False  # whether the host must know the outcome before it goes on


def is_free_to_read(device: torch.device) -> bool:
    return device.type == "cpu"


def _add(target: Tensor, value: Part | Flag) -> None:
    if isinstance(value, Tensor):
        target.add_(value.reshape(()).to(target.device))
    elif value:
        target.add_(value)


class Agreement:
    """For one step. On a GPU the host need not wait for it: a refusal then makes the kernels skip the
    step, and all ranks raise at the start of their next one."""

    def __init__(
        self, team: Team, needs: Needs, params: Sequence[Tensor], grads: list[Tensor | None], found_inf: Flag
    ) -> None:
        self._team, self._needs, self._params, self._grads = team, needs, params, grads
        self.layout, self.found_inf, self.is_first = team.layout, found_inf, not team.has_stepped
        self._joins_shards = needs.whole_tensors and bool(self.layout.sharded)
        # A step that needs nothing from other ranks only tells them whether it can be taken.
        self.is_coupled = bool(needs.totals) or self._joins_shards
        self._splits: list[Axis] = self.layout.splits if needs.totals or self.is_first else []
        self._may_read = not core.is_capturing()
        # Shards are joined in a way that depends on the roll call. All stages of a pipeline must wait
        # alike, though only some may have shards.
        may_join_shards = needs.whole_tensors and (bool(self.layout.meshes) or team.process_group is not None)
        must_wait = needs.waits or self.is_first or may_join_shards
        self._waits = self._may_read and (must_wait or is_free_to_read(team.device))
        self._answer = Answer()
        self._has_met = False
        self._refusal: Tensor | None = None
        # DTensors whose eager update has collectives of its own, so that all ranks must keep one order.
        self.in_turn: Collection[int] = ()

    @property
    def misplaced(self) -> Collection[int]:
        return self._answer.misplaced

    @property
    def eager_elsewhere(self) -> frozenset[int]:
        return self._team.eager if self._joins_shards else frozenset()

    def run(self, attempt: Callable[[], Result]) -> Result | None:
        """`attempt` calls `meet` before it writes. What it raises until then is raised on all ranks.

        None if that has to wait for the next step.
        """
        while True:
            try:
                return attempt()
            except Retry:
                continue
            except Exception as error:
                if self._has_met:
                    raise
                self._refuse(error)
                return None

    def declare(self, misplaced: Collection[int] = (), eager: Collection[int] = ()) -> None:
        """Notes what this rank will say at the roll call."""
        if self.is_coupled and self.layout.meshes:
            has_gradient = [grad is not None for grad in self._grads]
            eager = self.layout.sharded.intersection(eager) if self._joins_shards else ()
            self._answer = Answer(has_gradient, frozenset(misplaced), eager, bool(self._needs.totals))
            self.in_turn = self.layout.sharded.union(misplaced) if self._joins_shards else self.misplaced

    def meet(self, part: Callable[[], Part] = float, is_additive: bool = True) -> Part:
        """Holds the roll call, and returns the step's first total. `part` gives this rank's share of it.

        The total travels with the roll call, unless the ranks need each other to compute their shares.
        """
        is_local = not self._answer.misplaced and (is_additive or not self.layout.sharded)
        message = self._call_roll(self._answer, part() if is_local else 0.0, is_refused=False)
        if self._may_read and self._joins_shards and not message[FAULTS]:
            self._mend(message)
        self._has_met = True
        if not is_local and not (self._may_read and message[FAULTS]):
            _add(message[TOTAL], self._sum_over_meshes(part(), are_whole=not is_additive))
        return self._conclude(message, None)

    def later_total(self, part: Part) -> Part:
        total = self._sum_over_meshes(part, are_whole=True)
        sum_over(self._splits, total)
        return total.item() if self._waits else total

    def with_refusal(self, found_inf: Flag) -> Flag:
        """A flag that also skips the step if a rank has refused it and the host does not know yet."""
        if self._refusal is None:
            return found_inf
        flag = self._refusal.clone()
        _add(flag, found_inf)
        return (flag != 0).float()

    def share_outcome(self, error: Exception | None) -> None:
        """Raises on all ranks if any has an error."""
        self._conclude(self._call_roll(Answer(), 0.0, is_refused=error is not None), error)

    def _sum_over_meshes(self, part: Part, are_whole: bool) -> Tensor:
        total = torch.zeros((), dtype=torch.float64, device=self._team.device)
        _add(total, part)
        if are_whole and self.layout.plain_copies == self.layout.size:
            return total.mul_(self.layout.size)  # every rank has the same share
        sum_over(self.layout.meshes, total)
        return total

    def _call_roll(self, answer: Answer, part: Part, is_refused: bool) -> Tensor:
        roll_call = self._team.roll_call
        message = roll_call.message(answer, self._params)
        for position, value in ((TOTAL, part), (FOUND_INF, self.found_inf), (FAULTS, is_refused)):
            if isinstance(value, Tensor) or value:
                _add(message[position], value)
        if self.layout.meshes:
            sum_over(self.layout.meshes, message)
            message[FAULTS].add_(roll_call.mismatches(message).sum())
        return message

    def _mend(self, message: Tensor) -> None:
        """All shards of a tensor take part in its reductions, so a missing gradient becomes zeros."""
        counts, layout = self._team.roll_call.counts(message), self.layout

        def on_some_ranks(column: list[float]) -> frozenset[int]:
            pairs = zip(layout.dtensors, column)
            return frozenset(index for index, count in pairs if count % layout.copies(index, is_whole=True))

        if incomplete := on_some_ranks(counts.has_gradient):
            for index in incomplete:
                if self._grads[index] is None:
                    self._grads[index] = torch.zeros_like(self._params[index])
            raise Retry
        if (eager := on_some_ranks(counts.eager)) != self._team.eager:
            self._team.eager = eager
            raise Retry

    def _conclude(self, message: Tensor, error: Exception | None) -> Part:
        team, header, params = self._team, message[:HEADER], self._params
        axes = self.layout.meshes + self._splits
        sum_over(self._splits, header)

        def refuse() -> None:
            raise_everywhere(axes, error, team.roll_call.disagreement(message, params))

        if not self._waits:
            self._refusal = header[FAULTS]
            if self._may_read:
                team.unread = HostCopy(self._refusal), refuse
            if self.found_inf is not None:
                self.found_inf = (header[FOUND_INF] != 0).float()
            return header[TOTAL]
        total, found_inf, faults = header.tolist()
        if faults:
            refuse()
        team.has_stepped = True
        if found_inf and self.is_coupled:
            self.found_inf = 1
        return total

    def _refuse(self, error: Exception) -> None:
        self._has_met = True
        self.share_outcome(error)
        for _ in range(self._needs.totals - 1):  # the others do not know yet, and go on
            self.later_total(0.0)
        message = f"all ranks skip this step, and will raise at the next: {first_line(error)}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def agreement_for(
    team: Team,
    name: str,
    needs: Needs,
    params: Sequence[Tensor],
    grads: list[Tensor | None],
    found_inf: Flag,
) -> Agreement | None:
    """None if the step issues no collective. One that needs nothing from other ranks does so only once."""
    team.raise_unread_refusal()
    if needs.totals or needs.whole_tensors:
        refuse_hidden_shards(name, params)
    elif team.has_stepped:
        return None
    if not team.has_other_ranks(params):
        team.has_stepped = True
        return None
    agreement = Agreement(team, needs, params, grads, found_inf)
    return agreement if agreement.is_coupled or agreement.is_first else None
