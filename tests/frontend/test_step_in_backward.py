"""`step_in_backward` gives the plain loop's bits in less memory, or refuses."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import (
    EAGER_PATHS,
    GPU,
    NAMES,
    changes_nothing,
    count_kernels,
    device_of,
    params_of,
    seed_torch,
    snapshot,
    stateful,
    with_decay_groups,
    with_options,
)
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.utils.checkpoint import checkpoint

import optim_compile as oc
from optim_compile.adapters import autograd, core
from optim_compile.frontend.in_backward.stand_ins import FreedGradient
from optim_compile.step.plan import Plan

WIDTH = 6
LAYER_BYTES = 4 * WIDTH * (WIDTH + 1)


class Net(nn.Module):
    """`route` says which layers run, and `wrap` how each is called."""

    def __init__(self, layers=4, route=None, wrap=lambda layer, x: layer(x)):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(layers))
        self.route, self.wrap = route or range(layers), wrap

    def forward(self, x):
        for at in self.route:
            x = self.wrap(self.layers[at], x)
        return x.square().sum()


def reentrant(layer, x):
    return checkpoint(layer, x, use_reentrant=True)


def non_reentrant(layer, x):
    return checkpoint(layer, x, use_reentrant=False)


def freed(model):
    return [name for name, param in model.named_parameters() if type(param.grad) is FreedGradient]


class Run:
    """A model and its optimizer. Unless `bucket_bytes` is None, that steps in backward."""

    def __init__(self, bucket_bytes=LAYER_BYTES, name="AdamW", path="for-loop", make=Net, **options):
        seed_torch(0)
        self.model, self.batches = make().to(device_of(path)), 0
        groups, arguments = options.pop("groups", list), options.pop("arguments", stateful(name))
        if name == "Lamb":
            arguments = arguments | {"max_grad_norm": None}
        self.optimizer = with_options(name, path, groups(list(self.model.parameters())), arguments, **options)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.step, self.forward, self.handle = self.optimizer.step, self.model, None
        if bucket_bytes is not None:
            self.handle = oc.step_in_backward(self.optimizer, bucket_bytes=bucket_bytes)

    def loss(self):
        self.batches += 1
        x = torch.randn(3, WIDTH, generator=torch.Generator().manual_seed(self.batches))
        return self.forward(x.to(next(self.model.parameters())).requires_grad_())

    def backward(self):
        self.loss().backward()

    def finish(self):
        self.step()
        self.optimizer.zero_grad()
        self.scheduler.step()

    def train(self):
        """Returns the parameters that were updated before `step`."""
        self.backward()
        early = freed(self.model)
        self.finish()
        return early

    def paused(self):
        return self.handle.pause() if self.handle else nullcontext()


class Twins:
    def __init__(self, bucket_bytes=LAYER_BYTES, **arguments):
        self.ours, self.plain = self.both = Run(bucket_bytes, **arguments), Run(None, **arguments)

    def each(self, action):
        """Returns our side's result."""
        ours, _ = map(action, self.both)
        return ours

    def compare(self):
        ours, plain = (
            [snapshot(run.optimizer), [group.get("step") for group in run.optimizer.param_groups]]
            for run in self.both
        )
        torch.testing.assert_close(ours, plain, rtol=0, atol=0)

    def train(self, steps=3):
        """Returns the parameters that the last step updated early."""
        for _ in range(steps):
            early = self.each(Run.train)
        self.compare()
        return early


def refused(cause, kind=RuntimeError):
    return pytest.raises(kind, match=f"step_in_backward .*{cause}")


def check_path(path, **arguments):
    twins = Twins(path=path, **arguments)
    twins.train(2)
    with count_kernels() as launches:
        early = twins.ours.train()
    assert early and (launches.kernels == 0) == (path in EAGER_PATHS)
    twins.plain.train()
    twins.compare()


# The same bits.


