"""`optim-compile baseline`, and our optimizers against its trajectories."""

import json
import re
import subprocess
from functools import cache

import pytest
import torch
from support import build, params_of, set_grads, step_checked
from torch.utils.cpp_extension import include_paths

from optim_compile.tools.cli import main
from optim_compile.tools.harness import baseline


@cache
def made_by_torch(name):
    return baseline.record([name], 1001, 100)["trajectories"][name]["samples"]


@pytest.mark.one_in(3)
@pytest.mark.parametrize("path", ["for-loop", "foreach", "compiled"])
@pytest.mark.parametrize("name", baseline.BASELINES)
def test_our_paths_follow_torchs_trajectory(name, path):
    optimizer_name, options = baseline.BASELINES[name]
    made = []

    def make(params):
        made.append(build(optimizer_name, path, params, **options))
        return made[0]

    samples = baseline.trajectory(make, 1001, 100)
    assert len(samples) == 11
    torch.testing.assert_close(samples, made_by_torch(name), rtol=0, atol=1e-10)
    set_grads(params_of(made[0]), 0)
    step_checked(made[0], path)


def test_json_holds_all_that_a_port_needs(capsys):
    assert main(["baseline", "--iterations", "5", "--sample-every", "2"]) == 0
    recording = json.loads(capsys.readouterr().out)
    assert len(recording["trajectories"]) == 14

    shapes, sgd = recording["shapes"].values(), recording["trajectories"]["SGD"]
    model = torch.nn.Sequential(
        torch.nn.Linear(2, 3), torch.nn.Sigmoid(), torch.nn.Linear(3, 1), torch.nn.Sigmoid()
    )
    for param, values, shape in zip(model.parameters(), recording["initial_parameters"], shapes):
        param.data = torch.tensor(values, dtype=torch.float64).view(shape)
    model(torch.tensor(recording["inputs"], dtype=torch.float64)).sum().backward()
    stepped = [(param - sgd["options"]["lr"] * param.grad).flatten().tolist() for param in model.parameters()]
    assert len(sgd["samples"]) == 3
    torch.testing.assert_close(sgd["samples"][0], stepped, rtol=0, atol=1e-15)


def test_the_header_holds_the_same_numbers(tmp_path):
    assert main(["baseline", "--format", "cpp", "-k", "amsgrad", "-o", str(tmp_path / "expected.h")]) == 0
    header = (tmp_path / "expected.h").read_text()
    assert "namespace expected_parameters {" in header
    lists = [json.loads(f"[{numbers}]") for numbers in re.findall(r"torch::tensor\(\{(.*?)\}", header)]
    assert lists[4:] == [
        values for sample in made_by_torch("Adam_with_weight_decay_and_amsgrad") for values in sample
    ]


@pytest.mark.slow
def test_the_header_compiles_against_libtorch(tmp_path):
    main(["baseline", "--format", "cpp", "--iterations", "1", "-o", str(tmp_path / "expected.h")])
    source = '#include "expected.h"\nauto samples = expected_parameters::Adam();'
    command = [
        "g++",
        "-std=c++20",
        "-fsyntax-only",
        *(f"-I{path}" for path in (tmp_path, *include_paths())),
        "-xc++",
        "-",
    ]
    assert subprocess.run(command, input=source, text=True).returncode == 0


def test_bad_usage(capsys):
    assert main(["baseline", "-k", "lion"]) == 2
    with pytest.raises(SystemExit, match="2"):
        main(["baseline", "--sample-every", "0"])
    assert "not a positive whole number" in capsys.readouterr().err
