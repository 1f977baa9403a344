"""Triton is optional. What needs it says how to get it, and all else works."""

import sys

import pytest
from support import run_python
from warm_python import run_warm

from optim_compile.tools.cli import main

STEPS = """
import sys, warnings
for name in ["triton", *(name for name in sys.modules if name.startswith("triton."))]:
    sys.modules[name] = None

import torch
import optim_compile as oc
from optim_compile.testing import count_launches
from optim_compile.tools.cli import main

param = torch.nn.Parameter(torch.ones(2, 2))
param.grad = torch.ones(2, 2)
with count_launches() as launches:
    oc.compile(torch.optim.SGD([param], lr=0.25), strict=True).step()
assert launches.kernels == 1 and (param == 0.75).all()

with warnings.catch_warnings(record=True) as caught:
    oc.compile(torch.optim.SGD([param], lr=0.25), backend="triton").step()
assert (param == 0.5).all()
print(*(warning.message for warning in caught))
"""
THE_REST = """
class Own(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for param in self.param_groups[0]["params"]:
            param.sub_(param.grad.sign(), alpha=0.5)

for optimizer in (Own([param], {}), torch.optim.Muon([param])):
    with count_launches() as launches:
        oc.compile(optimizer, strict=True, max_grad_norm=1.0).step()
    assert launches.kernels
assert main(["check", "--backend", "cpp", "-k", "adamw-tensor_lr-tensor_betas-amsgrad"]) == 0
assert main(["explain", "torch.optim:AdamW", "--code"]) == 0
oc.install()
assert torch.compile(lambda x, y: torch._foreach_add([x], [x], alpha=y))(torch.ones(()), 2.0)[0] == 3
"""


def test_cpp_kernels_run_and_a_fallback_says_what_to_install():
    assert "pip install triton" in run_warm(STEPS)


@pytest.mark.slow
def test_the_tools_and_the_other_kinds_of_step_work():
    assert "@jit" in run_python(STEPS + THE_REST).stdout  # `explain` can still print a Triton kernel.


def test_check_says_what_to_install_and_writes_no_table(monkeypatch, tmp_path, capsys):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert main(["check", "-k", "sgd", "--update", "--counts", str(table := tmp_path / "counts.json")]) == 2
    said = capsys.readouterr().err
    assert "pip install triton" in said and "--backend cpp" in said and not table.exists()
