"""Run by test_distributed.py. Each case runs on both ranks, beside one whole eager run."""

import copy
import math
import sys
import warnings
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import two_ranks as example
from rank_cases import Cases, close, equal
from support import Recipe, count_kernels, make_params, set_grads, step_checked
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from torch.nn import Parameter
from torch.utils._python_dispatch import TorchDispatchMode

import optim_compile as oc
from optim_compile.adapters.distributed import whole
from optim_compile.tools.harness.launches import count_launches

OPTIONS = {"max_grad_norm": 0.5, "skip_nonfinite": True, "ema_decay": 0.8}
NARROW = OPTIONS | {"state_dtype": torch.bfloat16}
CASES = Cases()
case = CASES.register


def weights(model):
    return [whole(param.detach()).clone() for param in model.parameters()]


def train(model, optimizer, steps, ranks=None, kernels=True):
    """At step 2 one rank's loss is not a number. `ranks` stands in for all of them in one process."""
    for step in steps:
        optimizer.zero_grad()
        losses = [example.loss_of(model, step, rank) for rank in ranks or [dist.get_rank()]]
        is_poisoned = step == 2 and (ranks or dist.get_rank() == 1)
        (sum(losses) / len(losses) * (math.nan if is_poisoned else 1)).backward()
        with count_launches() as launches:
            optimizer.step()
        assert bool(launches.kernels) == kernels, launches


class WholeRun(Recipe):
    def __init__(self, steps):
        self.model = example.make_model()
        super().__init__(torch.optim.AdamW(self.model.parameters(), lr=0.01), **OPTIONS)
        self.zero_grad = self.optimizer.zero_grad
        train(self.model, self, steps, ranks=[0, 1], kernels=False)

    def loss_of_average(self):
        model = example.make_model()
        torch.nn.utils.vector_to_parameters(
            torch.cat([a.flatten() for a in self.averages.values()]), model.parameters()
        )
        return example.loss_of(model, 99, 0)


def compiled(stack, **options):
    model, optimizer = example.STACKS[stack](torch.optim.AdamW, lr=0.01)
    return model, oc.compile(optimizer, strict=True, **options)


@case(*example.STACKS)
def the_example_runs(stack):
    example.main(stack)


@case(*example.STACKS, "zero of our class", "zero of our eager class", "fsdp2 eager")
def trains_as_one_eager_process(stack):
    if stack in example.STACKS:
        model, optimizer = compiled(stack, **OPTIONS)
    else:
        model, optimizer = example.STACKS[stack.split()[0]](
            oc.AdamW, lr=0.01, fused="eager" not in stack, **OPTIONS
        )
    train(model, optimizer, range(5), kernels="eager" not in stack)
    expected, inner = WholeRun(range(5)), getattr(optimizer, "optim", optimizer)
    close([weights(model), inner.grad_norm], [weights(expected.model), expected.norm])
    assert inner.skipped_steps.item() == 1

    with torch.no_grad():
        before = example.loss_of(model, 99, 0)  # FSDP2 now holds gathered weights
        with oc.ema_weights(optimizer, model):
            close(example.loss_of(model, 99, 0), expected.loss_of_average())
        equal(example.loss_of(model, 99, 0), before)
    close(list(map(whole, oc.ema_state_dict(optimizer, model).values())), list(expected.averages.values()))


@case("ddp", "zero")
def replicas_round_alike(stack):
    model, optimizer = compiled(stack, **NARROW)
    torch.manual_seed(dist.get_rank())
    train(model, optimizer, range(5))
    both = [None, None]
    dist.all_gather_object(both, weights(model))
    equal(*both)


