"""`compile` on optimizers that have no rule: the result is eager's, whatever the step does."""

import copy
import gc
import math
import pickle
import random
import warnings
import weakref
from collections import defaultdict
from contextlib import nullcontext
from functools import partial

import numpy
import pytest
import torch
from support import assert_same, changes_nothing, device_of, every_backend, make_params, params_of, set_grads
from torch.nn import Parameter

import optim_compile as oc
from optim_compile.recording.account import Route
from optim_compile.recording.replay import replayer, sharing
from optim_compile.recording.replay.interpreter import Interpreter
from optim_compile.tools.harness.launches import count_launches

# A named back end makes kernels run even on tensors that are too small for them to pay.
BACKENDS = {"compiled": "cpp", "triton": "triton", "gpu": "triton", "default": None}


class Loop(torch.optim.Optimizer):
    """Calls `update(param, state, group, position)` for each parameter with a gradient."""

    def __init__(self, params, update=None):
        super().__init__(params, {"lr": 0.1, "update": update or adam})

    @torch.no_grad()
    def step(self, closure=None):
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for position, param in enumerate(group["params"]):
                if param.grad is not None:
                    group["update"](param, self.state[param], group, position)
        return loss


def adam(p, state, group, position):
    if not state:
        state.update(step=0, m=torch.zeros_like(p), v=torch.zeros_like(p))
    state["step"] += 1
    state["m"].lerp_(p.grad, 0.1)
    state["v"].mul_(0.99).addcmul_(p.grad, p.grad, value=0.01)
    denominator = (state["v"].sqrt() / math.sqrt(1 - math.pow(0.99, state["step"]))).add_(1e-8)
    p.addcdiv_(state["m"], denominator, value=-group["lr"] / (1 - 0.9 ** state["step"]))


def tensor_counter(p, state, group, position):
    if not state:
        state["step"] = torch.zeros((), device=p.device)
    state["step"] += 1
    p.sub_(p.grad * group["lr"] / (1 - 0.5 ** state["step"]))


def rebinds_state(p, state, group, position):
    state["m"] = 0.9 * state.get("m", p.grad) + torch.where(p.grad > 0, p.grad, 0.5)
    state["previous"] = p.detach().clone()
    p -= group["lr"] * state["m"].clamp(-1, 1)


def through_data(p, state, group, position):
    p.data.add_(p.grad.data, alpha=-group["lr"])
    state["weights"] = p.data


def by_shape_and_position(p, state, group, position):
    p.mul_(1 - 0.01 * p.dim()).sub_(
        p.grad / p.numel(), alpha=group["lr"] * 0.8**position / math.sqrt(p.shape[0])
    )


def writes_the_gradient(p, state, group, position):
    torch.maximum(p.grad.neg_(), p, out=p.grad)
    p.sub_(p.grad, alpha=min(group["lr"], 1 / group["step"]))


def float_state(p, state, group, position):
    state["scale"] = state.get("scale", 1.0) * 0.9 + group["lr"]
    p.add_(p.grad, alpha=-state["scale"])


def every_third_step(p, state, group, position):
    p.sub_(p.grad, alpha=group["lr"])
    if group["step"] % 3 == 0:
        p.mul_(0.5)


def python_random(p, state, group, position):
    p.sub_(p.grad * random.random())


def numpy_random(p, state, group, position):
    p.sub_(p.grad * torch.from_numpy(numpy.random.randn(*p.shape)).float())


def noisy(p, state, group, position):
    p.sub_(p.grad + torch.randn_like(p), alpha=group["lr"])


def reads_a_norm(p, state, group, position):
    p.sub_(p.grad, alpha=group["lr"] / p.grad.norm().item())


def branches_on_a_value(p, state, group, position):
    p.sub_(p.grad, alpha=group["lr"] if p.grad.sum().item() > 0 else 0.01)