@pytest.mark.parametrize("path", EAGER_PATHS)
@pytest.mark.parametrize("name", [*NAMES, "Adafactor", "Lamb", "Lion"])
@pytest.mark.one_in(2)
def test_every_rule_gives_the_plain_loops_bits_in_eager(name, path):
    check_path(path, name=name)


@pytest.mark.parametrize("path", ["compiled", "triton", GPU])
@pytest.mark.parametrize("name", [*NAMES, "Adafactor", "Lamb", "Lion"])
@pytest.mark.slow
def test_every_rule_gives_the_plain_loops_bits_in_kernels(name, path):
    check_path(path, name=name)


@pytest.mark.parametrize("path", ["fused", GPU])
def test_kernels_give_the_plain_loops_bits(path):
    check_path(path)


def test_a_clock_advances_once_in_a_step_although_triton_advances_it_at_each_launch():
    twins = Twins(name="Lamb", path="triton", make=lambda: Net(2), arguments={"weight_decay": 0.0})
    assert len(twins.train(2)) == 4
    assert twins.ours.optimizer.param_groups[0]["step"] == 2


@pytest.mark.parametrize(
    "path", [*EAGER_PATHS, *(pytest.param(x, marks=pytest.mark.slow) for x in ("compiled", "triton")), GPU]
)
def test_the_noise_and_the_average_are_those_of_the_plain_loop(path):
    options = {"ema_decay": 0.9, "state_dtype": torch.bfloat16, "stochastic_rounding": True}
    check_path(path, make=lambda: Net().bfloat16(), groups=with_decay_groups, **options)


def test_options_may_change_between_steps():
    twins = Twins()
    twins.train(1)
    twins.each(lambda run: oc.set_options(run.optimizer, ema_decay=0.5))
    assert twins.train(2)


def test_an_optimizer_may_be_compiled_afterwards():
    twins = Twins()
    twins.train(1)
    twins.each(lambda run: setattr(run, "step", oc.compile(run.optimizer).step))
    with count_kernels() as launches:
        twins.ours.backward()
    assert launches.kernels == 4
    twins.ours.finish()
    twins.plain.train()
    twins.compare()


