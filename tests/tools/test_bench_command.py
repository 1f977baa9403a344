"""`optim-compile bench`. Nothing here depends on how long a step takes."""

import json
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from support import make_params, set_grads

from optim_compile.tools.cli import main
from optim_compile.tools.measuring.algorithms import Algorithm
from optim_compile.tools.measuring.cells import PATH_GROUPS, Cell
from optim_compile.tools.measuring.results import CellResult, Run
from optim_compile.tools.measuring.workloads import workload_of

TIMES = {"for-loop": 4.4, "foreach": 3.6, "fused": 2.2, "compile": 1.0, "floor": 0.5}
TIMES |= {"torch-for-loop": 4.0, "torch-foreach": 3.0, "torch-fused": 2.0}


def bench(capsys, words, status=0):
    assert main(["bench", *words.split(), "--rounds", "1", "--json"]) == status
    printed = capsys.readouterr()
    return json.loads(printed.out)["results"], printed.err


def saved_run(folder, cells=1, copy_bandwidth=None):
    results = [CellResult(Cell("AdamW", "rl", threads=n + 1), TIMES, bytes_moved=10**9) for n in range(cells)]
    (folder / "run.json").write_text(Run("2.0", "a machine", copy_bandwidth, results).to_json())
    return str(folder / "run.json")


def test_every_default_path_is_timed_against_its_counterpart(capsys, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))  # Inductor starts slowly
    (result,), table = bench(capsys, "adamw")
    assert set(result["seconds"]) == {*PATH_GROUPS["default"], "floor"} and not result["failures"]
    assert result["ratios"]["foreach"]["against"] == "torch-foreach" and len(result["ratios"]) == 5
    assert result["bytes_moved"] == pytest.approx(7 * 4 * 11085, rel=0.01)
    assert "worst cells" in table and "GB/s" not in table


