"""Presets of `optim-compile bench`: the options, Muon, and the optimizers that reduce or are sparse."""

import argparse
import sys

from optim_compile.tools import cli
from optim_compile.tools.measuring.parameter_sets import EMBEDDINGS, SETS

CASES = {
    "options": ["AdamW", "--option", "clip+ema", "clip+ema+bf16-state"],
    "Adafactor": ["Adafactor"],
    "Lamb": ["Lamb"],
    "Muon": ["Muon"],
    "sparse": ["SparseAdam", "Adagrad", "SGD"],
}
STOCK_COMPILES = ("options", "Lamb", "Muon")
FIXED_SETS = {"Muon": ["matrices"], "sparse": list(EMBEDDINGS)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--sets", nargs="+", choices=SETS, default=["resnet50", "gpt2"])
    parser.add_argument("--no-stock-compile", action="store_true", help="it takes minutes for each row")
    parser.add_argument("--rounds", default="11")
    args = parser.parse_args()
    status = 0
    for case in args.cases:
        sets = FIXED_SETS.get(case, args.sets)
        paths = ["default"]
        if case in STOCK_COMPILES and not args.no_stock_compile:
            paths.append("torch-compiled")
        words = [*CASES[case], "--params", *sets, "--paths", *paths, "--rounds", args.rounds]
        status = max(status, cli.main(["bench", *words]))
    return status


if __name__ == "__main__":
    sys.exit(main())