@pytest.mark.parametrize("name", ["SGD", "SparseAdam", "Adagrad"])
@pytest.mark.parametrize("path", ["for-loop", pytest.param("compiled", marks=pytest.mark.slow)])
def test_sparse_gradients(name, path):
    class Tables(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = (nn.Embedding(9, WIDTH, sparse=True) for _ in range(2))

        def forward(self, x):
            rows = x.argmax(1)
            return (self.first(rows) * self.second(rows + 1) * self.first(rows + 2)).sum()

    check_path(path, name=name, bucket_bytes=1, make=Tables, arguments={"lr": 0.1})


def test_step_hooks_run_once_in_a_step():
    twins, calls = Twins(), []
    twins.ours.optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    twins.ours.optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    assert twins.train(2) and calls == ["before", "after"] * 2


def test_hooks_on_a_parameter_see_its_gradient_first():
    def clamp(param):
        param.grad.clamp_(-0.01, 0.01)

    twins = Twins(bucket_bytes=0)
    twins.each(lambda run: [p.register_post_accumulate_grad_hook(clamp) for p in run.model.parameters()])
    assert len(twins.train()) == 7


@pytest.mark.parametrize("wrap", [Net().wrap, non_reentrant], ids=["plain", "non-reentrant"])
def test_tied_weights_are_updated_early_from_the_first_step(wrap):
    twins = Twins(make=lambda: Net(3, route=[0, 1, 2, 1, 0], wrap=wrap))
    assert len(twins.train(1)) == len(twins.train(2)) == 6


def test_parameters_that_share_memory_wait_for_the_step():
    twins = Twins(bucket_bytes=0)
    twins.train(1)
    for run in twins.both:
        run.model.layers[3][0].weight.data = run.model.layers[0][0].weight.data
    early = twins.train()
    assert len(early) == 6 and "layers.3.0.weight" not in early


def test_reentrant_checkpoints_hold_back_the_weights_that_they_share():
    twins = Twins(bucket_bytes=0, make=lambda: Net(3, route=[0, 1, 2, 0], wrap=reentrant))
    assert twins.train(1) == []
    assert {name.split(".")[1] for name in twins.train(2)} == {"1", "2"}
    twins.each(lambda run: setattr(run.model, "route", [1, 0, 1, 2, 0]))  # There is one more checkpoint.
    assert twins.train(1) == []
    assert {name.split(".")[1] for name in twins.train(2)} == {"2"}


def test_a_weight_may_be_used_after_a_reentrant_checkpoint_that_was_turned_on_later():
    twins = Twins(bucket_bytes=0, make=lambda: Net(2, route=[0, 1, 0]))
    twins.train(1)
    for run in twins.both:
        run.model.wrap = lambda layer, x: reentrant(layer, x) if x.is_leaf else layer(x)
    assert twins.train() == ["layers.1.0.weight", "layers.1.0.bias"]


def test_a_weight_that_checkpoints_begin_to_share_is_refused_unless_it_is_excluded():
    twins = Twins(bucket_bytes=0, make=lambda: Net(2, wrap=reentrant))
    twins.ours.handle.remove()
    oc.step_in_backward(twins.ours.optimizer, bucket_bytes=0, exclude=twins.ours.model.layers[0].parameters())
    run = Run(0, make=lambda: Net(2, wrap=reentrant))
    assert len(twins.train(2)) == 2
    run.train()
    for each in (run, *twins.both):
        each.model.route = [0, 0]
    twins.train(1)
    with refused("had already updated param_groups.*`exclude`"):
        run.backward()


def test_a_nested_pass_is_noticed_although_its_node_does_not_show_it():
    def differentiate(output, grad):
        output.backward(grad)

    class Recompute(torch.autograd.Function):
        @staticmethod
        def forward(ctx, layer, x):
            ctx.layer, ctx.x = layer, x.detach().requires_grad_()
            return layer(x)

        @staticmethod
        @torch.enable_grad()
        def backward(ctx, grad):
            differentiate(ctx.layer(ctx.x), grad)
            return None, ctx.x.grad

    twins = Twins(bucket_bytes=0, make=lambda: Net(2, route=[0, 1, 0], wrap=Recompute.apply))
    assert {name.split(".")[1] for name in twins.train()} == {"1"}


def test_a_weight_that_is_needed_after_its_gradient_must_be_excluded():
    class Detaching(Net):
        def forward(self, x):
            return super().forward(x @ self.layers[1][0].weight.detach())

    twins = Twins(bucket_bytes=0, make=lambda: Detaching(2))
    twins.ours.handle.remove()
    oc.step_in_backward(twins.ours.optimizer, bucket_bytes=0, exclude=twins.ours.model.layers[1][0].weight)
    assert len(twins.train()) == 3
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        Run(0, path="fused", make=lambda: Detaching(2)).backward()


def test_a_hook_in_another_thread_finds_the_call_of_backward():
    """That is where a card's hooks run."""
    run, found = Run(None, make=lambda: Net(2, wrap=reentrant)), []
    with ThreadPoolExecutor(1) as pool:
        for param in run.model.parameters():
            param.register_hook(lambda _: found.extend(pool.submit(autograd.running_calls).result()[0]))
        run.backward()
    assert found == [found[0]] * 4 and found[0].reentrant_nodes == 2


def test_parameters_may_lack_a_gradient_thaw_and_be_added():
    def make():
        model = Net()
        model.layers[1].requires_grad_(False)
        return model

    twins = Twins(make=make, path="fused", groups=lambda params: params[:6])
    assert len(twins.train(1)) == 4
    twins.each(lambda run: run.model.layers[1].requires_grad_())
    assert len(twins.train(1)) == 6
    for run in twins.both:
        run.model.zero_grad()
        run.optimizer.add_param_group({"params": run.model.layers[3].parameters(), "lr": 0.01})
        run.scheduler = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.9)
    twins.train(1)
    assert len(twins.train(1)) == 8
    for route in ([0, 3], [2, 1], [1]):
        for run in twins.both:
            run.model.route = route
        assert len(twins.train(1)) == 2 * len(route)


