"""A benchmark in the terminal, a cell at a time."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .cells import FLOOR
from .results import EAGER_SLACK, KERNEL_SLACK, CellResult, Run

_WORST_SHOWN = 5


def _table(left: list[str], right: list[str]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for header in left + right:
        table.add_column(header, justify="left" if header in left else "right", overflow="fold")
    return table


def print_heading(run: Run, console: Console) -> None:
    copies = f", which copies at {run.copy_bandwidth / 1e9:.0f} GB/s" if run.copy_bandwidth else ""
    console.print(Text(f"torch {run.torch_version} on {run.hardware}{copies}; the median of a step\n"))


def print_result(result: CellResult, run: Run, console: Console, prefix: str = "") -> None:
    if result.inapplicable:
        console.print(Text(f"{prefix}{result.cell.title}: does not apply: {result.inapplicable}\n", "dim"))
        return
    console.print(Text(prefix + result.cell.title, "bold"))
    on_a_card = ["GB/s", "of a copy"] if run.copy_bandwidth and result.bytes_moved else []
    table = _table(["path", "against"], ["ms", "speed-up", "over floor", *on_a_card])
    for path, seconds in result.seconds.items():
        ratio, over_floor = result.ratio(path), None if path == FLOOR else result.over_floor(path)
        row = [
            result.label(path),
            result.label(ratio.against) if ratio else "",
            f"{seconds * 1e3:.4g}",
            f"{ratio.speedup:.2f}x" if ratio else "",
            f"{over_floor:.2f}" if over_floor else "",
        ]
        if run.copy_bandwidth and result.bytes_moved:
            rate = result.bandwidth(path)
            row += f"{rate / 1e9:.0f}", f"{rate / run.copy_bandwidth:.0%}"
        table.add_row(*row, style="red" if ratio and ratio.is_behind else None)
    if result.seconds:
        console.print(table)
    for path, why in result.failures.items():
        console.print(Text(f" {result.label(path)} was not timed: {why}", "yellow"))
    for note in result.notes:
        console.print(Text(f" note: {note}", "dim"))
    console.print()


def print_worst(run: Run, console: Console) -> None:
    """All that are behind, and in any case the few that come closest."""
    if not (pairs := run.worst_first()):
        return
    behind = sum(ratio.is_behind for _, ratio in pairs)
    table = _table(["worst cells", "path", "against"], ["speed-up", ""])
    for result, ratio in pairs[: max(behind, _WORST_SHOWN)]:
        row = result.cell.title, ratio.path, result.label(ratio.against), f"{ratio.speedup:.2f}x"
        table.add_row(*row, "BEHIND" if ratio.is_behind else "", style="red" if ratio.is_behind else None)
    console.print(table)
    limits = f"{KERNEL_SLACK - 1:.0%} behind ({EAGER_SLACK - 1:.0%} for eager paths)"
    console.print(Text(f"\n{behind} of {len(pairs)} ratios are more than {limits}."))
