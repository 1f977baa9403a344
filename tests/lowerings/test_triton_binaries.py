"""What Triton makes of our kernels for each kind of card. Building needs no card."""

import re
import subprocess
from unittest import mock

import pytest
import torch
import triton
from support import (
    SUPPORTED_CONFIGS,
    every_optimizer,
    fullest_config,
    make_params,
    set_grads,
    with_decay_groups,
)
from triton.backends.compiler import GPUTarget
from unruled import UNRULED

import optim_compile as oc
from optim_compile.lowerings.ir.program import Domain
from optim_compile.lowerings.ir.table import Shape
from optim_compile.lowerings.triton.layout import FINISH_OUTPUTS, FOLD_LANES, Count
from optim_compile.runtime import cards, triton_backend
from optim_compile.runtime.interpreter import Interpreter
from optim_compile.tools.harness.checks import compiled_trial

TARGETS = {
    **{f"sm_{arch}": GPUTarget("cuda", arch, 32) for arch in (80, 90, 100)},
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
every_target = pytest.mark.parametrize("target", TARGETS)
OPTIONS = {"max_grad_norm": 1.0, "ema_decay": 0.9, "state_dtype": torch.bfloat16, "stochastic_rounding": True}


def binaries(target, take_steps):
    """Those of every module that the steps launch, which the interpreter runs."""
    built = []

    class Building(Interpreter):
        def build(self, *module):
            built.extend(cards.compile_for(TARGETS[target], *module))
            return super().build(*module)

    with mock.patch.dict(triton_backend.CARDS, {torch.device("cpu"): Building(torch.device("cpu"))}):
        take_steps()
    assert built
    for binary in built:
        code = binary.asm["amdgcn" if target == "gfx942" else "ptx"]
        assert target in code and binary.asm["hsaco" if target == "gfx942" else "cubin"]
        assert not re.search(r"\b(atom|red)\.|_atomic_", code)  # Their order would change the bits.
    return built


def of_step(target, cls, arguments=(), dtype=torch.float32, params=None, **options):
    params = params or make_params(dtype=dtype)
    optimizer = oc.compile(cls(with_decay_groups(params), **dict(arguments)), backend="triton", **options)
    set_grads(params, 0)
    return binaries(target, optimizer.step)


def registers_and_spills(binary, tmp_path):
    if "amdgcn" in binary.asm:
        patterns, text = (r"\.vgpr_count: +(\d+)", r"\.vgpr_spill_count: +(\d+)"), binary.asm["amdgcn"]
    else:
        (cubin := tmp_path / "kernel.cubin").write_bytes(binary.asm["cubin"])
        text = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
        patterns = r"REG:(\d+)", r"STACK:(\d+)"
    return [int(re.search(pattern, text)[1]) for pattern in patterns]


def converted_sizes(binary):
    return {int(size) for size in re.findall(r"convert_layout .*?tensor<(\d+)x", binary.asm["ttgir"])}


def doubles_for_each_point(binary):
    """The loops that compute in float64, apart from those that read such numbers."""
    loops = re.findall(r"^( +)\} do \{\n(.*?)^\1\}", binary.asm["ttgir"], re.DOTALL | re.MULTILINE)
    assert loops or "element_loop" not in binary.name
    return [body for _, body in loops if "xf64" in body and "x!tt.ptr<f64>" not in body]


@every_target
def test_the_loops_of_adamw_are_lean(target, tmp_path):
    norm, _, update = of_step(target, torch.optim.AdamW, max_grad_norm=1.0)
    for binary in (norm, update):
        registers, spills = registers_and_spills(binary, tmp_path)
        assert registers <= 64 and spills == 0
        assert not converted_sizes(binary) and not doubles_for_each_point(binary)
    assert "f64" not in update.asm["ttgir"].replace("ptr<f64>", "")


@pytest.mark.one_in(11)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@every_optimizer
def test_the_element_loop_moves_16_bytes_at_once(name, dtype, tmp_path):
    config, (param,) = fullest_config(name), make_params([(8,)], dtype)
    optimizer = oc.compile(config.cls([param], **config.arguments()), backend="triton")
    set_grads([param], 0)
    *_, loop = binaries("sm_90", optimizer.step)
    written = [param, *(x for x in optimizer.state[param].values() if x.shape == param.shape)]
    widest = max(x.element_size() for x in written)
    vectors = sum(x.element_size() == widest for x in written) * (2 if widest == 8 else 1)
    of_grad = (param.element_size() == widest) * (2 if widest == 8 else 1)
    ptx = loop.asm["ptx"]
    loads, stores = (len(re.findall(rf"{op}\.global\S*\.(v4\.b32|v2\.b64)", ptx)) for op in ("ld", "st"))
    assert (loads, stores) == (vectors + of_grad, vectors)
    assert not re.search(r"(div|sqrt)\.(full|approx)\S*f32", ptx)
    assert registers_and_spills(loop, tmp_path)[1] == 0 and not converted_sizes(loop)
    assert not doubles_for_each_point(loop)


def channels_last():
    return [torch.nn.Parameter(torch.randn(4, 3, 2, 2).to(memory_format=torch.channels_last))]


STAGED = {
    "options": lambda target: of_step(target, torch.optim.AdamW, **OPTIONS),
    "packed": lambda target: of_step(
        target,
        torch.optim.AdamW,
        params=make_params([(64, 64)], torch.bfloat16),
        state_dtype=torch.int8,
        master_weights=True,
    ),
    "lamb": lambda target: of_step(target, oc.Lamb, {"caution": True}),
    "adafactor": lambda target: of_step(target, oc.Adafactor),
    "channels_last": lambda target: of_step(target, oc.Adafactor, params=channels_last()),
}


@pytest.mark.one_in(4)
@every_target
@pytest.mark.parametrize("name", STAGED)
def test_kernels_that_reduce_are_lean(name, target, tmp_path):
    for binary in STAGED[name](target):
        assert (
            max(converted_sizes(binary), default=0) <= FINISH_OUTPUTS
        )  # These are scales, or a fold's totals.
        assert not doubles_for_each_point(binary)
        assert registers_and_spills(binary, tmp_path)[1] == 0


@pytest.mark.slow
@every_target
@pytest.mark.parametrize("config", [*SUPPORTED_CONFIGS, *UNRULED], ids=lambda config: config.name)
def test_every_kernel_builds(config, target):
    trial = compiled_trial(lambda params: config.cls(params, **config.arguments()), config.problem, "triton")
    assert binaries(target, lambda: trial.train(3))


@pytest.mark.parametrize("target", [Domain.ROW, Domain.COLUMN])
@pytest.mark.parametrize(
    "shape",
    [Shape(1, 50257, 768), Shape(1, 768, 50257), Shape(512 * 512, 3, 3), Shape(1, 8, 1 << 20)],
    ids=str,
)
def test_a_reduction_along_an_axis_fills_a_card(shape, target):
    lanes = Count("lanes", Domain.ELEMENT, target).in_shape(shape)
    programs = Count("lanes", Domain.ELEMENT, target, FOLD_LANES).in_shape(shape)
    assert programs >= 132  # An H100 has that many processors.
    assert lanes > 0.99 * programs * FOLD_LANES