def test_a_group_may_be_added_between_backward_and_step():
    twins = Twins(name="Lamb", groups=lambda params: params[:6])
    for run in twins.both:
        run.backward()
        run.optimizer.add_param_group({"params": run.model.layers[3].parameters()})
        run.step()
    assert len(twins.ours.optimizer.state) == 8
    twins.compare()


def test_a_checkpoint_may_be_loaded_and_the_model_converted():
    twins = Twins(name="Lamb")
    twins.train(1)
    saved = copy.deepcopy(twins.plain.optimizer.state_dict())
    twins.train(1)
    twins.each(lambda run: run.model.double())
    twins.each(lambda run: run.optimizer.load_state_dict(copy.deepcopy(saved)))
    assert twins.train(2)


def test_a_pause_accumulates_gradients():
    twins = Twins()
    for _ in range(2):
        for run in twins.both:
            run.model.route = [0, 1, 2, 3]
            with changes_nothing(run.optimizer), run.paused():
                run.backward()
                run.backward()
            run.model.route = [0, 1, 3]
        assert len(twins.train(1)) == 6


@pytest.mark.parametrize("is_between", [False, True])
def test_a_removed_handle_leaves_the_plain_loop(is_between):
    twins = Twins(name="Lamb", bucket_bytes=3 * LAYER_BYTES)
    twins.train(1)
    if is_between:
        twins.each(Run.backward)
    twins.ours.handle.remove()
    if is_between:
        twins.each(Run.finish)
    assert twins.train(1) == []
    assert not any(map(autograd.accumulation_hooks, twins.ours.model.parameters()))


def test_autograd_grad_does_not_step():
    def penalised(run):
        loss = run.loss()
        with changes_nothing(run.optimizer):
            grads = torch.autograd.grad(loss, list(run.model.parameters()), create_graph=True)
        (loss + sum(grad.square().sum() for grad in grads)).backward()
        early = freed(run.model)
        run.finish()
        return early

    twins = Twins(bucket_bytes=0)
    assert len(twins.each(penalised)) == 8
    twins.compare()


def test_a_backward_pass_inside_ema_weights_does_not_step():
    run = Run(ema_decay=0.5)
    run.train()
    with oc.ema_weights(run.optimizer, run.model), changes_nothing(run.optimizer):
        run.backward()


def _fail_in_backward(run):
    def fail(_):
        raise MemoryError

    with run.model.layers[1][0].bias.register_hook(fail), pytest.raises(MemoryError):
        run.backward()


def test_a_step_after_an_exception_in_backward_is_the_plain_one():
    twins = Twins()
    twins.each(_fail_in_backward)
    assert len(freed(twins.ours.model)) == 4
    twins.each(Run.finish)
    assert twins.train(1)


def test_a_batch_may_be_dropped_only_if_it_has_updated_nothing():
    twins = Twins(bucket_bytes=3 * LAYER_BYTES)
    for run in twins.both:
        _fail_in_backward(run)
        run.optimizer.zero_grad()
        with run.paused():
            run.backward()
    assert twins.train(1)
    run = Run()
    _fail_in_backward(run)
    run.optimizer.zero_grad()
    with changes_nothing(run.optimizer), refused("updated 4 parameters .* no step"):
        run.backward()
    run.optimizer.zero_grad()
    assert len(run.train()) == 8


# Under torch.compile.


