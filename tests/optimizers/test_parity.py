"""Every path gives what torch.optim gives."""

import inspect
import io

import pytest
import torch
from support import (
    BACKENDS,
    EAGER_PATHS,
    SHAPES,
    Pair,
    assert_same,
    build,
    device_of,
    every_backend,
    every_config,
    every_optimizer,
    every_path,
    make_params,
    params_of,
    set_grads,
    stateful,
    step_checked,
    takes,
    widen_state,
)

import optim_compile as oc
from optim_compile.step.eager import batch, slot_updates


@pytest.mark.one_in(6, "triton")
@every_path
@every_config
def test_config_matches_torch_under_a_schedule(config, path):
    device = device_of(path)
    ours, stock = (
        build(config.cls.__name__, side, make_params(device=device), **config.arguments(device))
        for side in (path, "stock")
    )
    schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(side, 12) for side in (ours, stock)]
    for seed in range(8):
        for side in (ours, stock):
            set_grads(params_of(side), seed)
        grads = [param.grad.clone() for param in params_of(ours)]
        step_checked(ours, path)
        stock.step()
        for scheduler in schedulers:
            scheduler.step()
        assert_same(ours, stock)
        torch.testing.assert_close([param.grad for param in params_of(ours)], grads, rtol=0, atol=0)


@every_optimizer
def test_signature_and_defaults_are_torchs(name):
    def described(cls):
        return [
            (p.name, p.kind, p.default)
            for p in inspect.signature(cls).parameters.values()
            if p.name not in ("fused", "options")
        ]

    assert described(getattr(oc, name)) == described(getattr(torch.optim, name))
    ours, stock = (getattr(module, name)(make_params()).defaults for module in (oc, torch.optim))
    assert ours == {"fused": None} | stock


@pytest.mark.one_in(4, "triton")
@every_path
@every_optimizer
def test_float64_and_complex_mixed_with_float32(name, path):
    dtypes = (torch.float64, torch.complex64, torch.float32, torch.complex128)

    def make(device):
        return [param for dtype in dtypes for param in make_params(dtype=dtype, device=device)]

    pair = Pair(name, path, make, **({"weight_decay": 0.1} if takes(name, "weight_decay") else {}))
    launches = pair.step(times=7)
    if path in ("fused", "compiled"):
        assert launches.total == 2  # a complex tensor shares the launch of its real dtype
    # NAdam's and ASGD's float32 counters limit how closely doubles can agree.
    tolerance = 1e-7 if name == "NAdam" else 1e-12
    torch.testing.assert_close(params_of(pair.ours)[:3], params_of(pair.stock)[:3], rtol=0, atol=tolerance)


@pytest.mark.one_in(4)
@every_backend
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@every_optimizer
def test_half_precision_is_float64_rounded_once(name, dtype, path):
    shapes = [(5000,), (3, 7)]
    ours = build(name, path, make_params(shapes, dtype, device_of(path)), **stateful(name))
    exact = build(name, "stock", make_params(shapes, torch.float64), **stateful(name))
    for seed in range(7):
        set_grads(params_of(ours), seed)
        for narrow, wide in zip(params_of(ours), params_of(exact)):
            wide.data, wide.grad = narrow.detach().cpu().double(), narrow.grad.cpu().double()
            for key, value in ours.state.get(narrow, {}).items():
                exact.state[wide][key].copy_(value)
        step_checked(ours, path)
        exact.step()
        if seed:  # at the first step the two sides start from differently rounded state
            # Half a unit in the last place, and float32's error where terms of up to 50 cancel.
            assert_same(ours, exact, rtol=torch.finfo(dtype).eps / 2 * 1.01, atol=4e-6, check_dtype=False)


