"""Tells whether a gradient that has arrived is final.

In one graph it is, since autograd sums all uses of a weight first. But a reentrant checkpoint hides the
weights that it uses until it runs. So there a gradient is final only if earlier steps have shown it to be.
"""

from optim_compile.adapters.autograd import BackwardCall


class History:
    """How often each parameter, by its id, got a gradient in the steps with reentrant checkpoints."""

    def __init__(self) -> None:
        self.once: set[int] = set()
        self.more_often: set[int] = set()
        self.most_checkpoints = 0


class Arrivals:
    """Those of one call of `backward`."""

    def __init__(self, calls: list[BackwardCall], history: History) -> None:
        self.calls, self._history = calls, history
        self.seen: dict[int, int] = {}  # It holds each parameter's turn, by its id.
        self._checkpoints = sum(call.reentrant_nodes for call in calls)
        self.has_hidden_uses = self._checkpoints > 0
        # A checkpoint more than before may use any weight again.
        self._is_familiar = bool(calls) and self._checkpoints <= history.most_checkpoints

    def note(self, key: int) -> bool:
        """Returns whether this is the parameter's whole gradient."""
        if key in self.seen:
            self.note_repeat(key)
            return False
        self.seen[key] = len(self.seen)
        return self._is_familiar and (not self.has_hidden_uses or key in self._history.once)

    def note_repeat(self, key: int) -> None:
        self._history.more_often.add(key)
        self._history.once.discard(key)

    def learn(self) -> None:
        if self.has_hidden_uses:
            history = self._history
            history.once |= self.seen.keys() - history.more_often
            history.most_checkpoints = max(history.most_checkpoints, self._checkpoints)
