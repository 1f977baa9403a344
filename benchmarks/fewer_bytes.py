"""AdamW's step time against its memory, for our storage options and for other libraries, in one run.

Memory is the peak of a new process that takes two steps, each after a backward pass that has no activations.
It counts weights, gradients, state and temporaries. It needs Linux, and about 12 GB for GPT-2.
"""

import argparse
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor

import optim_compile as oc
from optim_compile.tools.measuring.algorithms import Algorithm
from optim_compile.tools.measuring.cells import PEERS, Cell
from optim_compile.tools.measuring.parameter_sets import SETS, shapes_of
from optim_compile.tools.measuring.timing import interleaved_medians
from optim_compile.tools.measuring.workloads import Builder, workload_of


class Contender(NamedTuple):
    path: str
    dtype: str = "float32"
    option: str = "none"

    def builder(self, params: str) -> Builder:
        build = Algorithm.named("AdamW", {}).builder(
            self.path, Cell("AdamW", params, self.dtype, option=self.option)
        )
        assert build is not None
        return build


BASELINE, IN_BACKWARD = "torch fused", "ours, both, in backward"
CONTENDERS = {
    BASELINE: Contender("torch-fused"),
    "torch fused on master copies": Contender("torch-fused", "bfloat16", "master"),
    "DeepSpeed CPUAdam": Contender("deepspeed"),
    "bitsandbytes 8-bit": Contender("bitsandbytes"),
    "torchao 8-bit": Contender("torchao"),
    "ours": Contender("compile"),
    "ours, master weights": Contender("compile", "bfloat16", "master"),
    "ours, 8-bit state": Contender("compile", option="int8-state"),
    "ours, both": Contender("compile", "bfloat16", "master+int8-state"),
    IN_BACKWARD: Contender("compile", "bfloat16", "master+int8-state"),
}


def resident_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return 1024 * int(found[1])


def train(label: str, params: list[Tensor], name: str) -> None:
    optimizer, step = CONTENDERS[label].builder(name)(params)
    if label == IN_BACKWARD:
        oc.step_in_backward(optimizer)
    for _ in range(2):
        torch.stack([param.sum() for param in params]).sum().backward()
        step()
        for param in params:
            param.grad = None


def peak_of_this_process(label: str, name: str) -> float:
    """Small tensors go first, so that imports and compiling do not count."""
    dtype, shapes = getattr(torch, CONTENDERS[label].dtype), shapes_of(name)
    for sizes in ([(64, 64), (64, 128), (9,)], shapes):
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        before = resident_bytes("VmRSS")
        params: list[Tensor] = [torch.nn.Parameter(torch.ones(size, dtype=dtype)) for size in sizes]
        train(label, params, name)
    return (resident_bytes("VmHWM") - before) / sum(param.numel() for param in params)


def bytes_a_parameter(label: str, name: str) -> float:
    command = [sys.executable, __file__, "--params", name, "--peak-of", label]
    returning = {"MALLOC_MMAP_THRESHOLD_": "65536"}  # So freed tensors go back to the system at once.
    return float(subprocess.check_output(command, env=os.environ | returning, text=True).split()[-1])


def seconds_a_step(labels: list[str], name: str, rounds: int) -> dict[str, float]:
    workloads = {dtype: workload_of(name, getattr(torch, dtype)) for dtype in ("float32", "bfloat16")}
    timers = {
        label: workloads[CONTENDERS[label].dtype].warm_up(CONTENDERS[label].builder(name), 2)[1]
        for label in labels
    }
    return interleaved_medians(timers, rounds)


def plot(seconds: dict[str, float], memory: dict[str, float], name: str, destination: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    with rc_context({"font.size": 9, "svg.hashsalt": "optim_compile"}):
        figure = Figure(figsize=(7.5, 4.5), layout="constrained")
        axes = figure.add_subplot(yscale="log", xlabel="Peak bytes a parameter", ylabel="Milliseconds a step")
        for (label, own), marker in zip(seconds.items(), "osD^v+xPo"):
            style = (
                {"color": "#1f6feb"}
                if label.startswith("ours")
                else {"color": "#57606a", "fillstyle": "none"}
            )
            axes.plot(memory[label], own * 1e3, marker, markersize=8, label=label, **style)
        axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
        axes.set_xlim(0)
        axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter="{x:g}", minor_formatter="")
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_title(f"AdamW on {name}: lower and further left is better", loc="left", fontweight="bold")
        figure.savefig(destination, facecolor="white", metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--params", choices=SETS, default="gpt2")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--plot", type=Path, metavar="FILE.svg")
    parser.add_argument("--peak-of", choices=CONTENDERS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.peak_of:
        print(peak_of_this_process(args.peak_of, args.params))
        return
    labels = [label for label, own in CONTENDERS.items() if own.path not in PEERS or find_spec(own.path)]
    memory = {label: bytes_a_parameter(label, args.params) for label in labels}
    seconds = seconds_a_step([label for label in labels if label != IN_BACKWARD], args.params, args.rounds)
    table = Table("", "ms", f"against {BASELINE}", "bytes a parameter", box=None)
    for label in labels:
        own = seconds.get(label)
        times = (f"{own * 1e3:.1f}", f"{seconds[BASELINE] / own:.2f}x") if own else ("", "")
        table.add_row(label, *times, f"{memory[label]:.2f}")
    Console().print(table)
    if args.plot:
        plot(seconds, memory, args.params, args.plot)


if __name__ == "__main__":
    main()
