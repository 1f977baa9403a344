"""Run by test_ranks_agree.py. One rank differs from the others, and all must match one eager process."""

import copy
import math
import pickle
import sys
import warnings
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import two_ranks as example
from rank_cases import Cases, close, equal
from support import count_kernels, make_params, set_grads
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.nn import Parameter
from torch.nn.utils import clip_grad_norm_

import optim_compile as oc
from optim_compile.adapters import core
from optim_compile.adapters.distributed import local, whole
from optim_compile.ranks import agreement, transport
from optim_compile.step.eager import slot_updates
from optim_compile.step.spec import KernelSpec
from optim_compile.tools.harness.launches import count_launches

RANKS, ODD = 4, 1  # the odd rank is the one that differs
SHAPES = [(8, 4), (5, 6), (4, 4), (6, 3), (3, 5), (4, 2)]
CASES = Cases()
case = CASES.register


def is_odd():
    return dist.get_rank() == ODD


def scaled_by_totals(param, grad, state, h):
    param.sub_(grad * (h.lr * h.peaks / h.squares**0.5))


class WithTotals(oc.RuleOptimizer):
    """Its first total is not the sum of what the shards would give."""

    rule = oc.Rule(
        scaled_by_totals,
        scalars=("lr",),
        totals={
            "peaks": lambda param, grad, state, h: grad.abs().amax(),
            "squares": lambda param, grad, state, h: oc.squared_norm(grad),
        },
    )

    def __init__(self, params, lr, **options):
        super().__init__(params, {"lr": lr}, **options)


