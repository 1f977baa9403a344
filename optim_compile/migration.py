"""Lets pickles from version 0.1 load. They name modules that have since moved.

Importing this imports no torch. It stands in for each of those modules.
"""

import sys
from types import SimpleNamespace
from typing import Any

_MOVED = ("compiling", "options", "options.settings", "runtime.engine")


class Options(SimpleNamespace):
    """It held `strict`, `backend` and the options of the `step`."""


def _blank(base: type, options: Options) -> Any:
    from .optimizers.compiling import restore_compiled

    return restore_compiled(base, options.strict, options.backend, vars(options.step))


def __getattr__(name: str) -> Any:
    if name != "StepOptions":
        raise AttributeError(name)
    from .rules.options import StepOptions

    return StepOptions


def register() -> None:
    sys.modules.update({f"{__package__}.{name}": sys.modules[__name__] for name in _MOVED})
