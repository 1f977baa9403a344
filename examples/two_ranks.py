"""One model under DDP, ZeRO or FSDP2, with a global clip and an average inside the compiled step.

torchrun --standalone --nproc-per-node=2 examples/two_ranks.py fsdp2
"""

import os
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import optim_compile as oc

Setup = tuple[nn.Module, torch.optim.Optimizer]


def make_model() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(9, 33), nn.Tanh(), nn.Linear(33, 15), nn.Tanh(), nn.Linear(15, 1))


def ddp(cls: Callable[..., torch.optim.Optimizer], **arguments: object) -> Setup:
    model = DistributedDataParallel(make_model(), gradient_as_bucket_view=True)
    return model, cls(model.parameters(), **arguments)


def zero(cls: Callable[..., torch.optim.Optimizer], **arguments: object) -> Setup:
    model = DistributedDataParallel(make_model())
    return model, ZeroRedundancyOptimizer(model.parameters(), cls, **arguments)


def fsdp2(cls: Callable[..., torch.optim.Optimizer], **arguments: object) -> Setup:
    model = make_model()
    for module in (model[0], model):
        fully_shard(module)
    return model, cls(model.parameters(), **arguments)


STACKS = {"ddp": ddp, "zero": zero, "fsdp2": fsdp2}


def loss_of(model: nn.Module, step: int, rank: int) -> torch.Tensor:
    inputs = torch.randn(32, 9, generator=torch.Generator().manual_seed(1000 * rank + step))
    return (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()


def main(stack: str) -> None:
    model, optimizer = STACKS[stack](torch.optim.AdamW, lr=0.01)
    oc.compile(optimizer, strict=True, max_grad_norm=1.0, ema_decay=0.9)
    for step in range(100):
        optimizer.zero_grad()
        loss_of(model, step, dist.get_rank()).backward()
        optimizer.step()
    with torch.no_grad(), oc.ema_weights(optimizer, model):
        print(
            f"rank {dist.get_rank()}: held-out loss of the average {loss_of(model, 999, 0):.4f}", flush=True
        )


def leave() -> None:
    """Gloo's threads can abort a rank while Python shuts down."""
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main(sys.argv[1])
    leave()
