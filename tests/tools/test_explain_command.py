"""`optim-compile explain`, on a class and on a script."""

import importlib
import inspect
import io
import json
import textwrap

import faulty
import pytest
from support import make_params

import optim_compile as oc
from optim_compile.tools.cli import main
from optim_compile.tools.explaining.replica import Replicator
from optim_compile.tools.explaining.script import capture_optimizers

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
    monkeypatch.setenv("COLUMNS", "30")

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


@pytest.mark.parametrize(
    "words",
    [
        "torch.optim:AdamW --option int8-state+master",
        "optim_compile:AdamW --arg state_dtype=torch.int8 --arg master_weights=True",
    ],
)
def test_a_class_with_packed_storage(words, capsys):
    assert main(["explain", *words.split(), "--dtype", "bfloat16", "--steps", "3", "--json"]) == 0
    (report,) = json.loads(capsys.readouterr().out)
    assert report["mismatch"] is None
    assert sum("8-bit state, master weights" in kernel["name"] for kernel in report["kernels"]) == 1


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


def explain_script(run, folder, setup, each_step, call="optimizer.step()"):
    """The script takes 30 steps, of which the first 10 are examined."""
    lines = [
        "import numpy, torch, faulty",
        "params = [torch.nn.Parameter(torch.ones(2, 3)) for _ in range(3)]",
    ]
    body = ["for p in params: p.grad = torch.ones_like(p)", each_step, call]
    lines += [setup, "for step in range(1, 31):", *(f"    {line}" for line in body)]
    (folder / "train.py").write_text("\n".join(lines))
    status, out, _ = run("train.py", "--json", "--fail-on", "fallback,recompile")
    (report,) = json.loads(out)
    return status, report


@pytest.mark.parametrize(
    "late_change",
    [
        "params[1].grad = torch.ones(3, 2).t()",
        "params[1].data = torch.ones(2, 6)[:, ::2]",
        "optimizer.state[params[1]]['exp_avg'] = torch.ones(3, 2).t()",
    ],
)
def test_a_fallback_late_in_the_real_run_is_a_fault(late_change, run, tmp_path):
    status, report = explain_script(
        run, tmp_path, "optimizer = torch.optim.Adam(params)", f"if step == 25: {late_change}"
    )
    (fallback,) = report["fallbacks"]
    assert (status, fallback["step"], fallback["parameters"]) == (1, 25, ['param_groups[0]["params"][1]'])
    assert report["verdict"].startswith("Adam runs 1 of 3 parameters eagerly at step 25")


@pytest.mark.parametrize(
    ("name", "call", "step", "cause"),
    [
        ("ReadsTheClockLater", "optimizer.step()", 20, "it calls `time`"),
        (
            "Plain",
            "with torch.overrides.BaseTorchFunctionMode(): optimizer.step()",
            2,
            "watches each of its ops",
        ),
    ],
)
def test_a_step_without_a_rule_is_judged_by_the_real_run(name, call, step, cause, run, tmp_path):
    """Its tensors are small, but there are enough of them for kernels to pay."""
    setup = f"params += [p.detach().clone() for p in params * 50]; optimizer = faulty.{name}(params)"
    status, report = explain_script(run, tmp_path, setup, "pass", call)
    (fallback,) = report["fallbacks"]
    assert (status, fallback["step"]) == (1, step) and cause in report["verdict"]


def test_watching_a_script_causes_no_fallback_of_its_own(run, tmp_path):
    setup = "faulty.Base(params); optimizer = oc.compile(faulty.CountsInTheLoopCured(params), backend='cpp')"
    report = explain_script(run, tmp_path, f"import optim_compile as oc; {setup}", "pass")[1]
    assert (report["route"], report["refusal"]) == ("replayed", None)


def test_the_copy_has_the_options_that_the_script_compiled_with(run, tmp_path):
    setup = "import optim_compile as oc; optimizer = oc.compile(torch.optim.Adam(params), ema_decay=0.9)"
    (kernel,) = explain_script(run, tmp_path, setup, "pass")[1]["kernels"]
    assert "param_ema" in kernel["loops"][-1]["writes"]


def test_a_step_that_was_bound_early_is_replayed_to_its_end(run, tmp_path):
    setup = "params[2].data = torch.ones(2, 6)[:, ::2]; step_once = torch.optim.Adam(params).step"
    status, report = explain_script(
        run, tmp_path, setup, "if step < 25: params[2].grad = None", "step_once()"
    )
    assert (
        status == 1
        and report["fallbacks"][0]["step"] == 25
        and "30 steps of the script replayed" in report["setup"]
    )


def test_the_copy_gets_the_scripts_gradients_and_numpy_rates(tmp_path):
    (tmp_path / "train.py").write_text(
        textwrap.dedent("""
        import numpy, torch
        params = [torch.nn.Parameter(torch.ones(2)) for _ in range(2)]
        optimizer = torch.optim.SGD(params)
        for step, rate in enumerate(numpy.array([1, 0.5, 0.25], dtype="float32")):
            optimizer.zero_grad()
            params[step % 2].sum().backward()
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
        """)
    )
    (captured,) = capture_optimizers(tmp_path / "train.py", [], None)
    trial, seen = Replicator(captured.copy, captured.course()).eager(), []
    for _ in range(3):
        rate = trial.train(1).optimizer.param_groups[0]["lr"]
        seen.append((type(rate).__name__, rate, *(param.grad is not None for param in trial.params)))
    assert seen == [
        ("float32", 1, True, False),
        ("float32", 0.5, False, True),
        ("float32", 0.25, True, False),
    ]


def test_no_path_is_wrapped(run, tmp_path, monkeypatch):
    folder = tmp_path / ("a long-winded folder " * 6).strip()
    folder.mkdir()
    (folder / "far_away.py").write_text(inspect.getsource(faulty))
    monkeypatch.syspath_prepend(folder)
    out = run("far_away:Prints", "--steps", "1")[1]
    report = oc.explain(importlib.import_module("far_away").Prints(make_params()), steps=1)
    place = f"{folder / 'far_away.py'}:{report.breaks[0].location.line}\n"
    assert place in out and place in str(report)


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
