"""Optimizers without a rule, under a schedule: first steps, host time, and a step on ResNet-50."""

import argparse
import gc
import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial

import torch
from rich.console import Console
from rich.table import Table

import optim_compile as oc
from optim_compile.tools.harness.trial import Step
from optim_compile.tools.measuring.floor import floor_of, traffic_of
from optim_compile.tools.measuring.timing import (
    BLOCK_SECONDS,
    block_timer,
    interleaved_medians,
    medians,
    seconds_of,
)
from optim_compile.tools.measuring.workloads import Params, workload_of

CLASSES = {
    "Lion": "timm.optim:Lion",
    "AdaBelief": "timm.optim:AdaBelief",
    "Schedule-Free": "schedulefree:AdamWScheduleFree",
    "Adafactor": "transformers.optimization:Adafactor",
    "Prodigy": "pytorch_optimizer:Prodigy",
    "GaLore": "pytorch_optimizer:GaLore",
    "APOLLO": "pytorch_optimizer:APOLLO",
}
PROJECTION = {"rank": 4, "update_proj_gap": 200, "scale": 1.0, "projection_type": "std"}
COUNTS = (30, 300, 3000)
SMALL_SHAPES = [(16, 8), (16,), (8, 16), (8,), (8, 8), (24, 8)]


def small_parameters(count: int) -> Params:
    params = [torch.nn.Parameter(torch.randn(SMALL_SHAPES[at % len(SMALL_SHAPES)])) for at in range(count)]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def build(name: str, params: Params, is_compiled: bool) -> tuple[torch.optim.Optimizer, Step]:
    module, _, attribute = CLASSES[name].partition(":")
    group = {"params": params} | (PROJECTION if name in ("GaLore", "APOLLO") else {})
    optimizer = getattr(importlib.import_module(module), attribute)([group])
    getattr(optimizer, "train", tuple)()
    if is_compiled:
        oc.compile(optimizer)

    def step() -> None:
        if optimizer.param_groups[0]["lr"]:
            optimizer.param_groups[0]["lr"] *= 0.999
        optimizer.step()

    return optimizer, step


def first_steps(name: str, params: Params) -> float:
    _, step = build(name, params, is_compiled=True)
    start = time.perf_counter()
    for _ in range(4):
        step()
    return time.perf_counter() - start


def in_a_cold_process(name: str, count: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, name, "--first-steps", str(count)]
        return float(subprocess.check_output(command, env=os.environ | {"OPTIM_COMPILE_CACHE": folder}))


def later_instances(name: str) -> tuple[float, float]:
    """The seconds that a later optimizer's first steps take, and the bytes that each leaves behind."""
    seconds = statistics.median([first_steps(name, small_parameters(30)) for _ in range(6)][1:])
    kept = []
    tracemalloc.start()
    for _ in range(2):
        for _ in range(5):
            first_steps(name, small_parameters(30))
        gc.collect()
        kept.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    return seconds, (kept[1] - kept[0]) / 5


def host_time(name: str) -> tuple[float, float]:
    """The seconds for each tensor, and those of a step without any, from two numbers of tiny tensors."""
    steps = {str(count): build(name, small_parameters(count), is_compiled=True)[1] for count in (30, 600)}
    for step in [*steps.values()] * 4:
        step()
    few, many = medians(steps, torch.device("cpu"), rounds=15).values()
    each = (many - few) / 570
    return each, few - 30 * each


def on_resnet(name: str) -> dict[str, float]:
    workload = workload_of("resnet50")
    _, eager = workload.warm_up(partial(build, name, is_compiled=False), steps=2)
    trial, ours = workload.warm_up(partial(build, name, is_compiled=True), steps=4)
    floor = floor_of(traffic_of(trial.optimizer), trial.device)
    floor_timer = block_timer(partial(seconds_of, floor, trial.device), BLOCK_SECONDS)
    return interleaved_medians({"eager": eager, "ours": ours, "floor": floor_timer}, rounds=15)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CLASSES), help=f"default: {' '.join(CLASSES)}")
    parser.add_argument("--no-cold-starts", action="store_true")
    parser.add_argument("--first-steps", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.first_steps:
        return print(first_steps(args.names[0], small_parameters(args.first_steps)))
    cold = "First four steps, cold, on " + " / ".join(map(str, COUNTS))
    table = Table(
        "", cold, "A later instance", "It leaves", "Host time", "ResNet-50 against eager", "Over the floor"
    )
    for name in args.names:
        starts = [] if args.no_cold_starts else [f"{in_a_cold_process(name, count):.1f}" for count in COUNTS]
        (seconds, kept), (each, fixed), times = later_instances(name), host_time(name), on_resnet(name)
        table.add_row(
            *(name, " / ".join(starts) + " s", f"{seconds * 1e3:.1f} ms", f"{kept:.0f} bytes"),
            f"{each * 1e6:.1f} µs a tensor + {fixed * 1e6:.0f} µs",
            *(f"{times['eager'] / times['ours']:.2f}x", f"{times['ours'] / times['floor']:.2f}"),
        )
    Console(width=200).print(table)


if __name__ == "__main__":
    main()
