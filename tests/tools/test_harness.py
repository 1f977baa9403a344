"""`optim-compile check`: it passes what is right, and fails each kind of planted fault."""

import json
import sys
import textwrap
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from invalid_configs import INVALID
from support import NAMES, RULE_CONFIGS, Pair, count_kernels

from optim_compile.tools.cli import main
from optim_compile.tools.harness import counts
from optim_compile.tools.harness.checks import ConfigCheck, References
from optim_compile.tools.harness.configs import CONFIGS, Config
from optim_compile.tools.harness.launches import count_launches
from optim_compile.tools.harness.parity import TOLERANCES, relative_error
from optim_compile.tools.harness.problem import STEPS, ToyProblem

PLANTED = textwrap.dedent("""
    import torch
    import optim_compile as oc
    from optim_compile import Rule

    RATES = [1 / count for count in range(1, 20)]

    def sgd(param, grad, state, h):
        param.sub_(grad, alpha=h.lr)

    def off_in_the_kernel(param, grad, state, h):
        param.sub_(grad, alpha=h.lr * (1 if type(h.lr) is float else 1.01))

    class Plain(oc.SGD):
        rule = Rule(sgd, scalars=("lr",))

        def __init__(self, params, lr=0.01):
            super().__init__(params, lr)

    class Wrong(Plain):
        rule = Rule(off_in_the_kernel, scalars=("lr",))

    class BakedRate(Plain):
        rule = Rule(sgd, scalars=(), flags=("lr",))

    class OneConfig(Plain):
        def __init__(self, params):
            super().__init__(params)

    class Counting(OneConfig):
        calls = 0

        def step(self):
            self.calls += 1
            self.param_groups[0]["lr"] = RATES[self.calls]  # counting
            super().step()

    class Breaking(OneConfig):
        def step(self):
            super().step()
            print("stepped")

    class NeedsRate(Plain):
        def __init__(self, params, lr):
            super().__init__(params, lr)
""")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command in an empty folder that holds `planted.py`; returns its status and all output."""
    (tmp_path / "planted.py").write_text(PLANTED)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "planted", raising=False)

    def run(*arguments):
        status = main(["check", *map(str, arguments)])
        run.captured = capsys.readouterr()
        return status, run.captured.out + run.captured.err

    return run


def comparable(options):
    def plain(value):
        if isinstance(value, torch.Tensor):
            return ("tensor", tuple(value.shape), round(value.item(), 6))
        return tuple(map(plain, value)) if isinstance(value, (tuple, list)) else value

    return {key: plain(value) for key, value in options.items()}


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_table_covers_torchs_own(device):
    # Here, since it needs expecttest and the tests for a card must not.
    from torch.testing._internal.common_optimizers import optim_db

    def effective(cls, options):
        return comparable(cls([torch.nn.Parameter(torch.zeros(2, 2))], **options).defaults)

    seen = 0
    for info in optim_db:
        cls = info.optim_cls
        ours = [
            effective(cls, Config(cls, c.options).arguments())
            for c in CONFIGS
            if c.stock is cls and c.is_supported()
        ]
        for case in info.optim_inputs_func(device):
            assert effective(cls, case.kwargs) in ours, (cls, case.kwargs)
            seen += 1
    assert seen >= {"cpu": 91, "cuda": 127}[device]  # in torch 2.11; 95 and 131 in 2.14


def test_names_are_unique_and_all_in_the_shipped_table():
    names = [config.name for config in CONFIGS]
    assert "adamw-tensor_lr-tensor_betas-amsgrad-capturable" in names
    assert sorted(names) == list(counts.read(counts.SHIPPED))


@pytest.mark.parametrize("case", INVALID, ids=lambda case: case.config.name)
def test_invalid_input_raises_what_torch_raises(case):
    classes = [case.config.cls] + [case.config.stock] * bool(
        case.config.stock and "fused" not in case.config.options
    )
    for cls in classes:
        with pytest.raises(case.error, match=case.message):
            cls([torch.nn.Parameter(torch.zeros(1))], **case.config.arguments())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_tolerances_are_a_small_multiple_of_torchs_own_error(dtype):
    def worst_error(name):
        cls = getattr(torch.optim, name)
        eager, exact = (ToyProblem(dtype=dtype).outcome(cls, exact) for exact in (False, True))
        return max(relative_error(eager[key], exact[key]) for key in eager)

    # Adadelta's accumulators are subnormal in float16; there the allowance for eager's own error applies.
    worst = max(worst_error(name) for name in NAMES if (name, dtype) != ("Adadelta", torch.float16))
    assert worst < TOLERANCES[dtype] < 8 * worst, worst


@pytest.mark.one_in(3)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("config", RULE_CONFIGS[::9], ids=lambda config: config.name)
def test_other_dtypes_pass(config, dtype):
    check = ConfigCheck(config, dtype, stock=False)
    results = [check.run(backend) for backend in counts.BACKENDS]
    assert [result.problems for result in results] == [[], []]
    assert [result.launches for result in results] == list(counts.read(counts.SHIPPED)[config.name].values())


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda outcome: outcome["params[1]"].mul_(1 + 1e-5), "params[1] differs from eager"),
        (lambda outcome: outcome["state[2]['exp_avg']"][0].fill_(float("nan")), "by inf"),
        (lambda outcome: outcome["state[0]['step']"].add_(1), "state[0]['step'] differs"),
        (lambda outcome: outcome.pop("state[3]['exp_avg_sq']"), "state keys differ"),
        (lambda outcome: outcome.update({"params[0]": outcome["params[0]"].double()}), "another dtype"),
    ],
)
def test_parity_sees_each_kind_of_difference(edit, message):
    references, outcome = (
        References({"eager": torch.optim.Adam}, ToyProblem()),
        ToyProblem().outcome(torch.optim.Adam),
    )
    assert references.differences(outcome) == []
    edit(outcome)
    assert message in references.differences(outcome)[0]


def test_the_shipped_table_passes_with_all_reports(run, tmp_path):
    status, _ = run("-k", "sgd-momentum-*decay", "--json", "--junit", "report.xml")
    report = json.loads(run.captured.out)
    assert status == 0 and report["passed"] and "4 passed, 0 failed" in run.captured.err
    assert [(r["backend"], r["launches"], r["parity"]) for r in report["results"]] == [
        ("cpp", 1, True),
        ("triton", 1, True),
    ] * 2
    assert len(ElementTree.parse(tmp_path / "report.xml").findall(".//testcase")) == 4


def test_a_wrong_formula_fails_against_torch(run, monkeypatch, tmp_path):
    import optim_compile as oc

    def undamped(average, value, decay):
        return average.mul_(decay).addcmul_(value, value, value=1.001 - decay)

    monkeypatch.setenv("OPTIM_COMPILE_CACHE", str(tmp_path))
    monkeypatch.setattr("optim_compile.runtime.kernels._loaded", {})
    monkeypatch.setitem(oc.Adadelta.rule.update.__globals__, "average_square_", undamped)
    status, output = run("-k", "adadelta-eps", "--junit", "report.xml")
    assert status == 1
    assert "adadelta-eps [cpp]: params[0] differs from torch.optim" in output and "from eager" not in output
    assert len(ElementTree.parse(tmp_path / "report.xml").findall(".//failure")) == 2


def test_a_fallback_fails_with_its_cause(run, monkeypatch):
    monkeypatch.setattr("optim_compile.runtime.kernels._loaded", {})
    monkeypatch.setenv("CXX", "no-such-compiler")
    status, output = run("-k", "adagrad-eps", "--backend", "cpp")
    assert status == 1 and "expected 1, actual eager" in output and "no C++ compiler was found" in output
    accepting = ("-k", "adagrad-eps", "--backend", "cpp", "--counts", "own.json", "--update")
    assert (run(*accepting)[0], run(*accepting, "--fail-on", "fallback")[0]) == (0, 1)


def test_an_extra_launch_fails(run, monkeypatch):
    from optim_compile.step.kernel_path import KernelPath

    step = KernelPath.step
    monkeypatch.setattr(KernelPath, "step", lambda *args: (step(*args), torch.empty(1).zero_())[0])
    status, output = run("-k", "adagrad-eps")
    assert status == 1
    assert "adagrad-eps [cpp]: launches: expected 1, actual 2" in output
    assert "adagrad-eps [triton]: launches: expected 2, actual 3" in output


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Wrong", "wrong [cpp]: params[0] differs from eager"),
        ("BakedRate", 'bakedrate [cpp]: recompiles: expected 0, actual 6: param_groups[0]["lr"], 0.01 → '),
        ("Counting", ": Dynamo: self.calls, 1 → 2 → 3"),
        ("Breaking", "breaking [cpp]: graph breaks: expected 0, actual 1: Dynamo: "),
    ],
)
def test_a_users_fault_fails_even_with_update(run, name, message):
    status, output = run(
        "--optimizer", f"planted:{name}", "--backend", "cpp", "--update", "--json", "-k", name
    )
    assert status == 1 and message in output
    assert not json.loads(run.captured.out)["passed"]
    if culprit := {"Counting": "# counting", "Breaking": "print("}.get(name):
        line = PLANTED[: PLANTED.index(culprit)].count("\n") + 1
        assert f"{Path.cwd() / 'planted.py'}:{line}. " in output


@pytest.mark.parametrize(("name", "faults"), [("Branches", []), ("NeedsTrain", []), ("Wraps", ["break"])])
def test_check_and_explain_agree(run, name, faults, capsys):
    status, _ = run("--optimizer", f"faulty:{name}", "--backend", "cpp", "--update", "--json")
    (result,) = json.loads(run.captured.out)["results"]
    explained = main(["explain", f"faulty:{name}", "--fail-on", "break,recompile", "--json"])
    (report,) = json.loads(capsys.readouterr().out)
    assert status == explained == len(faults) and result["parity"] and result["launches"] != "eager"
    assert [[kind for kind in x["faults"] if kind not in ("slow", "fallback")] for x in (result, report)] == [
        faults
    ] * 2
    assert name != "Branches" or any(found["steps"] == [3, 6, 8] for found in report["recompiles"])


def test_our_own_classes_may_not_compile_twice(run, monkeypatch):
    def switch_decay_on(scheduler):
        scheduler.optimizer.param_groups[0]["weight_decay"] = 0.1 * (scheduler.last_epoch >= 5)
        return scheduler.base_lrs

    monkeypatch.setattr(torch.optim.lr_scheduler.CosineAnnealingLR, "get_lr", switch_decay_on)
    status, output = run("-k", "adagrad-eps", "--backend", "cpp")
    assert status == 1 and 'actual 1: param_groups[0]["weight_decay"], 0 → 0.1' in output


def test_the_life_of_a_users_table(run, tmp_path):
    table, own = tmp_path / "kernel_counts.json", ("--optimizer", "planted:Plain")
    status, output = run(*own)
    assert status == 1 and "plain [cpp]: missing row: no expected launches, actual 1" in output

    table.write_text('{"z": {"cpp": 7}, "plain-gone": {"cpp": 3}}')
    assert "plain-gone [table]: stale row" in run(*own)[1]
    assert run(*own, "--update")[0] == 0
    rows = [
        '"plain": {"cpp": 1, "triton": 1}',
        '"plain-tensor_lr": {"cpp": 1, "triton": 1}',
        '"z": {"cpp": 7}',
    ]
    written = "{\n  " + ",\n  ".join(rows) + "\n}\n"
    assert table.read_text() == written

    table.write_bytes(b"\xef\xbb\xbf" + written.replace("\n", "\r\n").encode())
    assert run(*own)[0] == 0

    table.write_text(written.replace('"plain": {"cpp": 1, "triton": 1}', '"plain": {"cpp": 5, "triton": 9}'))
    status, output = run(*own, "--backend", "cpp")
    assert status == 1 and "plain [cpp]: launches: expected 5, actual 1" in output
    assert run(*own, "--backend", "cpp", "--update")[0] == 0
    assert counts.read(table)["plain"] == {"cpp": 1, "triton": 9}


def test_a_stale_row_alone_fails(run, tmp_path):
    (tmp_path / "table.json").write_text('{"adam-retired": {"cpp": 1}}')
    assert run("--counts", "table.json", "-k", "retired")[0] == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1 column 1"),
        ("[]", "expected an object"),
        ('{"adam": 1}', "'adam' must be an object"),
        ('{"adam": {"cuda": 1}}', "'adam' has the key 'cuda'"),
        ('{"adam": {"cpp": -1}}', "'adam': 'cpp' must be a count"),
        ('{"adam": {"cpp": true}}', "'adam': 'cpp' must be a count"),
        ('{"adam": {"cpp": "1"}}', "'adam': 'cpp' must be a count"),
        ('{"adam": {}, "adam": {}}', "'adam' appears twice"),
    ],
)
def test_a_malformed_table_is_named_and_left_alone(run, text, message, tmp_path):
    (tmp_path / "table.json").write_text(text)
    status, output = run("--counts", "table.json", "--update")
    assert status == 2 and message in output and "table.json" in output
    assert (tmp_path / "table.json").read_text() == text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-k nothing", "no config matches"),
        ("--counts absent.json", "does not exist"),
        ("--junit no/such/folder.xml", "cannot write"),
        ("--counts t.json --update --json t.json", "would overwrite"),
        ("--optimizer planted:Absent", "cannot import planted:Absent"),
        ("--optimizer planted:sgd", "not an Optimizer class"),
        ("--optimizer planted:NeedsRate", "cannot construct planted:NeedsRate"),
        ("--arg lr=1", "goes with --optimizer"),
    ],
)
def test_bad_usage(run, arguments, message):
    status, output = run(*arguments.split())
    assert status == 2 and message in output


def test_constructor_arguments(run):
    assert run("--optimizer", "planted:NeedsRate", "--arg", "lr=0.1", "--backend", "cpp", "--update")[0] == 0


@pytest.mark.parametrize("backend", counts.BACKENDS)
def test_stock_is_measured_into_a_table_of_its_own(run, backend, tmp_path):
    shipped = counts.SHIPPED.read_bytes()
    status, _ = run("--stock", "-k", "sgd-momentum-dampening", "--backend", backend, "--update", "--json")
    (result,) = json.loads(run.captured.out)["results"]
    assert status == 1 and result["graph_breaks"] > 0, result  # stock breaks its graph on purpose
    assert result["parity"] is (True if backend == "cpp" else None)
    assert result["launches"] == 1 if backend == "cpp" else result["launches"] >= 1
    assert counts.read(tmp_path / "stock_kernel_counts.json") == {
        result["config"]: {backend: result["launches"]}
    }
    assert counts.SHIPPED.read_bytes() == shipped


def test_aten_ops_count_and_views_do_not():
    x = torch.ones(2, 3)
    with count_launches() as launches:
        x.view(6).add_(1)
        x.reshape(6).to(torch.float32)
        x.t().contiguous()
    assert launches.aten == ["aten::add_", "aten::clone"]


@pytest.mark.parametrize(("path", "expected"), [("foreach", 0), ("compiled", 1), ("triton", 2)])
def test_the_suites_quick_count_sees_the_same_kernels(path, expected):
    pair = Pair("Adam", path)
    full = pair.step()
    with count_kernels() as quick:
        pair.ours.step()
    assert quick.kernels == full.kernels == expected


@pytest.mark.gpu
@pytest.mark.parametrize("config", RULE_CONFIGS, ids=lambda config: config.name)
def test_counts_are_what_the_gpu_profiler_sees(config):
    import optim_compile as oc

    problem = ToyProblem(device="cuda")
    trial = problem.trial(lambda params: oc.compile(config.cls(params, **config.arguments("cuda"))))
    trial.train(STEPS)
    with (
        trial.next_step(follow_schedule=False) as step,
        torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile,
    ):
        step()
        torch.cuda.synchronize()
    on_device = [
        event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA
    ]
    kernels = [name for name in on_device if not name.startswith(("Memcpy", "optim_compile::", "Optimizer."))]
    assert len(kernels) == counts.read(counts.SHIPPED)[config.name]["triton"], kernels
