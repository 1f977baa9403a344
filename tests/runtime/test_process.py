"""Steps in forked children, in several threads and on fake tensors, and the process's exit."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch
from support import assert_same, make_params, params_of, set_grads
from test_traced_steps import Loop, adam, rebinds_state, tensor_counter
from torch._dynamo import config, utils
from torch._dynamo.variables import TorchInGraphFunctionVariable
from torch._subclasses import FakeTensorMode

import optim_compile as oc
from optim_compile.runtime import cpp_backend


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_forked_children_step_and_the_exit_is_quiet():
    script = Path(__file__).with_name("forking.py")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr


def globals_of_torch():
    settings = [config.capture_scalar_outputs, config.recompile_limit, config.enable_dynamo_decompositions]
    handlers = dict(TorchInGraphFunctionVariable._get_handlers())
    return utils.dict_keys_getitem, torch.nn.Module.__call__, settings, handlers


def test_first_and_later_steps_in_several_threads(graphs, monkeypatch):
    launched, launch = [], cpp_backend._Launcher.__call__

    def counted(*args):
        launched.append(threading.get_ident())
        launch(*args)

    monkeypatch.setattr(cpp_backend._Launcher, "__call__", counted)

    def train(optimizer):
        optimizer.step()
        return params_of(optimizer)[0].detach() * 2

    def compiled_train(optimizer):
        return partial(torch.compile(train, backend="eager", fullgraph=True), optimizer)

    jobs = [
        *((partial(Loop, update=f), lambda ours: ours.step) for f in (adam, rebinds_state, tensor_counter)),
        (torch.optim.RMSprop, lambda ours: torch.compile(ours.step, backend="eager", fullgraph=True)),
        (torch.optim.Adamax, compiled_train),
    ]
    if hasattr(torch.fx._symbolic_trace, "_is_fx_tracing_flag"):
        del jobs[3:]  # With this global, `torch.compile` raises while any thread traces with FX.
    with FakeTensorMode():  # Torch 2.11 crashes later if the first thread that entered one has ended.
        pass
    for cls, _ in jobs[3:]:  # Building the kernel of a rule has tests of its own.
        optimizer = oc.compile(cls(make_params()))
        set_grads(params_of(optimizer), 0)
        optimizer.step()
    launched.clear()
    together, steps = threading.Barrier(len(jobs)), 12

    def work(job):
        build, step_of = job
        ours, eager = oc.compile(build(make_params())), build(make_params())
        step = step_of(ours)
        try:
            for seed in range(steps):
                set_grads(params_of(ours), seed)
                if seed in (0, 5):
                    with suppress(threading.BrokenBarrierError):
                        together.wait()
                step()
        except BaseException:
            together.abort()
            raise
        assert launched.count(threading.get_ident()) >= steps
        return ours, eager

    before, interval = globals_of_torch(), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(len(jobs)) as pool:
            results = list(pool.map(work, jobs))
    finally:
        sys.setswitchinterval(interval)
    assert globals_of_torch() == before
    for ours, eager in results:
        for seed in range(steps):
            set_grads(params_of(eager), seed)
            eager.step()
        assert_same(ours, eager)


def test_install_holds_for_every_thread_and_any_may_undo_it():
    def setting():
        return torch._functorch.config.force_non_lazy_backward_lowering

    with ThreadPoolExecutor(1) as pool:
        pool.submit(oc.install).result()
        is_set = setting()
        oc.uninstall()
        assert (is_set, setting(), pool.submit(setting).result()) == (True, False, False)


@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0, "ema_decay": 0.9}])
@pytest.mark.parametrize("with_closure", [False, True])
def test_an_optimizer_without_a_rule_steps_on_fake_tensors(options, with_closure):
    with FakeTensorMode():
        model = torch.nn.Linear(3, 4)
        optimizer = oc.compile(Loop(model.parameters()), **options)

        def closure():
            model(torch.ones(3)).sum().backward()

        for _ in range(3):
            optimizer.step(closure if with_closure else closure())
    assert optimizer.state[model.weight]["step"] == 3
    assert optimizer.state[model.weight]["m"].shape == (4, 3)
