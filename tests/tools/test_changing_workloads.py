"""The workloads of `optim-compile bench` that change from step to step."""

import json

import pytest
import torch

from optim_compile.step.stepper import Stepper
from optim_compile.tools.cli import main
from optim_compile.tools.measuring.parameter_sets import CHANGING_SETS
from optim_compile.tools.measuring.workloads import CHANGING_WORKLOADS, SettledExperts, Sweep, workload_of


def bench(capsys, words, status=0):
    assert main(["bench", *words.split(), "--rounds", "1", "--json"]) == status
    return json.loads(capsys.readouterr().out)["results"]


def started(name):
    workload = workload_of(name)
    return workload, torch.optim.Adam(workload.param_groups(0))


def with_gradients(workload, optimizer, step):
    workload.set_gradients(optimizer, step)
    return [at for at, param in enumerate(optimizer.param_groups[0]["params"]) if param.grad is not None]


def test_each_is_timed_against_torch_and_has_no_floor(capsys, monkeypatch):
    monkeypatch.setattr(Sweep, "optimizers", 3)
    monkeypatch.setattr(SettledExperts, "untimed_steps", 3)
    results = bench(
        capsys, f"Adam --params {' '.join(CHANGING_SETS)} --paths compile torch-fused torch-compiled"
    )
    assert [result["cell"]["params"] for result in results] == list(CHANGING_WORKLOADS)
    for result in results:
        assert set(result["seconds"]) == {"compile", "torch-fused"} and not result["failures"]
        assert (
            "torch compiled does not apply" in result["notes"][0] and "no memory floor" in result["notes"][1]
        )


def test_a_path_that_runs_no_kernel_is_not_timed(capsys, monkeypatch):
    monkeypatch.setattr(Stepper, "uses_kernels", lambda *args: False)
    (result,) = bench(capsys, "SGD --params splatting --paths fused torch-foreach", status=1)
    assert result["failures"] == {"fused": "it ran no kernel"}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--params splatting --option ema", "cannot follow"),
        ("--params unfreezing --option ema", "only those with a gradient"),
        ("--params splatting --layout misaligned", "no shared buffer"),
        ("--params experts --layout channels_last", "convolution"),
        ("Muon --params tiny", "only matrices"),
    ],
)
def test_what_does_not_apply_says_why(words, message, capsys):
    assert main(["bench", *words.split()]) == 2 and message in capsys.readouterr().err


def test_every_path_meets_the_same_experts_and_all_are_met_before_timing():
    workload, optimizer = started("experts")
    chosen = [with_gradients(workload, optimizer, step) for step in range(1, workload.untimed_steps + 1)]
    assert chosen[0] == with_gradients(workload, optimizer, 1) != chosen[1]
    assert sum(map(len, chosen)) / len(chosen) == pytest.approx(32, rel=0.1)
    assert len(set().union(*chosen)) == 320


def test_splatting_carries_state_over_to_longer_parameters():
    workload, optimizer = started("splatting")
    workload.set_gradients(optimizer, 1)
    optimizer.step()
    before = optimizer.state[optimizer.param_groups[5]["params"][0]]["exp_avg"]
    workload.set_gradients(optimizer, 2)
    (param,) = optimizer.param_groups[5]["params"]
    after = optimizer.state[param]["exp_avg"]
    assert param.shape == after.shape == (1100, 45) and torch.equal(after[:1050], before)
    assert len(optimizer.state) == len({group["lr"] for group in optimizer.param_groups}) == 6


def test_unfreezing_goes_from_the_last_layer_to_the_first():
    workload, optimizer = started("unfreezing")
    assert not any(param.requires_grad for param in optimizer.param_groups[0]["params"])
    assert with_gradients(workload, optimizer, 1) == [138, 139, 140, 141]
    assert len(with_gradients(workload, optimizer, workload.timed_steps)) == 142
