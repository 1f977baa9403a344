"""The reductions that a kernel can take over, each reduced to one spelling."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .elementwise import Call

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
    "linalg_norm": ("vector_norm", ()),  # with an order it may be a matrix norm
}


def _is_literal(value: object) -> bool:
    items = value if isinstance(value, (list, tuple)) else [value]
    return all(isinstance(item, (int, float, str, torch.dtype, type(None))) for item in items)


def _span(dim: Any, source: Tensor, result: Tensor) -> dict[str, Any] | None:
    """The dimensions as the lowering wants them: none for the whole tensor, or counted from the end."""
    if result.dim() == 0:
        return {}
    given = dim if isinstance(dim, (list, tuple)) else [dim]
    if result.dim() != source.dim() or source.dim() < 2 or not all(type(item) is int for item in given):
        return None
    dims = tuple(sorted(item % source.dim() - source.dim() for item in given))
    return {"dim": dims, "keepdim": True} if dims in ((-1,), (-2,), (-2, -1)) else None


def canonical(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: object) -> Call | None:
    """The first argument is a cell."""
    source = getattr(args[0], "example", None) if args else None
    if name not in _FORMS or not isinstance(source, Tensor) or not isinstance(result, Tensor):
        return None
    spelling, names = _FORMS[name]
    given = dict(zip(names, args[1:])) | kwargs
    if name == "norm" and "ord" in given:  # as the foreach form calls it
        given["p"] = given.pop("ord")
    if (
        len(args) > len(names) + 1
        or given.keys() - {*names, "dtype"}
        or not all(map(_is_literal, given.values()))
    ):
        return None
    if isinstance(given.get("dim"), bool):  # var(unbiased)
        given["unbiased"] = given.pop("dim")
    options = _span(given.get("dim"), source, result)
    if options is None or source.dim() == 0 or result.dtype.itemsize < source.dtype.itemsize:
        return None
    if spelling == "vector_norm":
        options["ord"] = given.get("p", given.get("ord"))
        options["ord"] = 2 if options["ord"] in (None, "fro") else options["ord"]
    elif spelling in ("var", "std"):
        correction = given.get("correction")
        options["correction"] = int(given.get("unbiased", True)) if correction is None else correction
    if result.dtype == torch.float64 and source.dtype != torch.float64:
        options["dtype"] = torch.float64
    return Call(spelling, args[:1], options)
