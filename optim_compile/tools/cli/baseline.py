"""Write reference trajectories of torch.optim, for ports to other languages."""

import argparse

from .arguments import STANDARD_OUTPUT, UsageError, add_filter, emit, matches, positive, require_writable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_filter(parser)
    parser.add_argument("--format", choices=["json", "cpp"], default="json")
    parser.add_argument("--iterations", type=positive, default=1001, metavar="N")
    parser.add_argument("--sample-every", type=positive, default=100, metavar="N")
    parser.add_argument("-o", "--output", default=STANDARD_OUTPUT, metavar="FILE")


def run(args: argparse.Namespace) -> int:
    from ..harness import baseline

    names = [name for name in baseline.BASELINES if matches(name, args.patterns)]
    if not names:
        raise UsageError(f"-k matches none of {', '.join(baseline.BASELINES)}")
    require_writable(args.output)
    recording = baseline.record(names, args.iterations, args.sample_every)
    emit(baseline.as_json(recording) if args.format == "json" else baseline.as_cpp(recording), args.output)
    return 0
