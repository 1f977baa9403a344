"""Time optimizer steps beside torch's paths and the memory floor."""

import argparse
import gc
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import redirect_stdout
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from optim_compile.errors import first_line

from ..measuring.cells import LAYOUTS, NO_OPTION, OPTIONS, OUR_PATHS, PATH_GROUPS, PATHS, PEERS, Cell
from ..measuring.parameter_sets import CHANGING_SETS, EMBEDDINGS, SETS
from ..measuring.results import Run
from .arguments import (
    DTYPES,
    STANDARD_OUTPUT,
    T,
    UsageError,
    add_json,
    constructed,
    emit,
    keyword,
    optimizer_class,
    positive,
    report_console,
    require_writable,
)

if TYPE_CHECKING:
    import torch
    from rich.console import Console

    from ..measuring.algorithms import Algorithm

# The values of each axis, and its default. They are checked here, since argparse's errors run to many lines.
_AXES: dict[str, tuple[Sequence[str], str]] = {
    "params": ([*SETS, *CHANGING_SETS, *EMBEDDINGS], "rl"),
    "dtype": (DTYPES, "float32"),
    "layout": (LAYOUTS, LAYOUTS[0]),
    "option": ([NO_OPTION, *OPTIONS], NO_OPTION),
    "paths": ([*PATH_GROUPS, *PATHS], "default"),
}
_ROUNDS = 7
_INTERRUPTED = 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("optimizers", nargs="*", metavar="OPTIMIZER", help="a name, all, or pkg.mod:Class; default: AdamW")
    add("--arg", action="append", metavar="NAME=VALUE", help="for the constructors")
    for name, (values, default) in _AXES.items():
        joining = "; clip+ema means both" if name == "option" else ""
        add(f"--{name}", nargs="+", action="extend", help=f"{', '.join(values)}{joining}; default: {default}")
    add("--threads", nargs="+", action="extend", metavar="N", help="default: torch's count")
    add("--device", help="default: cpu")
    add("--rounds", metavar="N", help=f"turns that each path gets; default: {_ROUNDS}")
    add_json(parser)
    add("--plot", type=Path, metavar="FILE", help="draw a chart, as .svg or .png")
    add("--load", type=Path, metavar="FILE", help="show or plot a saved --json, and time nothing")


def _parsed(flag: str, parse: Callable[[str], T], texts: Iterable[str] | None) -> list[T]:
    try:
        return [parse(text) for text in dict.fromkeys(texts or ())]
    except argparse.ArgumentTypeError as error:
        raise UsageError(f"{flag}: {error}") from error


def _axis(args: argparse.Namespace, name: str) -> list[str]:
    known, default = _AXES[name]
    values = list(dict.fromkeys(getattr(args, name) or [default]))
    for value in values:
        if value not in known and not (name == "option" and set(value.split("+")) <= set(OPTIONS)):
            raise UsageError(f"--{name}: {value!r} is not one of {', '.join(known)}")
    return values


def _check_outputs(args: argparse.Namespace) -> None:
    if args.plot and args.plot.suffix.lower() not in (".svg", ".png"):
        raise UsageError(f"--plot: {args.plot} must end in .svg or .png")
    if args.plot and not find_spec("matplotlib"):
        raise UsageError("--plot needs matplotlib: pip install 'optim-compile[plot]'")
    for destination in (args.json, args.plot):
        require_writable(destination)
    if args.json and args.plot and Path(args.json).resolve() == args.plot.resolve():
        raise UsageError(f"--json and --plot both name {args.plot}")


def _device(name: str) -> "torch.device":
    import torch

    device = constructed(f"the device {name}", lambda: torch.device(name))
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f"--device: there are kernels for cpu and cuda, not for {name}")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise UsageError(f"--device: torch finds no card for {name}")
    return device


