"""The host's time for one AdamW step on the GPU path, with an emulated driver that returns at once.

Ours includes Triton's launcher and a copy on the host for the upload. Torch's is the Python part of its
fused step alone. Neither includes what CUDA's driver takes. Gradients move at each step, as in training.
"""

import argparse
import sys
import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from unittest import mock

import torch
from rich.console import Console
from rich.table import Table

import optim_compile as oc
from optim_compile.tools.measuring.timing import BLOCK_SECONDS, block_timer, interleaved_medians

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from emulated_card import emulated_card

CASES = "torch fused", "plain", "clipped", "GradScaler"


def sampler(case: str, tensors: int, groups: int) -> Callable[[], float]:
    params = [torch.nn.Parameter(torch.randn(64)) for _ in range(tensors)]
    members = [{"params": params[at::groups], "weight_decay": 0.1 * (at == 0)} for at in range(groups)]
    optimizer = torch.optim.AdamW(members, fused=case == "torch fused")
    if case != "torch fused":
        oc.compile(optimizer, backend="triton", strict=True, max_grad_norm=1.0 if case == "clipped" else None)
    grads = cycle([[torch.randn(64) for _ in params] for _ in range(2)])

    def seconds() -> float:
        for param, grad in zip(params, next(grads)):
            param.grad = grad
        if case == "GradScaler":
            optimizer.grad_scale, optimizer.found_inf = torch.ones(()), torch.zeros(())
        start = time.perf_counter()
        optimizer.step()
        return time.perf_counter() - start

    return seconds


def measure(tensors: int, groups: int, rounds: int) -> list[float]:
    timers = {case: block_timer(sampler(case, tensors, groups), BLOCK_SECONDS) for case in CASES}
    return list(interleaved_medians(timers, rounds).values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", nargs="+", type=int, default=[8, 161, 1000])
    parser.add_argument("--rounds", type=int, default=40)
    args = parser.parse_args()
    table = Table("tensors", "groups", *CASES, box=None, caption="µs, and in brackets the share of torch's")
    nothing = dict.fromkeys(("_fused_adamw_", "_foreach_add_"), lambda *args, **kwargs: None)
    with emulated_card(is_watched=False) as card, mock.patch.multiple(torch, **nothing):
        card.gpu.idle = True
        for tensors in args.tensors:
            for groups in (1, 2):
                stock, *ours = measure(tensors, groups, args.rounds)
                cells = (f"{own * 1e6:.0f} ({own / stock:.2f})" for own in ours)
                table.add_row(str(tensors), str(groups), f"{stock * 1e6:.0f}", *cells)
    Console().print(table)


if __name__ == "__main__":
    main()
