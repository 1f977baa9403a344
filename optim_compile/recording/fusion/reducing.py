"""The reductions that a kernel can take over, each reduced to one spelling."""

from collections.abc import Callable
from typing import Any

import torch

from .elementwise import Call
from .layout import Layout

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name) for name in ("sum", "mean", "amax", "amin", "var", "std")},
    "vector_norm": torch.linalg.vector_norm,
}

# Each name's spelling, and the arguments that follow the tensor.
_FORMS = {
    **{name: (name, ("dim", "keepdim")) for name in ("sum", "mean", "amax", "amin")},
    **{name: (f"a{name}", ()) for name in ("max", "min")},
    **{name: (name, ("dim", "unbiased", "keepdim", "correction")) for name in ("var", "std")},
    "norm": ("vector_norm", ("p", "dim", "keepdim")),
    "linalg_vector_norm": ("vector_norm", ("ord", "dim", "keepdim")),
    "linalg_norm": ("vector_norm", ()),  # With an order, it may be a matrix norm.
}
NAMES = frozenset(_FORMS)


def _arguments(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """Those after the tensor, all by name."""
    names = _FORMS[name][1]
    given = dict(zip(names, args[1:])) | kwargs
    if given.get("out", False) is None:  # A function mode is shown the defaults of `torch.norm`.
        del given["out"]
    if not 0 < len(args) <= len(names) + 1 or given.keys() - {*names, "dtype"}:
        return None
    if isinstance(given.get("dim"), bool):  # This is `var(unbiased)`.
        given["unbiased"] = given.pop("dim")
    return given


def dim_of(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return (_arguments(name, args, kwargs) or {}).get("dim")


def _last_dims(dim: Any, ndim: int) -> tuple[int, ...] | None:
    """The dimensions counted from the end, if they are among the last two of a matrix."""
    given = dim if isinstance(dim, (list, tuple)) else [dim]
    if ndim < 2 or not all(type(item) is int and -ndim <= item < ndim for item in given):
        return None
    dims = tuple(sorted(item % ndim - ndim for item in given))
    return dims if dims in ((-1,), (-2,), (-2, -1)) else None


def keeping_dims(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any], ndim: int
) -> dict[str, Any] | None:
    """The keywords of the same call with `keepdim`, if a kernel can take it only in that form."""
    given = _arguments(name, args, kwargs) if name in _FORMS else None
    dims = given and not given.get("keepdim") and _last_dims(given.get("dim"), ndim)
    return given | {"dim": dims, "keepdim": True} if given and dims and len(dims) < ndim else None


def canonical(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any], source: Layout, result: Layout
) -> Call | None:
    given = _arguments(name, args, kwargs) if name in _FORMS else None
    if given is None or not source.shape or torch.promote_types(source.dtype, result.dtype) != result.dtype:
        return None
    spelling, options = _FORMS[name][0], dict[str, Any]()
    if result.shape:
        dims = _last_dims(given.get("dim"), len(source.shape))
        if dims is None or len(result.shape) != len(source.shape):
            return None
        options = {"dim": dims, "keepdim": True}
    if spelling == "vector_norm":
        order = given.get("p", given.get("ord"))
        options["ord"] = 2 if order in (None, "fro") else order
        if not isinstance(options["ord"], (int, float)) or options["ord"] <= 0:
            return None
    elif spelling in ("var", "std"):
        correction = given.get("correction")
        options["correction"] = int(given.get("unbiased", True)) if correction is None else correction
    if result.dtype != source.dtype and (result.dtype == torch.float64 or source.dtype == torch.bool):
        options["dtype"] = torch.promote_types(result.dtype, torch.float32)
    return Call(spelling, args[:1], options)
