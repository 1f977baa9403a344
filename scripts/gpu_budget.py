"""The pytest plugin of `gpu.py`: orders the tests by worth, takes one worker's share, and stops in time."""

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


def by_worth(names: Sequence[str]) -> list[str]:
    """One case of every test function, then all of `FIRST`, then a second case of each, and so on."""
    seen, turns = Counter[str](), {}
    for name in sorted(names, key=lambda name: zlib.crc32(name.encode())):  # or SGD would always lead
        function, is_first = name.partition("[")[0], FIRST in name
        turns[name] = min(seen[function], 0.5) if is_first else seen[function], not is_first
        seen[function] += 1
    return sorted(turns, key=turns.__getitem__)


class Budget:
    def __init__(self, worker: int, workers: int, deadline: float, journal: str) -> None:
        self._share, self._deadline, self._journal = slice(worker, None, workers), deadline, journal

    def _record(self, name: str, outcome: str, detail: str = "") -> None:
        """At once, since the process may be killed. A test's last line counts."""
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
        items[:] = [named[name] for name in by_worth(list(named))[self._share]]
        for item in items:
            self._record(item.nodeid, "not reached")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> None:
        if time.time() > self._deadline:
            pytest.exit("out of time", returncode=0)
        self._record(item.nodeid, "cut off")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._record(report.nodeid, report.outcome, report.longreprtext if report.failed else "")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--budget", type=json.loads, help="[worker, workers, deadline, journal]")


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(Budget(*config.getoption("--budget")))