@case("zero")
def resumes_bit_for_bit(stack):
    (model, optimizer), (other, resumed) = (compiled(stack, **NARROW) for _ in range(2))
    train(model, optimizer, range(4))
    optimizer.consolidate_state_dict()
    saved = [(model.state_dict(), optimizer.state_dict()) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(saved)
    saved = copy.deepcopy(saved[0])
    other.load_state_dict(saved[0])
    resumed.load_state_dict(saved[1])
    for pair in ((model, optimizer), (other, resumed)):
        train(*pair, range(4, 6))
    equal(weights(other), weights(model))
    assert resumed.optim.skipped_steps.item() == 1


@case("fsdp2")
def saves_a_distributed_checkpoint(stack):
    (model, optimizer), (other, resumed) = (compiled(stack, **NARROW) for _ in range(2))
    train(model, optimizer, range(4))
    dcp.save(
        dict(zip(("model", "optimizer"), get_state_dict(model, optimizer))),
        checkpoint_id=FOLDER / "checkpoint",
    )
    states = [{key: whole(value) for key, value in optimizer.state[p].items()} for p in model.parameters()]
    torch.save({"weights": weights(model), "states": states}, FOLDER / f"whole{dist.get_rank()}.pt")

    loaded = dict(zip(("model", "optimizer"), get_state_dict(other, resumed)))
    dcp.load(loaded, checkpoint_id=FOLDER / "checkpoint")
    set_state_dict(other, resumed, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    for pair in ((model, optimizer), (other, resumed)):
        train(*pair, range(4, 6))
    equal(weights(other), weights(model))


SHAPES = [(5, 3), (1, 4), (4, 7), (6, 2), (3, 3)]
# Uneven, with an empty shard, by columns, replicated, and a plain tensor.
PLACEMENTS = [Shard(0), Shard(0), Shard(1), Replicate(), None]


@cache
def mesh():
    return init_device_mesh("cpu", (2,))


def placed(tensor, placement):
    return tensor.clone() if placement is None else distribute_tensor(tensor.clone(), mesh(), [placement])


class Mixed:
    def __init__(self, cls, backend=None, strict=True, **arguments):
        self.plain = make_params(SHAPES)
        self.params = [Parameter(placed(p.detach(), how)) for p, how in zip(self.plain, PLACEMENTS)]

        def groups(params):
            return [{"params": params[:2]}, {"params": params[2:], "weight_decay": 0.3}]

        self.eager = cls(groups(self.plain), **arguments)
        self.ours = oc.compile(cls(groups(self.params), **arguments), backend=backend, strict=strict)
        self.steps = 0

    def step(self, without=None, step=None, tolerance=1e-5):
        self.steps += 1
        set_grads(self.plain, self.steps)
        for index, (param, plain, how) in enumerate(zip(self.params, self.plain, PLACEMENTS)):
            plain.grad = None if index == without else plain.grad
            param.grad = None if index == without else placed(plain.grad, how)
        self.eager.step()
        with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            (step or self.ours.step)()
        close([whole(p.detach()) for p in self.params], [p.detach() for p in self.plain], atol=tolerance)
        return all_reduce.call_count


class NoDTensorOps(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert DTensor not in types, func
        return func(*args, **(kwargs or {}))


@case("cpp", "triton")
def shards_of_every_kind_need_one_collective_a_stage(backend):
    for cls, arguments, collectives in (
        (oc.AdamW, {}, 0),
        (oc.AdamW, OPTIONS, 1),
        (oc.Lamb, {"lr": 0.1}, 2),
        (oc.Lamb, {"lr": 0.1, "caution": True}, 3),
    ):
        mixed = Mixed(cls, backend, **arguments)
        mixed.step(without=2)
        mixed.step()
        versions = [param._version for param in mixed.params]
        assert mixed.step(step=partial(steady_step, mixed.ours)) == collectives
        assert all(param._version > version for param, version in zip(mixed.params, versions))
        mixed.step(without=0)


def steady_step(optimizer):
    with NoDTensorOps():
        optimizer.step()


@case("Adafactor", "Muon")
def whole_matrices_are_right_by_the_eager_path(name):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mixed = Mixed(getattr(oc, name), strict=False, lr=0.02, **OPTIONS)
        for _ in range(2):
            mixed.step(tolerance=2e-3 if name == "Muon" else 1e-5)
    assert any(found.category is oc.FallbackWarning for found in caught)
    close(mixed.ours.grad_norm, mixed.eager.grad_norm)


@case("for-loop", "foreach")
def the_eager_paths_take_every_kind_of_shard(path):
    for cls in (oc.AdamW, oc.Lamb, oc.Adafactor):
        mixed = Mixed(cls, lr=0.02, foreach=path == "foreach", **OPTIONS)
        for _ in range(4):
            mixed.step(step=partial(mixed.ours._step_untraced, (), {}, is_compiled=False))


@case("sum")
def a_gradient_that_is_still_partial_is_not_taken_for_a_shard(_):
    param = Parameter(placed(torch.zeros(4), Replicate()))
    optimizer = oc.compile(torch.optim.SGD([param], lr=1.0), max_grad_norm=100.0)
    for placement, expected in ((Replicate(), -1.0), (Partial(), -3.0)):
        param.grad = DTensor.from_local(torch.ones(4), mesh(), [placement])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            optimizer.step()
        equal(whole(param.detach()), torch.full((4,), expected))
    assert optimizer.grad_norm.item() == 4


@case("step", "larger")
def under_torch_compile(form):
    mixed = Mixed(oc.AdamW, **OPTIONS)

    def larger():
        mixed.ours.param_groups[0]["eps"] = 1e-8
        mixed.ours.step()
        return mixed.ours.grad_norm * 2

    step = torch.compile(mixed.ours.step, fullgraph=True) if form == "step" else torch.compile(larger)
    for _ in range(2):
        with count_launches() as launches:
            mixed.step(step=step)
    assert launches.kernels


@case("eager")
def narrow_state_on_the_eager_path(_):
    model, optimizer = example.fsdp2(oc.AdamW, lr=0.01, **NARROW)
    other, fused = example.fsdp2(oc.AdamW, lr=0.01, fused=True, **NARROW)
    train(model, optimizer, range(2), kernels=False)
    train(other, fused, range(2))
    close(weights(model), weights(other), atol=1e-4)


PACKED = {"state_dtype": torch.int8, "master_weights": True}
# Uneven, with an empty shard, by columns, replicated, plain, and too small for 8 bits.
LARGE_SHAPES = [(65, 67), (1, 4100), (67, 65), (64, 64), (64, 65), (5, 3)]


def large_model(is_sharded=True, dtype=torch.bfloat16):
    placements = [*PLACEMENTS, Shard(0)] if is_sharded else [None] * len(LARGE_SHAPES)
    values = (param.detach().bfloat16().to(dtype) for param in make_params(LARGE_SHAPES))
    return torch.nn.ParameterList([Parameter(placed(*pair)) for pair in zip(values, placements)])


def train_large(model, optimizer, seeds, kernels=False):
    """The gradients are the same for any dtype and sharding."""
    for seed in seeds:
        set_grads(plain := make_params(LARGE_SHAPES, torch.bfloat16), seed)
        for param, source in zip(model, plain):
            param.grad = placed(source.grad.to(param.dtype), getattr(param, "placements", [None])[0])
        with count_kernels() as launches:
            optimizer.step()
        assert bool(launches.kernels) == kernels
        optimizer.zero_grad()
    return optimizer


def masters(optimizer, model):
    return list(map(whole, oc.master_state_dict(optimizer, model).values()))


def whole_state(optimizer):
    return [{key: whole(x) for key, x in state.items()} for state in optimizer.state_dict()["state"].values()]


@case("AdamW fused", "AdamW foreach", "Lamb fused", "Lamb for-loop", "Adafactor for-loop")
def packed_shards_follow_one_float32_process(variant):
    name, path = variant.split()
    arguments = {"lr": 0.01, "max_grad_norm": 50.0}
    wide, start = (large_model(is_sharded=False, dtype=torch.float32) for _ in range(2))
    expected = train_large(wide, getattr(oc, name)(wide.parameters(), **arguments), range(3))
    arguments |= {"fused": True} if path == "fused" else {"foreach": path == "foreach"}
    for options in [PACKED] if path == "fused" else [PACKED, {"master_weights": True}]:
        model = large_model()
        optimizer = getattr(oc, name)(model.parameters(), **arguments, **options)
        train_large(model, optimizer, range(3), kernels=path == "fused")
        close(optimizer.grad_norm, expected.grad_norm)
        for ours, theirs, before in zip(masters(optimizer, model), wide, start):
            assert torch.dist(ours, theirs) < (0.1 if options is PACKED else 1e-4) * torch.dist(
                theirs, before
            )
        if options is PACKED and name != "Adafactor":
            assert [optimizer.state[p]["exp_avg"].dtype for p in model] == [torch.int8] * 5 + [torch.float32]


def packed_run(is_sharded=True, fused=True):
    model = large_model(is_sharded)
    return model, oc.AdamW(model.parameters(), lr=0.01, max_grad_norm=50.0, fused=fused, **PACKED)


def load_checkpoint(model, optimizer, folder, options=None, **keywords):
    loaded = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, options=options)))
    dcp.load(loaded, checkpoint_id=folder, **keywords)
    set_state_dict(
        model,
        optimizer,
        model_state_dict=loaded["model"],
        optim_state_dict=loaded["optimizer"],
        options=options,
    )


