"""`explain` names the line of each planted fault, and its rewrite removes the fault."""

import copy
import importlib
import inspect
import json
import random
import re
import time
from html.parser import HTMLParser
from pathlib import Path

import faulty
import numpy
import pytest
import torch
from support import GPU, device_of, make_params, params_of, set_grads, snapshot, step_checked
from torch.nn import Parameter

import optim_compile as oc
from optim_compile.step.rule_stepper import RuleStepper
from optim_compile.testing import assert_parity
from optim_compile.tools.explaining.formatting import listed
from optim_compile.tools.harness import probe

MATRICES = [(5, 3), (4, 6), (2, 3, 4)]

# The kind of each of Dynamo's faults, and what both its rewrite and its cure use.
FOR_DYNAMO = {
    "ItemInBranch": ("break", "torch.where("),
    "TensorInBranch": ("break", "torch.where("),
    "Prints": ("break", "register_step_post_hook"),
    "Logs": ("break", "if not torch.compiler.is_compiling():"),
    "ReadsTheClock": ("break", "register_step_post_hook"),
    "RateInText": ("break", None),
    "CallsStockStep": ("break", "register_step_post_hook"),
    "NumPyOnNumbers": ("recompile", "math.sqrt("),
    "CounterAsIndex": ("recompile", "register_step_pre_hook"),
    "GrowingList": ("recompile", None),
}
# These keep `compile` from replaying a trace, or leave an op to torch.
FOR_COMPILE = {
    "Prints": "register_step_post_hook",
    "NumPyOnTensors": "torch.sign(",
    "MaskedShape": "torch.where(",
    "ReplacesData": "p.copy_(",
    "Flattens": ").sum()",
    "ListOfValues": "p.sub_(",
    "CountsInTheLoop": None,
    "DrawsNoise": "register_step_pre_hook",
}


@pytest.fixture
def without_dynamo(monkeypatch):
    monkeypatch.setattr("optim_compile.tools.explaining.run.is_worth_probing", lambda optimizer: False)


def forced(cls, shapes=MATRICES):
    """Left to itself, `compile` would run a step this small as written."""
    return oc.compile(cls(make_params(shapes)), backend="cpp")


def untimed_faults(report):
    """Kernels may well lose to eager on tensors this small."""
    return [kind for kind in report.faults if kind != "slow"]


def marked_line(cls):
    lines, first = inspect.getsourcelines(cls)
    return next((first + at, line.strip()) for at, line in enumerate(lines) if line.endswith("# fault\n"))


def assert_names_line_and_cure(finding, name, remedy):
    place = finding.location
    assert (place.file, place.line, place.text) == (faulty.__file__, *marked_line(getattr(faulty, name)))
    cure = inspect.getsource(getattr(faulty, f"{name}Cured"))
    assert finding.rewrite and (not remedy or (remedy in finding.rewrite and remedy in cure))


@pytest.mark.parametrize("name", FOR_DYNAMO)
def test_it_names_the_line_of_dynamos_fault_and_the_rewrite_cures(name):
    kind, remedy = FOR_DYNAMO[name]
    report = oc.explain(getattr(faulty, name)(make_params(MATRICES[:2])), steps=3 if kind == "break" else 6)
    (finding,) = report.breaks if kind == "break" else report.endless
    assert report.faults[0] == kind and report.mismatch is None and "\n" not in report.verdict
    assert_names_line_and_cure(finding, name, remedy)
    assert f"faulty.py:{finding.location.line}" in report.verdict.partition("Under Dynamo")[2]
    assert oc.explain(getattr(faulty, f"{name}Cured")(make_params(MATRICES[:2])), steps=6).faults == []


@pytest.mark.parametrize("name", FOR_COMPILE)
def test_it_names_the_line_that_hinders_compile_and_the_rewrite_cures(name, without_dynamo):
    report = oc.explain(forced(getattr(faulty, name)), steps=3)
    (finding,) = report.left_to_torch if name == "Flattens" else [report.refusal]
    assert report.route == ("replayed" if name == "Flattens" else "deferred") and untimed_faults(report) == []
    assert_names_line_and_cure(finding, name, FOR_COMPILE[name])
    assert f"{finding.location}\n" in str(report) and "eagerly" not in report.verdict
    after = oc.explain(forced(getattr(faulty, f"{name}Cured")), steps=3)
    assert (after.route, after.refusal, after.left_to_torch) == ("replayed", None, [])
    assert untimed_faults(after) == [] and len(after.kernels[-1].parameters) == 3


