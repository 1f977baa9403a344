"""Writes the files in this folder. Run it with the release that they stand for, and never with a later one.

`version-1.pt` was written by commit 39a9bdc.
"""

import pickle
import sys

import torch

import optim_compile as oc

OPTIONS = {"max_grad_norm": 0.5, "skip_nonfinite": True, "ema_decay": 0.9}
NARROW = {"state_dtype": torch.bfloat16, "stochastic_rounding": True, "rounding_seed": 3}
CASES = {
    "compiled": lambda params: oc.compile(torch.optim.AdamW(params, lr=0.1), strict=True),
    "compiled with options": lambda params: oc.compile(torch.optim.NAdam(params, lr=0.1), **OPTIONS),
    "fused": lambda params: oc.SGD(params, lr=0.1, momentum=0.9, fused=True),
    "fused with options": lambda params: oc.AdamW(params, lr=0.1, fused=True, **OPTIONS, **NARROW),
    "ours, compiled": lambda params: oc.compile(oc.Lamb(params, lr=0.1), ema_decay=0.5),
    "eager": lambda params: oc.Adagrad(params, lr=0.1, **OPTIONS),
    "procedure": lambda params: oc.compile(torch.optim.Muon(params, lr=0.1), max_grad_norm=0.5),
}


def make(name):
    return CASES[name]([torch.nn.Parameter(torch.linspace(-1, 2, 2 * n).view(2, n)) for n in (3, 4)])


def train(optimizer, steps):
    """Returns the weights. An optimizer that skips has to do so at step 1."""
    params = optimizer.param_groups[0]["params"]
    for step in steps:
        for param in params:
            param.grad = (param.detach() * (step + 1)).sin()
        if step == 1 and hasattr(optimizer, "skipped_steps"):
            params[0].grad[0, 0] = torch.inf
        optimizer.step()
    return [param.detach().clone() for param in params]


def record(name):
    optimizer = make(name)
    saved = {"weights": train(optimizer, range(3)), "pickle": pickle.dumps(optimizer)}
    saved["state_dict"] = pickle.loads(pickle.dumps(optimizer.state_dict()))
    return saved | {"later weights": train(optimizer, range(3, 6))}


if __name__ == "__main__":
    torch.save({name: record(name) for name in CASES}, sys.argv[1])
