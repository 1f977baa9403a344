"""The C++ back end's own exponentials and logarithms, against torch in float64."""

import math

import torch

from optim_compile.runtime.fallbacks import Fallbacks
from optim_compile.runtime.lists import KernelLists

NAMES = ["exp", "exp2", "expm1", "log", "log2", "log1p", "tanh", "sigmoid"]
EDGES = [0.0, 1e-45, 1e-38, 1e-9, 0.5, 1.0, 2.0, 2.5, 3.0, 88.7, 88.8, 104.0, 2.0**24 + 2, 3e38, math.inf]


def all_functions(x, y, *results):
    for name, result in zip(NAMES, results):
        result.copy_(getattr(torch, name)(x))
    results[-1].copy_(x**y)


def test_results_are_within_one_rounding_and_edges_are_exact():
    edges = torch.tensor([*EDGES, *(-edge for edge in EDGES), math.nan])
    generator = torch.Generator().manual_seed(0)
    anything = torch.randint(-(2**31), 2**31, (20_000,), generator=generator).int().view(torch.float32)
    moderate = 6 * torch.randn(3, 20_000, generator=generator)
    pairs = torch.cartesian_prod(edges, edges)
    x, y = torch.cat([pairs[:, 0], anything, moderate[0]]), torch.cat([pairs[:, 1], *moderate[1:]])
    results = [torch.empty_like(x) for _ in range(len(NAMES) + 1)]
    KernelLists("maths", "cpp", Fallbacks(strict=True)).apply(all_functions, [[t] for t in (x, y, *results)])
    exact = [*(getattr(torch, name)(x.double()) for name in NAMES), x.double() ** y.double()]
    for name, result, wanted in zip([*NAMES, "pow"], results, exact):
        torch.testing.assert_close(result, wanted.float(), rtol=1.3e-7, atol=2e-45, equal_nan=True, msg=name)
        assert torch.equal(result.signbit() & ~result.isnan(), wanted.signbit() & ~wanted.isnan()), name