def replaces_data(p, state, group, position):
    old = p.data
    p.data = p.data - group["lr"] * p.grad
    state["moved"] = p.data - old


def writes_through_a_view(p, state, group, position):
    p.sub_(p.grad, alpha=group["lr"])
    p.view(-1)[0] = 0
    p.mul_(0.9)


def reads_its_neighbour(p, state, group, position):
    p.sub_(p.grad * group["params"][position - 1].mean(), alpha=group["lr"])


def bakes_in_the_step(p, state, group, position):
    p.sub_(p.grad, alpha=group["lr"] / len(str(group["step"] ** 9)))


def divides_by_zero_once(p, state, group, position):
    try:
        scale = 1 / (group["step"] * 0.5 - 3)
    except ZeroDivisionError:
        scale = 0.0
    p.sub_(p.grad, alpha=scale)


def trust_ratio(p, state, group, position):
    update = state.setdefault("m", torch.zeros_like(p)).lerp_(p.grad, 0.5) / p.grad.abs().max()
    state["ratio"] = torch.where(p.norm() > 0, torch.linalg.vector_norm(p, 1) / update.norm(p=2), 1.0)
    p.sub_(update * state["ratio"] * (update.std(False) + update.sum() / 100), alpha=group["lr"])


def factored(p, state, group, position):
    if p.dim() > 1:
        if not state:
            state.update(
                rows=p.new_zeros(*p.shape[:-1], 1), columns=p.new_ones(*p.shape[:-2], 1, p.shape[-1])
            )
        state["rows"].lerp_(p.grad.square().mean(p.dim() - 1, keepdim=True), 0.5)
        state["columns"].lerp_(p.grad.abs().amax(-2, keepdim=True), 0.5)
        spread = torch.empty_like(p).copy_(state["rows"] / state["rows"].mean(-2, keepdim=True))
        p.sub_(p.grad * (spread * state["columns"] + 1).rsqrt() / spread.sum(), alpha=group["lr"])


def clips_globally(p, state, group, position):
    if position == 0:
        grads = [param.grad for param in group["params"]]
        norms = [*torch._foreach_norm(grads), *((grad * 2).abs().mean() for grad in grads)]
        group["norm"] = torch.stack(norms).norm()
    p.sub_(p.grad / group["norm"], alpha=group["lr"])


def route_of(optimizer):
    return optimizer._stepper.tracer.account.route


def train_both(make, path="compiled", steps=9, params=make_params, edit=None, **tolerances):
    """Returns the compiled optimizer, the launches of its last step, and its fallback warnings."""
    eager, ours = (make(params(device=device_of(path))) for _ in range(2))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", oc.FallbackWarning)
        assert oc.compile(ours, backend=BACKENDS[path]) is ours
        schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(side, 20) for side in (eager, ours)]
        for seed in range(steps):
            for optimizer, scheduler in zip((eager, ours), schedulers):
                set_grads(params_of(optimizer), seed)
                torch.manual_seed(seed)
                random.seed(seed)
                numpy.random.seed(seed)
                if edit:
                    edit(params_of(optimizer), seed)
                is_last = optimizer is ours and seed == steps - 1
                with count_launches() if is_last else nullcontext() as launches:
                    optimizer.step()
                scheduler.step()
            assert_same(ours, eager, **tolerances)
            torch.testing.assert_close(*([param.grad for param in params_of(side)] for side in (ours, eager)))
            assert ours.param_groups[0].get("step") == eager.param_groups[0].get("step")
    return ours, launches, [str(w.message) for w in caught if w.category is oc.FallbackWarning]


@pytest.mark.one_in(3, "triton")
@every_backend
@pytest.mark.parametrize(
    "update",
    [
        adam,
        tensor_counter,
        rebinds_state,
        through_data,
        by_shape_and_position,
        writes_the_gradient,
        float_state,
        every_third_step,
    ],
)
def test_an_elementwise_loop_becomes_one_kernel(update, path):
    ours, launches, caught = train_both(lambda params: Loop(params, update), path)
    assert (launches.total, caught) == (2 if update is tensor_counter and path != "compiled" else 1, [])
    assert launches.kernels == launches.total and route_of(ours) is Route.REPLAYED
    assert ours._stepper.tracer.traces <= 3


