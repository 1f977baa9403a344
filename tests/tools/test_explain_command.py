"""`optim-compile explain`, on a class and on a script."""

import io
import json
import textwrap

import pytest

from optim_compile.tools.cli import main

SCRIPT = """
    import sys
    import torch
    import faulty

    model, other = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    unused = torch.optim.SGD(model.parameters())
    optimizers = [torch.optim.AdamW(model.named_parameters()), faulty.RateAsKey(other.parameters())]
    compiled = torch.compile(optimizers[0].step)
    for step in range(int(sys.argv[1])):
        (model(torch.ones(3)) + other(torch.ones(3))).sum().backward()
        optimizers[1].param_groups[0]["lr"] = 1 / (step + 1)
        compiled()
        optimizers[1].step()
        print("stépped", step)
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "300")

    def run(*arguments):
        status = main(["explain", *arguments])
        return status, *capsys.readouterr()

    return run


def test_a_class_with_arguments_a_parameter_set_and_a_scheduler(run, tmp_path):
    options = ["--arg", "amsgrad=True", "--params", "mobilenet", "--scheduler", "onecycle", "--steps", "3"]
    status, out, _ = run(
        "torch.optim:Adam", *options, "--fail-on", "break,recompile,fallback", "--html", "page.html"
    )
    assert status == 0 and out.startswith("Adam compiles cleanly: 1 launch for 142 parameters")
    assert "max_exp_avg_sq" in out and "under OneCycleLR" in out
    assert (tmp_path / "page.html").read_text(encoding="utf-8").startswith("<!doctype html>")


def test_a_report_prints_on_an_ascii_terminal(monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert main(["explain", "faulty:CounterAsIndex"]) == 0
    terminal.flush()
    assert b"1 ? 2 ? 3" in terminal.buffer.getvalue()


@pytest.mark.parametrize(("kinds", "expected"), [("break", 1), ("recompile", 0), ("recompile, fallback", 1)])
def test_fail_on_is_a_gate(kinds, expected, run):
    status, out, err = run("faulty:Prints", "--fail-on", kinds, "--json")
    (report,) = json.loads(out)
    assert (
        status == expected and report["faults"] == ["break", "fallback"] and err.startswith(report["verdict"])
    )


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_script_gets_a_report_for_each_optimizer_that_it_steps(encoding, newline, run, tmp_path):
    (tmp_path / "train.py").write_text(textwrap.dedent(SCRIPT), encoding=encoding, newline=newline)
    status, out, err = run("train.py", "--json", "--stop-after", "12", "--fail-on", "recompile", "--", "1000")
    adamw, by_key = json.loads(out)
    assert status == 1 and "stépped 11" in err and "stépped 12" not in err
    assert adamw["faults"] == [] and adamw["kernels"][0]["parameters"] == ["weight", "bias"]
    assert any("0.25 → 0.2 → 0.166667" in found["change"] for found in by_key["recompiles"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["no.such:Thing"], "cannot import no.such:Thing: ModuleNotFoundError"),
        (["broken:Thing"], "cannot import broken:Thing: ValueError: first line"),
        (["torch.nn:Linear"], "is not an Optimizer class"),
        (
            ["torch.optim:Adam", "--arg", "lr=-1"],
            "cannot construct torch.optim:Adam: ValueError: Invalid learning rate",
        ),
        (["torch.optim:Adam", "--device", "nowhere"], "cannot construct the parameters"),
        (["torch.optim:Rprop", "--scheduler", "onecycle"], "cannot construct the scheduler onecycle"),
        (["faulty:Base"], "cannot step faulty:Base: AttributeError"),
        (["missing.py"], "missing.py does not exist"),
        (["broken.py"], "broken.py failed: ValueError: first line"),
        (["idle.py"], "idle.py stepped no optimizer"),
        (["idle.py", "--params", "rl"], "--params goes with a class"),
        (["idle.py", "--html", "idle.py"], "would overwrite"),
        (["idle.py", "--html", "no/folder.html"], "cannot write"),
    ],
)
def test_a_one_line_error_and_status_2(arguments, message, run, tmp_path):
    (tmp_path / "broken.py").write_text('raise ValueError("first line\\nsecond line")')
    (tmp_path / "idle.py").write_text("raise SystemExit(0)")
    status, out, err = run(*arguments)
    assert status == 2 and out == "" and err.count("\n") == 1 and message in err