@pytest.mark.parametrize("path", EAGER_PATHS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@every_optimizer
def test_eager_half_precision_follows_torch(name, dtype, path):
    pair = Pair(
        name, path, lambda _: make_params(dtype=dtype), **({"eps": 1e-3} if takes(name, "eps") else {})
    )
    pair.stock.param_groups[0]["foreach"] = path == "foreach"  # torch's two paths round differently
    widen_state(pair.stock)
    pair.step(times=7, rtol=4 * torch.finfo(dtype).eps, atol=torch.finfo(dtype).eps)


@pytest.mark.one_in(3, "triton")
@pytest.mark.parametrize("path", [*EAGER_PATHS, *BACKENDS])
@every_optimizer
def test_infinities_and_nans_spread_as_in_torch(name, path):
    def poison(optimizer, params):
        params[1].grad[:4] = torch.tensor([float("nan"), float("inf"), -float("inf"), 0.0])

    pair = Pair(name, path)
    pair.step(equal_nan=True)
    pair.step(poison, equal_nan=True)
    pair.step(times=5, equal_nan=True)


@pytest.mark.one_in(11, "triton")
@every_backend
@every_optimizer
def test_fifty_groups_share_one_launch(name, path):
    def make(device):
        params = make_params(SHAPES * 50, device=device)
        return [{"params": params[3 * i : 3 * i + 3], "lr": 1e-3 * (i + 1)} for i in range(50)]

    launches = Pair(name, path, make).step(times=2)
    assert launches.total == (1 if path == "compiled" or name == "SGD" else 2)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_threads_share_large_tensors_without_changing_a_bit(threads, dtype):
    shapes = [(1_200_001,), (0,), (1,), (333, 777), (129,), (2_000_003,)]

    def train(count):
        before = torch.get_num_threads()
        optimizer = build("AdamW", "fused", make_params(shapes, dtype), eps=1e-3)
        try:
            torch.set_num_threads(count)
            for seed in range(2):
                set_grads(params_of(optimizer), seed)
                step_checked(optimizer, "fused")
        finally:
            torch.set_num_threads(before)
        return optimizer

    assert_same(train(threads), train(3), rtol=0, atol=0)
    if dtype == torch.float32:
        Pair("AdamW", "fused", lambda _: make_params(shapes)).step(times=2)


@pytest.mark.one_in(6, "triton")
@every_path
@every_optimizer
def test_checkpoint_moves_to_torch_and_back(name, path):
    def reloaded(source, side):
        params = [torch.nn.Parameter(param.detach().clone()) for param in params_of(source)]
        target, file = build(name, side, params), io.BytesIO()
        torch.save(source.state_dict(), file)
        target.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        return target

    def make(device):
        return make_params(device=device) + make_params([(3,)], torch.complex64, device)

    pair = Pair(name, path, make)
    pair.step(times=3)
    for side in ("stock", path):
        pair.ours = pair.both[0] = reloaded(pair.ours, side)
        pair.path = side
        pair.step(times=3, check_dtype=False)


@every_path
@pytest.mark.parametrize(("name", "key"), [("NAdam", "mu_product"), ("ASGD", "eta")])
def test_loading_keeps_counters_of_half_precision_parameters_exact(name, key, path):
    optimizer = build(name, path, make_params(dtype=torch.bfloat16, device=device_of(path)))
    set_grads(params_of(optimizer), 0)
    optimizer.step()
    before = optimizer.state[params_of(optimizer)[0]][key].clone()
    optimizer.load_state_dict(optimizer.state_dict())
    torch.testing.assert_close(optimizer.state[params_of(optimizer)[0]][key], before, rtol=0, atol=0)


@every_optimizer
def test_differentiable_step_has_the_right_derivatives(name):
    options = {"weight_decay": 0.1} if takes(name, "weight_decay") else {}

    def train(start, grads, lr):
        param = start.clone()
        optimizer = getattr(oc, name)([param], differentiable=True, **stateful(name) | options)
        if name not in ("ASGD", "Rprop"):  # their lr goes into state that carries no derivative
            optimizer.param_groups[0]["lr"] = lr
        for grad in grads:
            param.grad = grad
            optimizer.step()
        return param + 0 * lr

    inputs = [
        torch.rand(shape, dtype=torch.float64).add(0.1).requires_grad_() for shape in ((3,), (7, 3), ())
    ]
    assert torch.autograd.gradcheck(train, inputs)
    plain = torch.nn.Parameter(inputs[0].detach().clone())
    stock = build(name, "stock", [plain], **stateful(name) | options)
    if name not in ("ASGD", "Rprop"):
        stock.param_groups[0]["lr"] = inputs[2].item()
    for grad in inputs[1].detach():
        plain.grad = grad
        stock.step()
    torch.testing.assert_close(train(*inputs), plain)


def test_differentiable_through_betas_and_weight_decay():
    def train(beta1, beta2, weight_decay):
        param = torch.linspace(-1, 1, 4, dtype=torch.float64).requires_grad_().clone()
        optimizer = oc.Adam([param], 0.1, (beta1, beta2), weight_decay=weight_decay, differentiable=True)
        for step in range(3):
            param.grad = param.clone().sin() + step
            optimizer.step()
        return param

    inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (0.8, 0.9, 0.1)]
    assert torch.autograd.gradcheck(train, inputs)
    assert torch.autograd.gradgradcheck(train, inputs)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("path", EAGER_PATHS)
@every_config
def test_eager_with_scalars_that_stay_tensors(config, path, monkeypatch):
    """What `capturable` does on a GPU: no counter or hyperparameter is read on the host."""
    for module in (slot_updates, batch):
        monkeypatch.setattr(module, "is_on_host", lambda tensor: False)
    name = config.cls.__name__
    ours, stock = (build(name, side, make_params(), **config.arguments()) for side in (path, "stock"))
    for seed in range(8):
        for side in (ours, stock):
            set_grads(params_of(side), seed)
            side.step()
    assert_same(ours, stock, rtol=1e-4, atol=2e-5)  # float32 bias corrections, as in torch's capturable path


@pytest.mark.filterwarnings("ignore::optim_compile.FallbackWarning")
@every_path
@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {"momentum": 0}), ("SGD", {"dampening": 0.5}), ("Adagrad", {"lr_decay": 0.1})],
)
def test_sparse_gradients(name, options, path):
    def sparsify(optimizer, params):
        rows = torch.tensor([[0, 3, 3]], device=params[0].device)
        params[0].grad = torch.sparse_coo_tensor(rows, params[0].grad[:3], (5, 3), check_invariants=True)

    pair = Pair(name, path, **options)
    for optimizer in pair.both:
        for seed in range(3):
            set_grads(params_of(optimizer), seed)
            sparsify(optimizer, params_of(optimizer))
            optimizer.step()
    torch.testing.assert_close(params_of(pair.ours), params_of(pair.stock))
