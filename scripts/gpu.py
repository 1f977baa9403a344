"""Runs the `gpu` tests and then the GPU benchmark, within a time limit. It needs torch, Triton and pytest.

Exit status: 0 if all that ran passed and every target is met, 1 if not, 2 if it cannot run here.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
SETS = ("gpt2", "resnet50", "mobilenet", "lora")
BENCHMARK_SECONDS, CELL_SECONDS = 130, 45
TEST_SECONDS = 60  # No test starts with less time left, so one that is still running at the end has hung.
MOST_WORKERS, FAILURES_SHOWN = 8, 10


class Children:
    """Processes that see the package in the wheel's layout, whether or not it is installed."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._started = folder, list[subprocess.Popen[bytes]]()
        package = folder / "site" / "optim_compile"
        shutil.copytree(ROOT / "optim_compile", package)
        for name in ("lowerings", "polyfills"):
            shutil.copytree(ROOT / name, package / name)
        path = [str(package.parent), str(ROOT / "scripts"), *filter(None, [os.environ.get("PYTHONPATH")])]
        self._environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(path),
            "PYTHONSAFEPATH": "1",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "OMP_NUM_THREADS": "1",
            "TORCHINDUCTOR_COMPILE_THREADS": "2",
            "OPTIM_COMPILE_CACHE": str(folder / "kernels"),
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
            "TRITON_CACHE_DIR": str(folder / "triton"),
        }

    def start(self, *words: object, **streams: Any) -> "subprocess.Popen[bytes]":
        # Away from the checkout, whose `optim_compile/` lacks two folders.
        command = [sys.executable, "-u", *map(str, words)]
        child = subprocess.Popen(
            command, cwd=self.folder, env=self._environment, start_new_session=True, **streams
        )
        self._started.append(child)
        return child

    def finish(self, child: "subprocess.Popen[bytes]", deadline: float) -> int | None:
        """Its exit status, or None if it had to be stopped."""
        with suppress(subprocess.TimeoutExpired):
            child.wait(max(deadline - time.time(), 0))
        status = child.poll()
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)  # with its compile workers
        child.wait()
        self._started.remove(child)
        return status

    def stop_all(self) -> None:
        for child in list(self._started):
            self.finish(child, 0)


def run_tests(children: Children, workers: int, deadline: float, tests: Path = ROOT / "tests") -> bool:
    started = []
    for worker in range(workers):
        journal, log = (children.folder / f"tests{worker}.{suffix}" for suffix in ("jsonl", "log"))
        journal.touch()
        with log.open("w") as output:
            child = children.start(
                *("-m", "pytest", tests, "-q", "--tb=short", "-m", "gpu and not slow"),
                *("-p", "gpu_budget", "-p", "no:cacheprovider", "--continue-on-collection-errors"),
                f"--budget={json.dumps([worker, workers, deadline - TEST_SECONDS, str(journal)])}",
                stdout=output,
                stderr=output,
            )
        started.append((child, journal, log))
    outcomes: dict[str, tuple[str, str]] = {}
    for child, journal, log in started:
        status = children.finish(child, deadline)
        outcomes |= outcomes_of_worker(journal, log, status)
    return report_tests(outcomes)


def outcomes_of_worker(journal: Path, log: Path, status: int | None) -> dict[str, tuple[str, str]]:
    """A hang or a crash fails the test that was running, or the worker itself if none was."""
    lines = map(json.loads, journal.read_text().split("\n")[:-1])
    outcomes = {name: (outcome, detail) for name, outcome, detail in lines}
    running = [name for name, (outcome, _) in outcomes.items() if outcome == "running"]
    if running or status not in (0, 1):
        ending = "It hung, and was stopped" if status is None else f"Its process ended with status {status}"
        output = log.read_text(errors="replace")[-1400:]
        outcomes[running[0] if running else f"worker {log.stem}"] = "failed", f"{ending}:\n{output}"
    return outcomes


