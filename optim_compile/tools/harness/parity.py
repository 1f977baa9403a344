"""Compares a trial with an eager one, within tolerances that a float64 run justifies."""

import math
from collections.abc import Callable, Container, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from .trial import Trial

Key = TypeVar("Key")
Value = Tensor | int | float | str
Outcome = dict[str, Value]  # The keys are names such as "state[0]['exp_avg']".

# These are relative to the largest entry of a tensor. Each is a small multiple of the worst error that
# torch's eager optimizers themselves show against float64 in a trial; a test holds them to that.
TOLERANCES = {torch.float64: 1e-13, torch.float32: 2e-6, torch.float16: 6e-3, torch.bfloat16: 5e-2}
# An ill-conditioned optimizer may be off by this many times eager's own error instead.
_EAGER_ERROR_FACTOR = 4


def outcome_of(trial: Trial, scratch_keys: Container[str] = ()) -> Outcome:
    """Copies the parameters, and then all their state but `scratch_keys`."""
    found: Outcome = {}

    def add(name: str, value: object) -> None:
        if isinstance(value, (dict, list, tuple)):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                add(f"{name}[{key!r}]", item)
        elif isinstance(value, Tensor):
            found[name] = value.detach().to_dense().cpu().clone()
        elif isinstance(value, (int, float, str)):
            found[name] = value

    add("params", trial.params)
    for position, state in enumerate(map(trial.saved_state, trial.params)):
        add(f"state[{position}]", {key: value for key, value in state.items() if key not in scratch_keys})
    return found


def _as_wide_tensor(value: Value) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.tensor(value, dtype=torch.float64)
    is_inexact = value.is_floating_point() or value.is_complex()
    dtype = torch.promote_types(value.dtype, torch.float32) if is_inexact else torch.float64
    return value.detach().to_dense().to(dtype)


def relative_error(actual: Value, expected: Value) -> float:
    if isinstance(actual, str) or isinstance(expected, str):
        return 0.0 if actual == expected else math.inf
    got, want = map(_as_wide_tensor, (actual, expected))
    if got.shape != want.shape:
        return math.inf
    if got.numel() and 0 < (scale := want.abs().max()) < math.inf:
        error = ((got - want).abs().max() / scale).item()
        if math.isfinite(error):  # This is the usual case. The rest handles infinities, NaNs and zeros.
            return error
    differs = (got != want) & ~(got.isnan() & want.isnan())
    if not differs.any():
        return 0.0
    scale = want.abs().nan_to_num(0, 0).max().double().clamp_min(1e-300)
    return ((got - want)[differs].abs().nan_to_num(math.inf, math.inf).max() / scale).item()


def _count_outliers(actual: Value, expected: Value, allowed: float) -> float:
    """Counts the elements of a value that is known to be out of tolerance."""
    if not isinstance(actual, Tensor) or actual.is_sparse or actual.shape != getattr(expected, "shape", None):
        return math.inf
    got, want = map(_as_wide_tensor, (actual, expected))
    is_close = (got - want).abs() <= allowed * want.abs().max()
    return max(1, int((~is_close).sum()))


def first_difference(
    actual: Mapping[Key, Value],
    eager: Mapping[Key, Value],
    exact: Callable[[], Mapping[Key, Value]],
    tolerance: Callable[[Key], float | None],
    *,
    against_exact: bool = False,
    outliers: float = 0,
) -> tuple[Key, float, float] | None:
    """Returns the first key whose value is too far from eager's, with its error and what was allowed.

    `exact` gives the values of a float64 run, and is called only if they are needed. A `tolerance` of None
    demands equality. `outliers` elements, over all values together, may be out of tolerance.
    """
    for key, value in actual.items():
        expected = exact().get(key, eager[key]) if against_exact else eager[key]
        error, own_tolerance = relative_error(value, expected), tolerance(key)
        allowed = own_tolerance or 0.0
        if error > allowed and own_tolerance is not None:
            eager_error = relative_error(eager[key], exact().get(key, eager[key]))
            if math.isfinite(eager_error):
                allowed = max(allowed, _EAGER_ERROR_FACTOR * eager_error)
        if error > allowed:
            outliers -= _count_outliers(value, expected, allowed)
            if outliers < 0:
                return key, error, allowed
    return None


def _has_expected_dtype(name: str, value: Value, expected: Value) -> bool:
    dtypes = getattr(value, "dtype", None), getattr(expected, "dtype", None)
    # A rule keeps the state of float16 parameters in float32, where torch lets it underflow.
    return dtypes[0] == dtypes[1] or (name.startswith("state") and dtypes == (torch.float32, torch.float16))


def differences(
    actual: Outcome, references: dict[str, Outcome], exact: Outcome, dtype: torch.dtype
) -> list[str]:
    """Describes the first difference from each of `references`, which are eager runs in `dtype`.

    A kernel rounds half precision once where eager rounds after every op, so there the values are
    judged against float64, and the references give only the keys and dtypes.
    """

    def tolerance(name: str) -> float | None:
        value = actual[name]
        if isinstance(value, Tensor):
            return TOLERANCES.get(value.dtype, 0.0) if value.is_floating_point() else None
        return TOLERANCES.get(dtype, 0.0) if isinstance(value, float) else None

    problems, is_half = [], dtype.itemsize == 2
    for label, eager in references.items():
        if actual.keys() != eager.keys():
            problems.append(f"state keys differ from {label}: {sorted(actual.keys() ^ eager.keys())}")
        elif names := [name for name in actual if not _has_expected_dtype(name, actual[name], eager[name])]:
            problems.append(f"{names[0]} has another dtype than in {label}")
        elif found := first_difference(actual, eager, lambda: exact, tolerance, against_exact=is_half):
            name, error, allowed = found
            against = "float64" if is_half else label
            problems.append(f"{name} differs from {against} by {error:.2g}; {allowed:.2g} is allowed")
    return list(dict.fromkeys(problems))
