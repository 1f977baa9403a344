"""Run by `make test-install` from a folder that holds an installed copy and nothing of the checkout."""

from pathlib import Path

import torch

import optim_compile as oc
import optim_compile.lowerings
import optim_compile.polyfills
from optim_compile.tools.cli import main
from optim_compile.tools.harness.launches import count_launches

for package in (oc, oc.lowerings, oc.polyfills):
    assert Path(package.__file__).resolve().is_relative_to(Path.cwd().resolve()), package.__file__

param = torch.nn.Parameter(torch.ones(2))
param.grad = torch.ones(2)
with count_launches() as launches:
    oc.compile(torch.optim.SGD([param], lr=0.25), strict=True).step()
assert (param.tolist(), launches.kernels) == ([0.75, 0.75], 1)
assert main(["check", "-k", "adamw-tensor_lr-tensor_betas-amsgrad"]) == 0  # against the shipped table
print("the installed copy ran a kernel")
