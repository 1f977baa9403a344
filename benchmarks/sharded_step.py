"""Time of AdamW on 400 small DTensor shards, beside torch's paths. Each rank has one thread.

torchrun --standalone --nproc-per-node=2 benchmarks/sharded_step.py
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import optim_compile as oc
from optim_compile.tools.measuring.recipes import by_hand, keywords_of
from optim_compile.tools.measuring.timing import medians

SHAPES = [(64, 64), (64,)] * 200


def main() -> None:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    params = [torch.nn.Parameter(distribute_tensor(torch.randn(shape), mesh, [Shard(0)])) for shape in SHAPES]
    for param in params:
        param.grad = distribute_tensor(torch.randn(param.shape), mesh, [Shard(0)])
    stock = {path: torch.optim.AdamW(params, **{path: True}) for path in ("foreach", "fused")}
    for title, options in (("AdamW", []), ("with clipping", ["clip"])):
        steps = {f"torch {path}": by_hand(own, options, foreach=True) for path, own in stock.items()}
        ours = oc.compile(torch.optim.AdamW(params), strict=True, **keywords_of(options)).step
        # A block is one step, since all ranks must take the same number of them.
        times = medians(steps | {"ours": ours}, torch.device("cpu"), rounds=40, block_seconds=0)
        if dist.get_rank() == 0:
            cells = ", ".join(f"{label} {seconds * 1e3:.3g} ms" for label, seconds in times.items())
            print(f"{title}: {cells} ({min(map(times.__getitem__, steps)) / times['ours']:.1f}x)", flush=True)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.barrier()
    os._exit(0)  # gloo's threads can abort a rank while Python shuts down
