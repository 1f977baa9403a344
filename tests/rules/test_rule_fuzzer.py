"""Random rules give on every path what plain Python gives."""

import random
from itertools import count
from types import SimpleNamespace

import plain_python
import pytest
import torch
from random_rules import BUFFERS, COUNTERS, random_source
from support import step_checked

import optim_compile as oc

SHAPES = [(2, 3), (3, 4), (2, 3), (4, 2)]
LEARNING_RATES = [0.5, 0.25, 0.375, 0.125]
TOLERANCES = {"float64": 1e-10, "float32": 2e-4, "bfloat16": 0}
# A scalar that needs a gradient stays a tensor in eager, as one on a GPU does.
PATHS = ["for-loop", "foreach", "for-loop with tensors", "foreach with tensors", "cpp", "triton"]


def numbers(shape, *seed):
    generator = random.Random(repr(seed))
    return [generator.randint(-127, 127) / 128 for _ in range(shape[0] * shape[1])]


def has_gradient(index, step):
    return (index, step) != (2, 0)  # so that counters and `is_new` differ within a step


def functions(source, library):
    namespace = {"oc": library}
    exec(source, namespace)
    return namespace["update"], namespace["total"]


def in_plain_python(source, dtype):
    update, total = functions(source, plain_python.oc)

    def matrix(index, *seed):
        return plain_python.Matrix(numbers(SHAPES[index], index, *seed), SHAPES[index][1], dtype)

    params = [matrix(index) for index in range(len(SHAPES))]
    states = [
        plain_python.State(
            is_new=True, **dict.fromkeys(COUNTERS, 0.0), **{key: param.map(lambda _: 0.5) for key in BUFFERS}
        )
        for param in params
    ]
    for step, lr in enumerate(LEARNING_RATES):
        rows = [(p, matrix(i, step), states[i]) for i, p in enumerate(params) if has_gradient(i, step)]
        hypers = {"lr": lr, "beta": 0.75, "flag": True}
        hypers["total"] = float(sum(total(*row, SimpleNamespace(**hypers)) for row in rows))
        for param, grad, state in rows:
            update(param, grad, state, SimpleNamespace(**hypers))
            vars(state).update({key: float(getattr(state, key)) for key in COUNTERS}, is_new=False)
    return [
        [
            *p.values,
            *(x for key in BUFFERS for x in getattr(s, key).values),
            *(getattr(s, k) for k in COUNTERS),
        ]
        for p, s in zip(params, states)
    ]


def on_path(source, dtype, path):
    update, total = functions(source, oc)
    state = (*map(oc.Counter, COUNTERS), *(oc.Buffer(key, 0.5) for key in BUFFERS))

    class Random(oc.RuleOptimizer):
        rule = oc.Rule(update, scalars=("lr", "beta"), flags=("flag",), state=state, totals={"total": total})

    def tensor(index, *seed):
        return torch.tensor(numbers(SHAPES[index], index, *seed), dtype=getattr(torch, dtype)).view(
            SHAPES[index]
        )

    params = [torch.nn.Parameter(tensor(index)) for index in range(len(SHAPES))]
    optimizer = Random(params, {"lr": 0.0, "beta": 0.75, "flag": True, "foreach": path.startswith("foreach")})
    if is_kernel := path in ("cpp", "triton"):
        oc.compile(optimizer, backend=path, strict=True)
    for step, lr in enumerate(LEARNING_RATES):
        optimizer.param_groups[0]["lr"] = lr
        if "tensors" in path:
            optimizer.param_groups[0]["lr"] = torch.tensor(lr, requires_grad=True)
            for own in optimizer.state.values():
                own.update({key: own[key].detach().double().requires_grad_() for key in COUNTERS})
        grads = [tensor(index, step) if has_gradient(index, step) else None for index in range(len(params))]
        for param, grad in zip(params, grads):
            param.grad = None if grad is None else grad.clone()
        step_checked(optimizer, "compiled" if is_kernel else "for-loop") if step == 1 else optimizer.step()
        torch.testing.assert_close([param.grad for param in params], grads, rtol=0, atol=0)
    return [
        torch.cat(
            [x.detach().double().flatten() for x in (p, *map(optimizer.state[p].get, BUFFERS + COUNTERS))]
        )
        for p in params
    ]


def check(seed):
    dtype = list(TOLERANCES)[seed % len(TOLERANCES)]
    for attempt in count():
        source = random_source(f"{seed} {attempt}", is_exact=dtype == "bfloat16")
        try:
            expected = in_plain_python(source, dtype)
            break
        except plain_python.TooClose:
            continue
    for path in PATHS:
        for actual, values in zip(on_path(source, dtype, path), expected):
            wanted = torch.tensor(values, dtype=torch.float64)
            allowed = TOLERANCES[dtype] * wanted.abs().max()
            assert (actual - wanted).abs().max() <= allowed, f"{path}, {dtype}:\n{source}"


@pytest.mark.parametrize("seed", range(3))
def test_a_few_random_rules(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3, 600))
def test_many_random_rules(seed):
    check(seed)
