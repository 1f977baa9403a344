"""`optim_compile.compile` leaves an optimizer everything that it was."""

import copy
import pickle

import pytest
import torch
from support import (
    Pair,
    assert_same,
    build,
    changes_nothing,
    device_of,
    every_optimizer,
    every_path,
    make_params,
    params_of,
    run_python,
    set_grads,
    stateful,
    step_checked,
)
from torch.optim.lr_scheduler import OneCycleLR
from torch.optim.optimizer import register_optimizer_step_pre_hook

import optim_compile as oc


@pytest.mark.parametrize("module", [torch.optim, oc])
@every_optimizer
def test_compiling_midway_keeps_state_and_groups(name, module):
    pair = Pair(name, "stock" if module is torch.optim else "for-loop")
    pair.step(times=2)
    optimizer = pair.ours
    state, groups, group = optimizer.state, optimizer.param_groups, dict(optimizer.param_groups[0])
    with changes_nothing(optimizer):
        assert oc.compile(optimizer) is optimizer
    pair.path = "compiled"
    assert pair.step(times=2).total == 1
    assert optimizer.state is state and optimizer.param_groups is groups and groups[0] == group
    assert isinstance(optimizer, getattr(module, name)) and type(optimizer).__name__ == name


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("scheduler_first", [True, False])
def test_schedulers_attached_before_or_after(scheduler_first):
    pair = Pair("AdamW", "stock")
    pair.path = "compiled"
    if not scheduler_first:
        oc.compile(pair.ours)
    schedulers = [OneCycleLR(optimizer, 0.1, total_steps=10) for optimizer in pair.both]
    oc.compile(pair.ours)
    for _ in range(6):
        pair.step()
        for scheduler in schedulers:
            scheduler.step()


@every_path
def test_closure_and_hooks(path):
    optimizer = build("SGD", path, make_params(device=device_of(path)), lr=0.5)
    param, calls = params_of(optimizer)[0], []
    start = param.detach().clone()

    def closure():
        calls.append("closure")
        param.sum().backward()
        return 7

    optimizer.register_step_pre_hook(lambda opt, args, kwargs: ((opt, closure), {}))
    optimizer.register_step_post_hook(lambda opt, args, kwargs: calls.append(param.equal(start - 0.5)))
    with register_optimizer_step_pre_hook(lambda *_: calls.append("global")), torch.no_grad():
        assert optimizer.step() == 7
    assert calls == ["global", "closure", True]


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))]
)
@pytest.mark.parametrize("path", ["fused", "compiled", "triton"])
def test_a_copy_is_compiled_and_independent(path, duplicate):
    pair = Pair("AdamW", path)
    pair.step()
    original = pair.ours
    pair.ours = pair.both[0] = duplicate(original)
    with changes_nothing(original):
        assert pair.step(times=2).total == (2 if path == "triton" else 1)
        set_grads(params_of(pair.ours), 9)
        torch.compile(pair.ours.step, backend="eager")()


def test_a_pickle_loads_in_a_new_process(tmp_path):
    torch.save(
        oc.compile(torch.optim.SGD([torch.nn.Parameter(torch.ones(2))], 0.25)), tmp_path / "optimizer.pt"
    )
    script = """
        import torch
        optimizer = torch.load("optimizer.pt", weights_only=False)
        from optim_compile.testing import count_launches
        param = optimizer.param_groups[0]["params"][0]
        param.grad = torch.ones(2)
        with count_launches() as launches:
            optimizer.step()
        print(launches.kernels, param.tolist())
    """
    assert run_python(script, cwd=tmp_path).stdout == "1 [0.75, 0.75]\n"


def test_the_compiled_type_constructs_a_compiled_optimizer():
    optimizer = type(oc.compile(torch.optim.Adam(make_params())))(make_params(), lr=0.1)
    set_grads(params_of(optimizer), 0)
    step_checked(optimizer, "compiled")


