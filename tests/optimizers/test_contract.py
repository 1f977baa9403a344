"""What every optimizer promises, for every config on every path."""

import copy
import pickle
import weakref

import pytest
import torch
from support import (
    EAGER_PATHS,
    GPU,
    Pair,
    assert_same,
    build,
    changes_nothing,
    device_of,
    every_config,
    every_optimizer,
    make_params,
    params_of,
    set_grads,
    stateful,
    step_checked,
    takes,
)
from torch.nn import Parameter
from torch.optim import lr_scheduler
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import optim_compile as oc
from optim_compile.adapters import core

PATHS = [*EAGER_PATHS, "fused", "compiled", GPU]
every_path = pytest.mark.parametrize("path", PATHS)


def build_config(config, path, params, **changes):
    return build(config.cls.__name__, path, params, **config.arguments(device_of(path)) | changes)


def train(optimizer, path, steps=7):
    for seed in range(steps):
        set_grads(params_of(optimizer), seed)
        step_checked(optimizer, path)
    return optimizer


def descend(optimizer, path, steps=10):
    """Returns the loss before and after. Its minimum is at zero, so weight decay pulls the same way."""

    def closure():
        optimizer.zero_grad()
        loss = sum((3 * param).square().sum() for param in params_of(optimizer))
        loss.backward()
        return loss.item()

    first = closure()
    for _ in range(steps):
        step_checked(optimizer, path, lambda: optimizer.step(closure))
    return first, closure()


@pytest.mark.one_in(4)
@pytest.mark.filterwarnings("ignore::optim_compile.FallbackWarning")
@every_path
@every_config
def test_the_loss_goes_the_right_way(config, path):
    for maximize in (False, True):
        plain, wide = make_params([(3, 4), (5, 6)], torch.float64, device_of(path))
        gaps = Parameter(wide.data[:, ::2])
        optimizer = build_config(
            config, path, [plain, Parameter(plain.data.clone().t()), gaps], maximize=maximize
        )
        if maximize and optimizer.defaults.get("weight_decay"):
            optimizer.param_groups[0]["weight_decay"] = 0.01  # decay pulls against the ascent
        before = [param.detach().norm() for param in params_of(optimizer)]
        first, last = descend(optimizer, path)
        assert last != first and (last > first) == maximize
        assert [(param.norm() > norm).item() for param, norm in zip(params_of(optimizer), before)] == [
            maximize
        ] * 3


@pytest.mark.one_in(3)
@pytest.mark.parametrize("path", PATHS[1:])
@every_config
def test_the_paths_agree(config, path):
    loop, other = (
        train(build_config(config, side, make_params(device=device_of(side))), side)
        for side in ("for-loop", path)
    )
    assert_same(other, loop)


@pytest.mark.one_in(4)
@every_path
@every_config
def test_complex_equals_its_real_view(config, path):
    (param,) = make_params([(4, 3)], torch.complex64, device_of(path))
    real = Parameter(torch.view_as_real(param.detach()).clone())
    optimizers = [build_config(config, path, [tensor]) for tensor in (param, real)]
    for seed in range(7):
        set_grads([param], seed)
        real.grad = torch.view_as_real(param.grad).clone()
        for optimizer in optimizers:
            step_checked(optimizer, path)
    states = optimizers[0].state.get(param, {}), optimizers[1].state.get(real, {})
    viewed = {
        key: torch.view_as_real(v) if v.is_complex() else v for key, v in {"": param, **states[0]}.items()
    }
    torch.testing.assert_close(viewed, {"": real, **states[1]}, rtol=0, atol=0)


@pytest.mark.one_in(4)
@every_path
@every_config
def test_groups_are_independent(config, path):
    """A group without decay beside one with, and a group whose rate is next to nothing."""
    decay = (
        [{"weight_decay": 0}, {"weight_decay": 0.5}]
        if takes(config.cls.__name__, "weight_decay")
        else [{}, {}]
    )
    frozen = {"lr": 1e-20} | ({"step_sizes": (1e-20, 1e-20)} if config.cls is oc.Rprop else {})

    def groups():
        return [
            {"params": make_params([(6,)], device=device_of(path))} | options for options in (*decay, frozen)
        ]

    together = build_config(config, path, groups())
    first, last = descend(together, path)
    for group, alone in zip(together.param_groups, groups()):
        descend(build_config(config, path, [alone]), path)
        torch.testing.assert_close(group["params"], alone["params"], rtol=0, atol=0)
    assert last != first
    assert params_of(together)[2].equal(groups()[2]["params"][0])


