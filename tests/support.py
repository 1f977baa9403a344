"""Shared by the tests: the ways to run an optimizer, and a pair of optimizers stepped side by side."""

import inspect
import math
import shutil
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.nn import Parameter
from torch.nn.utils import clip_grad_norm_
from torch.profiler import record_function

import optim_compile as oc
from optim_compile.runtime import cpp_compiler
from optim_compile.runtime.backend import COMPILE_RANGE, LAUNCH_RANGES
from optim_compile.tools.harness.configs import CONFIGS
from optim_compile.tools.harness.launches import count_launches

NAMES = [
    "SGD",
    "Adam",
    "AdamW",
    "Adamax",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
    "Adagrad",
    "Adadelta",
    "ASGD",
]
SUPPORTED_CONFIGS = [config for config in CONFIGS if config.is_supported()]
RULE_CONFIGS = [config for config in CONFIGS if config.cls.__name__ in NAMES and config.stock]
SHAPES = [(5, 3), (7,), (2, 3, 4)]

HAS_CARD = torch.cuda.is_available()
GPU = pytest.param("gpu", marks=pytest.mark.gpu)
EAGER_PATHS = ["for-loop", "foreach"]
KERNEL_PATHS = ["fused", "compiled", "triton", GPU]
PATHS = EAGER_PATHS + KERNEL_PATHS
BACKENDS = ["compiled", "triton", GPU]

every_optimizer = pytest.mark.parametrize("name", NAMES)
every_config = pytest.mark.parametrize("config", RULE_CONFIGS, ids=lambda config: config.name)
every_path = pytest.mark.parametrize("path", PATHS)
every_backend = pytest.mark.parametrize("path", BACKENDS)


def device_of(path):
    return "cuda" if path == "gpu" else "cpu"


def stateful(name):
    """Options that give the optimizer state, and a step large enough to see."""
    return {"lr": 0.05} | ({"momentum": 0.9} if name in ("SGD", "RMSprop") else {})


def fullest_config(name):
    """The class's config with the most options."""
    own = (config for config in SUPPORTED_CONFIGS if config.cls.__name__ == name)
    return max(own, key=lambda config: len(config.options))


def takes(name, option):
    return option in inspect.signature(getattr(oc, name)).parameters


def build(name, path, params, **options):
    """`compiled`, `triton` and `gpu` compile the stock class; the others are our own."""
    if path in ("stock", *EAGER_PATHS) and options.get("capturable"):
        options["capturable"] = False  # eager refuses it on a CPU
    if path == "stock":
        return getattr(torch.optim, name)(params, foreach=False, **options)
    if path in EAGER_PATHS:
        return getattr(oc, name)(params, foreach=path == "foreach", **options)
    if path == "fused":
        return getattr(oc, name)(params, fused=True, **options)
    return oc.compile(
        getattr(torch.optim, name)(params, **options), backend="triton" if path == "triton" else None
    )


def with_options(name, path, params, arguments, **options):
    """As `build`, for any of our classes. `options` go to `compile`, or else to the constructor."""
    if path in ("compiled", "triton", "gpu"):
        optimizer = getattr(torch.optim, name, None) or getattr(oc, name)
        return oc.compile(
            optimizer(params, **arguments), backend="triton" if path == "triton" else None, **options
        )
    optimizer = getattr(oc, name)(params, **arguments, **options, fused=path == "fused")
    for group in optimizer.param_groups:
        group["foreach"] = path == "foreach"
    return optimizer


def seed_torch(seed):
    """`torch.manual_seed` formats the call stack for each kind of device that has not started."""
    (torch if HAS_CARD else torch.default_generator).manual_seed(seed)


def make_params(shapes=SHAPES, dtype=torch.float32, device="cpu"):
    generator = torch.Generator().manual_seed(1)
    return [Parameter(torch.randn(shape, generator=generator, dtype=dtype).to(device)) for shape in shapes]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def with_decay_groups(params):
    """The usual groups: matrices have weight decay, and vectors have none."""
    matrices, vectors = (
        [param for param in params if (param.dim() > 1) is wanted] for wanted in (True, False)
    )
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    return [group for group in groups if group["params"]]


def set_grads(params, seed):
    """The same values for any layout, and in a double as in a float."""
    generator = torch.Generator().manual_seed(seed)
    for param in params:
        dtype = torch.complex64 if param.is_complex() else torch.float32
        values = torch.randn(param.shape, generator=generator, dtype=dtype)
        param.grad = torch.empty_like(param).copy_(values)


def snapshot(optimizer):
    def copied(value):
        return value.detach().cpu().clone() if isinstance(value, torch.Tensor) else value

    states = (optimizer.state.get(param, {}) for param in params_of(optimizer))
    return [
        {"param": copied(param), **{key: copied(value) for key, value in state.items()}}
        for param, state in zip(params_of(optimizer), states)
    ]


def assert_same(actual, expected, rtol=2e-5, atol=2e-6, **options):
    torch.testing.assert_close(snapshot(actual), snapshot(expected), rtol=rtol, atol=atol, **options)