def test_a_class_that_needs_train_and_runs_as_written_is_timed_under_its_whole_name(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    (result,), table = bench(capsys, "faulty:StepsOnlyOne --params rl --paths compile torch-for-loop")
    assert {"compile", "torch-for-loop"} <= set(result["seconds"]) and "runs as written" in table
    assert Cell(**result["cell"]).title in table


def test_axes_multiply_and_what_does_not_apply_says_why(capsys):
    threads = torch.get_num_threads()
    words = "SGD SparseAdam LBFGS --params rl sparse-small --threads 1 2 --paths for-loop torch-for-loop"
    results, table = bench(capsys, words)
    timed = {
        (result["cell"]["optimizer"], result["cell"]["params"]) for result in results if result["ratios"]
    }
    assert timed == {("SGD", "rl"), ("SGD", "sparse-small"), ("SparseAdam", "sparse-small")}
    assert len(results) == 12 and all(result["ratios"] or result["inapplicable"] for result in results)
    assert "does not apply" in table and torch.get_num_threads() == threads


def test_a_kernel_path_that_runs_no_kernel_is_not_timed(capsys, monkeypatch):
    monkeypatch.setattr("optim_compile.step.stepper.Stepper.uses_kernels", lambda *args: False)
    (result,), _ = bench(capsys, "SGD --paths fused torch-foreach", status=1)
    assert result["failures"] == {"fused": "it ran no kernel"} and "fused" not in result["seconds"]


class Talkative(torch.optim.SGD):
    def __init__(self, params, word):
        super().__init__(params)
        print(word)


def test_a_class_of_ones_own_gets_its_arguments(capsys):
    (result,), err = bench(capsys, f"{__name__}:Talkative --arg word='hello' --paths compile torch-for-loop")
    assert list(result["ratios"]) == ["compile"] and "hello" in err


@pytest.mark.parametrize("option", ["clip", "skip", "clip+skip+ema"])
@pytest.mark.parametrize("path", ["for-loop", "foreach"])
def test_torchs_recipe_does_what_our_options_do(option, path):
    sides = make_params(), make_params()
    for params, name in zip(sides, (path, f"torch-{path}")):
        _, step = Algorithm.named("SGD", {"lr": 0.1}).builder(name, Cell("SGD", "rl", option=option))(params)
        for seed in range(3):
            set_grads(params, seed)
            if seed == 1 and "skip" in option:
                params[0].grad[0] = torch.inf
            step()
    torch.testing.assert_close(*sides)


def test_torchs_recipe_for_master_weights_does_what_ours_do():
    sides, cell = (
        [make_params(dtype=torch.bfloat16) for _ in range(2)],
        Cell("SGD", "rl", "bfloat16", option="master"),
    )
    for params, path in zip(sides, ("for-loop", "torch-for-loop")):
        _, step = Algorithm.named("SGD", {"lr": 1e-3}).builder(path, cell)(params)
        for _ in range(30):
            set_grads(params, 0)
            step()
    torch.testing.assert_close(*sides, rtol=0, atol=0)
    assert not sides[0][0].equal(make_params(dtype=torch.bfloat16)[0])


def test_layouts_are_what_they_say_and_gradients_take_turns():
    workload, buffers = workload_of("rl", layout="misaligned"), []
    for _ in range(3):
        assert all(param.grad.storage_offset() % 2 for param in workload.params)
        (buffer,) = {param.grad.untyped_storage().data_ptr() for param in workload.params}
        buffers.append(buffer)
        workload.swap()
    assert buffers[0] == buffers[2] != buffers[1]
    weight = workload_of("mobilenet", layout="channels_last").params[0]
    assert weight.stride() == weight.grad.stride() == (27, 1, 9, 3)


def test_eager_paths_get_more_slack_and_kernels_meet_torchs_best(tmp_path, capsys):
    assert main(["bench", "--load", saved_run(tmp_path, copy_bandwidth=2e9), "--json"]) == 0
    out, table = capsys.readouterr()
    ratios = json.loads(out)["results"][0]["ratios"]
    assert [path for path, ratio in ratios.items() if ratio["behind"]] == ["foreach", "fused"]
    assert ratios["compile"] == {"against": "torch-fused", "speedup": 2.0, "behind": False}
    assert table.count("BEHIND") == 2 and "50%" in table


@pytest.mark.parametrize(("name", "cells", "mark"), [("a.svg", 2, b"<svg"), ("a.png", 11, b"PNG")])
def test_a_saved_run_is_plotted(tmp_path, name, cells, mark):
    pytest.importorskip("matplotlib")
    assert main(["bench", "--load", saved_run(tmp_path, cells), "--plot", str(tmp_path / name)]) == 0
    assert mark in (tmp_path / name).read_bytes()[:400]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("Adamm", "is not all, pkg.mod:Class or one of"),
        ("no.such:Class", "cannot import"),
        ("AdamW --arg nesterov=True", "cannot construct AdamW"),
        ("--arg lr", "NAME=VALUE"),
        ("--params bert", "--params: 'bert'"),
        ("--option clip+none", "--option"),
        ("--threads 0", "positive"),
        ("--device cuda:99", "no card"),
        ("--device meta", "cpu and cuda"),
        ("LBFGS", "closure"),
        ("Muon --option bf16-state", "with a rule"),
        ("--option stochastic", "--dtype bfloat16"),
        ("--layout channels_last", "convolution"),
        ("--plot a.gif", ".svg or .png"),
        ("--plot a.svg", "optim-compile[plot]"),
        ("--paths heavyball", "pip install heavyball"),
        ("--json no/such/folder.json", "cannot write"),
        ("--load absent.json", "cannot read"),
        ("SGD --load absent.json", "times nothing"),
    ],
)
def test_bad_input_gets_one_line(words, message, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in ("matplotlib", "heavyball"):
        monkeypatch.setitem(sys.modules, name, None)
    assert main(["bench", *words.split()]) == 2
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1 and message in err


def test_a_saved_run_loads_with_a_byte_order_mark(tmp_path, capsys):
    path = Path(saved_run(tmp_path))
    assert main(["bench", "--load", str(path)]) == 0
    expected = capsys.readouterr().out
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert main(["bench", "--load", str(path)]) == 0 and capsys.readouterr().out == expected
