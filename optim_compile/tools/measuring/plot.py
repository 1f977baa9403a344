"""A benchmark as a chart: every path's time for a few cells, or our speed-ups for many."""

import math
from pathlib import Path

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from .cells import FLOOR, KERNEL_PATHS, OUR_PATHS, PEERS, TORCH_PATHS
from .results import CellResult, Run

_MOST_PANELS, _PANELS_IN_A_ROW = 10, 5
_OURS, _OUR_EAGER, _OTHERS, _INK = "#1f6feb", "#9ec5fe", "#b6bcc4", "#57606a"
_DOTS = dict(zip(OUR_PATHS, zip("osD^v", ("#e69f00", "#cc79a7", "#009e73", _OURS, "#24292f"))))
_OUR_LABELS = {
    "fused": "our fused",
    "compile": "optim_compile.compile",
    "torch.compile": "ours, torch.compile",
}
_SET_TITLES = {"rl": "RL policy", "mobilenet": "MobileNetV3-S", "lora": "LoRA", "resnet50": "ResNet-50"}
_SET_TITLES |= {"gpt2": "GPT-2", "many": "5,000 tensors", "tiny": "2,000 tiny tensors"}
_STYLE = {"font.size": 9, "svg.hashsalt": "optim_compile", "axes.edgecolor": _OTHERS}


def _our_label(path: str) -> str:
    return _OUR_LABELS.get(path, f"our {path}")


def _titles(results: list[CellResult]) -> tuple[str, list[str]]:
    """What all the cells share, and what tells each from the others."""
    words = [[_SET_TITLES.get(word, word) for word in result.cell.words] for result in results]
    varies = [len(set(column)) > 1 for column in zip(*words)]
    shared = ", ".join(word for word, differs in zip(words[0], varies) if word and not differs)
    titles = [", ".join(word for word, differs in zip(own, varies) if word and differs) for own in words]
    return shared, titles


def _draw_times(axes: Axes, result: CellResult, paths: list[str]) -> None:
    times = {path: seconds * 1e3 for path, seconds in result.seconds.items()}
    for row, path in enumerate(paths):
        if path in times:
            colour = _OURS if path in KERNEL_PATHS else _OUR_EAGER if path in OUR_PATHS else _OTHERS
            bars = axes.barh(row, times[path], height=0.68, color=colour)
            ratio = result.ratio(path) if path in KERNEL_PATHS else None
            number = f"{times[path]:.3g}" if times[path] < 999 else f"{times[path]:.0f}"
            text = number + (f"  ({ratio.speedup:.1f}x)" if ratio else "")
            axes.bar_label(bars, [text], padding=3, fontsize=8, color=_OURS if ratio else _INK)
    if FLOOR in times:
        axes.axvline(times[FLOOR], color="#24292f", linewidth=0.8, linestyle=":")
    axes.set(xlim=(0, 1.4 * max(times.values())), ylim=(len(paths) - 0.4, -0.6), xticks=[])
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.tick_params(left=False)


def _panels(results: list[CellResult], titles: list[str]) -> tuple[Figure, str]:
    order = (*TORCH_PATHS, *PEERS, *OUR_PATHS)
    paths = [path for path in order if any(path in result.seconds for result in results)]
    library = " / ".join(dict.fromkeys(result.library for result in results))
    labels = [_our_label(p) if p in OUR_PATHS else p.replace("torch-", f"{library} ") for p in paths]
    rows = math.ceil(len(results) / _PANELS_IN_A_ROW)
    columns = math.ceil(len(results) / rows)
    size = max(1.6 + 1.8 * columns, 7.5), 0.8 + rows * (0.35 + 0.25 * len(paths))
    figure = Figure(figsize=size, layout="constrained")
    for index, (result, title) in enumerate(zip(results, titles)):
        axes = figure.add_subplot(rows, columns, index + 1)
        _draw_times(axes, result, paths)
        axes.set_yticks(range(len(paths)), labels if index % columns == 0 else [""] * len(paths))
        axes.set_title(title, loc="left", fontsize=9, fontweight="bold", wrap=True)
    legend = "In brackets, the speed-up over the best counterpart. Dotted: the memory floor."
    return figure, f"Milliseconds a step. {legend}"


def _speedups(results: list[CellResult], titles: list[str]) -> tuple[Figure, str]:
    figure = Figure(figsize=(9, 1.6 + 0.2 * len(results)), layout="constrained")
    axes = figure.add_subplot()
    for path, (marker, colour) in _DOTS.items():
        points = [(ratio.speedup, row) for row, result in enumerate(results) if (ratio := result.ratio(path))]
        if points:
            speedups, rows = zip(*points)
            axes.plot(speedups, rows, marker, color=colour, markersize=4.5, label=_our_label(path))
    axes.axvline(1, color=_INK, linewidth=0.8)
    axes.set(xscale="log", ylim=(len(results) - 0.4, -0.6))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}x"))
    axes.set_yticks(range(len(results)), titles)
    axes.grid(color="#eaeef2")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, frameon=False, handletextpad=0)
    return figure, "Speed-up of each path over its counterpart."


def save_plot(run: Run, destination: Path) -> None:
    results = [result for result in run.results if result.seconds]
    shared, titles = _titles(results)
    has_many = len(results) > _MOST_PANELS and any(result.ratios for result in results)
    with rc_context(_STYLE):  # type: ignore[arg-type,unused-ignore]
        figure, caption = (_speedups if has_many else _panels)(results, titles)
        figure.suptitle(shared, x=0.01, ha="left", fontsize=11, fontweight="bold")
        footer = f"{caption}\ntorch {run.torch_version} on {run.hardware}"
        figure.supxlabel(footer, x=0.01, ha="left", fontsize=8, color=_INK)
        undated = {"Date": None} if destination.suffix.lower() == ".svg" else None
        figure.savefig(destination, dpi=160, facecolor="white", metadata=undated)
