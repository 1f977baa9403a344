"""A sample of `benchmarks/sweep.py`: optimizers that people install."""

import pytest
import torch

import optim_compile as oc
from optim_compile.testing import assert_parity, count_launches

pytest.importorskip("timm", reason="needs the `others` extra")
sweep = pytest.importorskip("sweep")

REPLAYED = [
    *("timm.Lion", "timm.AdaBelief", "timm.Adan", "timm.NAdamLegacy", "timm.Lamb", "timm.Mars"),
    *("pytorch_optimizer.Yogi", "pytorch_optimizer.AdEMAMix", "pytorch_optimizer.Prodigy"),
    *("pytorch_optimizer.LARS", "pytorch_optimizer.Muon", "pytorch_optimizer.GaLore", "lion_pytorch.Lion"),
    *("schedulefree.AdamWScheduleFree", "transformers.Adafactor"),
]
ROUTES = dict.fromkeys(REPLAYED, "replayed") | {"timm.Lookahead": "wrapper", "timm.Adafactor": "deferred"}


@pytest.mark.filterwarnings("ignore::optim_compile.FallbackWarning")
@pytest.mark.parametrize("name", ROUTES)
def test_parity_over_fifty_steps(name):
    result = sweep.examine(sweep.exported()[name])
    assert (result["wrong"], result["route"]) == ([], ROUTES[name]) and result["kernels"] > 0


def test_lion_stays_compiled_with_an_optimizer_for_each_parameter():
    param = torch.nn.Parameter(torch.ones(32, 32))
    optimizer, param.grad = oc.compile(sweep.exported()["timm.Lion"]([param])), torch.ones(32, 32)
    optimizer.step()
    with count_launches() as launches:
        optimizer.step()
    assert launches.kernels == 1


@pytest.mark.parametrize("backend", ["cpp", "triton"])
def test_our_lion_is_the_published_one(backend):
    from lion_pytorch import Lion

    def options(cls):
        return lambda params: cls(params, lr=0.01, weight_decay=0.1)

    assert_parity(options(oc.Lion), reference=options(Lion), backend=backend, dtype=torch.float32)
