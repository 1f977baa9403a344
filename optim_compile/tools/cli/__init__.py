"""The `optim-compile` command. Commands import torch only once they run, so `--help` is instant."""

import argparse
import io
import sys
from collections.abc import Sequence

from ..harness.counts import TableError
from . import baseline, bench, check, explain
from .arguments import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="optim-compile", description="Compiles and checks PyTorch optimizers."
    )
    commands = parser.add_subparsers(required=True, metavar="command")
    for module in (explain, check, bench, baseline):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    words = list(sys.argv[1:] if argv is None else argv)
    # What follows `--` belongs to the script that `explain` runs.
    cut = words.index("--") if "--" in words and words[0] == "explain" else len(words)
    args = parser.parse_args(words[:cut])
    args.script_arguments = words[cut + 1 :]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # An encoding without arrows must not cost a report.
    try:
        return args.run(args)
    except (UsageError, TableError) as error:
        print(f"optim-compile: error: {error}", file=sys.stderr)
        return 2