def test_a_dot_product_of_flattened_tensors_joins_the_kernel():
    def update(p, state, group, position):
        p.sub_(p.grad * torch.dot(p.grad.flatten(), (p - 1).view(-1)), alpha=0.01)

    assert train_both(lambda params: Loop(params, update))[1].total == 1


@pytest.mark.parametrize(
    "update", [reads_a_norm, branches_on_a_value, writes_through_a_view, divides_by_zero_once]
)
def test_a_trace_can_read_values_and_take_views(update):
    ours, launches, caught = train_both(lambda params: Loop(params, update))
    assert (route_of(ours), caught) == (Route.REPLAYED, []) and launches.kernels > 0


def indexes_by_step(p, state, group, position):
    p.mul_(0.9).sub_(p.grad, alpha=sum(0.01 for _ in range(group["step"])))


REFUSED = {
    noisy: "`randn_like` draws random numbers",
    python_random: "it calls `random`",
    numpy_random: "it calls",
    replaces_data: "it sets `data`",
    reads_its_neighbour: "it picks an object",
    bakes_in_the_step: "at nearly every step",
    indexes_by_step: "at nearly every step",
}


@pytest.mark.parametrize("update", REFUSED)
def test_what_no_trace_can_stand_in_for_is_deferred(update):
    ours, launches, caught = train_both(lambda params: Loop(params, update), steps=16)
    assert (route_of(ours), caught) == (Route.DEFERRED, []) and launches.kernels > 0
    assert REFUSED[update] in ours._stepper.tracer.account.refusal.reason


@pytest.mark.parametrize("update", [noisy, python_random])
def test_on_small_tensors_that_runs_as_written_with_one_warning(update):
    ours, launches, caught = train_both(lambda params: Loop(params, update), "default", steps=40)
    assert (route_of(ours), launches.kernels) == (Route.AS_WRITTEN, 0)
    assert len(caught) == 1 and REFUSED[update] in caught[0] and __file__ in caught[0]


def test_on_large_tensors_it_is_deferred_by_default():
    def update(p, state, group, position):
        adam(p, state, group | {"lr": random.random() / 10}, position)

    def params(device):
        return make_params([(1 << 22,), (3,)])

    ours, launches, caught = train_both(lambda params: Loop(params, update), "default", 4, params)
    assert (route_of(ours), launches.kernels, caught) == (Route.DEFERRED, 1, [])


def test_a_step_that_kernels_would_slow_runs_as_written_until_it_has_grown():
    def params(device):
        return make_params([(3,)] * 40)

    def only_one_at_first(params, seed):
        for param in params[1:] if seed < 6 else ():
            param.grad = None

    for steps, route in ((6, Route.AS_WRITTEN), (12, Route.REPLAYED)):
        ours, launches, caught = train_both(
            lambda params: Loop(params, through_data), "default", steps, params, only_one_at_first
        )
        assert (route_of(ours), launches.kernels, caught) == (route, route is Route.REPLAYED, [])
        assert ours._stepper.tracer.account.would_lose == (route is Route.AS_WRITTEN)


# The one mean is that of a single number.
LEFT_TO_TORCH = {trust_ratio: set(), factored: {"aten::mean"}, clips_globally: {"aten::stack", "aten::norm"}}


@pytest.mark.one_in(2)
@every_backend
@pytest.mark.parametrize("update", LEFT_TO_TORCH)
def test_reductions_become_stages_whose_launches_do_not_grow(update, path):
    counts = []
    for repeats in (1, 2):
        shapes = [(5, 3), (2, 4, 1), (1, 6), (3, 1, 1), (2, 3, 300), (7,)] * repeats

        def params(device, shapes=shapes):
            return make_params(shapes, device=device)

        _, launches, caught = train_both(lambda params: Loop(params, update), path, 5, params)
        assert caught == [] and set(launches.aten) <= LEFT_TO_TORCH[update]
        counts.append(launches.kernels)
    assert counts[0] == counts[1] > 0


