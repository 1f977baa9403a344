"""The kernel cache and the compiler, when things go wrong. Most cases need a process of their own."""

import json
import os
import textwrap

import pytest
from support import run_python
from warm_python import run_together, run_warm

SCRIPT = textwrap.dedent("""
    import json, sys, warnings
    import torch
    import optim_compile as oc
    from optim_compile.testing import count_launches

    params = [torch.nn.Parameter(torch.ones(3, dtype=dtype)) for dtype in (torch.float32, torch.float64)]
    optimizer = oc.SGD(params, lr=0.25, fused=True)
    with warnings.catch_warnings(record=True) as caught, count_launches() as launches:
        warnings.simplefilter("always")
        for _ in range(3):
            for param in params:
                param.grad = torch.ones_like(param)
            optimizer.step()
    assert [param.tolist() for param in params] == [[0.25] * 3] * 2
    print(json.dumps({
        "kernels": launches.kernels,
        "warnings": [str(w.message) for w in caught if w.category is oc.FallbackWarning],
        "traced": "torch._inductor.lowering" in sys.modules,
    }))
""")
CLEAN = {"kernels": 6, "warnings": []}


def train(cache, **variables):
    return json.loads(run_warm(SCRIPT, OPTIM_COMPILE_CACHE=str(cache), **variables))


def test_a_warm_start_traces_nothing_and_damage_is_repaired(tmp_path):
    assert train(tmp_path) == CLEAN | {"traced": True}
    # A new interpreter has another hash seed and other addresses, and no key may depend on those.
    fresh = run_python(SCRIPT, env=os.environ | {"OPTIM_COMPILE_CACHE": str(tmp_path)})
    assert json.loads(fresh.stdout) == CLEAN | {"traced": False}
    assert (tmp_path / "kernels").stat().st_mode & 0o777 == 0o700
    first, second = sorted((tmp_path / "kernels").glob("*.so"))
    size = first.stat().st_size
    for damaged in (first, second.with_suffix(".json")):
        damaged.write_bytes(damaged.read_bytes()[:1000])
    assert train(tmp_path) == CLEAN | {"traced": True}
    assert first.stat().st_size == size
    assert train(tmp_path) == CLEAN | {"traced": False}


def test_eight_processes_share_one_cold_cache(tmp_path):
    results = list(map(json.loads, run_together([SCRIPT] * 8, OPTIM_COMPILE_CACHE=str(tmp_path))))
    builders = [result.pop("traced") for result in results]
    assert results == [CLEAN] * 8
    assert 1 <= sum(builders) <= 2  # each of the two kernels is built once


@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-such-c++", "no C++ compiler was found"), ("false", "failed")]
)
def test_without_a_working_compiler_the_step_is_eager(compiler, cause, tmp_path):
    result = train(tmp_path, CXX=compiler)
    assert result["kernels"] == 0
    assert len(result["warnings"]) == 1 and cause in result["warnings"][0]


@pytest.mark.parametrize("fault", ["unwritable", "open to others"])
def test_without_a_usable_cache_the_kernel_still_runs(fault, tmp_path):
    if fault == "unwritable":
        (tmp_path / "kernels").write_text("a file in the folder's place stops even root")
    else:
        (tmp_path / "kernels").mkdir()
        (tmp_path / "kernels").chmod(0o777)
    result = train(tmp_path)
    assert result["kernels"] == 6
    assert len(result["warnings"]) == 1 and "cannot use the kernel cache" in result["warnings"][0]
    assert not list(tmp_path.rglob("*.so"))
