"""All ranks get the same norm or the same error. Most cases are in on_four_ranks.py."""

import os
import sys
from pathlib import Path
from types import SimpleNamespace

import on_four_ranks
import pytest
import torch
import torch.distributed as dist
from rank_cases import torchrun
from support import make_params, set_grads
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import optim_compile as oc
from optim_compile.adapters import core
from optim_compile.ranks import transport
from optim_compile.step.eager.reductions import reduces_tensors
from optim_compile.tools.harness.launches import count_launches


def test_every_case_on_four_ranks(tmp_path):
    on_four_ranks.CASES.check([on_four_ranks.__file__], tmp_path, ranks=4)


@pytest.mark.slow
def test_every_case_under_deepspeed(tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)  # for ninja
    import under_deepspeed

    under_deepspeed.CASES.check(torchrun(under_deepspeed.__file__, ranks=2), tmp_path, ranks=2)


def test_a_trial_shows_which_rules_reduce():
    classes = [cls for name in oc.__all__ if hasattr(cls := getattr(oc, name), "rule")]
    optimizers = [cls(make_params()) for cls in classes]
    reducing = {type(o) for o in optimizers if reduces_tensors(o._stepper.work(o), o.rule)}
    assert reducing == {oc.Lamb, oc.Adafactor}
    assert not any(o.state for o in optimizers if not isinstance(o, oc.Adagrad))
    without_trust = oc.Lamb(make_params(), weight_decay=0)
    assert not reduces_tensors(without_trust._stepper.work(without_trust), oc.Lamb.rule)


@pytest.mark.parametrize("value", ["pp", 0, [0, 1], True])
def test_a_process_group_must_be_one(value):
    with pytest.raises(ValueError, match="process_group must be None or a ProcessGroup"):
        oc.compile(torch.optim.SGD(make_params()), process_group=value)


@pytest.mark.parametrize(
    ("backends", "bound", "given", "expected"),
    [
        ("cuda:nccl", None, "cpu", "cuda"),
        ("cuda:nccl", torch.device("cuda:3"), "cpu", "cuda:3"),
        ("cuda:nccl", None, "cuda:1", "cuda:1"),
        ("cpu:gloo,cuda:nccl", torch.device("cuda:3"), "cpu", "cpu"),
        ("cpu:gloo", None, "cuda:1", "cpu"),
    ],
)
def test_a_tensor_travels_on_a_device_that_its_group_serves(monkeypatch, backends, bound, given, expected):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: backends)
    group = SimpleNamespace(bound_device_id=bound)
    assert transport.device_for(group, torch.device(given)) == torch.device(expected)


@pytest.fixture
def start_ranks():
    yield dist.init_process_group
    dist.destroy_process_group()


@pytest.mark.gpu
def test_nccl_alone_carries_a_cpu_tensor(start_ranks):
    start_ranks("nccl", store=dist.HashStore(), rank=0, world_size=1)
    tensor = torch.arange(3, dtype=torch.float64)
    with pytest.raises(RuntimeError):
        dist.all_reduce(tensor)
    transport.all_reduce(tensor, [dist.group.WORLD])
    transport.broadcast(tensor, dist.group.WORLD, 0)
    assert tensor.is_cpu and tensor.tolist() == [0, 1, 2]


def test_a_dry_run_without_other_ranks_steps(start_ranks):
    start_ranks("fake", store=FakeStore(), rank=0, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    params = [torch.nn.Parameter(distribute_tensor(torch.ones(4, 2), mesh, [Shard(0)]))]
    params[0].grad = torch.ones_like(params[0])
    with count_launches() as launches:
        oc.Lamb(params, fused=True).step()
    assert launches.kernels and (params[0].to_local() < 1).all()


def test_the_watch_for_zero_breaks_no_graph_and_ends_at_the_first_step(start_ranks, graphs):
    start_ranks("fake", store=FakeStore(), rank=0, world_size=2)
    params = make_params()
    optimizer = oc.compile(torch.optim.AdamW(params), max_grad_norm=1.0)
    assert core.has_step_hooks(optimizer)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step():
        optimizer.step()
        return optimizer.grad_norm * 2

    set_grads(params, 0)
    with count_launches() as launches:
        step()
    assert launches.kernels and not core.has_step_hooks(optimizer)