def test_a_refused_step_on_small_tensors_is_a_fallback_from_its_first_step(without_dynamo):
    report = oc.explain(faulty.Prints(make_params()), steps=1)
    assert report.faults == ["fallback"] and report.fallbacks[0].step == 1
    assert report.verdict.startswith("Prints runs 3 of 3 parameters eagerly: it calls `print`")
    assert report.verdict.endswith(f"at faulty.py:{marked_line(faulty.Prints)[0]}.")


def test_it_says_when_kernels_would_lose_unless_the_user_insists(without_dynamo):
    report = oc.explain(faulty.Plain(make_params()))
    assert report.verdict.startswith("Plain runs as written, since kernels would be slower")
    assert report.would_lose and report.faults == [] and not report.kernels
    strict = oc.explain(oc.compile(faulty.Plain(make_params()), strict=True))
    assert strict.kernels and not strict.would_lose


def test_it_describes_a_usual_step_even_if_the_last_was_not_one(without_dynamo):
    report = oc.explain(forced(faulty.PrintsNowAndThen), steps=10)
    assert (report.route, report.refusal.steps) == ("replayed", 1) and "cleanly" not in report.verdict
    assert report.costs["compiled"].launches == 1 and len(report.kernels[0].parameters) == 3


def test_a_step_that_is_traced_anew_each_time_is_followed_until_compile_gives_up(without_dynamo):
    report = oc.explain(forced(faulty.RateAsKey), steps=2)
    assert [found.by for found in report.endless] == ["compile"] and "keeps recompiling" in report.verdict


def test_it_finds_each_break_of_one_loop():
    report = oc.explain(faulty.ManyBreaks(make_params()))
    first = inspect.getsourcelines(faulty.ManyBreaks.update)[1]
    assert [found.location.line - first for found in report.breaks] == [1, 2, 4, 5]


def test_the_example_of_the_manual(tmp_path, monkeypatch):
    """The patch in docs/debugging.md, applied to timm's own file."""
    module = pytest.importorskip("timm.optim.nvnovograd")
    report = oc.explain(oc.compile(module.NvNovoGrad(make_params()), backend="cpp"), steps=2)
    (found,) = report.breaks
    assert report.kernels and untimed_faults(report) == ["break"] and "eagerly" not in report.verdict
    manual = (Path(__file__).parents[2] / "docs/debugging.md").read_text(encoding="utf-8")
    patch = re.search(r"```diff\n(.*?)```", manual, re.DOTALL)[1].splitlines()
    old, new = ("".join(f"{' ' * 16}{line[1:]}\n" for line in patch if line[0] == sign) for sign in "-+")
    assert found.location.text == old.split("\n")[0].strip() and old in inspect.getsource(module)
    (tmp_path / "patched.py").write_text(
        inspect.getsource(module).replace(old, new).replace("from .", "from timm.optim.")
    )
    monkeypatch.syspath_prepend(tmp_path)
    patched = importlib.import_module("patched").NvNovoGrad
    assert oc.explain(patched(make_params()), steps=3).faults == []
    assert_parity(patched, reference=module.NvNovoGrad)


def test_a_value_of_many_parameters_makes_one_line_and_dynamo_sees_two_of_them(monkeypatch):
    seen, call_step = set(), probe._through

    def through(tracer, trial):
        seen.add(len(params_of(trial.optimizer)))
        return call_step(tracer, trial)

    monkeypatch.setattr(probe, "_through", through)
    report = oc.explain(faulty.CounterAsIndex(make_params([(2,)] * 20)))
    (found,) = report.endless
    assert (found.value, found.parameters, found.steps) == ('state[p]["step"]', 20, [3, 4, 5, 6, 7, 8])
    assert found.change.startswith("1 → 2 → 3") and seen == {2}


