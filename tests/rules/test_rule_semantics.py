"""A rule means what its Python says, on every path. The fuzzer beside this covers mixtures."""

import itertools
import math
import os
import random
import time
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy
import pytest
import torch
from support import GPU, device_of, run_python, step_checked
from torch.nn import Parameter
from warm_python import run_warm

import optim_compile as oc

PATHS = ["for-loop", "foreach", "compiled", "triton", GPU]
every_path = pytest.mark.parametrize("path", PATHS)


def optimizer_for(rule, path, dtype=torch.float32, lr=0.5, **options):
    if not isinstance(rule, oc.Rule):
        rule = oc.Rule(rule, scalars=("lr",), state=(oc.Counter("step"), oc.Buffer("a"), oc.Buffer("b", 2.0)))
    params = [Parameter(torch.ones(2, size, dtype=dtype, device=device_of(path))) for size in (3, 4, 3)]
    for param in params:
        param.grad = torch.full_like(param, 0.25)
    cls = type("Custom", (oc.RuleOptimizer,), {"rule": rule})
    optimizer = cls(params, {"lr": lr, "foreach": path == "foreach"}, **options)
    is_eager = path in ("for-loop", "foreach")
    return optimizer if is_eager else oc.compile(optimizer, backend="triton" if path == "triton" else None)


def value_of(optimizer, key=None):
    """The one value that all elements of all parameters, or of one key of their state, have."""
    params = optimizer.param_groups[0]["params"]
    tensors = [param if key is None else optimizer.state[param][key] for param in params]
    (value,) = {x for tensor in tensors for x in tensor.flatten().tolist()}
    return value


def after(rule, path, steps=1, **arguments):
    optimizer = optimizer_for(rule, path, **arguments)
    for _ in range(steps):
        step_checked(optimizer, path)
    return optimizer


@every_path
@pytest.mark.parametrize("options", [{}, {"state_dtype": torch.float32, "max_grad_norm": 100.0}], ids=str)
def test_an_assignment_takes_the_value_at_that_line(options, path):
    def update(param, grad, state, h):
        old = state.b
        state.a, state.b = state.b, state.a  # 2, 0
        state.b = oc.where(state.is_new, param, state.b)  # 1
        param.add_(old)  # 3
        state.b.mul_(5)
        chosen = oc.where(h.lr > 0, grad, param).add_(1)  # 1.25, and the gradient stays
        state.a = grad
        state.a += chosen

    optimizer = after(update, path, **options)
    assert [value_of(optimizer, key) for key in (None, "a", "b")] == [3, 1.5, 5]
    assert optimizer.param_groups[0]["params"][0].grad.unique().tolist() == [0.25]


@every_path
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_a_rule_sees_the_dtypes_that_torch_gives(dtype, path):
    def sizes(param, grad, buffer, lr):
        tensors = (param, grad * lr, buffer.sqrt(), grad.float() + param, grad.sum() * lr, (grad > 0) * lr)
        answers = [torch.finfo(x.dtype).bits for x in tensors]
        answers += (
            grad.element_size(),
            grad.is_floating_point(),
            (grad > 0).is_floating_point(),
            grad.is_sparse,
        )
        return [*answers, param.device.type == device_of(path), torch.zeros((), device=grad.device).itemsize]

    seen = []

    def update(param, grad, state, h):
        seen.append(sizes(param, grad, state.a, h.lr))
        param.sub_(torch.finfo(grad.dtype).eps)

    optimizer = after(update, path, dtype=dtype)
    plain = torch.ones(2, dtype=dtype, device=device_of(path))
    assert seen and all(answers == sizes(plain, plain, plain, 0.5) for answers in seen)
    assert value_of(optimizer) == 1 - torch.finfo(dtype).eps


