"""Registers the polyfills with Dynamo."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from torch._dynamo.variables import SymNodeVariable, TorchInGraphFunctionVariable

from . import scalar_ops
from .patching import SharedPatch, replaced_item

# Dynamo's stand-in for a value, and the interpreter of the frame that it is tracing.
Variable = Any
Translator = Any
# Returns the call's result, or None to leave the call to torch.
Handler = Callable[[Translator, list[Variable], dict[str, Variable]], Variable | None]


def _handled(function: Callable[..., Any], handler: Handler) -> AbstractContextManager[None]:
    handlers = TorchInGraphFunctionVariable._get_handlers()
    stock = handlers.get(function)

    def handle(variable: Variable, tx: Translator, /, *args: Variable, **kwargs: Variable) -> Variable | None:
        result = handler(tx, list(args), kwargs)
        return stock(variable, tx, *args, **kwargs) if result is None and stock else result

    return replaced_item(handlers, function, handle)


def _scalar_handler(polyfill: Callable[..., Any]) -> Handler:
    def handler(tx: Translator, args: list[Variable], kwargs: dict[str, Variable]) -> Variable | None:
        symbolic = [isinstance(arg, SymNodeVariable) for arg in args]
        if (
            kwargs
            or not any(symbolic)
            or not all(s or a.is_python_constant() for s, a in zip(symbolic, args))
        ):
            return None
        proxy = tx.output.create_proxy("call_function", polyfill, tuple(arg.as_proxy() for arg in args), {})
        return SymNodeVariable.create(tx, proxy, None)

    return handler


@contextmanager
def _patch_scalar_maths() -> Iterator[None]:
    with ExitStack() as patches:
        for function, polyfill in scalar_ops.BY_FUNCTION.items():
            patches.enter_context(_handled(function, _scalar_handler(polyfill)))
        yield


_SCALAR_MATHS = SharedPatch(_patch_scalar_maths)


def scalar_maths() -> AbstractContextManager[None]:
    """While inside, Dynamo keeps `math.pow`, `math.log` and the like symbolic. Re-entrant."""
    return _SCALAR_MATHS