def many(device, count=24):
    return make_params([(3 + at % 4, 2) for at in range(count)])


def stays_replayed(make, steps=12, params=many, edit=None, most_traces=3):
    ours, launches, caught = train_both(make, "default", steps, params, edit)
    assert (route_of(ours), caught) == (Route.REPLAYED, []) and launches.kernels > 0
    assert ours._stepper.tracer.traces <= most_traces
    return launches


def test_a_numpy_learning_rate_stays_replayed():
    def make(params):
        optimizer = Loop(params)
        optimizer.param_groups[0]["lr"] = numpy.float64(0.1)
        return optimizer

    assert stays_replayed(make).total == 1


def test_another_subset_of_gradients_at_each_step_stays_replayed():
    def drop_some(params, seed):
        for param in params:
            param.grad = param.grad if random.random() < 0.5 else None

    assert stays_replayed(Loop, 30, edit=drop_some, most_traces=5).total == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_item_on_a_counter_stays_replayed(dtype):
    def update(p, state, group, position):
        if not state:
            state["step"] = torch.tensor(0, dtype=dtype)
        state["step"] += 1
        p.mul_(0.99).sub_(p.grad, alpha=group["lr"] / math.sqrt(state["step"].item()))

    assert stays_replayed(lambda params: Loop(params, update)).kernels == 1


def test_an_optimizer_for_each_parameter_shares_traces_and_stays_replayed(monkeypatch):
    traced, trace_step = [], replayer.trace_step
    monkeypatch.setattr(replayer, "trace_step", lambda *args: traced.append(1) or trace_step(*args))
    monkeypatch.setattr(sharing, "_shared", {})
    for _ in range(6):
        stays_replayed(Loop, 4, lambda device: make_params([(32, 32)]))
    assert len(traced) == 2


def test_the_work_of_tracing_does_not_grow_with_the_model(monkeypatch):
    counted = []
    monkeypatch.setattr(Interpreter, "count_instruction", lambda self: counted.append(1))
    monkeypatch.setattr(sharing, "_shared", {})
    counts = []
    for count in (24, 240):
        stays_replayed(Loop, 3, partial(many, count=count))
        counts.append(len(counted))
    assert counts[1] == 2 * counts[0] > 0


@pytest.mark.parametrize("update", [adam, python_random])
def test_dropping_an_optimizer_frees_its_state_at_once(update):
    optimizer = oc.compile(Loop(make_params(), update), backend="cpp")
    set_grads(params_of(optimizer), 0)
    optimizer.step()
    gc.collect()  # Building a kernel leaves cycles, which hold the frames that called it.
    gc.disable()
    try:
        set_grads(params_of(optimizer), 1)
        for _ in range(3):
            optimizer.step()
        gone = [weakref.ref(x) for x in (optimizer, *params_of(optimizer), params_of(optimizer)[0].grad)]
        del optimizer
        assert [reference() for reference in gone] == [None] * len(gone)
    finally:
        gc.enable()


def orthogonalised(p, state, group, position):
    """Muon for matrices and Adam for the rest, in one class."""
    if p.dim() != 2:
        return adam(p, state, group, position)
    x = p.grad.lerp(state.setdefault("m", torch.zeros_like(p)).lerp_(p.grad, 0.1), 0.9)
    x = x / (x.norm() + 1e-7)
    for _ in range(2):
        x = 1.5 * x - 0.5 * (x @ x.mT @ x)
    p.mul_(0.99).sub_(x, alpha=group["lr"])