@pytest.mark.parametrize("part", ["step", "model", "loop"])
def test_under_torch_compile(part, graphs):
    def loop(run):
        loss = run.model(torch.ones(WIDTH))  # The last step's stand-ins are still there.
        run.optimizer.zero_grad()
        loss.backward()
        run.optimizer.step()

    twins = Twins(path="fused", make=lambda: Net(2))
    twins.each(loop)
    ours = twins.ours
    if part == "loop":
        compiled = torch.compile(loop, backend="eager")
        for _ in range(3):
            compiled(ours)
            loop(twins.plain)
        twins.compare()
    else:
        if part == "step":
            ours.step = torch.compile(ours.step, backend="eager", fullgraph=True)
        for run in twins.both:
            run.optimizer.zero_grad()
            if part == "model":
                run.forward = torch.compile(run.model, backend="aot_eager", fullgraph=True)
        assert len(twins.train(1)) == len(twins.train(2)) == 4
    assert graphs() == (2 if part == "loop" else 1)  # The step follows a graph break.


def test_an_eager_optimizer_cannot_switch_to_kernels_at_the_step(graphs):
    run = Run()
    run.backward()
    with refused("under torch.compile"):
        torch.compile(run.step, backend="eager")()


# What it costs.


@pytest.mark.parametrize("wrap", [Net().wrap, reentrant], ids=["plain", "reentrant"])
def test_only_a_bucket_of_gradients_is_alive_at_once(wrap):
    def peak_bytes(bucket_bytes):
        run, storages, totals = Run(None, path="fused", make=lambda: Net(12, wrap=wrap)), [], []

        def measure(param):
            storages.append((StorageWeakRef(param.grad.untyped_storage()), param.grad.nbytes))
            totals.append(sum(size for storage, size in storages if not storage.expired()))

        for param in run.model.parameters():
            param.register_post_accumulate_grad_hook(measure)
        if bucket_bytes:
            oc.step_in_backward(run.optimizer, bucket_bytes=bucket_bytes)
        if wrap is reentrant:
            run.train()
            totals.clear()
        run.train()
        run.train()
        return max(totals)

    assert peak_bytes(None) == 12 * LAYER_BYTES
    assert peak_bytes(2 * LAYER_BYTES) == 2 * LAYER_BYTES


@pytest.mark.parametrize("path", ["fused", pytest.param("triton", marks=pytest.mark.slow)])
def test_a_steady_step_has_a_launch_for_each_bucket_and_plans_nothing(path, request):
    card = request.getfixturevalue("card") if path == "triton" else None
    run = Run(3 * LAYER_BYTES, path=path, make=lambda: Net(8))
    run.train()
    launched = len(card.gpu.log) if card else 0
    with mock.patch.object(Plan, "place", side_effect=AssertionError), count_kernels() as launches:
        run.backward()
        run.finish()
    if card:  # Each bucket has a second launch, which advances its counters.
        assert launches.kernels == len(card.gpu.log) - launched == 2 * 3
    else:
        assert launches.kernels == 3


def test_the_handle_and_the_model_keep_no_optimizer_alive():
    run = Run(path="fused")
    run.train()
    run.backward()
    model, handle = run.model, run.handle
    state = weakref.ref(next(iter(run.optimizer.state.values()))["exp_avg"])
    gc.disable()
    try:
        del run
        assert state() is None
    finally:
        gc.enable()
    assert not freed(model) and not any(map(autograd.accumulation_hooks, model.parameters()))
    weight = weakref.ref(next(model.parameters()))
    del model
    gc.collect()
    assert weight() is None
    handle.remove()


def test_a_parameter_that_refers_to_its_optimizer_makes_no_leak():
    run = Run()
    run.train()
    params_of(run.optimizer)[0].owner, optimizer = run.optimizer, weakref.ref(run.optimizer)
    del run
    gc.collect()
    assert optimizer() is None


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_takes_plain_steps(copier):
    run = Run(path="compiled", make=lambda: Net(wrap=non_reentrant))
    run.backward()
    run.step()
    twin = Run(None)
    twin.model, twin.optimizer, handle = copier((run.model, run.optimizer, run.handle))
    twin.forward, twin.step, twin.batches = twin.model, twin.optimizer.step, run.batches
    handle.remove()
    run.optimizer.zero_grad()
    twin.backward()
    assert not freed(twin.model) and run.train()
    twin.step()
    torch.testing.assert_close(snapshot(twin.optimizer), snapshot(run.optimizer), rtol=0, atol=0)