def test_dynamo_sees_all_parameters_if_a_few_would_miss_a_line():
    (found,) = oc.explain(faulty.BreaksOnOneSize(make_params([(n,) for n in range(2, 9)])), steps=1).breaks
    assert found.location.line == marked_line(faulty.BreaksOnOneSize)[0]


@pytest.mark.parametrize("is_slow", [True, False])
def test_a_step_that_loses_to_eager_once_its_rate_changes_is_not_clean(is_slow, monkeypatch):
    step, rates = RuleStepper.step, [None]

    def stalling(self, optimizer, *args):
        rates.append(optimizer.param_groups[0]["lr"])
        if rates[-1] != rates[-2] and (is_slow or len(rates) % 8 == 0):  # A rare stall is noise.
            time.sleep(0.003)
        return step(self, optimizer, *args)

    monkeypatch.setattr(RuleStepper, "step", stalling)
    report = oc.explain(torch.optim.Adam(make_params()), steps=1)
    assert report.faults == ["slow"] * is_slow
    assert ("is slower compiled than eager" in report.verdict) is is_slow
    assert ("cleanly" in report.verdict) is not is_slow
    report.is_slower, report.costs["compiled"].seconds = False, 1.2 * report.costs["eager"].seconds
    assert "is no quicker compiled than eager" in report.verdict


def test_it_looks_inside_a_wrapper():
    params = [*make_params(), Parameter(torch.ones(4, 6)[:, ::2])]
    optimizer = faulty.Wraps(zip("abcd", params), lambda named: torch.optim.Adam([p for _, p in named]))
    oc.compile(optimizer.inners[1], max_grad_norm=1.0)
    report = oc.explain(optimizer, steps=2)
    assert report.verdict.startswith("Wraps is Python around a set of 2 inner steps, which runs 1 of 4 param")
    assert [found.parameters for found in report.fallbacks] == [["d"]] and report.mismatch is None
    assert sorted(kernel.parameters for kernel in report.kernels) == [["a"], ["a"], ["b", "c"]]
    assert not any(inner.state for inner in optimizer.inners)


def test_dynamos_recompiles_inside_a_wrapper_have_their_own_names():
    class Around(torch.optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, {})
            self.inner = inner

        def step(self):
            self.inner.step()

    (found,) = oc.explain(Around(faulty.CounterAsIndex(make_params([(2,)]))), steps=5).endless
    assert (found.value, found.location.line) == (
        'self.inner.state[p]["step"]',
        marked_line(faulty.CounterAsIndex)[0],
    )


def test_only_the_copy_is_switched_to_training():
    optimizer = faulty.NeedsTrain(make_params())
    before = snapshot(optimizer)
    assert oc.explain(optimizer, steps=1).faults == [] and not optimizer.is_training
    torch.testing.assert_close(snapshot(optimizer), before, rtol=0, atol=0)
    assert_parity(faulty.NeedsTrain)


def test_a_schedule_may_end_before_the_timing_does():
    optimizer = torch.optim.Adam(make_params())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=4)
    assert oc.explain(optimizer, scheduler=scheduler, steps=4).faults == []


def test_a_scheduled_value_has_its_own_name_and_the_schedulers_numbers():
    optimizer = faulty.RateAsKey(make_params())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    report = oc.explain(optimizer, scheduler=scheduler)
    (found,) = report.endless
    assert found.value == 'param_groups[0]["lr"]' and "0.0125 → 0.00625" in found.change


def test_a_flag_of_a_rule_that_changes_is_a_recompile_that_settles():
    class DecayFromStepThree(torch.optim.lr_scheduler.LRScheduler):
        def get_lr(self):
            self.optimizer.param_groups[0]["weight_decay"] = 0.1 * (self.last_epoch >= 2)
            return self.base_lrs

    optimizer = torch.optim.Adam(make_params())
    report = oc.explain(optimizer, scheduler=DecayFromStepThree(optimizer))
    assert [(r.value, r.change, r.steps) for r in report.recompiles] == [
        ('param_groups[0]["weight_decay"]', "0 → 0.1", [3])
    ]
    assert report.faults == []