def test_matrix_products_stay_torchs_and_the_rest_is_fused():
    ours, launches, caught = train_both(lambda params: Loop(params, orthogonalised))
    assert (route_of(ours), caught) == (Route.REPLAYED, [])
    assert set(launches.aten) == {"aten::matmul"} and launches.kernels == 4


class Batched(torch.optim.Optimizer):
    """Stacks the matrices of each shape for one batched product, and takes a lone one as it is."""

    def __init__(self, params, reuses_stack=False):
        super().__init__(params, {"lr": 0.1})
        self.reuses_stack = reuses_stack

    @torch.no_grad()
    def step(self):
        by_shape = defaultdict(list)
        for p in self.param_groups[0]["params"]:
            by_shape[p.shape].append(p)
        for params in by_shape.values():
            halves = torch._foreach_mul([p.grad for p in params], 0.5)
            x = halves[0] if len(params) == 1 else torch.stack(halves)
            x = x @ x.mT @ x
            updates = [x] if len(params) == 1 else x.unbind()
            for p, update in zip(params, updates):
                p.sub_(update.mul_(0.5), alpha=self.param_groups[0]["lr"] / params[0].shape[0])
            if self.reuses_stack:
                self.state[params[0]]["sum"] = x.sum()


@pytest.mark.parametrize("reuses_stack", [False, True])
def test_a_stack_of_matrices_goes_back_to_its_parameters_in_order(reuses_stack):
    def params(device):
        return make_params([(4, 3), (2, 5), (4, 3), (3, 3), (2, 5), (4, 3)])

    def change_a_layout(params, seed):
        params[0].grad = params[0].grad.mT.contiguous().mT if seed % 2 else params[0].grad

    ours, launches, _ = train_both(
        partial(Batched, reuses_stack=reuses_stack), params=params, edit=change_a_layout
    )
    assert route_of(ours) is (Route.DEFERRED if reuses_stack else Route.REPLAYED)
    assert launches.kernels > 0 and launches.aten.count("aten::matmul") == 6


def reads_a_value_afterwards(self, params, halves):
    before = halves[0].sum()
    for half in halves:
        half.add_(1)
    scale = sum(half.sum() for half in halves).item()
    for p in params:
        p.sub_(p.grad * before, alpha=0.001 * scale)


def reads_and_then_writes(self, params, halves):
    first = halves[0].mT
    for p, half in zip(params, halves):
        product = half.abs() @ first
        half.add_(1)
        p.sub_(product @ half, alpha=0.01)


def keeps_the_stack(self, params, halves):
    self.param_groups[0]["kept"] = stack = torch.stack(halves)
    for p, half in zip(params, stack.unbind()):
        p.sub_(half, alpha=0.1)
        half.add_(1)


