"""Compares the outcomes of two trials, with tolerances that a float64 run justifies."""

import math
from typing import Any

import torch
from torch import Tensor

from .trial import Outcome

# Relative to the largest entry of a tensor. Each is a small multiple of the worst error that torch's
# eager optimizers themselves show against float64 in a trial; a test holds them to that.
TOLERANCES = {torch.float64: 1e-13, torch.float32: 2e-6, torch.float16: 6e-3, torch.bfloat16: 5e-2}
# An ill-conditioned optimizer may be off by this many times eager's own error instead.
EAGER_ERROR_FACTOR = 4


def _as_wide_tensor(value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.tensor(value, dtype=torch.float64)
    is_inexact = value.is_floating_point() or value.is_complex()
    return (
        value.detach()
        .to_dense()
        .to(torch.promote_types(value.dtype, torch.float32) if is_inexact else torch.float64)
    )


def relative_error(actual: Any, expected: Any) -> float:
    if isinstance(actual, str) or isinstance(expected, str):
        return 0.0 if actual == expected else math.inf
    got, want = map(_as_wide_tensor, (actual, expected))
    if got.shape != want.shape:
        return math.inf
    if got.numel() and 0 < (scale := want.abs().max()) < math.inf:
        error = ((got - want).abs().max() / scale).item()
        if math.isfinite(error):  # the usual case, in few passes
            return error
    differs = (got != want) & ~(got.isnan() & want.isnan())
    if not differs.any():
        return 0.0
    scale = want.abs().nan_to_num(0, 0).max().double().clamp_min(1e-300)
    return ((got - want)[differs].abs().nan_to_num(math.inf, math.inf).max() / scale).item()


def _allowed(value: Any, dtype: torch.dtype, eager: Any, exact: Any) -> float:
    if isinstance(value, (int, str)) or (isinstance(value, Tensor) and not value.is_floating_point()):
        return 0.0
    own_dtype = value.dtype if isinstance(value, Tensor) else dtype
    eager_error = 0.0 if eager is None or exact is None else relative_error(eager, exact)
    slack = EAGER_ERROR_FACTOR * eager_error if math.isfinite(eager_error) else 0.0
    return max(TOLERANCES.get(own_dtype, 0.0), slack)


def differences(
    actual: Outcome, references: dict[str, Outcome], exact: Outcome, dtype: torch.dtype
) -> list[str]:
    """The first difference from each reference. `references` are eager runs in `dtype`.

    A kernel rounds half precision once where eager rounds after every op, so there the values are
    judged against float64, and the references give only the keys and dtypes.
    """
    problems = []
    for label, reference in references.items():
        if actual.keys() != reference.keys():
            problems.append(f"state keys differ from {label}: {sorted(actual.keys() ^ reference.keys())}")
            continue
        is_half = dtype.itemsize == 2
        for name, value in actual.items():
            dtypes = getattr(value, "dtype", None), getattr(reference[name], "dtype", None)
            # A rule keeps the state of float16 parameters in float32, where torch lets it underflow.
            is_widened = name.startswith("state") and dtypes == (torch.float32, torch.float16)
            if dtypes[0] != dtypes[1] and not is_widened:
                problems.append(f"{name} has another dtype than in {label}")
                break
            error = relative_error(value, exact.get(name, reference[name]) if is_half else reference[name])
            allowed = _allowed(value, dtype, reference[name], exact.get(name))
            if error > allowed:
                against = "float64" if is_half else label
                problems.append(f"{name} differs from {against} by {error:.2g}; {allowed:.2g} is allowed")
                break
    return list(dict.fromkeys(problems))
