"""Run by test_ranks_agree.py under torchrun: ZeRO on two CPU ranks, beside one whole eager run."""

import sys
from functools import partial
from pathlib import Path

import deepspeed
import pytest
import torch
import torch.distributed as dist
import two_ranks as example
from rank_cases import Cases, close
from torch.nn.utils import clip_grad_norm_

import optim_compile as oc
from optim_compile.tools.harness.launches import count_launches

CASES = Cases()
case = CASES.register


def groups_of(model):
    """Two, since DeepSpeed steps one at a time."""
    return [{"params": model[0].parameters()}, {"params": model[1:].parameters(), "weight_decay": 0.3}]


def engine_of(model, optimizer, stage=2):
    config = {
        "train_micro_batch_size_per_gpu": 32,
        "zero_optimization": {"stage": stage},
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 0.5,
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def take_step(engine, step):
    engine.backward(example.loss_of(engine, step, dist.get_rank()))
    with count_launches() as launches:
        engine.step()
    return launches.kernels


@case("compiled", "our class")
def adamw_trains_as_one_eager_process(how):
    model, whole = example.make_model(), example.make_model()
    expected = torch.optim.AdamW(groups_of(whole), lr=0.01)
    if how == "compiled":
        optimizer = oc.compile(torch.optim.AdamW(groups_of(model), lr=0.01), strict=True)
    else:
        optimizer = oc.AdamW(groups_of(model), lr=0.01, fused=True)
    engine = engine_of(model, optimizer)
    for step in range(4):
        assert take_step(engine, step) == 2
        expected.zero_grad()
        (sum(example.loss_of(whole, step, rank) for rank in range(2)) / 2).backward()
        clip_grad_norm_(whole.parameters(), 0.5)
        expected.step()
        close(list(model.parameters()), list(whole.parameters()))


@case(1, 2, 3)
def the_norm_of_a_partition_is_refused(stage):
    for make in (
        lambda groups: oc.compile(torch.optim.AdamW(groups), max_grad_norm=1.0),
        partial(oc.AdamW, skip_nonfinite=True),
        oc.Lamb,
        partial(oc.Lamb, max_grad_norm=None, fused=True),
        oc.Adafactor,
    ):
        model = example.make_model()
        engine = engine_of(model, make(groups_of(model)), stage)
        with pytest.raises(ValueError, match="`gradient_clipping`"):
            take_step(engine, 0)


@case(2)
def compiling_after_initialize_is_no_way_around(stage):
    model = example.make_model()
    engine_of(model, optimizer := torch.optim.AdamW(groups_of(model)), stage)
    with pytest.raises(ValueError, match="`gradient_clipping`"):
        oc.compile(optimizer, max_grad_norm=1.0)


@case(0)
def without_partitions_the_norm_is_right(stage):
    model = example.make_model()
    engine = engine_of(model, optimizer := oc.AdamW(groups_of(model), fused=True, max_grad_norm=1.0), stage)
    assert take_step(engine, 0)
    close(optimizer.grad_norm.item(), 0.5)  # DeepSpeed has clipped first


if __name__ == "__main__":
    dist.init_process_group("gloo")
    CASES.run(Path(sys.argv[1]))
    example.leave()