@every_path
def test_half_precision_rounds_and_copies_where_eager_does(path):
    def kahan(param, grad, state, h):
        param.float().zero_()  # a copy, for bfloat16
        state.a.data.add_(grad, alpha=2**-8)
        new = param + state.a
        state.a.sub_(new - param)
        param.copy_(new)
        state.b = (torch.full_like(grad, 0.1) == 0.1) + (grad / 0).nan_to_num() / torch.finfo(grad.dtype).max

    optimizer = after(kahan, path, steps=16, dtype=torch.bfloat16)
    assert value_of(optimizer) == 1 + 16 * 2**-10 and value_of(optimizer, "b") == 2


@every_path
@pytest.mark.parametrize("source", ["a scalar", "a float32 buffer"])
def test_no_nan_is_lost_in_rounding(source, path):
    def update(param, grad, state, h):
        param.copy_((grad * h.lr if source == "a scalar" else state.wide.to(grad.dtype)) + 1)

    nan = torch.tensor(-1).view(torch.float64)  # all its bits are set
    state = (oc.Buffer("wide", dtype=lambda _: torch.float32),)
    optimizer = after(oc.Rule(update, scalars=("lr",), state=state), path, dtype=torch.bfloat16)
    optimizer.param_groups[0]["lr"] = nan.item()
    for own in optimizer.state.values():
        own["wide"].view(torch.int32).fill_(-1)
    step_checked(optimizer, path)
    assert all(param.isnan().all() for param in optimizer.state)


@every_path
def test_a_complex_parameter_is_known_by_its_dtype(path):
    def update(param, grad, state, h):
        param.mul_(3 if state.param_dtype.is_complex else 2)

    assert value_of(after(update, path, dtype=torch.complex64)) == 3


SCALAR_MATHS = [
    lambda step, lr: (step > 0) + (step > 1) - (lr > 1),
    lambda step, lr: 0.1 ** (1.0 * ((step > 0) + (step > 1))),
    lambda step, lr: (step > 0) * 0.1 + (lr > 0) / 3,
    lambda step, lr: -(step > 0) + ~((step > 1) + 0),
    lambda step, lr: (step % 2 == 0) + -step % 3 + step // -3 + 7.5 % lr,
    lambda step, lr: (98 / (step * 49) == 1) + (step * 49 / 98 == 1) + (3**step == 9),
    lambda step, lr: math.floor(step * 0.7) + math.ceil(lr) + abs(1 - step),
    lambda step, lr: oc.where(step > 1, 0.1, 0.2) + oc.where(step - 2, 0.3, lr) + oc.at_most(True, step),
    lambda step, lr: numpy.float64(0.1) * step + (numpy.float32(1.5) < step) * lr,
]


@every_path
def test_scalars_compute_as_python_does(path):
    keys = [f"result{number}" for number in range(len(SCALAR_MATHS))]

    def update(param, grad, state, h):
        state.step += 1
        for key, maths in zip(keys, SCALAR_MATHS):
            setattr(state, key, maths(state.step, h.lr))

    state = (oc.Counter("step"), *(oc.Counter(key, dtype=torch.float64) for key in keys))
    optimizer = after(oc.Rule(update, scalars=("lr",), state=state), path, steps=2)
    expected = [maths(2.0, 0.5) for maths in SCALAR_MATHS]
    assert [value_of(optimizer, key) for key in keys] == pytest.approx(expected, rel=1e-13)


@every_path
def test_totals_count_each_parameter_and_read_counters_as_numbers(path):
    totals = {
        "count": lambda *_: 1,
        "young": lambda p, g, state, h: (state.step < 1) + (state.step < 2) + h.lr,
    }

    def update(param, grad, state, h):
        param.fill_(h.count * 100 + h.young)

    rule = oc.Rule(update, scalars=("lr",), state=(oc.Counter("step"),), totals=totals)
    assert value_of(after(rule, path)) == 307.5


@every_path
@pytest.mark.parametrize("kind", [numpy.float64, numpy.float32, numpy.int64])
def test_a_numpy_hyperparameter_is_a_python_number(kind, path):
    def update(param, grad, state, h):
        param.sub_(numpy.float32(2) * grad * oc.where(h.lr > 0, (h.lr > 0) + (h.lr > 1), 0))

    assert value_of(after(update, path, lr=kind(2))) == 0


