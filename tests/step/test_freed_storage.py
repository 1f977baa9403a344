"""A storage that was freed or has shrunk stops the step before anything is written."""

import pytest
import torch
from support import Pair, make_params, params_of, set_grads, step_checked
from test_traced_steps import Loop

import optim_compile as oc

SHAPES = [(4, 3), (2, 5), (3, 3)]


def clipped(p, state, group, position):
    state.setdefault("m", torch.zeros_like(p)).lerp_(p.grad, 0.1)
    p.sub_(state["m"] / (1 + group["params"][-1].grad.norm()), alpha=group["lr"])


def in_groups(params):
    return [{"params": [param]} for param in params]


BUILDS = {
    "rule": lambda params: oc.compile(torch.optim.Adam(params)),
    "rule with options": lambda params: oc.Adam(params, fused=True, max_grad_norm=1.0, ema_decay=0.9),
    "sparse": lambda params: oc.compile(torch.optim.SparseAdam(params)),
    "muon": lambda params: oc.compile(torch.optim.Muon(params)),
    "muon in groups": lambda params: oc.compile(torch.optim.Muon(in_groups(params))),
    "muon with options": lambda params: oc.Muon(params, fused=True, max_grad_norm=1.0, ema_decay=0.9),
    "lbfgs": lambda params: oc.compile(torch.optim.LBFGS(params, max_iter=2)),
    "traced": lambda params: oc.compile(Loop(params, clipped), backend="cpp"),
    "traced with options": lambda params: oc.compile(Loop(params), max_grad_norm=1.0, ema_decay=0.9),
}


def move_into_buffer(tensor, offset):
    """Makes it a view that starts `offset` elements into a storage, and returns that storage."""
    buffer = tensor.new_empty(offset + tensor.numel())
    view = buffer[offset:].view(tensor.shape).copy_(tensor.detach())
    tensor.data = view
    return buffer.untyped_storage()


def tensors_of(optimizer):
    params = params_of(optimizer)
    state = [v for p in params for v in optimizer.state.get(p, {}).values() if isinstance(v, torch.Tensor)]
    return params + state


@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.parametrize("victim", ["param", "grad", "state"])
@pytest.mark.parametrize("kind", BUILDS)
def test_a_view_of_a_freed_buffer(kind, victim, steps):
    params = make_params(SHAPES)
    optimizer, last = BUILDS[kind](params), params[-1]
    set_grads(params, 0)
    storages = {"param": move_into_buffer(last, 1 << 16), "grad": move_into_buffer(last.grad, 1 << 16)}
    if kind == "sparse":
        for param in params:
            rows = torch.arange(len(param))[None]
            param.grad = torch.sparse_coo_tensor(rows, param.grad, param.shape, check_invariants=True)

    def step():
        optimizer.step(*[lambda: 1.0] * (kind == "lbfgs"))

    for _ in range(steps or victim == "state"):
        step_checked(optimizer, "compiled", step)
    if victim == "state":
        storages["state"] = move_into_buffer(max(tensors_of(optimizer)[::-1][:-3], key=torch.numel), 1 << 16)
    freed = storages[victim]
    others = [t for t in tensors_of(optimizer) if t.untyped_storage().data_ptr() != freed.data_ptr()]
    before = [tensor.clone() for tensor in others]
    freed.resize_(0)
    with pytest.raises(RuntimeError, match="was freed"):
        step()
    torch.testing.assert_close(others, before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "victim", [lambda p, state: p, lambda p, state: p.grad, lambda p, state: state["exp_avg"]]
)
@pytest.mark.skipif(not hasattr(torch.UntypedStorage, "_swap_data_ptr_"), reason="it needs a newer torch")
def test_a_storage_that_shrinks_where_it_lies(victim, either_checks):
    pair = Pair("Adam", "compiled")
    pair.step(times=2)
    first, *_, last = params_of(pair.ours)
    tensor, before = victim(last, pair.ours.state[last]), first.clone()
    # A storage that only borrows the memory is sure to start at the same address.
    owner, address = tensor.untyped_storage(), tensor.data_ptr()
    short = torch._C._construct_storage_from_data_pointer(address, tensor.device, tensor.nbytes - 4)
    keeper = torch.UntypedStorage(0)
    keeper._swap_data_ptr_(owner)
    owner._swap_data_ptr_(short)
    assert tensor.data_ptr() == address
    with pytest.raises(RuntimeError, match="was freed"):
        pair.ours.step()
    assert first.equal(before)


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t[5:],
        lambda t: t.view(4, 6).t()[2:],
        lambda t: t[23],
        lambda t: t.view(torch.complex64)[3::2],
    ],
)
def test_a_view_fits_up_to_its_last_byte(view, either_checks):
    base = torch.ones(24)
    tensors = [torch.empty(0), base[30:], view(base)]
    starts = memoryview(either_checks.spans_of(tensors)).cast("q")[::2]
    assert starts.tolist() == [tensor.data_ptr() for tensor in tensors]
    base.untyped_storage().resize_(base.nbytes - 1)
    assert either_checks.spans_of(tensors) is None
    assert either_checks.spans_of(tensors[:2]) is not None


def test_the_freed_indices_of_a_sparse_gradient():
    (param,) = make_params([(4, 3)])
    optimizer = oc.compile(torch.optim.SparseAdam([param]))
    for _ in range(2):
        indices = torch.ones(1, 8192, dtype=torch.int64)
        param.grad = torch.sparse_coo_tensor(indices[:, -2:], torch.ones(2, 3), (4, 3), check_invariants=True)
        indices.untyped_storage().resize_(0)
        with pytest.raises(RuntimeError, match="was freed"):
            optimizer.step()
        param.grad = torch.ones(4, 3).to_sparse(1)
        step_checked(optimizer, "compiled")


def test_a_freed_parameter_without_a_gradient_is_left_alone():
    pair = Pair("Adam", "compiled")
    pair.step()
    first, _, last = params_of(pair.ours)
    last.grad, before = None, first.clone()
    last.untyped_storage().resize_(0)
    step_checked(pair.ours, "compiled")
    assert not first.equal(before)


@pytest.mark.filterwarnings("ignore::optim_compile.FallbackWarning")
def test_a_step_may_allocate_its_own_freed_state():
    def with_scratch(p, state, group, position):
        scratch = state["scratch"]
        scratch.untyped_storage().resize_(scratch.numel() * 4)
        p.sub_(scratch.copy_(p.grad))
        scratch.untyped_storage().resize_(0)

    param = torch.nn.Parameter(torch.zeros(3))
    optimizer, param.grad = oc.compile(Loop([param], with_scratch)), torch.ones(3)
    optimizer.state[param]["scratch"] = torch.zeros(3)
    for _ in range(3):
        optimizer.step()
    assert param.tolist() == [-3] * 3
