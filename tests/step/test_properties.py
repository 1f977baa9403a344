"""Random histories: shapes, layouts, dtypes, missing gradients and changing hyperparameters."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    EAGER_PATHS,
    RULE_CONFIGS,
    assert_same,
    build,
    device_of,
    params_of,
    set_grads,
    step_checked,
)
from torch.nn import Parameter


@st.composite
def layouts(draw):
    """(order of the dimensions, gap between elements, offset into the storage)"""
    return draw(st.permutations(range(3))), draw(st.sampled_from([1, 1, 1, 2])), draw(st.integers(0, 3))


def laid_out(values, layout):
    order, gap, offset = layout
    order = [dim for dim in order if dim < values.dim()]
    flat = values.new_zeros(values.numel() * gap + offset)[offset::gap]
    inverse = sorted(range(len(order)), key=order.__getitem__)
    return flat.view([values.shape[dim] for dim in order]).permute(inverse).copy_(values)


shapes = st.lists(st.sampled_from([0, 1, 2, 3, 5, 17]), max_size=3)
dtypes = st.sampled_from([torch.float32, torch.float64, torch.complex64])
steps = st.fixed_dictionaries(
    {
        "missing": st.sets(st.integers(0, 4), max_size=3),
        "grad_layout": st.none() | layouts(),
        "changes": st.fixed_dictionaries(
            {},
            optional={
                "lr": st.sampled_from([0.0, 1e-3, 0.03]),
                "weight_decay": st.sampled_from([0, 0.1]),
                "betas": st.sampled_from([(0.0, 0.5), (0.9, 0.99)]),
                "maximize": st.booleans(),
            },
        ),
    }
)


histories = given(
    config=st.sampled_from(RULE_CONFIGS),
    tensors=st.lists(st.tuples(shapes, dtypes, layouts()), min_size=1, max_size=5),
    history=st.lists(steps, min_size=1, max_size=7),
)


@pytest.mark.filterwarnings("ignore::optim_compile.FallbackWarning")
@pytest.mark.parametrize(
    ("path", "examples"),
    [
        *((path, 60) for path in EAGER_PATHS),
        # Nearly every example needs kernels of its own.
        *(("fused", 12), ("compiled", 12), ("triton", 8)),
        *(pytest.param(path, 60, marks=pytest.mark.slow) for path in ("fused", "compiled", "triton")),
        pytest.param("gpu", 60, marks=pytest.mark.gpu),
    ],
)
def test_any_history_ends_as_in_torch(path, examples):
    @settings(derandomize=True, database=None, deadline=None, max_examples=examples)
    @histories
    def check(config, tensors, history):
        assert_ends_as_in_torch(path, config, tensors, history)

    check()


def assert_ends_as_in_torch(path, config, tensors, history):
    def run(side):
        torch.manual_seed(0)
        device = device_of(side)
        params = [Parameter(laid_out(torch.randn(s, dtype=d).to(device), layout)) for s, d, layout in tensors]
        anchor = Parameter(torch.ones(3, device=device))  # always eligible, so that a kernel must run
        groups = [{"params": params}, {"params": [anchor]}]
        optimizer = build(config.cls.__name__, side, groups, **config.arguments(device))
        for seed, step in enumerate(history):
            set_grads(params_of(optimizer), seed)
            for index, param in enumerate(params):
                if step["grad_layout"]:
                    param.grad = laid_out(param.grad, step["grad_layout"])
                if index in step["missing"]:
                    param.grad = None
            group = optimizer.param_groups[0]
            group.update({key: value for key, value in step["changes"].items() if key in group})
            step_checked(optimizer, side)
        return optimizer

    assert_same(run(path), run("stock"), rtol=1e-4, atol=1e-5)
