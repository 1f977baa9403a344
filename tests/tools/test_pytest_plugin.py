"""The plugin and `optim_compile.testing`, as another project would use them."""

import json
import subprocess
import sys

import pytest
import torch
from warm_python import run_warm

import optim_compile as oc
from optim_compile.testing import assert_parity

THEIR_TESTS = """
import pytest, torch
import optim_compile as oc

@pytest.mark.parametrize("backend", ["cpp", "triton"])
def test_step(kernel_counts, backend):
    params = [torch.nn.Parameter(torch.ones(3, dtype=dtype)) for dtype in DTYPES]
    for param in params:
        param.grad = torch.ones_like(param)
    kernel_counts.check(oc.compile(torch.optim.Adam(params), backend=backend).step, "adam")
"""
WITHOUT_TORCH = """
import contextlib, sys, pytest
from types import SimpleNamespace as Fake

counter = contextlib.nullcontext(Fake(count=1, backends={"cpp"}))
sys.modules["optim_compile.tools.harness.launches"] = Fake(count_launches=lambda: counter)

@pytest.mark.parametrize("n", range(40))
def test_step(kernel_counts, n):
    kernel_counts.check(lambda: None, f"row{n}")
"""
# Pytest would otherwise rewrite the assertions of every package that has a plugin.
QUICK = ["-q", "--assert=plain", "-p", "no:hypothesispytest"]


def run_pytest(folder, *arguments):
    command = [sys.executable, "-m", "pytest", *QUICK, *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return result.returncode, result.stdout


def run_pytest_warm(folder, *arguments):
    """With torch imported already."""
    call = f"pytest.main({[*QUICK, *arguments]})"
    output = run_warm(f"import os, pytest; os.chdir({str(folder)!r}); print(int({call}))")
    return int(output.split()[-1]), output


def test_the_fixture_records_and_then_guards(tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nkernel_counts_file = counts.json\n")
    (tmp_path / "test_theirs.py").write_text(THEIR_TESTS + "DTYPES = [torch.float32]")
    status, output = run_pytest_warm(tmp_path)
    assert status == 1 and "adam [cpp]: missing row" in output

    assert run_pytest_warm(tmp_path, "--update-kernel-counts")[0] == 0
    assert json.loads((tmp_path / "counts.json").read_text()) == {"adam": {"cpp": 1, "triton": 2}}
    assert run_pytest_warm(tmp_path)[0] == 0

    (tmp_path / "test_theirs.py").write_text(THEIR_TESTS + "DTYPES = [torch.float32, torch.float64]")
    status, output = run_pytest_warm(tmp_path)
    assert status == 1 and "adam [cpp]: launches: expected 1, actual 2" in output


def test_workers_update_one_file(tmp_path):
    """Each would spend seconds on importing torch, so a stand-in counts the launches."""
    (tmp_path / "test_theirs.py").write_text(WITHOUT_TORCH)
    assert run_pytest(tmp_path, "--update-kernel-counts", "-n", "2")[0] == 0
    assert json.loads((tmp_path / "kernel_counts.json").read_text()) == {
        f"row{n}": {"cpp": 1} for n in range(40)
    }


def test_the_plugin_alone_does_not_import_torch(tmp_path):
    test = "from sys import modules as m\ndef test(): assert 'optim_compile' in m and 'torch' not in m"
    (tmp_path / "test_theirs.py").write_text(test)
    assert run_pytest(tmp_path)[0] == 0


@pytest.mark.parametrize("backend", ["cpp", "triton"])
def test_assert_parity(backend):
    assert_parity(oc.NAdam, reference=torch.optim.NAdam, backend=backend)
    with pytest.raises(AssertionError, match=r"params\[0\] differs from the reference"):
        assert_parity(
            oc.NAdam, reference=lambda params: torch.optim.NAdam(params, lr=2.1e-3), backend=backend
        )


@pytest.mark.filterwarnings("ignore::optim_compile.FallbackWarning")
def test_assert_parity_refuses_a_comparison_of_eager_with_itself():
    def make(params):
        optimizer = torch.optim.SGD(params)
        optimizer.step = type(optimizer.step)(lambda self: torch.optim.SGD.step(self), optimizer)
        return optimizer

    with pytest.raises(AssertionError, match="no generated kernel ran"):
        assert_parity(make)
    assert_parity(make, require_kernel=False)
