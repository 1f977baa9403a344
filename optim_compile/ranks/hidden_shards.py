"""Refuses a norm where a stack hands the optimizer flat shards that look like whole tensors."""

import sys
from collections.abc import Sequence

from torch import Tensor

from optim_compile.adapters.distributed import has_fsdp1_shards


def _are_deepspeed_partitions(params: Sequence[Tensor]) -> bool:
    """DeepSpeed replaces a group's parameters with one flat tensor, which bears no mark of its own."""
    comm = sys.modules.get("deepspeed.comm")
    if comm is None or not params or not comm.is_initialized():
        return False
    return all(type(param) is Tensor and param.dim() == 1 for param in params)


def refuse_hidden_shards(name: str, params: Sequence[Tensor]) -> None:
    """For a step that takes a norm or another sum, over all parameters or over each."""
    if has_fsdp1_shards(params):
        stack, clipping = "FullyShardedDataParallel", "its `clip_grad_norm_`"
    elif _are_deepspeed_partitions(params):
        stack, clipping = "DeepSpeed", "`gradient_clipping` in its config"
    else:
        return
    raise ValueError(
        f"{stack} hides its shards, so any norm or total that {name} takes would be a shard's. "
        f"Use {clipping} in place of `max_grad_norm`. `skip_nonfinite`, and rules with norms of their own "
        "such as Lamb and Adafactor, need FSDP2 or ZeroRedundancyOptimizer"
    )
