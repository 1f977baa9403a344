"""What `make gpu` decides without a card: that it cannot run, the order of the tests, and the verdicts."""

import os
import subprocess
import sys
import time

import gpu
import pytest
import torch
from gpu_budget import by_priority
from gpu_cell import verdict

from optim_compile.testing import count_launches
from optim_compile.tools.measuring import timing
from optim_compile.tools.measuring.algorithms import Algorithm
from optim_compile.tools.measuring.benchmark import CellBenchmark
from optim_compile.tools.measuring.cells import Cell
from optim_compile.tools.measuring.results import CellResult


def test_without_a_card_it_says_so_and_fails():
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    ended = subprocess.run([sys.executable, gpu.__file__], env=hidden, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (2, "") and "no CUDA card" in ended.stderr


def test_every_function_has_a_turn_before_any_has_a_second():
    names = [f"{function}[{case}]" for function in ("a.py::f", "b.py::g", "test_gpu.py::h") for case in "xyz"]
    files = [name[0] for name in by_priority(names)]
    assert files[0] == "t" and sorted(files[1:3]) == ["a", "b"] and files[3:5] == ["t", "t"]
    assert by_priority(names) == by_priority(names[::-1]) and sorted(by_priority(names)) == names


def test_the_report_names_what_was_not_reached(capsys):
    outcomes = {
        "a.py::f[1]": ("passed", ""),
        "a.py::f[2]": ("not reached", ""),
        "a.py::g": ("not reached", ""),
    }
    assert gpu.report_tests(outcomes)
    printed = capsys.readouterr().out
    assert "not reached: 2 in a.py" in printed and "no case reached: a.py::g" in printed
    assert not gpu.report_tests(outcomes | {"b.py::h": ("failed", "why")})
    assert not gpu.report_tests({"a.py::f": ("skipped", "")})


TESTS = """
import atexit, os, pathlib, time
import pytest

pytestmark = pytest.mark.gpu

def hang():
    pathlib.Path("hangs").touch()
    time.sleep(600)

def test_sound():
    pass

def test_suspect(request):
    {}
"""


class ImpatientChildren(gpu.Children):
    """The deadline comes as soon as a test has begun to hang, however busy the machine is."""

    def finish(self, child, deadline):
        while child.poll() is None and not (self.folder / "hangs").exists() and time.time() < deadline:
            time.sleep(0.01)
        return super().finish(child, 0)


@pytest.mark.parametrize(
    ("body", "failure"),
    [
        ("pass", None),
        ("hang()", "test_some.py::test_suspect\nIt hung"),
        ("request.addfinalizer(hang)", "test_some.py::test_suspect\nIt hung"),
        ("atexit.register(hang)", "worker tests0\nIt hung"),
        ("os._exit(0)", "test_some.py::test_suspect\nIts process ended"),
    ],
)
def test_a_hang_or_a_crash_fails_the_run_and_is_named(body, failure, tmp_path, capsys):
    (tests := tmp_path / "test_some.py").write_text(TESTS.format(body))
    passed = gpu.run_tests(ImpatientChildren(tmp_path), 1, time.time() + 2 * gpu.TEST_SECONDS, tests)
    assert passed == (failure is None)
    assert (f"FAILED {failure}" if failure else "Tests: 2 passed\n") in capsys.readouterr().out


@pytest.mark.parametrize(
    ("params", "seconds", "ending"),
    [
        ("gpt2", {"compile": 1.1}, ": met"),
        ("gpt2", {"compile": 1.2}, ": MISSED"),
        ("lora", {"compile": 1, "torch-fused": 3, "torch-compiled": 2}, ": met"),
        ("lora", {"compile": 1, "torch-fused": 3, "torch-compiled": 1.9}, ": MISSED"),
        ("lora", {"compile": 1, "torch-fused": 3}, "undecided without torch compiled"),
        ("lora", {"torch-fused": 3}, "not measured"),
    ],
)
def test_a_target_is_met_only_by_what_was_measured(params, seconds, ending):
    is_met, text = verdict(CellResult(Cell("AdamW", params), seconds, bytes_moved=100), copy_bandwidth=100)
    assert text.endswith(ending) and is_met == (ending == ": met")


def test_queued_steps_are_timed_together(monkeypatch):
    cell = Cell("AdamW", "rl", threads=torch.get_num_threads())
    benchmark = CellBenchmark(Algorithm.named("AdamW", {}), cell, ["compile"], torch.device("cpu"))
    launches = []

    def one_second(call, device):
        with count_launches() as counted:
            call()
        launches.append(counted.kernels)
        return 1.0

    monkeypatch.setattr(timing, "seconds_of", one_second)
    assert benchmark.measure_queued(rounds=2).seconds == {"compile": 1 / timing.QUEUED_CALLS}
    assert launches == [timing.QUEUED_CALLS] * 2
