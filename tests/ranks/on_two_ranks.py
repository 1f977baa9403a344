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
from support import Recipe, make_params, set_grads
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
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


if __name__ == "__main__":
    FOLDER = Path(sys.argv[1])
    CASES.run_forked(FOLDER, ranks=2)
