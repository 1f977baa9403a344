"""Sparse gradients: SparseAdam, Adagrad and SGD beside torch's."""

import copy

import pytest
import torch
from support import (
    changes_nothing,
    device_of,
    every_backend,
    every_path,
    make_params,
    params_of,
    step_checked,
    widen_state,
    with_options,
)

import optim_compile as oc

SHAPES = [(40, 300), (9, 2, 3), (50,), (30, 7)]
SPARSE_DIMS = [1, 2, 1, 2]


def set_sparse_grads(params, seed, entries=25):
    """Out of order, and with repeats."""
    generator = torch.Generator().manual_seed(seed)
    for param, dims in zip(params, SPARSE_DIMS):
        indices = torch.stack(
            [torch.randint(size, (entries,), generator=generator) for size in param.shape[:dims]]
        )
        values = torch.randn(entries, *param.shape[dims:], generator=generator).to(param.dtype)
        param.grad = torch.sparse_coo_tensor(indices, values, param.shape, check_invariants=True).to(
            param.device
        )


def pair_of(name, path, dtype=torch.float32, **arguments):
    arguments, device = {"lr": 0.1} | arguments, device_of(path)
    ours = with_options(name, path, make_params(SHAPES, dtype, device), arguments)
    return ours, getattr(torch.optim, name)(make_params(SHAPES, dtype, device), **arguments)


def step_both(ours, stock, path, seed, entries=25, edit=None, tolerance=2e-5):
    for side in (ours, stock):
        set_sparse_grads(params_of(side), seed, entries)
        if edit:
            edit(params_of(side))
    launches = step_checked(ours, path)
    stock.step()
    actual, expected = ((params_of(side), side.state_dict()["state"]) for side in (ours, stock))
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False)
    return launches


def drop_first(params):
    params[0].grad = None


def coalesce(params):
    for param in params:
        param.grad = param.grad.coalesce()


@pytest.mark.one_in(3, "triton")
@every_path
@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("name", ["SparseAdam", "Adagrad", "SGD"])
def test_matches_torch(name, maximize, path):
    ours, stock = pair_of(name, path, maximize=maximize)
    for seed, (entries, edit) in enumerate(
        [(25, drop_first), (3, None), (200, None), (9, coalesce), (9, drop_first)]
    ):
        launches = step_both(ours, stock, path, seed, entries, edit)
    assert path != "compiled" or launches.kernels == 1


@pytest.mark.one_in(2)
@every_backend
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_other_dtypes(dtype, path):
    ours, stock = pair_of("SparseAdam", path, dtype, eps=0.1)
    widen_state(stock)
    for seed in range(2):
        step_both(ours, stock, path, seed, tolerance=max(8 * torch.finfo(dtype).eps, 1e-12))


@every_path
def test_a_gradient_without_entries_still_counts_as_a_step(path):
    ours, stock = pair_of("SparseAdam", path)
    for seed, entries in enumerate([0, 5]):
        step_both(ours, stock, path, seed, entries)


@every_backend
def test_gradients_may_turn_dense_and_back(path):
    def densify(params):
        params[0].grad = params[0].grad.to_dense()

    ours, stock = pair_of("Adagrad", path)
    for seed, edit in enumerate([None, densify, densify, None, drop_first, None]):
        step_both(ours, stock, path, seed, edit=edit)


def test_threads_share_a_large_gradient_without_changing_a_bit():
    before, outcomes = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            ours, stock = pair_of("SparseAdam", "compiled")
            step_both(ours, stock, "compiled", 0, entries=999, tolerance=1e-4)
            outcomes.append(params_of(ours))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


@every_path
def test_sparse_adam_swaps_checkpoints_with_torch(path):
    ours, stock = pair_of("SparseAdam", path)
    step_both(ours, stock, path, 0)
    from_ours, from_stock = copy.deepcopy((ours.state_dict(), stock.state_dict()))
    assert type(from_ours["state"][0]["step"]) is int
    ours.load_state_dict(from_stock)
    stock.load_state_dict(from_ours)
    step_both(ours, stock, path, 1)


@pytest.mark.parametrize("path", ["compiled", "triton"])
@pytest.mark.parametrize("index", [-1, 40, 1 << 40])
def test_an_index_out_of_range_is_an_error(index, path):
    ours, stock = pair_of("SparseAdam", path)
    step_both(ours, stock, path, 0)
    params_of(ours)[0].grad = torch.sparse_coo_tensor(
        [[3, index]], torch.ones(2, 300), (40, 300), check_invariants=False
    )
    with (
        changes_nothing(ours),
        pytest.raises(IndexError, match=r'\["params"\]\[0\] has an index out of range'),
    ):
        ours.step()


@every_path
def test_sparse_adam_refuses_a_dense_gradient(path):
    ours, stock = pair_of("SparseAdam", path)
    step_both(ours, stock, path, 0)
    params_of(ours)[2].grad = torch.ones_like(params_of(ours)[2])
    with changes_nothing(ours), pytest.raises(RuntimeError, match="does not support dense gradients"):
        ours.step()


@pytest.mark.filterwarnings("ignore::optim_compile.FallbackWarning")
@every_path
@pytest.mark.parametrize(("name", "arguments"), [("SparseAdam", {}), ("SGD", {"momentum": 0.5})])
def test_narrow_state(name, arguments, path):
    ours, stock = pair_of(name, path, **arguments)
    oc.set_options(ours, state_dtype=torch.bfloat16)
    for seed in range(3):
        for side in (ours, stock):
            set_sparse_grads(params_of(side), seed)
            side.step()
    torch.testing.assert_close(params_of(ours), params_of(stock), rtol=0, atol=0.02)
    assert torch.bfloat16 in {value.dtype for value in ours.state[params_of(ours)[0]].values()}


def test_an_embedding_trains_under_torch_compile(graphs):
    tables = [
        torch.nn.Embedding.from_pretrained(torch.ones(20, 8), freeze=False, sparse=True) for _ in range(2)
    ]
    ours, stock = oc.SparseAdam(tables[0].parameters()), torch.optim.SparseAdam(tables[1].parameters())
    step = torch.compile(ours.step, fullgraph=True)
    for count in range(1, 5):
        for table in tables:
            table.zero_grad()
            table(torch.arange(3 * count) % 7).square().sum().backward()
        step_checked(ours, "compiled", step)
        stock.step()
    torch.testing.assert_close(tables[0].weight, tables[1].weight)
    assert graphs() == 1