def _algorithms(references: Sequence[str], arguments: dict[str, Any]) -> list["Algorithm"]:
    import torch

    from optim_compile import optimizers

    from ..measuring.algorithms import Algorithm

    names, algorithms = {name.lower(): name for name in optimizers.__all__}, []
    for reference in references:
        if reference == "all":
            algorithms += [Algorithm.named(name, arguments) for name in sorted(names.values())]
        elif reference.lower() in names:
            algorithms.append(Algorithm.named(names[reference.lower()], arguments))
        elif ":" in reference or "." in reference:
            algorithms.append(Algorithm.of_class(optimizer_class(reference), arguments))
        else:
            raise UsageError(f"{reference!r} is not all, pkg.mod:Class or one of {', '.join(names.values())}")
    for algorithm in algorithms:
        params = [torch.nn.Parameter(torch.ones(2, 2))]
        constructed(algorithm.name, partial(algorithm.main_class, params, **arguments))
    return list({algorithm.name: algorithm for algorithm in algorithms}.values())


def _loaded(args: argparse.Namespace) -> Run:
    if args.optimizers or any(getattr(args, name) for name in (*_AXES, "arg", "threads", "device", "rounds")):
        raise UsageError("--load times nothing, so it takes only --json and --plot")
    try:
        return Run.from_json(args.load.read_bytes())
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"cannot read a benchmark from {args.load}: {first_line(error)}") from error


def _measured(args: argparse.Namespace, console: "Console") -> tuple[Run, bool]:
    """The run, and whether it was interrupted."""
    sets, dtypes, layouts, options, chosen = (_axis(args, name) for name in _AXES)
    paths = {path for name in chosen for path in PATH_GROUPS.get(name, (name,))}
    threads = _parsed("--threads", positive, args.threads)
    (rounds,) = _parsed("--rounds", positive, [args.rounds or str(_ROUNDS)])
    if missing := [peer for peer in PEERS if peer in paths and not find_spec(peer)]:
        raise UsageError(f"--paths {missing[0]} needs that package: pip install {missing[0]}")

    import torch

    from ..measuring import table
    from ..measuring.benchmark import CellBenchmark, new_run

    device, own_threads = _device(args.device or "cpu"), torch.get_num_threads()
    with redirect_stdout(sys.stderr):
        algorithms = _algorithms(args.optimizers or ["AdamW"], dict(_parsed("--arg", keyword, args.arg)))
    axes = product(sets, algorithms, dtypes, threads or [own_threads], layouts, options)
    cells = [
        (algorithm, Cell(algorithm.name, name, dtype, count, layout, option))
        for name, algorithm, dtype, count, layout, option in axes
    ]
    if all(algorithm.why_inapplicable(cell) for algorithm, cell in cells):
        algorithm, cell = cells[0]
        raise UsageError(f"{cell.title} does not apply: {algorithm.why_inapplicable(cell)}")

    run = new_run(device)
    table.print_heading(run, console)
    try:
        for number, (algorithm, cell) in enumerate(cells, 1):
            with redirect_stdout(sys.stderr):  # An optimizer that prints must not spoil a report.
                run.results.append(CellBenchmark(algorithm, cell, paths, device).measure(rounds))
            table.print_result(run.results[-1], run, console, f"[{number}/{len(cells)}] ")
            if run.results[-1].seconds:
                torch.compiler.reset()
                gc.collect()  # Optimizers sit in cycles, and two cells' state may not fit in memory.
    except KeyboardInterrupt:  # A long run keeps the cells that it has finished.
        return run, True
    finally:
        torch.set_num_threads(own_threads)
    return run, False


def run(args: argparse.Namespace) -> int:
    from ..measuring import table

    _check_outputs(args)
    console = report_console(stderr=args.json == STANDARD_OUTPUT)
    if args.load:
        found, was_interrupted = _loaded(args), False
        table.print_heading(found, console)
        for result in found.results:
            table.print_result(result, found, console)
    else:
        found, was_interrupted = _measured(args, console)
    table.print_worst(found, console)
    if args.json:
        emit(found.to_json(), args.json)
    has_times = any(result.seconds for result in found.results)
    if not has_times:
        print("optim-compile: nothing was timed", file=sys.stderr)
    elif args.plot:
        from ..measuring.plot import save_plot

        save_plot(found, args.plot)
    has_failed = any(path in OUR_PATHS for result in found.results for path in result.failures)
    return _INTERRUPTED if was_interrupted else int(has_failed or not has_times)
