"""Rules other than the shipped ones: the ops that they may use, and what happens when they overstep."""

import pytest
import torch
from support import assert_same, device_of, every_backend, make_params, params_of, set_grads, step_checked
from torch.utils._python_dispatch import TorchDispatchMode

import optim_compile as oc
from optim_compile.optimizers.base import RuleOptimizer
from optim_compile.rules.ops import where
from optim_compile.rules.rule import Buffer, Counter, Rule


def optimizer_with(update, path, key="moment"):
    class Custom(RuleOptimizer):
        rule = Rule(update, scalars=("lr", "beta"), state=(Counter("step"), Buffer(key, 0.5)))

    params = make_params([(3000,), (2, 3)], device=device_of(path))
    optimizer = Custom(params, {"lr": 0.1, "beta": 0.8, "foreach": path == "foreach"})
    if path in ("for-loop", "foreach"):
        return optimizer
    return oc.compile(optimizer, backend="triton" if path == "triton" else None)


def train(optimizer, path):
    for seed in range(3):
        set_grads(params_of(optimizer), seed)
        step_checked(optimizer, path)
    return optimizer


def foreach_ops(param, grad, state, h):
    state.step += 1
    torch._foreach_lerp_([state.moment], [grad], 1 - h.beta)
    decay = torch._foreach_pow(h.beta, [state.step])[0] if torch.is_tensor(state.step) else h.beta**state.step
    torch._foreach_addcmul_([param], [state.moment], [grad], -h.lr * decay)
    param.addcmul_(grad, grad, value=h.lr)


@every_backend
def test_the_polyfilled_ops_trace_with_tensor_scalars(path):
    expected = train(optimizer_with(foreach_ops, "for-loop"), "for-loop")
    assert_same(train(optimizer_with(foreach_ops, path), path), expected)


EXPRESSIONS = {
    "arithmetic": lambda x, y, s: (2 - x) / (3 + y * y) + s / (1 + x.abs()) - (-y),
    "powers": lambda x, y, s: x**2 + (x.abs() + 1) ** s + s**y + (y * y + 1).rsqrt() + x**3,
    "transcendental": lambda x, y, s: (
        x.exp() + (y.abs() + 1).log() + x.sin() * y.cos() + y.sigmoid() + x.erf()
    ),
    "rounding": lambda x, y, s: x.floor() + y.ceil() + x.sign() + y.relu(),
    "bounds": lambda x, y, s: torch.maximum(x, y) + torch.minimum(x, y * s) + x.clamp(-s, s),
    "logic": lambda x, y, s: (
        where(((x > 0) & ~(y <= s)) | x.isnan(), x, y) + where((x > 0) & (s > 0.5), x, 2.0)
    ),
}


@pytest.mark.parametrize(
    "path", ["foreach", "compiled", "triton", pytest.param("gpu", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("name", EXPRESSIONS)
def test_elementwise_ops(name, path):
    expression = EXPRESSIONS[name]

    def update(param, grad, state, h):
        state.moment = expression(grad, grad * grad - 1, h.beta)
        param.sub_(state.moment, alpha=h.lr)

    expected = train(optimizer_with(update, "for-loop"), "for-loop")
    assert_same(train(optimizer_with(update, path), path), expected, atol=2e-5)


@every_backend
def test_a_state_key_stays_text(path):
    key = "*/ #error\n\"'); import os # é"

    def update(param, grad, state, h):
        param.sub_(getattr(state, key).add_(grad))

    expected = train(optimizer_with(update, "for-loop", key), "for-loop")
    assert_same(train(optimizer_with(update, path, key), path), expected)


@pytest.mark.parametrize(
    ("update", "cause"),
    [
        (lambda param, grad, state, h: param.sub_(grad.flip(0)), "not an elementwise op"),
        (lambda param, grad, state, h: param.sub_(grad * (1 if h.lr > 0.5 else 2)), "cannot be traced"),
        (lambda param, grad, state, h: param.sub_(grad.mul_(2)), "writes to the gradient"),
        (lambda param, grad, state, h: param.sub_(grad / grad.numel()), "shape"),
        (lambda param, grad, state, h: param.sub_(grad * (grad.dim() > 1)), "shape"),
    ],
)
def test_a_rule_that_no_kernel_can_express_runs_eagerly(update, cause):
    expected = train(optimizer_with(update, "for-loop"), "for-loop")
    with pytest.warns(oc.FallbackWarning, match=cause):
        assert_same(train(optimizer_with(update, "compiled"), "for-loop"), expected)


class PassThrough(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, PassThrough, lambda: torch.autocast("cpu"), lambda: torch.device("meta")]
)
def test_a_kernel_builds_under_the_callers_modes(mode, monkeypatch, tmp_path):
    monkeypatch.setenv("OPTIM_COMPILE_CACHE", str(tmp_path))
    ours, expected = (optimizer_with(foreach_ops, path) for path in ("compiled", "for-loop"))
    for optimizer in (ours, expected):
        set_grads(params_of(optimizer), 0)
    with mode():
        step_checked(ours, "compiled")
    expected.step()
    assert_same(ours, expected)
