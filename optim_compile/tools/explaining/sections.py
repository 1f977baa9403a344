"""A report as headings, tables, notes and code, which the terminal and the page both draw."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from rich.filesize import decimal

from ..harness.findings import Compiler, Finding, Location
from .diagnosis import Cost, Diagnosis, KernelUse
from .formatting import count_of, duration, listed

_CODE_TITLES = {
    "graph": ("Per-parameter graph", "python"),
    "cpp": ("C++", "cpp"),
    "triton": ("Triton", "python"),
}


class Note(NamedTuple):
    title: str
    location: Location | None
    cause: str
    rewrite: str | None = None
    detail: str | None = None
    is_fault: bool = True


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


class Stages(NamedTuple):
    title: str
    parameters: str
    kernel: KernelUse


class Code(NamedTuple):
    title: str
    language: str
    text: str


class Section(NamedTuple):
    heading: str
    blocks: list[Note | Table | Stages | Code | str]


def summary_of(report: Diagnosis) -> str:
    size = f"{count_of(report.parameters, 'parameter')}, {count_of(report.elements, 'element')}"
    return f"{size}. {count_of(report.steps, 'step')} on a copy, {report.setup}."


def _note(title: str, finding: Finding, is_fault: bool = True) -> Note:
    detail = finding.detail if finding.detail.lower() not in finding.cause.lower() else None
    return Note(title, finding.location, finding.cause, finding.rewrite, detail, is_fault)


def _mismatch(report: Diagnosis) -> Iterator[Note]:
    if found := report.mismatch:
        what = f"state[{found.key!r}] of {found.parameter}" if found.key else found.parameter or "the step"
        yield Note(f"Step {found.step}: {what}", None, f"It {found.problem}.")


def _breaks(report: Diagnosis) -> Iterator[Note | str]:
    yield from (_note(f"Break {number}", finding) for number, finding in enumerate(report.breaks, 1))
    if report.breaks:
        yield "A break can hide one that depends on its result, so run this again after a fix."


def _recompiles(by: Compiler, report: Diagnosis) -> Iterator[Note | Table]:
    rows, recompiles = [], [found for found in report.recompiles if found.by == by]
    for found in recompiles:
        owners = f" of {count_of(found.parameters, 'parameter')}" if found.parameters else ""
        steps = ", ".join(map(str, found.steps))
        rows.append([found.value + owners, found.change, steps, "yes" if found.settles else "no"])
    if rows:
        yield Table(["Value", "Change", "At steps", "Settles"], rows)
    yield from (_note(found.value, found) for found in recompiles if not found.settles)


def _fallbacks(report: Diagnosis) -> Iterator[Note]:
    for found in report.fallbacks:
        extent = "Part of the update of " if found.is_partial else ""
        yield _note(
            f"{extent}{count_of(len(found.parameters), 'parameter')}: {listed(found.parameters)}", found
        )


def _refusal(report: Diagnosis) -> Iterator[Note]:
    found = report.refusal
    if found and not any(fallback.detail == found.detail for fallback in report.fallbacks):
        yield _note("No trace can stand in for the step", found, is_fault=False)


def _left_to_torch(report: Diagnosis) -> Iterator[Note]:
    """One line may hold several such ops, and the first is enough to find it."""
    firsts: dict[object, Finding] = {}
    for found in report.left_to_torch:
        firsts.setdefault(found.location or found.detail, found)
    for found in firsts.values():
        yield _note(found.detail, found, is_fault=False)._replace(detail=None)


def _kernels(report: Diagnosis) -> Iterator[Stages | Code]:
    for number, kernel in enumerate(report.kernels, 1):
        title = f"Kernel {number} ({kernel.backend}): {kernel.name}"
        owners = f"{count_of(len(kernel.parameters), 'parameter')}: {listed(kernel.parameters)}"
        yield Stages(title, owners if kernel.parameters else "scratch memory", kernel)
        yield from (Code(*_CODE_TITLES[kind], text) for kind, text in kernel.code.items())


def _cost_row(label: str, cost: Cost, floor: Cost) -> list[str]:
    return [
        label,
        "" if cost.launches is None else f"{cost.launches:,}",
        "" if cost.bytes is None else decimal(cost.bytes),
        "" if cost.seconds is None else duration(cost.seconds),
        f"{cost.seconds / floor.seconds:.2f}x" if cost.seconds and floor.seconds else "",
    ]


def _costs(report: Diagnosis) -> Iterator[Table | str]:
    if report.costs:
        floor = report.costs.get("memory floor", Cost())
        rows = [_cost_row(label, cost, floor) for label, cost in report.costs.items()]
        yield Table(["", "Launches", "Bytes moved", "Time", "Over the floor"], rows)
        if report.kernels and (ops := report.costs["compiled"].torch_ops):
            counted = [f"{count} {name.removeprefix('aten::')}" for name, count in ops.items()]
            yield f"Besides its kernels, the compiled step runs torch's own ops: {listed(counted)}."


def _compilations(report: Diagnosis) -> Iterator[Table | str]:
    if "stock" in report.compilations:
        rows = [
            [label, str(run.graphs), str(run.breaks), str(run.launches or ""), duration(run.seconds)]
            for label, run in report.compilations.items()
        ]
        yield Table(["", "Graphs", "Breaks", "Launches", "Compile time"], rows)
        yield from (f"{label} failed: {run.error}" for label, run in report.compilations.items() if run.error)


def sections_of(report: Diagnosis) -> list[Section]:
    builders: dict[str, Callable[[Diagnosis], Iterator[Note | Table | Stages | Code | str]]] = {
        "Differs from eager": _mismatch,
        "Runs eagerly": _fallbacks,
        "Runs its own Python": _refusal,
        "Recompiles": partial(_recompiles, "compile"),
        "Kernels": _kernels,
        "Left to torch": _left_to_torch,
        "A step": _costs,
        "Dynamo's graph breaks": _breaks,
        "Dynamo's recompiles": partial(_recompiles, "dynamo"),
        "Beside stock torch.compile": _compilations,
    }
    sections = (Section(heading, list(build(report))) for heading, build in builders.items())
    return [section for section in sections if section.blocks]