@pytest.mark.one_in(4)
@every_path
@every_config
def test_no_gradient_is_a_no_op(config, path):
    optimizer = build_config(config, path, make_params(device=device_of(path)))
    for steps in (0, 2):
        train(optimizer, path, steps).zero_grad()
        with changes_nothing(optimizer):
            optimizer.step()


@pytest.mark.one_in(4)
@every_path
@every_config
def test_a_zero_gradient_without_decay_is_a_no_op(config, path):
    no_decay = {key: 0 for key in ("weight_decay", "lambd") if takes(config.cls.__name__, key)}
    optimizer = build_config(config, path, make_params(device=device_of(path)), **no_decay)
    for param in params_of(optimizer):
        param.grad = torch.zeros_like(param)
    for _ in range(7):
        step_checked(optimizer, path)
    torch.testing.assert_close(params_of(optimizer), make_params(device=device_of(path)), rtol=0, atol=0)


@pytest.mark.one_in(4)
@every_path
@every_optimizer
def test_mixed_dtypes_each_train_as_they_would_alone(name, path):
    dtypes = (torch.bfloat16, torch.float64, torch.float16, torch.complex64, torch.float32)

    def trained(dtypes):
        params = [make_params([(70,)], dtype, device_of(path))[0] for dtype in dtypes]
        optimizer = build(name, path, params, **{"eps": 1e-3} if takes(name, "eps") else {})
        for seed in range(3):
            for param in params:
                set_grads([param], seed)
            step_checked(optimizer, path)
        return params

    torch.testing.assert_close(trained(dtypes), [trained([dtype])[0] for dtype in dtypes], rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("path", [*EAGER_PATHS, "fused", "compiled"])
@every_optimizer
def test_mixed_devices(name, path):
    Pair(name, path, lambda _: make_params() + make_params(device="cuda")).step(times=7)


@pytest.mark.one_in(4)
@every_path
@pytest.mark.parametrize("default", [torch.float64, torch.float16])
@every_optimizer
def test_the_step_counters_dtype_under_another_default(name, default, path):
    optimizer = build(name, path, make_params(device=device_of(path)))
    torch.set_default_dtype(default)
    try:
        optimizer.state.clear()
        train(optimizer, path, 2)
    finally:
        torch.set_default_dtype(torch.float32)
    expected = torch.float64 if default == torch.float64 and path != "fused" else torch.float32
    steps = [(state["step"].dtype, state["step"].item()) for state in optimizer.state.values()]
    assert steps == ([] if name == "SGD" else [(expected, 2)] * 3)


class PeakMemory(TorchDispatchMode):
    """The most bytes alive at once in tensors that were made under this mode."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        known = {x.untyped_storage().data_ptr() for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)}
        result = func(*args, **(kwargs or {}))
        for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)):
            if storage.data_ptr() not in known:
                self.live[storage.data_ptr()] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, storage.data_ptr(), None)
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@every_config
def test_the_foreach_paths_peak_memory(config):
    optimizer = train(build_config(config, "foreach", make_params([(1000,)] * 8)), "foreach")
    with PeakMemory() as memory:
        optimizer.step()
    temporaries = {"SGD": 0, "Adadelta": 2, "Rprop": 1.5, "ASGD": 0}.get(config.cls.__name__, 1)
    options = optimizer.defaults
    temporaries += 2 * (options.get("t0") == 2) + bool(options.get("nesterov"))
    temporaries += options["maximize"] + bool(
        options.get("weight_decay") and not options.get("decoupled_weight_decay")
    )
    assert memory.peak <= temporaries * 32000 + 64


@every_optimizer
def test_malformed_params_are_refused(name):
    cls, (first, second, _) = getattr(oc, name), make_params()
    with pytest.raises(TypeError, match="iterable of Tensors or dicts"):
        cls(first)
    with pytest.warns(UserWarning, match="duplicate parameters"):
        cls([first, first])
    with pytest.raises(ValueError, match="more than one parameter group"):
        cls([{"params": [first, second]}, {"params": [first]}])


@pytest.mark.parametrize("foreach", [False, True])
@every_optimizer
def test_eager_capturable(name, foreach, monkeypatch):
    if not takes(name, "capturable"):
        assert "capturable" not in getattr(torch.optim, name)(make_params()).defaults
        return
    pair = Pair(name, "for-loop")
    pair.ours = pair.both[0] = getattr(oc, name)(
        make_params(), capturable=True, foreach=foreach, **stateful(name)
    )
    set_grads(params_of(pair.ours), 0)
    with changes_nothing(pair.ours), pytest.raises(AssertionError, match="supported devices"):
        pair.ours.step()

    monkeypatch.setattr(core, "capturable_devices", lambda: ["cpu", "meta"])
    pair.step(times=7)
    # A meta tensor has no value to read, so this fails if the step would wait for a device.
    ghosts = getattr(oc, name)(
        make_params(device="meta"), torch.tensor(0.1), capturable=True, foreach=foreach
    )
    assert all(state["step"].is_meta for state in train(ghosts, "for-loop", 4).state.values())


@pytest.mark.gpu
@pytest.mark.parametrize("foreach", [False, True])
@pytest.mark.parametrize(
    "config", [c for c in every_config.args[1] if "capturable" in c.options], ids=lambda c: c.name
)
def test_eager_capturable_on_a_card(config, foreach):
    ours = config.cls(make_params(device="cuda"), foreach=foreach, **config.arguments("cuda"))
    expected = train(build_config(config, "stock", make_params()), "stock")
    assert_same(train(ours, "for-loop"), expected, rtol=1e-4, atol=2e-5)


NEWER_KEYS = (
    "maximize",
    "foreach",
    "fused",
    "capturable",
    "differentiable",
    "decoupled_weight_decay",
    "amsgrad",
)


@every_path
@every_optimizer
def test_an_older_checkpoint_loads(name, path):
    pair = Pair(name, path)
    pair.step(times=2)
    old = copy.deepcopy(pair.stock.state_dict())
    for key in (*NEWER_KEYS, "nesterov", "centered"):
        old["param_groups"][0].pop(key, None)
    for state in old["state"].values():
        state.update({key: state[key].item() for key in ("eta", "mu", "mu_product") if key in state})
        state.update({"step": int(state["step"])} if "step" in state else {})
    pair.ours.load_state_dict(old)
    assert all(torch.is_tensor(value) for state in pair.ours.state.values() for value in state.values())
    pair.step(times=2)


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("option", [None, "capturable", "fused"])
@pytest.mark.parametrize("name", ["Adam", "NAdam", "ASGD"])
def test_counters_saved_as_numbers_land_on_the_right_device(name, option, device):
    saved = train(build(name, "stock", make_params()), "stock", 1).state_dict()
    saved["param_groups"][0].update({option: True, "foreach": None} if option else {})
    saved["state"] = {
        i: {k: v if v.dim() else v.item() for k, v in s.items()} for i, s in saved["state"].items()
    }
    optimizer = getattr(oc, name)(make_params(device=device))
    optimizer.load_state_dict(saved)
    counter_device = device if option or name == "ASGD" else "cpu"
    for value in optimizer.state[params_of(optimizer)[0]].values():
        assert (value.device.type, value.dtype) == (device if value.dim() else counter_device, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("path", [*EAGER_PATHS, "fused", "compiled"])
@every_optimizer
def test_a_cpu_checkpoint_continues_on_a_card(name, path):
    pair = Pair(name, path)
    pair.step(times=2)
    moved = build(name, path, [Parameter(param.detach().cuda()) for param in params_of(pair.ours)])
    moved.load_state_dict(copy.deepcopy(pair.ours.state_dict()))
    pair.ours = pair.both[0] = moved
    pair.step(times=2)


@every_path
@every_optimizer
def test_loading_runs_hooks_in_order_and_copies_no_state(name, path):
    optimizer = build(name, path, make_params([(1000,)] * 8, device=device_of(path)), **stateful(name))
    saved, calls = copy.deepcopy(train(optimizer, path, 1).state_dict()), []
    optimizer.register_load_state_dict_pre_hook(lambda *_: calls.append("pre 2"))
    optimizer.register_load_state_dict_pre_hook(lambda *_: calls.append("pre 1"), prepend=True)
    optimizer.register_load_state_dict_post_hook(lambda _: calls.append("post 2"))
    optimizer.register_load_state_dict_post_hook(lambda _: calls.append("post 1"), prepend=True)
    with PeakMemory() as memory:
        optimizer.load_state_dict(saved)
    assert calls == ["pre 1", "pre 2", "post 1", "post 2"]
    assert memory.peak < 1000


@pytest.mark.one_in(4)
@every_path
@every_config
def test_repr_deepcopy_and_pickle(config, path):
    optimizer = train(build_config(config, path, make_params(device=device_of(path))), path, 2)
    copies = copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))
    assert repr(optimizer).startswith(f"{config.cls.__name__} (") and "lr:" in repr(optimizer)
    train(optimizer, path, 2)
    for duplicate in copies:
        assert repr(duplicate) == repr(optimizer) and type(duplicate) is type(optimizer)
        assert_same(train(duplicate, path, 2), optimizer, rtol=0, atol=0)


@every_path
@every_optimizer
def test_lazy_modules(name, path):
    if name == "Adagrad" and path in ("compiled", "gpu"):
        with pytest.raises(ValueError, match="uninitialized"):  # torch's own constructor refuses them
            build(name, path, torch.nn.LazyLinear(2).parameters())
        return
    early, late = (torch.nn.LazyLinear(2, device=device_of(path)) for _ in range(2))
    optimizer = build(name, path, [*early.parameters(), *late.parameters()])
    optimizer.step()
    for module in (early, late):
        module(torch.ones(3, device=device_of(path))).sum().backward()
        before = module.weight.detach().clone()
        step_checked(optimizer, path)
        assert (module.weight < before).all()


def chained(kind):
    def make(optimizer):
        parts = [lr_scheduler.ConstantLR(optimizer, 0.5, 2), lr_scheduler.ExponentialLR(optimizer, 0.8)]
        return kind(optimizer, parts, [3]) if kind is lr_scheduler.SequentialLR else kind(parts)

    return make


def has_momentum(optimizer):
    return "betas" in optimizer.defaults or "momentum" in optimizer.defaults


SCHEDULERS = {
    "LambdaLR": lambda o: lr_scheduler.LambdaLR(o, lambda epoch: epoch / 3),
    "MultiplicativeLR": lambda o: lr_scheduler.MultiplicativeLR(o, lambda _: 0.8),
    "StepLR": lambda o: lr_scheduler.StepLR(o, 2),
    "MultiStepLR": lambda o: lr_scheduler.MultiStepLR(o, [1, 4]),
    "ConstantLR": lambda o: lr_scheduler.ConstantLR(o, total_iters=3),
    "LinearLR": lr_scheduler.LinearLR,
    "ExponentialLR": lambda o: lr_scheduler.ExponentialLR(o, 0.8),
    "PolynomialLR": lr_scheduler.PolynomialLR,
    "CosineAnnealingLR": lambda o: lr_scheduler.CosineAnnealingLR(o, 5),
    "CosineAnnealingWarmRestarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 3),
    "CyclicLR": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 2, cycle_momentum=has_momentum(o)),
    "OneCycleLR": lambda o: lr_scheduler.OneCycleLR(o, 0.1, 10, cycle_momentum=has_momentum(o)),
    "ReduceLROnPlateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1),
    "SequentialLR": chained(lr_scheduler.SequentialLR),
    "ChainedScheduler": chained(lr_scheduler.ChainedScheduler),
}


def test_no_scheduler_is_left_out():
    assert set(SCHEDULERS) == set(lr_scheduler.__all__) - {"LRScheduler"}


@pytest.mark.one_in(11)
@pytest.mark.filterwarnings("error:.*lr_scheduler")
@every_path
@pytest.mark.parametrize("kind", SCHEDULERS)
@every_optimizer
def test_schedulers(name, kind, path):
    pair = Pair(name, path)
    schedulers = [SCHEDULERS[kind](optimizer) for optimizer in pair.both]
    for _ in range(7):
        pair.step()
        for scheduler in schedulers:
            scheduler.step(*[1.0] * (kind == "ReduceLROnPlateau"))
