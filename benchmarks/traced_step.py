"""Optimizers without a rule on ResNet-50, under a schedule: compile time against stock, and step time."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from functools import partial

import timm.optim
import torch

import optim_compile as oc
from optim_compile.tools.harness.trial import Step
from optim_compile.tools.measuring.floor import floor_of, traffic_of
from optim_compile.tools.measuring.timing import BLOCK_SECONDS, block_timer, interleaved_medians, seconds_of
from optim_compile.tools.measuring.workloads import Params, workload_of

WAYS = {
    "stock": lambda optimizer: torch.compile(optimizer.step),
    "ours": lambda optimizer: oc.compile(optimizer).step,
}
STOCK_LIMIT_SECONDS = 300


def scheduled(step: Step, optimizer: torch.optim.Optimizer) -> Step:
    def run() -> None:
        optimizer.param_groups[0]["lr"] *= 0.999
        step()

    return run


def first_three_steps(name: str, way: str) -> float:
    optimizer = getattr(timm.optim, name)(workload_of("resnet50").params)
    start = time.perf_counter()
    step = scheduled(WAYS[way](optimizer), optimizer)
    for _ in range(3):
        step()
    return time.perf_counter() - start


def in_a_cold_process(name: str, way: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"OPTIM_COMPILE_CACHE": folder, "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor"}
        command = [sys.executable, __file__, name, "--measure", way]
        try:
            return float(subprocess.check_output(command, env=env, timeout=STOCK_LIMIT_SECONDS))
        except subprocess.TimeoutExpired:
            return float("inf")


def step_times(name: str) -> dict[str, float]:
    def build(params: Params, is_compiled: bool) -> tuple[torch.optim.Optimizer, Step]:
        optimizer = getattr(timm.optim, name)(params)
        if is_compiled:
            oc.compile(optimizer, strict=True)
        return optimizer, scheduled(optimizer.step, optimizer)

    workload = workload_of("resnet50")
    _, eager = workload.warm_up(partial(build, is_compiled=False), steps=1)
    trial, ours = workload.warm_up(partial(build, is_compiled=True), steps=8)
    floor = floor_of(traffic_of(trial.optimizer), trial.device)
    floor_timer = block_timer(partial(seconds_of, floor, trial.device), BLOCK_SECONDS)
    return interleaved_medians({"eager": eager, "ours": ours, "floor": floor_timer}, rounds=15)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["Lion", "AdaBelief"], help="classes of timm.optim")
    parser.add_argument("--no-compile-times", action="store_true")
    parser.add_argument("--measure", choices=WAYS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    for name in args.names:
        if args.measure:
            return print(first_three_steps(name, args.measure))
        if not args.no_compile_times:
            stock, ours = (in_a_cold_process(name, way) for way in WAYS)
            print(
                f"{name}: first three steps {ours:.1f} s, stock {stock:.1f} s: {stock / ours:.1f}x",
                flush=True,
            )
        ms = {label: seconds * 1e3 for label, seconds in step_times(name).items()}
        ratios = f"{ms['eager'] / ms['ours']:.2f}x eager, {ms['ours'] / ms['floor']:.2f} of the floor"
        print(
            f"{name}: step {ms['ours']:.2f} ms, eager {ms['eager']:.2f}, floor {ms['floor']:.2f}: {ratios}",
            flush=True,
        )


if __name__ == "__main__":
    main()
