"""The axes of a benchmark, and the paths that are timed in each of its cells. It imports no torch."""

from typing import NamedTuple

LAYOUTS = ("contiguous", "channels_last", "misaligned")
NO_OPTION = "none"
STORAGE_OPTIONS = ("bf16-state", "int8-state", "master", "stochastic")
OPTIONS = ("clip", "skip", "ema", *STORAGE_OPTIONS)

FLOOR = "floor"
EAGER_PATHS = ("for-loop", "foreach")
KERNEL_PATHS = ("fused", "compile", "torch.compile")
OUR_PATHS = EAGER_PATHS + KERNEL_PATHS
TORCH_PATHS = ("torch-for-loop", "torch-foreach", "torch-fused", "torch-compiled")
# Other libraries' AdamW, by the package that has it. Those of bitsandbytes and torchao keep 8-bit state.
PEERS = {
    "heavyball": "heavyball:AdamW",
    "deepspeed": "deepspeed.ops.adam:DeepSpeedCPUAdam",
    "bitsandbytes": "bitsandbytes.optim:AdamW8bit",
    "torchao": "torchao.optim:AdamW8bit",
}
PATHS = (*OUR_PATHS, *TORCH_PATHS, *PEERS)
# Stock `torch.compile` and some peers compile for up to minutes a cell, so they are in no group.
PATH_GROUPS = {
    "default": OUR_PATHS + TORCH_PATHS[:3],
    "eager": EAGER_PATHS + TORCH_PATHS[:2],
    "kernel": KERNEL_PATHS + TORCH_PATHS[:3],
}


class Cell(NamedTuple):
    optimizer: str
    params: str
    dtype: str = "float32"
    threads: int = 1
    layout: str = "contiguous"
    option: str = NO_OPTION  # Several are joined by "+".

    @property
    def options(self) -> list[str]:
        return [] if self.option == NO_OPTION else self.option.split("+")

    @property
    def words(self) -> list[str]:
        """One for each axis; empty where there is nothing to say."""
        return [
            self.optimizer,
            self.params,
            self.dtype,
            "1 thread" if self.threads == 1 else f"{self.threads} threads",
            "" if self.layout == LAYOUTS[0] else self.layout,
            "" if self.option == NO_OPTION else self.option,
        ]

    @property
    def title(self) -> str:
        return ", ".join(filter(None, self.words))
