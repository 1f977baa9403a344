"""Finds and replaces the closure among the arguments of a step."""

from collections.abc import Callable
from typing import Any

from optim_compile.step.stepper import Closure

Args = tuple[Any, ...]
Keywords = dict[str, Any]
Run = Callable[[Args, Keywords], Any]


def closure_in(args: Args, kwargs: Keywords) -> Closure | None:
    closure = args[0] if args and callable(args[0]) else kwargs.get("closure")
    return closure if callable(closure) else None


def with_closure(args: Args, kwargs: Keywords, closure: Closure | None) -> tuple[Args, Keywords]:
    """Puts `closure` in the place of the one that the arguments have."""
    if closure is None:
        return args, kwargs
    if args and callable(args[0]):
        return (closure, *args[1:]), kwargs
    return args, kwargs | {"closure": closure}


def run_with_closure(run: Run, args: Args, kwargs: Keywords, closure: Closure | None) -> Any:
    return run(*with_closure(args, kwargs, closure))
