"""Tells the user of what runs eagerly, once for each cause."""

import warnings

from optim_compile.errors import FallbackError, FallbackWarning


class Fallbacks:
    def __init__(self, strict: bool) -> None:
        self.strict, self.warned = strict, set[str]()

    def report(self, subject: str, reason: str) -> None:
        if reason in self.warned:
            return
        if self.strict:
            raise FallbackError(f"{subject} cannot run in a kernel: {reason}")
        warnings.warn(f"{subject} and any like it run eagerly: {reason}", FallbackWarning, stacklevel=2)
        self.warned.add(reason)
