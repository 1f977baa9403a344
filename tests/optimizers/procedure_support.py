"""Shared by the tests of optimizers that have a procedure."""

import copy
import inspect
import io
import pickle

import pytest
import support
import torch
from support import GPU

import optim_compile as oc

every_path = pytest.mark.parametrize("path", ["eager", "fused", "compiled", "triton", GPU])
both_paths = pytest.mark.parametrize("path", ["eager", "fused"])


def build(name, path, params, **options):
    if path in ("stock", "eager"):
        return getattr(torch.optim if path == "stock" else oc, name)(params, **options)
    return support.build(name, path, params, **options)


def step_checked(optimizer, path, *closure):
    return support.step_checked(
        optimizer, "for-loop" if path == "eager" else path, lambda: optimizer.step(*closure)
    )


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def copies_of(optimizer):
    return copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))


def assert_takes_torchs_arguments(name, params):
    """Ours may have more: `fused`, our options, and what only a newer torch has."""
    ours, stock = (getattr(module, name) for module in (oc, torch.optim))
    wanted = [(p.name, p.kind, p.default) for p in inspect.signature(stock).parameters.values()]
    found = [(p.name, p.kind, p.default) for p in inspect.signature(ours).parameters.values()]
    assert found[: len(wanted)] == wanted
    assert ours(params).defaults.items() >= stock(params).defaults.items()
