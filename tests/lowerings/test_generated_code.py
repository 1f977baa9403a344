"""What the C++ back end prints is vectorised, and scalar maths is hoisted."""

import re
import shlex
import subprocess

import pytest
import torch
from support import every_optimizer, fullest_config, make_params, stateful

import optim_compile as oc
from optim_compile.lowerings.ir.stages import Schedule
from optim_compile.rules.precision import variant_for
from optim_compile.rules.transforms import GRAD_SQUARE
from optim_compile.runtime import cpp_backend, cpp_compiler
from optim_compile.step.spec import KernelSpec

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


def spec_of(optimizer, backend, dtype=torch.float32, unscales=False):
    variant = optimizer._stepper.rule.variant_of(optimizer.param_groups[0]).for_parameter(torch.ones(2, 2))
    counters = (torch.float32,) * len(variant.counter_keys)
    return KernelSpec(variant, backend, torch.device("cpu"), dtype, counters, unscales)


def fullest(name):
    config = fullest_config(name)
    return config.cls(make_params(), **stateful(name) | config.arguments())


def assert_vectorised(spec, monkeypatch, tmp_path):
    if "Free Software Foundation" not in subprocess.check_output(
        [*cpp_compiler.command(), "--version"], text=True
    ):
        pytest.skip("reads GCC's report")
    report, schedule = tmp_path / "report", Schedule(spec.lower())
    monkeypatch.setenv("CXX", shlex.join([*cpp_compiler.command(), f"-fopt-info-vec-optimized={report}"]))
    source = cpp_backend.build(schedule, tmp_path / "kernel.so")["source"]
    assert "#include" not in source
    lines = [line.strip() for line in source.splitlines()]
    starts = [at for at, line in enumerate(lines) if line == "for (i64 i = 0; i < n; ++i) {"]
    vectorised = list(map(int, re.findall(r":(\d+):\d+: optimized: loop vectorized", report.read_text())))
    assert len(starts) == len(schedule.loops)
    for start in starts:
        assert any(start <= line <= lines.index("}", start) + 1 for line in vectorised)


@pytest.mark.one_in(4)
@pytest.mark.parametrize("dtype", DTYPES)
@every_optimizer
def test_the_cpp_loop_is_vectorised(name, dtype, monkeypatch, tmp_path):
    assert_vectorised(spec_of(fullest(name), "cpp", dtype), monkeypatch, tmp_path)


def packed_spec(backend, dtype):
    optimizer = oc.AdamW(make_params([(5000,)], dtype), state_dtype=torch.int8, master_weights=True)
    (group,) = optimizer.param_groups
    variant = variant_for(optimizer._stepper.rule.variant_of(group), group["params"][0], None, None)
    return KernelSpec(variant, backend, torch.device("cpu"), dtype, (torch.float32, torch.float64), False)


OPTIONS = {"max_grad_norm": 1.0, "ema_decay": 0.9, "state_dtype": torch.bfloat16, "stochastic_rounding": True}
STAGED = {
    "options": lambda *form: spec_of(oc.AdamW(make_params(), **OPTIONS), *form),
    "packed": packed_spec,
    "norm": lambda *form: STAGED["options"](*form)._replace(total=GRAD_SQUARE),
    "adafactor": lambda *form: spec_of(oc.Adafactor(make_params()), *form),
    "channels_last": lambda *form: STAGED["adafactor"](*form)._replace(is_channels_last=True),
    "lamb": lambda *form: spec_of(oc.Lamb(make_params(), caution=True), *form),
    "sparse": lambda *form: spec_of(oc.SparseAdam(make_params()), *form)._replace(is_sparse=True),
}


@pytest.mark.one_in(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", STAGED)
def test_every_loop_of_a_staged_kernel_is_vectorised(name, dtype, monkeypatch, tmp_path):
    assert_vectorised(STAGED[name]("cpp", dtype), monkeypatch, tmp_path)


def test_bias_corrections_are_hoisted_and_in_float64():
    (stage,) = Schedule(spec_of(oc.RAdam(make_params()), "cpp", torch.bfloat16).lower()).stages
    (loop,) = stage.loops
    assert {value.dtype for value in stage.scalars if value.op == "pow"} == {torch.float64}
    assert "pow" not in {value.op for value in loop.values}
    assert {value.dtype for value in loop.values} == {torch.float32}