@case("nested", "flattened", "full")
def packed_shards_resume_bit_for_bit(form):
    fused = form == "nested"
    (model, optimizer), (other, resumed) = (packed_run(fused=fused) for _ in range(2))
    train_large(model, optimizer, range(2), fused)
    options = StateDictOptions(
        flatten_optimizer_state_dict=form == "flattened", full_state_dict=form == "full"
    )
    weights, state = get_state_dict(model, optimizer, options=options)
    if form == "full":
        weights, state = copy.deepcopy((weights, state))
        set_state_dict(other, resumed, model_state_dict=weights, optim_state_dict=state, options=options)
    else:
        dcp.save({"model": weights, "optimizer": state}, checkpoint_id=FOLDER / form)
        load_checkpoint(other, resumed, FOLDER / form, options)
        torch.save(
            [masters(optimizer, model), whole_state(optimizer)], FOLDER / f"{form}{dist.get_rank()}.pt"
        )
    for pair in ((model, optimizer), (other, resumed)):
        train_large(*pair, [2], fused)
    equal(
        [masters(resumed, other), whole_state(resumed)], [masters(optimizer, model), whole_state(optimizer)]
    )


@case("one process")
def packed_shards_load_from_another_number_of_ranks(_):
    (model, optimizer), (other, resumed) = packed_run(is_sharded=False, fused=False), packed_run()
    state = get_state_dict(model, train_large(model, optimizer, range(2)))
    folder = FOLDER / f"alone{dist.get_rank()}"
    dcp.save(dict(zip(("model", "optimizer"), state)), checkpoint_id=folder, no_dist=True)
    dist.barrier()
    load_checkpoint(other, resumed, FOLDER / "alone0")
    equal(masters(resumed, other), masters(optimizer, model))
    # The blocks are others now, so a value far below the largest of its block may move.
    torch.testing.assert_close(whole_state(resumed), whole_state(optimizer), rtol=0, atol=1e-5)
    train_large(other, resumed, [2], kernels=True)


