"""Compile each config, compare it with eager, and hold its launches to a table."""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from ..harness import counts
from ..harness.findings import FAULT_KINDS
from .arguments import (
    DTYPES,
    STANDARD_OUTPUT,
    UsageError,
    add_fail_on,
    add_filter,
    add_json,
    constructed,
    emit,
    keyword,
    matches,
    optimizer_class,
    report_console,
    require_writable,
)

if TYPE_CHECKING:
    from ..harness.checks import CheckResult
    from ..harness.configs import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_filter(parser)
    add = parser.add_argument
    add("--backend", choices=counts.BACKENDS, action="append", help="default: both")
    add("--dtype", choices=DTYPES, default="float32")
    add("--counts", type=Path, metavar="FILE", help="the table of expected launches")
    add("--update", action="store_true", help="write the measured launches to the table")
    add_json(parser)
    # The table decides on a fallback, since it changes the launches. A wrong result always fails.
    add_fail_on(
        parser, [kind for kind in FAULT_KINDS if kind != "slow"], default=("break", "recompile", "parity")
    )
    add("--junit", metavar="FILE", help="report as JUnit XML")
    add("--stock", action="store_true", help="check plain torch.compile instead")
    add("--optimizer", action="append", default=[], metavar="pkg.mod:Class", help="check this class instead")
    add("--arg", type=keyword, action="append", default=[], metavar="NAME=VALUE", help="for its constructor")


def _table_path(args: argparse.Namespace) -> Path:
    if args.counts is not None:
        if not args.update and not args.counts.exists():
            raise UsageError(f"{args.counts} does not exist; --update creates it")
        return args.counts
    if args.stock:
        return Path("stock_kernel_counts.json")
    if args.optimizer:
        return Path("kernel_counts.json")
    if args.update and not counts.SHIPPED.is_symlink():  # In a checkout it links to the root's.
        raise UsageError("--update does not rewrite the installed table; name your own with --counts")
    return counts.SHIPPED.resolve()


def _configs(args: argparse.Namespace) -> list["Config"]:
    from ..harness.configs import CONFIGS, configs_for

    if args.arg and not args.optimizer:
        raise UsageError("--arg goes with --optimizer")
    configs = []
    for reference in dict.fromkeys(args.optimizer):
        own = configs_for(optimizer_class(reference), fixed=dict(args.arg))
        constructed(reference, own[0].construct_once)
        configs += own
    if len({config.name for config in configs}) < len(configs):
        raise UsageError("two --optimizer classes have the same name; check them with a table each")
    return configs or CONFIGS


def _stale_rows(args: argparse.Namespace, table: counts.CountTable, configs: list["Config"]) -> list[str]:
    """With --optimizer the table may hold other classes and other tests, which this run knows nothing of."""
    names = {config.name for config in configs}
    classes = {name.partition("-")[0] for name in names}
    ours = (name for name in table if not args.optimizer or name.partition("-")[0] in classes)
    return [name for name in ours if name not in names and matches(name, args.patterns)]


def _require_triton() -> None:
    """Its rows would otherwise count as eager, and `--update` would write that to the table."""
    from optim_compile.errors import KernelUnavailable
    from optim_compile.runtime.kernels import BACKENDS

    try:
        BACKENDS["triton"].toolchain()
    except KernelUnavailable as error:
        raise UsageError(f"{error}. To check only the C++ kernels, pass --backend cpp") from error


def _measure(args: argparse.Namespace, configs: list["Config"]) -> list["CheckResult"]:
    import torch
    from rich.console import Console
    from rich.progress import track

    from ..harness.checks import ConfigCheck

    results, console = [], Console(stderr=True)
    with redirect_stdout(sys.stderr):  # An optimizer that prints must not spoil a report.
        for config in track(
            configs, "Checking", console=console, transient=True, disable=not console.is_terminal
        ):
            check = ConfigCheck(config, getattr(torch, args.dtype), args.stock, args.fail_on)
            results += [check.run(backend) for backend in dict.fromkeys(args.backend or counts.BACKENDS)]
    return results


def run(args: argparse.Namespace) -> int:
    path = _table_path(args)
    table = counts.read(path)
    for destination in (args.json, args.junit, path if args.update else None):
        require_writable(destination)
        if destination is not path and destination and Path(destination).resolve() == path.resolve():
            raise UsageError(f"a report would overwrite the table {path}")

    from ..harness import report
    from ..harness.checks import CheckResult

    configs = _configs(args)
    stale = _stale_rows(args, table, configs)
    selected = [config for config in configs if matches(config.name, args.patterns) and config.is_supported()]
    if not selected and not stale:
        raise UsageError(f"no config matches -k {' or '.join(args.patterns)}")
    if "triton" in (args.backend or counts.BACKENDS):
        _require_triton()
    results = _measure(args, selected)

    if args.update:
        table = {name: row for name, row in counts.read(path).items() if name not in stale}
        for result in results:
            if result.launches is not None:
                table.setdefault(result.config, {})[result.backend] = result.launches
        counts.write(path, table)
    else:
        problem = "stale row: expected {}, but there is no such config"
        results += [CheckResult(name, "table", problems=[problem.format(table[name])]) for name in stale]
    for result in results:
        result.expected = table.get(result.config, {}).get(result.backend)
        if result.launches is None:
            continue
        if found := counts.mismatch(table, result.config, result.backend, result.launches):
            result.problems.append(f"{found} (--update writes it to {path})")

    report.print_table(results, report_console(stderr=STANDARD_OUTPUT in (args.json, args.junit)))
    for destination, render in ((args.json, report.as_json), (args.junit, report.as_junit)):
        if destination:
            emit(render(results), destination)
    return int(any(result.problems for result in results))
