"""The `kernel_counts` fixture. Pytest loads this in every run, so it imports torch only when used."""

import hashlib
import tempfile
from collections.abc import Callable
from pathlib import Path

import pytest

from .tools.harness import counts


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("optim-compile").addoption(
        "--update-kernel-counts", action="store_true", help="write measured launches to the kernel-count file"
    )
    parser.addini(
        "kernel_counts_file", "expected launches, from the root folder", default="kernel_counts.json"
    )


class KernelCounts:
    def __init__(self, path: Path, default_name: str, update: bool) -> None:
        self._path, self._default_name, self._update = path, default_name, update
        self._checked: set[tuple[str, str]] = set()

    def check(
        self,
        step: Callable[[], object],
        name: str | None = None,
        *,
        backend: str | None = None,
        warmup: int = 4,
    ) -> None:
        """Calls `step` `warmup` times, then holds the launches of one more call to the file.

        `name` defaults to the test's id, and `backend` to the one whose kernel ran.
        """
        __tracebackhide__ = True
        from .tools.harness.launches import count_launches

        if backend is not None and backend not in counts.BACKENDS:
            raise ValueError(f"backend must be one of {counts.BACKENDS}, not {backend!r}")
        for _ in range(warmup):
            step()
        with count_launches() as launches:
            step()
        name, backend = name or self._default_name, backend or max(launches.backends, default="cpp")
        if (name, backend) in self._checked:
            raise ValueError(f"{name!r} is checked twice for {backend}; give each check a name")
        self._checked.add((name, backend))
        if self._update:
            self._record(name, backend, launches.count)
        elif found := counts.mismatch(counts.read(self._path), name, backend, launches.count):
            pytest.fail(f"{name} [{backend}]: {found} (--update-kernel-counts writes it to {self._path})")

    def _record(self, name: str, backend: str, count: counts.Count) -> None:
        from filelock import FileLock

        # Workers of pytest-xdist update one file. The lock stays out of the user's repository.
        digest = hashlib.sha256(bytes(self._path.resolve())).hexdigest()[:16]
        with FileLock(Path(tempfile.gettempdir(), f"optim_compile_{digest}.lock")):
            table = counts.read(self._path)
            table.setdefault(name, {})[backend] = count
            counts.write(self._path, table)


@pytest.fixture
def kernel_counts(request: pytest.FixtureRequest) -> KernelCounts:
    """`kernel_counts.check(optimizer.step)` fails when a step's launches differ from the file's."""
    config = request.config
    path = config.rootpath / config.getini("kernel_counts_file")
    return KernelCounts(path, request.node.nodeid, config.getoption("--update-kernel-counts"))