@case("ddp", "fsdp2")
def a_packed_model_trains_alike_on_all_ranks(stack):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(65, 67), torch.nn.Linear(67, 1)).bfloat16()
    model = example.DistributedDataParallel(model) if stack == "ddp" else example.fully_shard(model)
    optimizer = oc.AdamW(model.parameters(), lr=0.01, max_grad_norm=50.0, fused=True, **PACKED)
    torch.manual_seed(dist.get_rank())
    inputs, losses = torch.randn(8, 65, dtype=torch.bfloat16), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append((model(inputs) - 10).square().mean())
        losses[-1].backward()
        step_checked(optimizer, "fused", optimizer.step)
    with torch.no_grad():
        model(inputs)  # FSDP2 now holds gathered weights.
    dist.all_gather_object(both := [None, None], masters(optimizer, model))
    equal(*both)
    assert losses[-1] < losses[0] and not both[0][0].equal(both[0][0].bfloat16().float())


def packed_zero(how, **options):
    model = large_model(is_sharded=False)
    groups = [{"params": list(model)[:3]}, {"params": list(model)[3:], "state_dtype": torch.float32}]
    if how == "ours":
        return model, ZeroRedundancyOptimizer(groups, oc.AdamW, lr=0.01, **options)
    return model, oc.compile(ZeroRedundancyOptimizer(groups, torch.optim.AdamW, lr=0.01), **options)


def zeros_checkpoint(optimizer):
    optimizer.consolidate_state_dict()
    dist.broadcast_object_list(saved := [optimizer.state_dict() if dist.get_rank() == 0 else None])
    return copy.deepcopy(saved[0])


def moment_dtypes(zero):
    return [
        {zero.optim.state[p]["exp_avg"].dtype for p in group["params"]} for group in zero.optim.param_groups
    ]


@case("ours", "compiled")
def zero_resumes_packed_state_and_gathers_master_weights(how):
    (model, optimizer), (other, resumed) = (packed_zero(how, **PACKED) for _ in range(2))
    train_large(model, optimizer, range(2), how == "compiled")
    other.load_state_dict(model.state_dict())
    resumed.load_state_dict(zeros_checkpoint(optimizer))
    assert moment_dtypes(resumed) == [{torch.int8}, {torch.float32}]
    for pair in ((model, optimizer), (other, resumed)):
        train_large(*pair, [2], how == "compiled")
    equal(masters(resumed.optim, other), masters(optimizer, model))
    wide = large_model(is_sharded=False, dtype=torch.float32)
    train_large(wide, torch.optim.AdamW(wide.parameters(), lr=0.01), range(3))
    close(masters(optimizer, model)[3:], [param.detach() for param in wide][3:])


@case("keywords")
def the_groups_of_zero_shadow_no_option(_):
    model, optimizer = packed_zero("ours", **PACKED)
    saved = zeros_checkpoint(train_large(model, optimizer, [0]))
    oc.set_options(optimizer, state_dtype=torch.bfloat16)
    assert moment_dtypes(train_large(model, optimizer, [1])) == [{torch.bfloat16}, {torch.float32}]
    saved["param_groups"][0]["state_dtype"] = torch.int8
    other, plain = packed_zero("ours")
    plain.load_state_dict(saved)
    assert moment_dtypes(train_large(other, plain, [1])) == [{torch.bfloat16}, {torch.float32}]
    assert not any("param_remainder" in state for state in plain.optim.state.values())


if __name__ == "__main__":
    FOLDER = Path(sys.argv[1])
    CASES.run_forked(FOLDER, ranks=2)
