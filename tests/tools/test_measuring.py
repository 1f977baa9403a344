"""The parameter sets are the real models', and the floor moves what a step must."""

import pytest
import torch
from support import make_params, set_grads

from optim_compile.tools.measuring.floor import floor_of, traffic_of
from optim_compile.tools.measuring.parameter_sets import shapes_of


def gpt2():
    transformers = pytest.importorskip("transformers")
    return transformers.GPT2Model(transformers.GPT2Config())


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("mobilenet", lambda: pytest.importorskip("torchvision").models.mobilenet_v3_small()),
        ("resnet50", lambda: pytest.importorskip("torchvision").models.resnet50()),
        ("gpt2", gpt2),
    ],
)
def test_the_shapes_are_the_real_models(name, make):
    with torch.device("meta"):
        assert shapes_of(name) == [param.shape for param in make().parameters()]


def test_the_floor_counts_what_has_a_gradient():
    params = make_params([(1000,), (50,)])
    optimizer = torch.optim.SGD(params, momentum=0.9)
    set_grads(params[:1], 0)
    optimizer.step()
    traffic = traffic_of(optimizer)
    assert traffic == (4000, 8000) and traffic.total == 20000
    floor = floor_of(traffic, torch.device("cpu"))
    floor()
    assert floor.__defaults__[0].nbytes == pytest.approx(4 * 4000, rel=0.05)  # two sets of gradients
