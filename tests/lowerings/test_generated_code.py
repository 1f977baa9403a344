"""What the back ends print: vectorised C++, and Triton that builds for a real card."""

import re
import shlex
import subprocess

import pytest
import torch
from support import RULE_CONFIGS, every_optimizer, make_params, stateful
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

import optim_compile as oc
from optim_compile.lowerings.ir.stages import Schedule
from optim_compile.rules.transforms import GRAD_SQUARE
from optim_compile.runtime import cpp_backend, cpp_compiler, triton_backend
from optim_compile.runtime.kernels import locate
from optim_compile.step.spec import KernelSpec

DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]


def spec_of(optimizer, backend, dtype=torch.float32, unscales=False):
    variant = optimizer._stepper.rule.variant_of(optimizer.param_groups[0]).for_parameter(torch.ones(2, 2))
    counters = (torch.float32,) * len(variant.counter_keys)
    return KernelSpec(variant, backend, torch.device("cpu"), dtype, counters, unscales)


def fullest(name):
    """The class's config with the most options."""
    config = max((c for c in RULE_CONFIGS if c.cls.__name__ == name), key=lambda config: len(config.options))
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


OPTIONS = {"max_grad_norm": 1.0, "ema_decay": 0.9, "state_dtype": torch.bfloat16, "stochastic_rounding": True}
STAGED = {
    "options": lambda *form: spec_of(oc.AdamW(make_params(), **OPTIONS), *form),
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


class HopperWithoutACard:
    """Enough of a driver for Triton to compile as it would on an H100."""

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


@pytest.fixture
def sm_90(monkeypatch):
    monkeypatch.setattr(driver, "_active", HopperWithoutACard())


@pytest.mark.one_in(4)
@pytest.mark.parametrize("card", ["sm_90", pytest.param(None, marks=pytest.mark.gpu, id="this card")])
@pytest.mark.parametrize("dtype", DTYPES)
@every_optimizer
def test_triton_builds_with_16_byte_accesses(name, dtype, card, request):
    if card:
        request.getfixturevalue(card)
    spec = spec_of(fullest(name), "triton", dtype, unscales=dtype == torch.float16)
    artifact, manifest = locate(spec, "triton")
    _, binaries = triton_backend.compile_for_gpu(artifact, manifest)
    assert set(binaries) == {"element_loop_0", *["prepare_0"] * (name != "SGD")}
    assert all(binary.asm["cubin"] for binary in binaries.values())
    ptx = binaries["element_loop_0"].asm["ptx"]
    assert not card or ".target sm_90" in ptx

    grad, *written = (
        2048 * item.dtype.itemsize // (16 * 32 * triton_backend.NUM_WARPS)
        for item in spec.inputs()
        if item.domain
    )
    loads, stores = (len(re.findall(rf"{op}\.global\S*\.(v4\.b32|v2\.b64)", ptx)) for op in ("ld", "st"))
    assert (loads, stores) == (sum(written) + grad, sum(written) + grad * spec.unscales)
    assert not re.search(r"(div|sqrt)\.(full|approx)\S*f32", ptx)


@pytest.mark.one_in(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", STAGED)
def test_staged_triton_builds_without_atomics(name, dtype, sm_90):
    _, binaries = triton_backend.compile_for_gpu(*locate(STAGED[name]("triton", dtype), "triton"))
    assert all(binary.asm["cubin"] for binary in binaries.values())
    for label, binary in binaries.items():
        assert not re.search(r"\b(atom|red)\.", binary.asm["ptx"])  # their order would change the bits
        if label.startswith("element_loop") and name not in ("sparse", "channels_last"):
            assert re.search(r"ld\.global\S*\.v4\.b32", binary.asm["ptx"])


def test_bias_corrections_are_hoisted_and_in_float64():
    (stage,) = Schedule(spec_of(oc.RAdam(make_params()), "cpp", torch.bfloat16).lower()).stages
    (loop,) = stage.loops
    assert {value.dtype for value in stage.scalars if value.op == "pow"} == {torch.float64}
    assert "pow" not in {value.op for value in loop.values}
    assert {value.dtype for value in loop.values} == {torch.float32}


@pytest.mark.parametrize("found_inf", [0.0, 1.0])
@pytest.mark.parametrize("name", ["SGD", "Adam"])
def test_the_triton_kernels_skip_on_a_flag_that_only_the_device_knows(name, found_inf):
    param = torch.nn.Parameter(torch.ones(3000))
    param.grad = torch.ones(3000)
    optimizer = oc.compile(getattr(oc, name)([param]), backend="triton")
    optimizer.step()
    before = [param.detach().clone(), *(value.clone() for value in optimizer.state.get(param, {}).values())]
    scalars = [*optimizer.rule.scalars_of(optimizer.param_groups[0], {}), 0.0, 1.0]
    (bucket,) = optimizer._stepper.kernel_path.plan.active
    bucket.bind(optimizer._stepper.work(optimizer))
    bucket.launch.run(scalars, torch.tensor(found_inf))
    after = [param, *optimizer.state.get(param, {}).values()]
    assert [old.equal(new) for old, new in zip(before, after)] == [bool(found_inf)] * len(before)