def report_tests(outcomes: dict[str, tuple[str, str]]) -> bool:
    failed = [(name, detail) for name, (outcome, detail) in outcomes.items() if outcome == "failed"]
    for number, (name, detail) in enumerate(failed):
        print(f"FAILED {name}" + f"\n{detail[-1500:]}\n" * (number < FAILURES_SHOWN))
    for name, (outcome, detail) in outcomes.items():
        if outcome == "not collected":
            print(f"{outcome}: {name} {detail}")
    left = [name for name, (outcome, _) in outcomes.items() if outcome == "not reached"]
    for file, count in sorted(Counter(name.partition("::")[0] for name in left).items()):
        print(f"not reached: {count} in {file}")
    ran = {name.partition("[")[0] for name, (outcome, _) in outcomes.items() if outcome != "not reached"}
    for function in sorted({name.partition("[")[0] for name in left} - ran):
        print(f"no case reached: {function}")
    counts = Counter(outcome for outcome, _ in outcomes.values())
    print(f"Tests: {', '.join(f'{count} {outcome}' for outcome, count in counts.items()) or 'none ran'}\n")
    return counts["passed"] > 0 and not failed


def start_cell(children: Children, name: str, *flags: str) -> "subprocess.Popen[bytes]":
    script = ROOT / "benchmarks" / "gpu_cell.py"
    return children.start(script, name, "--ready", children.folder / name, *flags, stdin=subprocess.PIPE)


def run_cell(children: Children, name: str, child: "subprocess.Popen[bytes]", deadline: float) -> bool:
    if child.returncode is not None:
        child = start_cell(children, name, "--no-stock-compile")
    assert child.stdin is not None
    child.stdin.close()  # its turn
    status = children.finish(child, min(deadline, time.time() + CELL_SECONDS))
    if status is None:
        print(f"{name}: not measured, out of time\n")
    return status == 0


def run_all(children: Children, seconds: float, workers: int) -> bool:
    deadline = time.time() + seconds
    # Stock torch.compile takes minutes, so the cells compile during the tests and are timed alone afterwards.
    cells = {name: start_cell(children, name) for name in SETS}
    print(f"Testing on {workers} processes for up to {seconds - BENCHMARK_SECONDS:.0f} s")
    passed = run_tests(children, workers, deadline - BENCHMARK_SECONDS)
    for name, child in cells.items():
        ready = children.folder / name
        while not ready.exists() and child.poll() is None and time.time() < deadline - BENCHMARK_SECONDS:
            time.sleep(0.5)
        if not ready.exists():
            children.finish(child, 0)
            print(f"{name}: not ready in time, so it starts again without stock torch.compile")
    return all([passed, *(run_cell(children, name, child, deadline) for name, child in cells.items())])


def obstacle() -> str | None:
    if missing := [name for name in ("torch", "triton", "pytest") if not find_spec(name)]:
        return f"{sys.executable} lacks {' and '.join(missing)}"
    import torch

    return None if torch.cuda.is_available() else "torch finds no CUDA card"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=450, help="for everything; default: %(default)s")
    seconds = parser.parse_args().seconds
    if seconds < 2 * BENCHMARK_SECONDS:
        parser.error(f"--seconds must be at least {2 * BENCHMARK_SECONDS}")
    if reason := obstacle():
        print(f"gpu: {reason}; nothing was tested or measured", file=sys.stderr)
        return 2
    sys.stdout.reconfigure(line_buffering=True)  # the children write to it too
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that they are stopped
    workers = min(max(len(os.sched_getaffinity(0)) - len(SETS), 1), MOST_WORKERS)
    with tempfile.TemporaryDirectory(prefix="optim_compile_gpu_", ignore_cleanup_errors=True) as folder:
        children = Children(Path(folder))
        try:
            return int(not run_all(children, seconds, workers))
        finally:
            children.stop_all()


if __name__ == "__main__":
    sys.exit(main())