@pytest.mark.parametrize("path", ["for-loop", "compiled"])
@pytest.mark.parametrize(
    "ask",
    [
        lambda param: getattr(param, "scale", 1.0),
        lambda param: SCALES.get(param, 1.0),
        lambda param: 1.0 + 2 * param.requires_grad,
        lambda param: 1.0 + 2 * (not param.is_contiguous()),
        lambda param: param.nbytes / 8,
        lambda param: swallowing(lambda: float(param.sum()) / 2),
    ],
)
def test_what_only_one_parameter_can_answer_is_asked_of_it(ask, path):
    class Asks(oc.RuleOptimizer):
        rule = oc.Rule(lambda param, grad, state, h: param.mul_(ask(param)), scalars=())

    param = Parameter(torch.ones(2, 3).T)
    param.grad, param.scale, SCALES[param] = torch.ones_like(param), 3.0, 3.0
    optimizer = Asks([param], {"fused": path == "compiled"})
    with pytest.warns(oc.FallbackWarning) if path == "compiled" else torch.no_grad():
        optimizer.step()
    assert param.unique().tolist() == [3]


SCALES = {}


@pytest.mark.parametrize(
    "update",
    [
        lambda param, grad: param[:10].sub_(1),
        lambda param, grad: param.sub_(grad.softmax(1)),
        lambda param, grad: param.sub_(torch.nn.functional.mse_loss(param, grad)),
        lambda param, grad: param.sub_(torch.std_mean(grad)[1]),
    ],
)
def test_the_traced_shape_leaks_into_no_kernel(update):
    class Shaped(oc.RuleOptimizer):
        rule = oc.Rule(lambda param, grad, state, h: update(param, grad), scalars=())

    param, grad = Parameter(torch.randn(12, 4)), torch.randn(12, 4)
    param.grad, expected = grad, param.detach().clone()
    update(expected, grad)
    with pytest.warns(oc.FallbackWarning):
        Shaped([param], {"fused": True}).step()
    assert param.equal(expected)


def swallowing(question):
    try:
        return question()
    except Exception:
        return 1.0


@dataclass
class Config:
    generators: dict


class Holder:
    generator = numpy.random.RandomState()


CONFIG = Config(
    {"numpy": [numpy.random.default_rng()], "python": random.Random(), "torch": torch.Generator()}
)
NOISE = SimpleNamespace(draw=CONFIG.generators["python"].random)


def imports_and_draws(grad):
    from random import uniform

    return uniform(0, 1)


DRAWS = {
    "torch": lambda grad: torch.randn_like(grad),
    "torch, one number": lambda grad: torch.rand(()).item(),
    "torch, in place": lambda grad: grad.clone().uniform_(),
    "torch, dropout": lambda grad: torch.nn.functional.dropout(grad),
    "torch, own": lambda grad: torch.rand((), generator=CONFIG.generators["torch"]),
    "python": lambda grad: random.gauss(0, 1),
    "python, a rare branch": lambda grad: 1 + (random.random() < 1e-9),
    "python, imported inside": imports_and_draws,
    "python, own": lambda grad: NOISE.draw(),
    "numpy": lambda grad: numpy.random.randn(),
    "numpy, own": lambda grad: CONFIG.generators["numpy"][0].random(),
    "numpy, of a class": lambda grad: Holder().generator.randn(),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_rule_with_noise_draws_what_eager_draws(name):
    def run(path):
        for seed in (torch.manual_seed, random.seed, numpy.random.seed, Holder.generator.seed):
            seed(0)
        generators = CONFIG.generators
        generators["python"].seed(0), generators["torch"].manual_seed(0)
        generators["numpy"][0] = numpy.random.default_rng(0)
        optimizer = optimizer_for(lambda param, grad, state, h: param.add_(DRAWS[name](grad)), path)
        for _ in range(3):
            optimizer.step()
        return optimizer.param_groups[0]["params"], [draw(torch.ones(3)) for draw in DRAWS.values()]

    with pytest.warns(oc.FallbackWarning, match="random numbers"):
        actual = run("compiled")
    torch.testing.assert_close(actual, run("for-loop"), rtol=0, atol=0)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: numpy.random.default_rng().random() < 2,
        lambda: random.Random().random(),
        lambda: random.SystemRandom().random() < 2,
        lambda: int.from_bytes(os.urandom(6), "big"),
        time.perf_counter,
        itertools.count().__next__,
    ],
)
def test_what_changes_from_call_to_call_is_not_frozen(draw):
    optimizer = optimizer_for(lambda param, grad, state, h: param.fill_(draw()), "compiled")
    with pytest.warns(oc.FallbackWarning, match="random numbers|something else at each call"):
        step_checked(optimizer, "for-loop")