class Normalised(torch.optim.Optimizer):
    """It has no rule, and its own norms communicate."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                param.sub_(param.grad * (group["lr"] / (param.grad.norm() + 1)))


# Each with its counterpart in one process, which is clipped from outside.
OPTIMIZERS = {
    "SGD": (oc.SGD, torch.optim.SGD),
    "AdamW": (oc.AdamW, torch.optim.AdamW),
    "Lamb": (oc.Lamb, partial(oc.Lamb, max_grad_norm=None)),
    "Adafactor": (oc.Adafactor, torch.optim.Adafactor),
    "totals": (WithTotals, WithTotals),
    "Muon": (oc.Muon, torch.optim.Muon),
    "traced": (Normalised, Normalised),
}


@cache
def meshes():
    return init_device_mesh("cpu", (RANKS,)), init_device_mesh(
        "cpu", (2, 2), mesh_dim_names=("outer", "inner")
    )


def places_of(stack):
    """For each parameter its mesh and placements, "plain", or None if this rank lacks it. Then the group."""
    (line, square), rank = meshes(), dist.get_rank()
    outer, inner, rows, columns = square["outer"], square["inner"], Shard(0), Shard(1)
    if stack == "fsdp2":
        return [(line, [rows])] * 3 + [(line, [columns]), (line, [rows]), (line, [rows])], None
    if stack == "meshes":
        in_square = [(square, how) for how in ([rows, columns], [Replicate(), rows], [Replicate()] * 2)]
        return [*in_square, (line, [rows]), (inner, [columns]), "plain"], None
    if stack == "replicas":
        return [(line, [Replicate()])] * 6, None
    if stack == "crossed meshes":
        return [(outer, [rows]), (inner, [rows])] * 3, None
    if stack == "pipeline":
        return ["plain" if index % RANKS == rank else None for index in range(6)], dist.group.WORLD
    if stack == "pipeline of fsdp2":
        stages = [[(inner, [rows]), "plain", None, None, None, None], [None, None, *[(inner, [rows])] * 4]]
        return stages[rank // 2], outer.get_group()
    if stack == "pipeline of fsdp2 in the world":
        return [(inner, [rows]) if index % 2 == rank // 2 else None for index in range(6)], dist.group.WORLD
    if stack == "plain experts":  # ranks hold different numbers of them, ahead of the shards
        experts = ["plain" if owner == rank else None for owner in (0, 0, 1, 3)]
        return [*experts, (line, [rows]), (line, [Replicate()])], dist.group.WORLD
    if stack == "sharded experts":
        experts = [(inner, [rows]) if owner == rank // 2 else None for owner in (0, 1)]
        return [*experts, *[(line, [rows])] * 4], outer.get_group()
    assert stack == "zero"
    return ["plain"] * 6, None


STACKS = ["fsdp2", "meshes", "crossed meshes", "zero", "pipeline", "pipeline of fsdp2"]
STACKS += ["pipeline of fsdp2 in the world", "plain experts", "sharded experts"]


def placed(tensor, place):
    if place == "plain":
        return tensor.clone()
    return distribute_tensor(tensor.clone(), *place, src_data_rank=None)


@contextmanager
def no_compiler(applies):
    def refuse(*args):
        return "no C++ compiler was found"

    with (
        patch("optim_compile.step.obstacles.load_kernels", refuse) if applies else nullcontext(),
        patch("optim_compile.step.plan.load_kernels", refuse) if applies else nullcontext(),
        patch("optim_compile.runtime.lists.load_kernel", refuse) if applies else nullcontext(),
    ):
        yield


class Run:
    """An optimizer on the ranks, and its counterpart on whole tensors."""

    def __init__(self, name, stack, path="kernel", strict=False, limit=0.5, **options):
        self.name, self.limit, self.steps = name, limit, 0
        self.whole, (cls, counterpart) = make_params(SHAPES), OPTIMIZERS[name]
        self.expected = counterpart(self.whole, lr=0.05)
        places, group = places_of(stack)
        self.places = {index: place for index, place in enumerate(places) if place}
        self.params = {i: Parameter(placed(self.whole[i].detach(), at)) for i, at in self.places.items()}
        make = partial(ZeroRedundancyOptimizer, optimizer_class=cls) if stack == "zero" else cls
        self.optimizer = make(list(self.params.values()), lr=0.05)
        self.inner = getattr(self.optimizer, "optim", self.optimizer)
        options |= {"max_grad_norm": limit, "process_group": group}
        if path == "kernel":
            oc.compile(self.optimizer, strict=strict, **options)
        else:
            oc.set_options(self.optimizer, **options)
            self.optimizer.param_groups[0]["foreach"] = path == "foreach"

    def set_gradients(self, lacking=()):
        """The odd rank gets no gradient for the `lacking`. In one process, what it holds of them is zero."""
        self.steps += 1
        set_grads(self.whole, self.steps)
        for index, param in self.params.items():
            param.grad = placed(self.whole[index].grad, self.places[index])
        for index in lacking:
            mask = torch.zeros(SHAPES[index])
            if (param := self.params.get(index)) is not None:
                ones = torch.ones_like(param)
                local(ones).mul_(not is_odd())
                mask, param.grad = whole(ones), None if is_odd() else param.grad
            dist.all_reduce(mask, dist.ReduceOp.MAX)
            self.whole[index].grad.mul_(mask)

    def step(self):
        """Returns the numbers of kernels and collectives."""
        norm = self.limit and clip_grad_norm_(self.whole, self.limit)
        self.expected.step()
        had_gradient = [param.grad is not None for param in self.params.values()]
        with count_kernels() as launches, patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce:
            self.optimizer.step()
        assert had_gradient == [param.grad is not None for param in self.params.values()]
        for index, param in self.params.items():
            expected = placed(self.whole[index].detach(), self.places[index])
            close(local(param.detach()), local(expected), atol=3e-3 if self.name == "Muon" else 1e-5)
        if self.limit:
            close(self.inner.grad_norm, norm)
            assert_same_on_all_ranks(self.inner.grad_norm.item())
        return launches.kernels, reduce.call_count

    def tensors(self):
        state = [value for own in self.inner.state.values() for value in own.values()]
        return [local(tensor.detach()).clone() for tensor in (*self.params.values(), *state)]

    def assert_all_refuse(self, kind, match):
        before = self.tensors()
        with pytest.raises(kind, match=match) as caught:
            self.optimizer.step()
        equal(self.tensors(), before)
        assert_same_on_all_ranks((caught.type, str(caught.value)))


def assert_same_on_all_ranks(value):
    values = [None] * RANKS
    dist.all_gather_object(values, value)
    assert values == [value] * RANKS, values


@contextmanager
def fallbacks_allowed():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", oc.FallbackWarning)
        yield


@case(*STACKS)
def every_layout_gives_the_norm_of_one_process(stack):
    for name in ("AdamW", "Lamb", "totals"):
        run = Run(name, stack, strict=True)
        for _ in range(2):
            run.set_gradients()
            assert run.step()[0]


@case("meshes", "plain experts", "sharded experts", "zero")
def so_do_the_eager_and_unfused_paths(stack):
    for name, path in (("totals", "foreach"), ("Muon", "for-loop")):
        run = Run(name, stack, path)
        run.set_gradients()
        assert not run.step()[0]


@case("fsdp2", "meshes", "zero", "pipeline", "pipeline of fsdp2")
def a_steady_clip_takes_one_collective_for_each_kind_of_split(stack):
    for limit, collectives in ((None, 0), (0.5, 2 if stack == "pipeline of fsdp2" else 1)):
        run = Run("AdamW", stack, limit=limit)
        for _ in range(2):
            run.set_gradients()
            counts = run.step()
        assert counts[0] and counts[1] == collectives


@case("meshes", "zero", "pipeline of fsdp2")
def one_rank_has_no_compiler(stack):
    for name, limit in (("AdamW", 0.5), ("Lamb", 0.5), ("Lamb", None), ("totals", None)):
        with no_compiler(is_odd()), fallbacks_allowed():
            run = Run(name, stack, limit=limit)
            for _ in range(2 if limit else 1):
                run.set_gradients()
                kernels, _ = run.step()
        if is_odd() or name == "AdamW":
            assert bool(kernels) != is_odd()


@case("AdamW", "Lamb", "totals")
def each_rank_takes_another_path(name):
    with fallbacks_allowed():
        run = Run(name, "meshes", ["kernel", "for-loop", "foreach", "kernel"][dist.get_rank()])
        for _ in range(3 if name == "AdamW" else 1):
            run.set_gradients()
            run.step()


@case("AdamW", "Lamb")
def one_rank_falls_back_for_one_step(name):
    run = Run(name, "fsdp2")
    for step in range(3):
        run.set_gradients()
        if step == 1 and is_odd():
            grad = run.params[2].grad
            with_gaps = local(grad).repeat_interleave(2, -1)[:, ::2]
            run.params[2].grad = DTensor.from_local(with_gaps, *run.places[2], shape=(4, 4), stride=(4, 1))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", oc.FallbackWarning)
            assert run.step()[0]
        if step < 2:
            assert bool(caught) == (step == 1 and (is_odd() or name == "Lamb"))
    assert not run.inner._stepper.eager_parameters


@case(
    *("SGD kernel", "SGD foreach", "Lamb kernel", "Lamb foreach", "totals kernel", "totals for-loop"),
    *("Adafactor kernel", "Muon kernel", "traced kernel"),
)
def one_rank_lacks_gradients(variant):
    name, path = variant.split()
    run = Run(name, "fsdp2", path, limit=None if name == "Adafactor" else 0.5)
    for lacking in (range(len(SHAPES)), (), [0, 3]):
        run.set_gradients(lacking)
        # Tracing DTensors takes seconds, and ends in the eager step.
        with fallbacks_allowed(), torch.compiler.set_stance("force_eager"):
            kernels, _ = run.step()
    assert bool(kernels) == (variant in ("SGD kernel", "Lamb kernel", "totals kernel"))


@case("pipeline", "pipeline of fsdp2 in the world")
def a_stage_lacks_all_gradients(stack):
    for name, path in (("SGD", "kernel"), ("totals", "kernel"), ("totals", "for-loop")):
        run = Run(name, stack, path)
        for _ in range(3):
            run.set_gradients([1, 5] if stack == "pipeline" else [0, 2, 4])
            run.step()


@case("replicated", "half replicated", "plain", "without shards")
def copies_that_would_drift_apart_are_refused(kind):
    index = {"replicated": 2, "half replicated": 1, "plain": 5, "without shards": 0}[kind]
    others = [("Lamb", "foreach"), ("Muon", "for-loop")] if kind == "replicated" else []
    for name, path in [("AdamW", "kernel"), *others]:
        run = Run(name, "replicas" if kind == "without shards" else "meshes", path)
        for _ in range(2):
            run.set_gradients()
            grad, run.params[index].grad = (
                run.params[index].grad,
                None if is_odd() else run.params[index].grad,
            )
            run.assert_all_refuse(ValueError, "cop(y|ies)")
            run.params[index].grad = grad
            run.step()


@case("AdamW", "Lamb", "Muon")
def a_gradient_is_a_pending_sum_on_all_ranks_or_is_refused(name):
    run = Run(name, "meshes")
    with fallbacks_allowed():
        run.set_gradients()
        grad = run.params[2].grad
        pending = DTensor.from_local(local(grad) / RANKS, grad.device_mesh, [Partial()] * 2)
        run.params[2].grad = pending if is_odd() else grad
        run.assert_all_refuse(ValueError, "placed unlike its gradient")
        run.params[2].grad = pending
        run.step()


@case("fsdp2", "zero", "pipeline of fsdp2")
def strict_fails_on_all_ranks(stack):
    names = [("AdamW", 0.5), ("AdamW", None), ("Lamb", 0.5)] + [("Muon", 0.5), ("traced", None)] * (
        stack == "zero"
    )
    for name, limit in names:
        run = Run(name, stack, strict=True, limit=limit)
        run.set_gradients()
        with no_compiler(is_odd()):
            run.assert_all_refuse(oc.FallbackError, f"rank {ODD} refused the step.*no C\\+\\+ compiler")


@case("AdamW", "Muon")
def strict_fails_on_all_ranks_at_a_later_step(name):
    run = Run(name, "pipeline", strict=True)
    run.set_gradients()
    assert run.step()[0]
    if is_odd():
        run.params[ODD].grad = run.params[ODD].grad.mT.contiguous().mT
    run.assert_all_refuse(oc.FallbackError, f"rank {ODD} refused the step.*dense layout")


@contextmanager
def spoiled(run, key, spoil):
    """On the odd rank, one tensor of the state is another for a while."""
    state = next(iter(run.inner.state.values()))
    good = state[key]
    state[key] = spoil(good) if is_odd() else good
    yield
    state[key] = good


@case("fsdp2", "zero", "pipeline of fsdp2")
def bad_state_on_one_rank_stops_them_all(stack):
    for name, path, key, limit in (
        ("AdamW", "kernel", "exp_avg", 0.5),
        ("AdamW", "foreach", "exp_avg", 0.5),
        ("Lamb", "kernel", "exp_avg", None if stack == "fsdp2" else 0.5),
        ("Adafactor", "for-loop", "row_var", 0.5),
        ("Muon", "for-loop", "momentum_buffer", 0.5),
    ):
        run = Run(name, stack, path, limit=limit)
        run.set_gradients()
        run.step()
        run.set_gradients()
        # Only running the update shows that torch refuses the second.
        for spoil in (lambda good: torch.zeros(3), lambda good: good.long()):
            with spoiled(run, key, spoil), fallbacks_allowed():
                run.assert_all_refuse(RuntimeError, f"rank {ODD} refused the step")
        run.step()


@case("zero")
def a_first_step_without_a_rule_fails_on_all_ranks(stack):
    run = Run("traced", stack)
    run.set_gradients()
    run.optimizer.param_groups[0]["lr"] = None if is_odd() else 0.05
    with pytest.raises(TypeError, match=f"rank {ODD} refused"), torch.compiler.set_stance("force_eager"):
        run.optimizer.step()


@case("fsdp2", "pipeline", "pipeline of fsdp2")
def one_rank_makes_all_skip(stack):
    for name, path in (("AdamW", "kernel"), ("AdamW", "foreach"), ("Muon", "for-loop")):
        run = Run(name, stack, path, skip_nonfinite=True)
        for skips, cause in enumerate(("nan", "scaler"), 1):
            run.set_gradients()
            before = run.tensors()
            if cause == "scaler":
                run.inner.found_inf = torch.tensor(float(is_odd()))
            elif is_odd():
                local(next(iter(run.params.values())).grad).fill_(math.nan)
            run.optimizer.step()
            equal(run.tensors(), before)
            assert run.inner.skipped_steps.item() == skips


@case("fsdp2", "pipeline", "zero")
def a_host_that_does_not_wait_raises_at_the_next_step(stack):
    """This is how it goes on a GPU."""
    with patch.object(agreement, "is_free_to_read", return_value=False):
        for name in ["totals", "Lamb"] if stack == "zero" else ["AdamW"]:
            run = Run(name, stack)
            for _ in range(2):
                run.set_gradients()
                assert run.step()[0]
            run.set_gradients()
            before = run.tensors()
            run.optimizer.param_groups[0]["lr"] = None if is_odd() else 0.05
            with pytest.warns(RuntimeWarning, match="all ranks skip") if is_odd() else nullcontext():
                run.optimizer.step()
            equal(run.tensors(), before)
            run.optimizer.param_groups[0]["lr"] = 0.05
            run.assert_all_refuse(TypeError, f"rank {ODD} refused the step: a hyperparameter must be")
            run.step()


@case("fsdp2", "zero", "pipeline")
def totals_of_cpu_tensors_travel_on_a_device_that_the_group_serves(stack):
    """The stand-in for a card is "cpu:0". The collectives accept only copies that were sent there."""
    copies, to = [], torch.Tensor.to

    def recording_to(tensor, *args, **kwargs):
        result = to(tensor, *args, **kwargs)
        if args == (torch.device("cpu", 0),):
            copies.append(result := result.clone())
        return result

    def only_copies(collective):
        def checked(tensor, *args, **kwargs):
            assert any(tensor is made for made in copies)
            return collective(tensor, *args, **kwargs)

        return checked

    card = SimpleNamespace(**vars(dist))
    card.all_reduce, card.broadcast = only_copies(dist.all_reduce), only_copies(dist.broadcast)
    for name, path in (("Lamb", "kernel"), ("totals", "kernel"), ("Muon", "for-loop")):
        run = Run(name, stack, path, ema_decay=0.0 if stack == "zero" else None)
        run.set_gradients()
        with (
            patch.object(transport, "dist", card),
            patch.object(transport, "device_for", return_value=torch.device("cpu", 0)),
            patch.object(torch.Tensor, "to", recording_to),
        ):
            copies.clear()
            assert run.step()[1] == 0 and copies  # none went past the stand-in
            if stack == "zero":
                averages = oc.ema_state_dict(run.optimizer, torch.nn.ParameterList(run.params.values()))
                close(list(averages.values()), [param.detach() for param in run.params.values()])


@case("Lamb", "totals")
def offloaded_shards_are_gathered_on_the_eager_path(name):
    run = Run(name, "fsdp2", "for-loop")
    run.set_gradients()
    with (
        patch("optim_compile.adapters.distributed.device_for", return_value=torch.device("cpu", 0)),
        patch.object(slot_updates, "update_gathered", wraps=slot_updates.update_gathered) as gathered,
    ):
        run.step()
    assert gathered.call_count == len(SHAPES)


@case("deepcopy", "pickle")
def a_copy_never_takes_a_local_norm(how):
    for name, path in (("AdamW", "kernel"), ("AdamW", "for-loop"), ("Muon", "for-loop")):
        run = Run(name, "pipeline", path)
        twin = (
            copy.deepcopy(run.optimizer) if how == "deepcopy" else pickle.loads(pickle.dumps(run.optimizer))
        )
        run.optimizer = run.inner = twin
        run.params = dict(zip(run.params, twin.param_groups[0]["params"]))
        run.set_gradients()
        if how == "pickle":
            run.assert_all_refuse(ValueError, "set_options")
            oc.set_options(twin, process_group=dist.group.WORLD)
        run.step()


@case("constructor")
def a_process_group_is_checked(_):
    params, first_half = make_params(), dist.new_group([0, 1])
    with pytest.raises(ValueError, match="includes this rank") if dist.get_rank() > 1 else nullcontext():
        oc.AdamW(params, process_group=first_half)
    with pytest.raises(ValueError, match="get_group"):
        oc.AdamW(params, process_group=meshes()[0])
    with pytest.raises(ValueError, match="cannot take `process_group`"):
        oc.LBFGS(params, process_group=dist.group.WORLD)
    optimizer = oc.SGD(params, max_grad_norm=1.0, process_group=dist.group.WORLD)
    params[1].grad = torch.ones_like(params[1])
    optimizer.step()
    close(optimizer.grad_norm.item(), (RANKS * params[1].numel()) ** 0.5)


@case("compile", "set_options", "ZeRO in a pipeline")
def the_inner_optimizer_of_zero_takes_the_global_norm(how):
    square, whole_params = meshes()[1], make_params(SHAPES)
    is_staged = how == "ZeRO in a pipeline"
    own = slice(dist.get_rank() // 2, None, 2) if is_staged else slice(None)
    params = make_params(SHAPES)
    outer = ZeroRedundancyOptimizer(
        params[own], torch.optim.AdamW, square.get_group("inner") if is_staged else None
    )
    options = {"max_grad_norm": 0.5, "process_group": square.get_group("outer") if is_staged else None}
    bystander = torch.optim.SGD(make_params(), lr=0.1)
    inner = oc.compile(outer.optim, strict=True, **({} if how == "set_options" else options))
    oc.set_options(inner, **options)
    bystander.step()
    expected = torch.optim.AdamW(whole_params)
    for seed in range(2):
        set_grads(params, seed), set_grads(whole_params, seed)
        norm = clip_grad_norm_(whole_params, 0.5)
        expected.step()
        with count_launches() as launches:
            outer.step()
        close([params[own], inner.grad_norm], [whole_params[own], norm])
        assert launches.kernels and not core.has_step_hooks(bystander)


@case("zero")
def an_inner_optimizer_keeps_the_skips_that_the_outer_one_loaded(_):
    params = make_params(SHAPES)
    first, second = (ZeroRedundancyOptimizer(params, torch.optim.AdamW) for _ in range(2))
    for outer in (first, second):
        oc.compile(outer.optim, skip_nonfinite=True)
    set_grads(params, 0)
    params[0].grad.fill_(math.inf)
    first.step()
    first.consolidate_state_dict()
    dist.broadcast_object_list(saved := [first.state_dict() if dist.get_rank() == 0 else None])
    second.load_state_dict(saved[0])
    second.step()
    assert second.optim.skipped_steps.item() == 2


@case("before", "before, flat", "after", "after a step")
def fsdp1_hides_its_shards(when):
    def wrapped(model):
        return FullyShardedDataParallel(
            model, use_orig_params="flat" not in when, device_id=torch.device("cpu")
        )

    def train(model, optimizer):
        optimizer.zero_grad()
        example.loss_of(model, 0, 0).backward()
        with count_launches() as launches:
            optimizer.step()
        return launches.kernels

    for make, is_refused in (
        (partial(oc.AdamW, fused=True), False),
        (partial(oc.AdamW, fused=True, max_grad_norm=1.0), True),
        (partial(oc.AdamW, skip_nonfinite=True), True),
        (oc.Lamb, True),
        (partial(oc.Lamb, max_grad_norm=None), True),
        (oc.Adafactor, True),
        (partial(WithTotals, lr=0.1), True),
        (lambda params: oc.compile(Normalised(params, 0.1), max_grad_norm=1.0), True),
    ):
        model = wrapped(example.make_model()) if "before" in when else example.make_model()
        with pytest.raises(ValueError, match="its `clip_grad_norm_`") if is_refused else nullcontext():
            optimizer = make(model.parameters())
            if when == "after a step" and is_refused:
                with torch.compiler.set_stance("force_eager"):
                    train(model, optimizer)
                model.zero_grad()
            assert train(model if "before" in when else wrapped(model), optimizer)


if __name__ == "__main__":
    # Each new optimizer would trace the rule of `WithTotals` again on each rank, and that rule never changes.
    KernelSpec.lower = cache(KernelSpec.lower)
    CASES.run_forked(Path(sys.argv[1]), RANKS)