def test_a_subclass_that_keeps_the_step_compiles():
    class Tuned(torch.optim.AdamW):
        def __init__(self, params):
            super().__init__(params, lr=0.05)

    pair = Pair("AdamW", "compiled")
    pair.ours = pair.both[0] = oc.compile(Tuned(make_params()))
    pair.step(times=2)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_subclass_of_ours_keeps_its_own_step_and_runs_hooks_once(compiled):
    class Doubled(oc.SGD):
        def step(self, closure=None):
            super().step()
            super().step()

    param, calls = torch.nn.Parameter(torch.zeros(2)), []
    optimizer = Doubled([param], lr=1.0)
    torch.optim.lr_scheduler.StepLR(optimizer, 5)
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    param.grad = torch.ones(2)
    launches = step_checked(
        oc.compile(optimizer) if compiled else optimizer, "compiled" if compiled else "stock"
    )
    assert (param.tolist(), calls, launches.kernels) == ([-2, -2], [1], 2 * compiled)


def test_what_cannot_compile_stays_eager_with_one_warning():
    patched = torch.optim.SGD(make_params())
    patched.step = lambda: None
    cases = {"differentiable": oc.Adam(make_params(), differentiable=True), "replaced `step`": patched}
    for reason, optimizer in cases.items():
        with pytest.raises(oc.FallbackError, match=reason):
            oc.compile(optimizer, strict=True)
        with pytest.warns(oc.FallbackWarning, match=reason) as caught:
            assert oc.compile(optimizer) is optimizer
        assert len(caught) == 1


def test_a_subclass_that_overrides_the_step_keeps_it():
    class Halved(torch.optim.SGD):
        def step(self, closure=None):
            for param in params_of(self):
                param.grad.mul_(0.5)
            super().step()

    param = torch.nn.Parameter(torch.zeros(2))
    param.grad = torch.ones(2)
    step_checked(oc.compile(Halved([param], lr=1.0)), "compiled")
    assert param.tolist() == [-0.5, -0.5]


def test_bad_arguments():
    with pytest.raises(TypeError, match="Optimizer instance"):
        oc.compile(torch.optim.Adam)
    with pytest.raises(ValueError, match="backend must be one of"):
        oc.compile(torch.optim.Adam(make_params()), backend="cuda")


def scaled_step(optimizer, scaler, seed, overflow):
    params = params_of(optimizer)
    scale = scaler.scale(torch.ones((), device=params[0].device))
    set_grads(params, seed)
    for param in params:
        param.grad.mul_(scale)
    if seed == 3:
        params[1].grad = params[1].grad.repeat(2)[::2]  # takes the eager path
    if overflow:
        params[0].grad[0, 0] = float("inf")
    if seed == 4:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.filterwarnings("ignore::optim_compile.FallbackWarning")
@pytest.mark.parametrize("path", ["for-loop", "fused", "compiled", "stock fused", "triton fused"])
@pytest.mark.parametrize(("name", "options"), [("Adam", {}), ("SGD", {"dampening": 0.5})])
def test_grad_scaler_unscales_and_skips(name, options, path):
    options = stateful(name) | options
    if " " in path:
        backend = "triton" if path.startswith("triton") else None
        ours = oc.compile(getattr(torch.optim, name)(make_params(), fused=True, **options), backend=backend)
    else:
        ours = build(name, path, make_params(), **options)
    assert getattr(ours, "_step_supports_amp_scaling", False) == ("fused" in path)
    stock = build(name, "stock", make_params(), **options)
    scalers = [torch.amp.GradScaler("cpu", init_scale=1024.0) for _ in range(2)]
    for seed, overflow in enumerate([True, False, False, False, False, True, False]):
        for optimizer, scaler in zip((ours, stock), scalers):
            scaled_step(optimizer, scaler, seed, overflow)
        assert_same(ours, stock)
        if not overflow:
            torch.testing.assert_close(*([param.grad for param in params_of(side)] for side in (ours, stock)))


def test_a_failed_step_does_not_leave_the_scale_behind():
    optimizer, scaler = build("Adam", "fused", make_params()), torch.amp.GradScaler("cpu")
    optimizer.param_groups[0]["lr"] = None
    with pytest.raises(TypeError, match="hyperparameter"):
        scaled_step(optimizer, scaler, 0, overflow=False)
    assert not hasattr(optimizer, "grad_scale") and not hasattr(optimizer, "found_inf")


def test_importing_patches_nothing_and_loads_no_compiler():
    script = """
        import sys, torch
        def seen():
            return [dict(vars(owner)) for owner in (torch.Tensor, torch.optim.Optimizer, torch.optim.Adam)]
        before = seen()
        from optim_compile import AdamW, compile
        print(seen() == before, list({"torch._inductor", "torch._dynamo", "triton"} & sys.modules.keys()))
    """
    assert run_python(script).stdout == "True []\n"