def test_a_parity_failure_names_the_step_the_tensor_and_the_key(without_dynamo):
    report = oc.explain(faulty.WrongWhenCompiled(zip("abc", make_params())))
    assert (report.mismatch.step, report.mismatch.parameter, report.mismatch.key) == (4, "b", "average")
    assert report.verdict == "WrongWhenCompiled differs from eager at step 4." and "parity" in report.faults


def test_it_says_which_parameters_run_where():
    gaps = Parameter(torch.ones(4, 6)[:, ::2])
    frozen = Parameter(torch.ones(3), requires_grad=False)
    params = [*make_params(), gaps, frozen, *make_params(dtype=torch.bfloat16)]
    report = oc.explain(torch.optim.AdamW(params))
    assert sorted(listed(kernel.parameters) for kernel in report.kernels) == [
        'param_groups[0]["params"][0:3]',
        'param_groups[0]["params"][5:8]',
    ]
    (fallback,) = report.fallbacks
    assert fallback.parameters == ['param_groups[0]["params"][3]'] and "contiguous()" in fallback.rewrite
    assert report.verdict.startswith("AdamW runs 1 of 7 parameters eagerly")


@pytest.mark.parametrize("path", ["compiled", "triton", GPU])
def test_launches_bytes_and_time(path):
    params = make_params([(100, 10)], device=device_of(path))
    optimizer = oc.compile(
        torch.optim.AdamW(params), backend="triton" if path == "triton" else None, max_grad_norm=1.0
    )
    report = oc.explain(optimizer, steps=2)
    ours, eager, floor = report.costs.values()
    assert [kernel.bytes for kernel in report.kernels] == [4000, 7 * 4000] and floor.bytes == 7 * 4000 + 8
    if path != "triton":  # the interpreter copies its arguments
        assert 8 * 4000 <= ours.bytes < 8 * 4000 + 1000 and eager.bytes > 2 * ours.bytes
    assert ours.launches == (2 if path == "compiled" else 3) and eager.launches > 8
    assert all(cost.seconds > 0 for cost in (ours, eager, floor)) and report.faults == []


@pytest.mark.parametrize(
    ("name", "left"), [("MaskedShape", 4000), ("Flattens", 8000), ("MaskedShapeCured", 0)]
)
def test_the_bytes_of_a_step_without_a_rule_include_torchs_ops(name, left, without_dynamo):
    report = oc.explain(forced(getattr(faulty, name), [(1000,)]), steps=2)
    in_kernels, total = sum(kernel.bytes for kernel in report.kernels), report.costs["compiled"].bytes
    assert in_kernels >= 3 * 4000 and total >= in_kernels + left
    assert left or total == pytest.approx(4 * 4000, abs=100)


@pytest.mark.parametrize("name", [*oc.optimizers.__all__])
def test_each_of_our_optimizers_is_clean_before_any_backward_pass(name):
    arguments = {"max_iter": 1} if name == "LBFGS" else {}
    optimizer = getattr(oc, name)(make_params(MATRICES[:2]), **arguments)
    report = oc.explain(optimizer, steps=3)
    assert untimed_faults(report) == [] and report.kernels
    # On two small matrices, those two spend nearly all their time in torch's products either way.
    assert name in ("LBFGS", "Muon") or (report.faults == [] and "compiles cleanly" in report.verdict)
    assert not optimizer.state or name == "Adagrad"
    assert all(param.grad is None for param in params_of(optimizer))