def widen_state(stock):
    """Makes a stock optimizer of float16 parameters step as ours: in float32, and rounding the weights."""
    step = stock.step

    def widened_step():
        params = [param for param in params_of(stock) if param.dtype == torch.float16]
        for param in params:
            grad, param.grad = param.grad, None
            param.data = param.data.float()
            param.grad = None if grad is None else grad.float()
            stock.state[param].update(
                {key: x.float() for key, x in stock.state[param].items() if torch.is_tensor(x)}
            )
        step()
        for param in params:
            param.grad, param.data = None, param.data.half()

    stock.step = widened_step


@contextmanager
def count_kernels():
    """As `count_launches`, but without torch's own ops, whose records slow an eager step tenfold."""
    launches, enter = SimpleNamespace(kernels=0), record_function.__enter__

    def counted(self):
        launches.kernels += self.name in LAUNCH_RANGES.values()
        return enter(self)

    with count_launches(), mock.patch.object(record_function, "__enter__", counted):
        torch.autograd._enable_record_function(False)
        try:
            yield launches
        finally:
            torch.autograd._enable_record_function(True)


@contextmanager
def _count_launches_outside_builds():
    """`count_launches` drops the ops of a kernel's build, but only after it has recorded them."""

    def switching(method, is_on):
        def switched(self, *args):
            result = method(self, *args)
            if self.name == COMPILE_RANGE:
                torch.autograd._enable_record_function(is_on)
            return result

        return switched

    methods = {
        "__enter__": switching(record_function.__enter__, False),
        "__exit__": switching(record_function.__exit__, True),
    }
    with count_launches() as launches, mock.patch.multiple(record_function, **methods):
        yield launches


def step_checked(optimizer, path, step=None):
    """Steps, and checks that a kernel ran on the kernel paths and none on the others.

    The result counts torch's own ops too only on a kernel path, and without a `step` of the caller's.
    """
    is_eager = path in ("stock", *EAGER_PATHS)
    with count_kernels() if is_eager or step else _count_launches_outside_builds() as launches:
        (step or optimizer.step)()
    assert (launches.kernels == 0) == is_eager, launches
    return launches


@contextmanager
def changes_nothing(optimizer):
    before = snapshot(optimizer)
    yield
    torch.testing.assert_close(snapshot(optimizer), before, rtol=0, atol=0, equal_nan=True)


class Pair:
    """One of our paths beside stock eager torch, on equal parameters."""

    def __init__(self, name, path, make=None, **options):
        """`make(device)` returns the parameters or groups; it is called for each side."""
        make = make or (lambda device: make_params(device=device))
        self.path, self.steps = path, 0
        self.ours, self.stock = self.both = [
            build(name, side, make(device_of(path)), **(stateful(name) | options)) for side in (path, "stock")
        ]

    def change(self, edit):
        for optimizer in self.both:
            seed_torch(self.steps)
            edit(optimizer, params_of(optimizer))

    def step(self, edit=None, times=1, **tolerances):
        """Sets fresh gradients, applies `edit` to both sides, steps and compares."""
        for _ in range(times):
            self.steps += 1
            self.change(lambda _, params: set_grads(params, self.steps))
            if edit:
                self.change(edit)
            launches = step_checked(self.ours, self.path)
            self.stock.step()
            assert_same(self.ours, self.stock, **tolerances)
        return launches


class Recipe:
    """A stock optimizer with clipping, a skip and an average around its step."""

    def __init__(self, optimizer, max_grad_norm=math.inf, skip_nonfinite=False, ema_decay=0.0):
        self.optimizer, self.limit, self.skips, self.decay = (
            optimizer,
            max_grad_norm,
            skip_nonfinite,
            ema_decay,
        )
        self.averages = {}

    def step(self):
        active = [param for param in params_of(self.optimizer) if param.grad is not None]
        for param in active:
            param.grad = param.grad.to_dense() if param.grad.is_sparse else param.grad
        self.norm = clip_grad_norm_(active, self.limit)
        if self.skips and not self.norm.isfinite():
            return
        for param in active:
            self.averages.setdefault(param, param.detach().clone())
        self.optimizer.step()
        for param in active:
            self.averages[param].lerp_(param.detach(), 1 - self.decay)

    def check(self, ours):
        for mine, theirs in zip(params_of(ours), params_of(self.optimizer)):
            state = self.optimizer.state.get(theirs, {})
            if self.decay and theirs in self.averages:
                state = state | {"param_ema": self.averages[theirs]}
            elif self.decay and state:  # Adagrad's exists from the start, and has a place for the average
                state = state | {"param_ema": theirs.detach()}
            torch.testing.assert_close(
                [mine, ours.state.get(mine, {})], [theirs, state], rtol=2e-5, atol=2e-6, check_device=False
            )
        if hasattr(ours, "grad_norm"):
            torch.testing.assert_close(ours.grad_norm, self.norm, equal_nan=True, check_device=False)


def command_of(compiler):
    """Skips the test if the compiler is not installed."""
    name, *options = compiler.split()
    command = cpp_compiler.zig_command() if name == "zig" else shutil.which(name) and [name]
    return [*command, *options] if command else pytest.skip(f"needs {name}")


def run_python(script, **options):
    """Runs a script in a new process, which must succeed."""
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        capture_output=True,
        text=True,
        timeout=600,
        **options,
    )
    assert result.returncode == 0, result.stderr
    return result