# What is refused.


class Summing(oc.RuleOptimizer):
    rule = oc.Rule(
        lambda param, grad, state, h: param.sub_(grad / h.total),
        scalars=(),
        totals={"total": lambda param, grad, state, h: grad.abs().sum()},
    )


class Overriding(oc.SGD):
    def step(self):
        return super().step()


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda params: oc.AdamW(params, max_grad_norm=1.0), "`max_grad_norm`"),
        (lambda params: oc.AdamW(params, skip_nonfinite=True), "`skip_nonfinite`"),
        (oc.Lamb, "max_grad_norm=None"),
        (lambda params: Summing(params, {}), "sums 'total'"),
        (oc.LBFGS, "not just a rule"),
        (lambda params: oc.Muon(params[:1]), "not just a rule"),
        (Overriding, "not just a rule"),
        (lambda params: oc.SGD(params, differentiable=True), "differentiable"),
    ],
)
def test_an_optimizer_that_needs_all_gradients_is_refused(make, cause):
    params = list(Net().parameters())
    with refused(cause, ValueError):
        oc.step_in_backward(make(params))
    assert not any(map(autograd.accumulation_hooks, params))


def test_bad_arguments_are_refused():
    run = Run()
    params = params_of(run.optimizer)
    with pytest.raises(TypeError, match="neither compiled"):
        oc.step_in_backward(torch.optim.SGD(params))
    with pytest.raises(ValueError, match="already steps in backward"):
        oc.step_in_backward(run.optimizer)
    with refused("already updates one of these", ValueError):
        oc.step_in_backward(oc.SGD(params))
    with pytest.raises(ValueError, match="bucket_bytes"):
        oc.step_in_backward(oc.SGD(params), bucket_bytes=-1)
    with pytest.raises(ValueError, match="`exclude`"):
        oc.step_in_backward(oc.SGD(params[1:]), exclude=params[:1])


@pytest.mark.parametrize("change", [oc.set_options, oc.compile])
def test_a_norm_cannot_be_turned_on_later(change):
    twins = Twins()
    with refused("`max_grad_norm`", ValueError):
        change(twins.ours.optimizer, max_grad_norm=1.0)
    assert twins.train(1)


@pytest.mark.parametrize(
    "look",
    [
        lambda params: clip_grad_norm_(params, 1.0),
        lambda params: clip_grad_norm_(params, 1.0, foreach=False),
        lambda params: clip_grad_value_(params, 1.0),
        lambda params: params[0].grad.data.mul_(2),
        lambda params: params[0].grad.data_ptr(),
        lambda params: torch.cat([param.grad.flatten() for param in params]),
    ],
)
def test_a_freed_gradient_cannot_be_used(look):
    twins = Twins()
    twins.each(Run.backward)
    with refused("freed the gradient of param_groups"):
        look(params_of(twins.ours.optimizer))
    twins.each(Run.finish)
    twins.compare()


def _set_in_group(key, value):
    return lambda run: run.optimizer.param_groups[0].update({key: value})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (_set_in_group("lr", 0.5), r'\["lr"\] has changed'),
        (_set_in_group("betas", (0.5, 0.5)), r'\["betas"\] has changed'),
        (_set_in_group("maximize", True), r'\["maximize"\] has changed'),
        (lambda run: run.optimizer.param_groups[0]["lr"].mul_(2), r'\["lr"\] has changed'),
        (lambda run: run.optimizer.register_step_pre_hook(lambda *_: _set_in_group("eps", 1.0)(run)), "eps"),
        (lambda run: oc.set_options(run.optimizer, ema_decay=0.5), "an option"),
        (lambda run: run.optimizer.load_state_dict(run.optimizer.state_dict()), "state has changed"),
        (lambda run: run.optimizer.param_groups[0]["params"].reverse(), "list of parameters"),
        (lambda run: params_of(run.optimizer)[-1].detach().mul_(2), r'\["params"\]\[7\] has changed'),
        (lambda run: run.optimizer.zero_grad(), "cleared or replaced"),
    ],
)
def test_a_change_between_backward_and_step_is_refused(change, cause):
    run = Run(3 * LAYER_BYTES, arguments={"lr": torch.tensor(0.1)})
    run.backward()
    change(run)
    with changes_nothing(run.optimizer), refused(cause):
        run.step()