@pytest.mark.parametrize("body", [reads_a_value_afterwards, reads_and_then_writes, keeps_the_stack])
def test_a_tensor_of_one_parameter_and_of_the_whole_step_is_one_memory(body):
    made = []

    class Lone(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            params = self.param_groups[0]["params"]
            body(self, params, [p.grad * 0.5 for p in params])

    def make(params):
        made.append(Lone(params, {"lr": 0.1}))
        return made[-1]

    shape = (7,) if body is reads_a_value_afterwards else (3, 3)
    assert train_both(make, params=lambda device: make_params([shape]))[1].kernels > 0
    torch.testing.assert_close(*(optimizer.param_groups[0].get("kept", 0) for optimizer in made))


class Clipped(torch.optim.Optimizer):
    """Foreach ops, scaled by a sum over all parameters."""

    def __init__(self, params, rescale_after=False):
        super().__init__(params, {"lr": 0.1})
        self.rescale_after = rescale_after

    @torch.no_grad()
    def step(self):
        params = self.param_groups[0]["params"]
        grads = [param.grad for param in params]
        scale = 1 / torch.stack(torch._foreach_norm(grads)).sum()
        updates = torch._foreach_mul(grads, scale)
        if self.rescale_after:
            scale.mul_(100)
        torch._foreach_addcmul_(params, updates, torch._foreach_abs(grads), [-1.0, -2.0, -3.0])
        torch._foreach_add_(params, updates, alpha=-self.param_groups[0]["lr"])


@every_backend
def test_foreach_ops_after_a_sum_over_all_parameters(path):
    _, launches, caught = train_both(Clipped, path)
    assert launches.kernels == (2 if path == "compiled" else 4) and caught == []


def test_a_scalar_tensor_that_changes_after_its_use():
    _, launches, caught = train_both(lambda params: Clipped(params, rescale_after=True))
    assert launches.kernels > 0 and caught == []


def kahan(p, state, group, position):
    carry = state.setdefault("carry", torch.zeros_like(p)).add_(p.grad * 2**-10)
    before = p.clone()
    p.add_(carry)
    carry.add_(before.sub_(p))


@pytest.mark.one_in(2)
@every_backend
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_rounds_after_each_op(dtype, path):
    def params(device):
        return make_params(dtype=dtype, device=device)

    assert train_both(lambda params: Loop(params, kahan), path, params=params, rtol=0, atol=0)[1].total == 1


def test_unequal_step_counts_and_odd_tensors():
    def params(device):
        odd = make_params([(), (0,), (2, 3, 2, 2)], torch.float64)
        odd[2].data = odd[2].data.to(memory_format=torch.channels_last)
        return make_params() + odd

    def rest_at_first(params, seed):
        if seed < 2:
            params[1].grad = None

    _, launches, caught = train_both(Loop, params=params, edit=rest_at_first)
    assert (launches.total, caught) == (2, [])


def test_a_complex_parameter_runs_eagerly_beside_the_kernel():
    def params(device):
        return make_params() + make_params([(3,)], torch.complex64)

    _, launches, caught = train_both(lambda params: Loop(params, through_data), params=params)
    assert launches.kernels == 1 and len(caught) == 1 and "complex" in caught[0]


def test_views_of_one_buffer_stay_in_the_kernel():
    def params(device):
        return [Parameter(view) for view in torch.arange(20.0).split([3, 10, 7])]

    assert train_both(Loop, params=params)[1].total == 1


def test_a_gradient_that_comes_to_alias_a_parameter():
    def alias(params, seed):
        if seed == 5:
            params[1].grad = params[0].detach().flatten()[:7]

    ours, _, caught = train_both(Loop, steps=6, edit=alias)
    assert (route_of(ours), caught) == (Route.DEFERRED, [])
    assert "share memory" in ours._stepper.tracer.account.refusal.reason
    assert train_both(Loop, edit=alias)[1].total == 1


@pytest.mark.parametrize(("update", "is_bumped"), [(adam, True), (through_data, False)])
def test_versions_are_bumped_as_in_eager(update, is_bumped):
    ours = train_both(lambda params: Loop(params, update), steps=4)[0]
    param = params_of(ours)[0]
    before = param._version
    ours.step()
    assert (param._version > before) == is_bumped
    assert ours.state[param].get("weights") is not param


def test_closures_and_hooks():
    calls = []
    eager, ours = Loop(make_params()), oc.compile(Loop(make_params()), strict=True)
    ours.register_step_post_hook(lambda *_: calls.append("hook"))
    for _ in range(4):
        losses = []
        for optimizer in (eager, ours):

            def closure(optimizer=optimizer):
                calls.append("closure")
                optimizer.zero_grad()
                loss = sum(param.square().sum() for param in params_of(optimizer))
                loss.backward()
                return loss

            with count_launches() as launches:
                losses.append(optimizer.step(closure=closure))
        torch.testing.assert_close(*losses)
    assert launches.kernels == 1 and calls == ["closure", "closure", "hook"] * 4
    assert_same(ours, eager)


@pytest.mark.parametrize("grad_mode", [True, False])
def test_a_closure_is_replayed_in_either_grad_mode(grad_mode):
    optimizer = oc.compile(Loop(make_params()), backend="cpp")
    with torch.set_grad_enabled(grad_mode):
        assert optimizer.step(lambda: set_grads(params_of(optimizer), 0) or 7) == 7
    assert route_of(optimizer) is Route.REPLAYED


def test_a_closure_that_is_called_many_times():
    class OwnLBFGS(torch.optim.LBFGS):
        def _numel(self):  # with a helper of its own, it is traced and does not get our procedure
            return 2

    def minimise(wrap):
        param = Parameter(torch.tensor([3.0, -2.0]))
        optimizer = wrap(OwnLBFGS([param], max_iter=3))

        def closure():
            optimizer.zero_grad()
            (loss := (param - 1).pow(4).sum()).backward()
            return loss

        return [optimizer.step(closure).item() for _ in range(3)]

    with pytest.warns(oc.FallbackWarning, match="the step runs eagerly"):
        assert minimise(oc.compile) == minimise(lambda optimizer: optimizer)


@pytest.mark.parametrize("update", [through_data, python_random])
def test_strict_changes_nothing(update):
    optimizer = oc.compile(Loop(make_params() + make_params([(3,)], torch.complex64), update), strict=True)
    set_grads(params_of(optimizer), 0)
    for _ in range(2):
        with changes_nothing(optimizer), pytest.raises(oc.FallbackError):
            optimizer.step()
    assert "step" not in optimizer.param_groups[0]


def test_strict_ends_a_step_that_no_kernel_can_help():
    optimizer = oc.compile(Loop(make_params(), lambda p, *_: p.normal_()), strict=True)
    set_grads(params_of(optimizer), 0)
    for _ in range(3):
        optimizer.step()
    with changes_nothing(optimizer), pytest.raises(oc.FallbackError, match="none of its ops"):
        optimizer.step()


def test_an_error_in_the_step_is_the_users_own_and_not_the_end_of_compiling():
    def refuses_sparse(p, state, group, position):
        if p.grad.is_sparse:
            raise ValueError("dense only")
        p.sub_(p.grad)

    optimizer = oc.compile(Loop(make_params([(3,)]), refuses_sparse), backend="cpp")
    params_of(optimizer)[0].grad = torch.ones(3).to_sparse()
    with pytest.raises(ValueError, match="dense only"):
        optimizer.step()
    params_of(optimizer)[0].grad = torch.ones(3)
    with count_launches() as launches:
        optimizer.step()
    assert launches.kernels == 1


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))]
)
def test_copies_are_compiled_and_independent(duplicate):
    original = train_both(Loop, steps=3)[0]
    twin = duplicate(original)
    for optimizer in (twin, original):
        set_grads(params_of(optimizer), 7)
        with count_launches() as launches:
            optimizer.step()
        assert launches.kernels == 1
    assert_same(twin, original, rtol=0, atol=0)


@pytest.mark.usefixtures("graphs")
def test_under_torch_compile():
    eager, ours = Loop(make_params()), oc.compile(Loop(make_params()))
    whole = torch.compile(ours.step, fullgraph=True)
    larger = torch.compile(lambda: (ours.step(), params_of(ours)[0].detach() + 1)[1])
    for seed in range(8):
        for optimizer in (eager, ours):
            set_grads(params_of(optimizer), seed)
            optimizer.param_groups[0]["lr"] = 0.1 / (seed + 1)
        eager.step()
        with count_launches() as launches:
            result = whole() if seed < 5 else larger()
        assert_same(ours, eager)
        assert launches.kernels == 1 or seed == 0
    torch.testing.assert_close(result, params_of(eager)[0].detach() + 1)


@pytest.mark.parametrize("make", [Loop, Clipped])
def test_with_the_polyfills_installed(make):
    with oc.install():
        assert train_both(make)[1].kernels == 1 + (make is Clipped)
