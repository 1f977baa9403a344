"""AdamW on one parameter set on a card, held to its target. It prints plain text, so it needs no rich."""

import argparse
import sys
from pathlib import Path

import torch

from optim_compile.tools.measuring.algorithms import Algorithm
from optim_compile.tools.measuring.benchmark import CellBenchmark, new_run
from optim_compile.tools.measuring.cells import KERNEL_PATHS, Cell
from optim_compile.tools.measuring.parameter_sets import SETS
from optim_compile.tools.measuring.results import CellResult

BANDWIDTH_SET, SHARE_OF_COPY, SPEEDUP = "gpt2", 0.9, 2.0
JUDGED, COUNTERPARTS = "compile", ("torch-fused", "torch-compiled")


def verdict(result: CellResult, copy_bandwidth: float) -> tuple[bool, str]:
    if JUDGED not in result.seconds:
        return False, "not measured"
    if result.cell.params == BANDWIDTH_SET:
        share = result.bandwidth(JUDGED) / copy_bandwidth
        is_met = share >= SHARE_OF_COPY
        text = f"{share:.1%} of the copy bandwidth, target {SHARE_OF_COPY:.0%}"
    elif ratio := result.ratio(JUDGED):
        is_met = ratio.speedup >= SPEEDUP
        text = f"{ratio.speedup:.2f}x {result.label(ratio.against)}, target {SPEEDUP:g}x"
        if is_met and (absent := [path for path in COUNTERPARTS if path not in result.seconds]):
            return False, f"{text}: undecided without {result.label(absent[0])}"
    else:
        return False, "torch was not measured"
    return is_met, f"{text}: {'met' if is_met else 'MISSED'}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("params", choices=SETS)
    parser.add_argument("--no-stock-compile", action="store_true")
    parser.add_argument("--ready", type=Path, help="make this file once compiled, and wait for stdin to end")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(2, "torch finds no CUDA card\n")
    device, paths = torch.device("cuda"), [*KERNEL_PATHS, *COUNTERPARTS]
    if args.no_stock_compile or args.params == BANDWIDTH_SET:
        paths.remove("torch-compiled")
    benchmark = CellBenchmark(Algorithm.named("AdamW", {}), Cell("AdamW", args.params), paths, device)
    if args.ready:
        args.ready.touch()
        sys.stdin.read()
    measure = benchmark.measure_queued if args.params == BANDWIDTH_SET else benchmark.measure
    run, result = new_run(device), measure(rounds=21)
    assert run.copy_bandwidth is not None
    print(f"AdamW, {args.params}: torch {run.torch_version} on {run.hardware}")
    print(f"  {'a large copy':16}{'':13}{run.copy_bandwidth / 1e9:7.0f} GB/s")
    for path, seconds in result.seconds.items():
        print(f"  {result.label(path):16}{seconds * 1e3:10.4f} ms{result.bandwidth(path) / 1e9:7.0f} GB/s")
    for line in [f"{path} was not timed: {why}" for path, why in result.failures.items()] + result.notes:
        print(f"  {line}")
    is_met, text = verdict(result, run.copy_bandwidth)
    print(f"  optim_compile.compile: {text}\n")
    return int(not is_met or any(path in result.failures for path in KERNEL_PATHS))


if __name__ == "__main__":
    sys.exit(main())
