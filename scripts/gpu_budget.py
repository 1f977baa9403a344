"""The pytest plugin of `gpu.py`: ranks the tests, takes one worker's share, and stops in time."""

import json
import os
import re
import time
import zlib
from collections import Counter
from collections.abc import Sequence

import pytest

FIRST = "test_gpu.py"
# The suite gives each run caches of its own, but the workers should build each kernel once between them.
_CACHES = {name: value for name, value in os.environ.items() if name.endswith(("_CACHE", "_CACHE_DIR"))}


def by_priority(names: Sequence[str]) -> list[str]:
    """One case of every test function, then all of `FIRST`, then a second case of each, and so on."""
    seen, priorities = Counter[str](), {}
    # A hash shuffles the cases in the same way for every worker. In their own order, SGD would always lead.
    for name in sorted(names, key=lambda name: zlib.crc32(name.encode())):
        function, is_first = name.partition("[")[0], FIRST in name
        turn = seen[function]
        priorities[name] = (min(turn, 1), 0) if is_first else (turn, 1)
        seen[function] += 1
    return sorted(priorities, key=priorities.__getitem__)


class Budget:
    def __init__(self, worker: int, workers: int, deadline: float, journal: str) -> None:
        self._share, self._deadline, self._journal = slice(worker, None, workers), deadline, journal
        self._outcome = "", ""

    def _record(self, name: str, outcome: str, detail: str = "") -> None:
        """Writes at once, since the process may be killed. The last line about a test is its outcome."""
        with open(self._journal, "a") as journal:
            journal.write(json.dumps([name, outcome, detail]) + "\n")

    def pytest_sessionstart(self) -> None:
        os.environ.update(_CACHES)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            missing = re.search(r"No module named '(?!optim_compile)(.*?)'", report.longreprtext)
            found = ("not collected", f"needs {missing[1]}") if missing else ("failed", report.longreprtext)
            self._record(report.nodeid, *found)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        named = {item.nodeid: item for item in items}
        items[:] = [named[name] for name in by_priority(list(named))[self._share]]
        for item in items:
            self._record(item.nodeid, "not reached")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> None:
        if time.time() > self._deadline:
            pytest.exit("out of time", returncode=0)
        self._record(item.nodeid, "running")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._outcome = report.outcome, report.longreprtext if report.failed else ""

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        """A test counts as running until its teardown has ended, since that may hang too."""
        self._record(nodeid, *self._outcome)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--budget", type=json.loads, help="[worker, workers, deadline, journal]")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Budget(*config.getoption("--budget")))