@pytest.mark.parametrize(
    "make", [lambda p: oc.compile(torch.optim.NAdam(p), ema_decay=0.9), faulty.ReplacesData]
)
def test_it_leaves_everything_of_the_users_as_it_was(make, capsys):
    optimizer, calls = make(make_params()), []
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5)
    set_grads(params_of(optimizer), 0)
    optimizer.step()
    optimizer.register_step_post_hook(lambda *_: calls.append("own"))

    def everything():
        tensors = [(p.grad, p._version, p.grad._version, p.data_ptr()) for p in params_of(optimizer)]
        numbers = snapshot(optimizer), tensors, torch.get_rng_state()
        plain = (
            type(optimizer),
            scheduler.state_dict(),
            optimizer.state_dict()["param_groups"],
            random.getstate(),
        )
        return copy.deepcopy((numbers, (*plain, numpy.random.get_state()[1].tolist())))

    before = everything()
    with torch.optim.Optimizer.register_step_pre_hook(optimizer, lambda *_: calls.append("pre")):
        oc.explain(optimizer, scheduler=scheduler, code=True)
    after = everything()
    torch.testing.assert_close(after[0], before[0], rtol=0, atol=0)
    assert after[1] == before[1] and calls == [] and capsys.readouterr().out == ""


def test_the_generated_code_has_the_rules_variable_names():
    (kernel,) = oc.explain(torch.optim.Adam(make_params()), steps=1, code=True).kernels
    assert set(kernel.code) == {"graph", "cpp", "triton"}
    for text in kernel.code.values():
        assert all(
            re.search(rf"\b{name}_\d+ = ", text)
            for name in ("denominator", "second_moment", "lr", "new_param")
        )
    assert re.search(r"denominator_\d+ = add\(t\d+, t\d+\)", kernel.code["graph"])


def test_a_traced_steps_code_has_its_variable_names_and_state_keys(without_dynamo):
    (kernel,) = oc.explain(forced(faulty.FlattensCured), code=True).kernels
    assert re.search(r"overlap_\d+ = ", kernel.code["cpp"])
    assert [(set(loop.reads), loop.writes) for loop in kernel.loops] == [
        ({"param", "grad"}, []),
        ({"param", "grad"}, ["param"]),
    ]


def test_beside_stock_and_without_harm_to_the_users_graphs(graphs):
    optimizer = torch.optim.SGD(make_params([(3,)]), lr=0.1)
    users = torch.compile(oc.SGD(params_of(optimizer)).step)
    users()
    ours, stock = oc.explain(optimizer, stock=True, steps=3).compilations.values()
    assert (ours.graphs, ours.breaks, ours.launches) == (1, 0, 1)
    assert stock.error is None and stock.breaks > 0 and stock.launches >= 1 and stock.seconds > 0
    count = graphs()
    set_grads(params_of(optimizer), 0)
    step_checked(optimizer, "compiled", users)
    assert graphs() == count


class Tags(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.names, self.attributes, self.text = set(), set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.names.add(tag)
        self.attributes.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.text += data


def test_names_and_source_stay_text():
    hostile = "</title><script>alert(1)</script>[bold]\x1b[2J{{ 7 * 7 }}"

    def update(self, p, state, group):
        state[hostile] = p.grad * 2
        if p.dim() == 2:
            p.data = p + (len("<img src=x onerror=alert(1)>"))
        else:
            p.sub_(state[hostile])

    cls = type(hostile, (faulty.Base,), {"update": update})
    report = oc.explain(
        oc.compile(cls((hostile + str(n), p) for n, p in enumerate(make_params())), backend="cpp"),
        steps=2,
        code=True,
    )
    for html in (report.to_html(), report._repr_html_()):
        page = Tags(html)
        assert page.names.isdisjoint({"script", "img", "link"}) and page.attributes.isdisjoint(
            {"src", "href"}
        )
        assert hostile in page.text and "<img src=x onerror=alert(1)>" in page.text
    assert "[bold]\\x1b[2J" in str(report) and "\x1b" not in str(report)
    assert json.loads(report.to_json())["optimizer"] == hostile


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: oc.explain(torch.optim.SGD), TypeError, "Optimizer instance"),
        (lambda: oc.explain(oc.SGD(make_params()), steps=0), ValueError, "steps must be"),
        (lambda: oc.explain(oc.SGD([torch.ones(2)])), ValueError, "no parameter that has or requires"),
        (lambda: oc.explain(oc.SGD(make_params()), scheduler=object()), ValueError, "scheduler of this"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_what_compile_refuses_is_a_fallback():
    optimizer = torch.optim.SGD(make_params())
    optimizer.step = lambda: None
    assert "replaced `step`" in oc.explain(optimizer).fallbacks[0].detail