def test_a_refused_step_can_be_taken_once_the_change_is_undone():
    twins = Twins(3 * LAYER_BYTES)
    twins.each(Run.backward)
    _set_in_group("eps", 1.0)(twins.ours)
    with refused("eps"):
        twins.ours.step()
    _set_in_group("eps", 1e-8)(twins.ours)
    twins.each(Run.finish)
    twins.compare()


@pytest.mark.parametrize("bucket_bytes", [0, 2**20])
def test_a_second_backward_pass_is_refused(bucket_bytes):
    run = Run(bucket_bytes)
    loss = run.loss()
    loss.backward(retain_graph=True)
    with changes_nothing(run.optimizer), refused("second backward pass"):
        (run.loss() if bucket_bytes == 0 else loss).backward()
    run.optimizer.zero_grad()
    run.train()


@pytest.mark.parametrize(
    ("then", "cause"),
    [
        (Run.backward, r"Call zero_grad\(\) first"),
        (lambda run: run.step(), r"Call zero_grad\(\) first"),
        (lambda run: run.optimizer.zero_grad(set_to_none=False), "set_to_none=False"),
        (lambda run: run.model.zero_grad(set_to_none=False), "set_to_none=False"),
    ],
)
def test_gradients_cannot_be_kept_past_a_step(then, cause):
    run = Run()
    run.backward()
    run.step()
    with changes_nothing(run.optimizer), refused(cause):
        then(run)


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
def test_closures_and_create_graph_are_refused_before_any_update():
    run = Run(0)
    with changes_nothing(run.optimizer):
        with refused("closure"):
            run.step(run.backward)
        with refused("create_graph"):
            run.loss().backward(create_graph=True)


@pytest.mark.parametrize("path", ["for-loop", "fused"])
def test_a_scaler_is_refused_before_any_update(path):
    run, scaler = Run(0, path=path), torch.amp.GradScaler("cpu")
    with changes_nothing(run.optimizer), refused("GradScaler"):
        scaler.scale(run.loss()).backward()
        scaler.step(run.optimizer)


def test_capture_in_a_cuda_graph_is_refused():
    run = Run(0)
    with mock.patch.object(core, "is_capturing", lambda: True), refused("CUDA graph"):
        run.backward()


def test_a_scaler_that_serves_something_else_delays_only_the_first_step():
    twins, scaler = Twins(), torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    assert not twins.train(1) and twins.train(1)
    scaler.scale(twins.ours.loss()).backward()
    with refused("GradScaler"):
        scaler.step(twins.ours.optimizer)


@pytest.fixture
def one_rank():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_ddp_is_refused_whenever_it_wraps_the_model(one_rank):
    before, late = Run(0), Run(0)
    late.train()
    for run in (before, late):
        run.forward = nn.parallel.DistributedDataParallel(run.model, init_sync=False)
    with changes_nothing(before.optimizer), refused("DistributedDataParallel", ValueError):
        before.backward()
    before.handle.remove()
    with refused("DistributedDataParallel", ValueError):
        oc.step_in_backward(before.optimizer)
    with refused("DistributedDataParallel"):
        late.backward()


def test_sharded_optimizers_are_refused(one_rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.tensor import DTensor

    with refused("ZeroRedundancyOptimizer", ValueError):
        oc.step_in_backward(ZeroRedundancyOptimizer(Net().parameters(), oc.AdamW))
    shard = nn.Parameter(DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (1,))))
    with refused("FSDP", ValueError):
        oc.step_in_backward(oc.AdamW([shard]))
    with refused("`process_group`", ValueError):
        oc.step_in_backward(oc.AdamW(Net().parameters(), process_group=dist.group.WORLD))
