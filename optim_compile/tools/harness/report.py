"""The results of a check as a table, as JSON and as JUnit XML."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict
from xml.etree import ElementTree

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from .checks import CheckResult


def print_table(results: Sequence[CheckResult], console: Console) -> None:
    table = Table(box=None)
    table.add_column("config", overflow="fold")
    for header in ("back end", "parity", "breaks", "recompiles", "launches", "expected", "uploads"):
        table.add_column(header, justify="right")
    for result in results:
        parity = {True: "ok", False: "FAILED", None: None}[result.parity]
        counts = (result.graph_breaks, result.recompiles, result.launches, result.expected, result.uploads)
        cells = (result.config, result.backend, parity, *counts)
        texts = (Text("-" if cell is None else str(cell)) for cell in cells)
        table.add_row(*texts, style="red" if result.problems else None)
    console.print(table)
    failed = [result for result in results if result.problems]
    for result in failed:
        for problem in dict.fromkeys(result.problems + result.fallbacks):
            console.print(Text(f"{result.config} [{result.backend}]: {problem}", "red"), soft_wrap=True)
    console.print(f"{len(results) - len(failed)} passed, {len(failed)} failed", highlight=False)


def as_json(results: Sequence[CheckResult]) -> str:
    passed = not any(result.problems for result in results)
    report = {"torch": torch.__version__, "passed": passed, "results": [asdict(result) for result in results]}
    return json.dumps(report, indent=2) + "\n"


def _xml_safe(text: str) -> str:
    return re.sub("[\x00-\x08\x0b\x0c\x0e-\x1f]", "?", text)  # XML has no escape for these.


def as_junit(results: Sequence[CheckResult]) -> str:
    failures = sum(bool(result.problems) for result in results)
    root = ElementTree.Element("testsuites")
    totals = {"name": "optim-compile check", "tests": str(len(results)), "failures": str(failures)}
    suite = ElementTree.SubElement(root, "testsuite", totals)
    for result in results:
        names = {
            "classname": result.backend,
            "name": _xml_safe(result.config),
            "time": f"{result.seconds:.3f}",
        }
        case = ElementTree.SubElement(suite, "testcase", names)
        if result.problems:
            failure = ElementTree.SubElement(case, "failure", message=_xml_safe(result.problems[0]))
            failure.text = _xml_safe("\n".join(result.problems))
    ElementTree.indent(root)
    return ElementTree.tostring(root, encoding="unicode") + "\n"