def test_a_generator_that_is_not_drawn_from_costs_no_kernel():
    assert value_of(after(lambda param, *_: param.mul_(len(CONFIG.generators)), "compiled")) == 3


@pytest.mark.parametrize("options", [{}, {"ema_decay": 0.5}], ids=str)
def test_each_new_optimizer_gets_the_kernel_of_what_its_rule_computes_now(options):
    settings = {}
    rule = replace(oc.SGD.rule, update=lambda param, *_: param.mul_(settings["scale"]))

    class Scaled(oc.SGD):
        pass

    Scaled.rule = rule
    for settings["scale"] in (2.0, 7.0, 2.0):
        param = Parameter(torch.ones(3))
        param.grad = torch.ones(3)
        step_checked(Scaled([param], fused=True, **options), "fused")
        assert param.tolist() == [settings["scale"]] * 3


def test_the_disk_cache_goes_by_what_a_rule_computes(tmp_path):
    script = """
        import os, torch, optim_compile as oc
        class Scaled(oc.RuleOptimizer):
            rule = oc.Rule(lambda param, *_: param.mul_(float(os.environ["SCALE"])), scalars=())
        for os.environ["SCALE"] in {}:
            param = torch.nn.Parameter(torch.ones(1))
            param.grad = torch.ones(1)
            oc.compile(Scaled([param], {{}}), strict=True).step()
            assert param.item() == float(os.environ["SCALE"])
    """
    run_warm(script.format(["2"]), OPTIM_COMPILE_CACHE=str(tmp_path))
    run_python(script.format(list("3232")), env=os.environ | {"OPTIM_COMPILE_CACHE": str(tmp_path)})
    assert len(list(tmp_path.rglob("*.so"))) == 2


def _by_shape(param, grad, state, h):
    param.sub_(grad, alpha=h.lr if param.shape[-1] == 3 else 0)


def _by_value(param, grad, state, h):
    if grad.sum() > 1.5:
        param.sub_(grad)


@pytest.mark.parametrize(
    "rule",
    [
        _by_shape,
        _by_value,
        lambda param, grad, state, h: param.add_(random.random()),
        lambda param, grad, state, h: param.add_(torch.rand(())),
    ],
)
def test_foreach_calls_a_rule_for_each_parameter_if_it_branches_or_draws(rule):
    random.seed(0)
    torch.manual_seed(0)
    params = after(rule, "foreach").param_groups[0]["params"]
    random.seed(0)
    torch.manual_seed(0)
    for param in params:
        expected = torch.ones_like(param)
        rule(expected, param.grad, None, SimpleNamespace(lr=0.5))
        assert torch.equal(param, expected)


@every_path
def test_a_numpy_array_of_one_number_is_a_hyperparameter(path):
    optimizer = after(lambda param, grad, state, h: param.sub_(grad, alpha=h.lr), path, lr=numpy.array(0.5))
    assert value_of(optimizer) == 0.875
