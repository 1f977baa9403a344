"""Say why an optimizer's step breaks the graph, recompiles or stays slow."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from optim_compile.errors import first_line

from ..explaining.report import Report
from ..harness.findings import FAULT_KINDS
from ..measuring.cells import OPTIONS
from ..measuring.parameter_sets import SETS, shapes_of
from .arguments import (
    DTYPES,
    STANDARD_OUTPUT,
    UsageError,
    add_fail_on,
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
    from torch.optim import Optimizer
    from torch.optim.lr_scheduler import LRScheduler

_SCHEDULERS: dict[str, tuple[str, dict[str, float]]] = {
    "cosine": ("CosineAnnealingLR", {"T_max": 1000}),
    "linear": ("LinearLR", {"total_iters": 1000}),
    "step": ("StepLR", {"step_size": 3}),
    "onecycle": ("OneCycleLR", {"max_lr": 1e-3, "total_steps": 1000}),
    "constant": ("ConstantLR", {"factor": 1.0}),
}
_CLASS_ONLY_FLAGS = ("arg", "option", "params", "scheduler", "dtype", "device")


def _options(text: str) -> list[str]:
    if unknown := [name for name in text.split("+") if name not in OPTIONS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of {', '.join(OPTIONS)}")
    return text.split("+")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("target", metavar="TARGET", help="pkg.mod:Class, or script.py with its own arguments after --")
    add("--arg", type=keyword, action="append", default=[], metavar="NAME=VALUE", help="for the constructor")
    add("--params", choices=SETS, help="the parameter set; default: rl")
    add("--option", type=_options, help=f"{', '.join(OPTIONS)}; clip+ema means both")
    add("--dtype", choices=DTYPES, help="default: float32")
    add("--device", help="default: cpu")
    add("--scheduler", choices=_SCHEDULERS, help="default: a learning rate that shrinks each step")
    add("--stop-after", type=positive, metavar="N", help="end the script once an optimizer has taken N steps")
    add("--steps", type=positive, default=10, help="to examine; default: %(default)s")
    add("--stock", action="store_true", help="add plain torch.compile for comparison")
    add("--code", action="store_true", help="add each kernel's graph, C++ and Triton")
    add("--html", metavar="FILE", help="write a self-contained page")
    add_json(parser)
    add_fail_on(parser, FAULT_KINDS)


def _scheduler(name: str, optimizer: "Optimizer") -> "LRScheduler":
    from torch.optim import lr_scheduler

    cls, arguments = _SCHEDULERS[name]
    return constructed(f"the scheduler {name}", lambda: getattr(lr_scheduler, cls)(optimizer, **arguments))


def _of_class(args: argparse.Namespace) -> list[Report]:
    import torch

    from optim_compile.optimizers.compiling import compile

    from ..explaining.run import explain
    from ..measuring.recipes import keywords_of

    if args.script_arguments or args.stop_after:
        raise UsageError("script arguments and --stop-after go with a script")
    cls, dtype = optimizer_class(args.target), getattr(torch, args.dtype or "float32")
    generator = torch.Generator().manual_seed(0)
    values = [0.1 * torch.randn(shape, generator=generator) for shape in shapes_of(args.params or "rl")]
    params = constructed(
        "the parameters", lambda: [torch.nn.Parameter(v.to(args.device, dtype)) for v in values]
    )
    optimizer = constructed(args.target, lambda: cls(params, **dict(args.arg)))
    if args.option:
        constructed(args.target, lambda: compile(optimizer, **keywords_of(args.option)))
    scheduler = _scheduler(args.scheduler, optimizer) if args.scheduler else None
    return [explain(optimizer, scheduler=scheduler, steps=args.steps, stock=args.stock, code=args.code)]


def _of_script(args: argparse.Namespace) -> list[Report]:
    from ..explaining.run import examine
    from ..explaining.script import capture_optimizers

    if given := [name for name in _CLASS_ONLY_FLAGS if getattr(args, name) not in (None, [])]:
        raise UsageError(f"--{given[0]} goes with a class; a script brings its own")
    if not Path(args.target).is_file():
        raise UsageError(f"{args.target} does not exist")
    try:
        captured = capture_optimizers(Path(args.target), args.script_arguments, args.stop_after)
    except Exception as error:  # The script is the user's code.
        raise UsageError(f"{args.target} failed: {first_line(error)}") from error
    if not captured:
        raise UsageError(f"{args.target} stepped no optimizer")
    return [examine(found.copy, found.course(), args.steps, args.stock, args.code) for found in captured]


def run(args: argparse.Namespace) -> int:
    is_script = args.target.endswith(".py")
    # The paths are resolved first, since a script may change directory.
    outputs = [x if x in (None, STANDARD_OUTPUT) else str(Path(x).resolve()) for x in (args.json, args.html)]
    for destination in outputs:
        require_writable(destination)
        if destination and (
            outputs.count(destination) > 1 or destination == str(Path(args.target).resolve())
        ):
            raise UsageError(f"a report would overwrite {destination}")
    takes_stdout = STANDARD_OUTPUT in outputs
    try:
        with redirect_stdout(sys.stderr if takes_stdout else sys.stdout):
            reports = (_of_script if is_script else _of_class)(args)
    except UsageError:
        raise
    except Exception as error:  # The user's step has failed in eager.
        raise UsageError(f"cannot step {args.target}: {first_line(error)}") from error

    console = report_console(stderr=takes_stdout)
    for report in reports:
        console.print(report, crop=False)
        console.print()
    if outputs[0]:
        emit(json.dumps([report.to_dict() for report in reports], indent=2) + "\n", outputs[0])
    if outputs[1]:
        from ..explaining.page import page_of

        emit(page_of(reports), outputs[1])
    return int(any(set(args.fail_on).intersection(report.faults) for report in reports))
