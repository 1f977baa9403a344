"""Whether narrow state trains like float32, on Python's manual.

A small transformer learns its bytes from scratch, or distilgpt2 is fine-tuned on its tokens.
"""

import argparse
from collections.abc import Callable, Iterable
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import nn

import optim_compile as oc

WIDTH, CONTEXT, PRETRAINED = 96, 64, "distilbert/distilgpt2"
INT8, MASTER = {"state_dtype": torch.int8}, {"master_weights": True}
RUNS = {
    "float32": (torch.float32, {}),
    "float32, other batches": (torch.float32, {}),
    "bfloat16 state": (torch.float32, {"state_dtype": torch.bfloat16}),
    "8-bit state": (torch.float32, INT8),
    "master weights and 8-bit state": (torch.bfloat16, INT8 | MASTER),
    "bfloat16 weights, stochastic": (torch.bfloat16, {"stochastic_rounding": True}),
    "bfloat16 weights, nearest": (torch.bfloat16, {}),
}


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT)
        hidden = self.layers(self.bytes(text[:, :-1]) + self.places.weight, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).mT, text[:, 1:])


class Pretrained(nn.Module):
    def __init__(self) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained(PRETRAINED).eval()  # So there is no dropout.

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(
            self.model(text[:, :-1]).logits.flatten(0, 1), text[:, 1:].flatten()
        )


def tokens_of(text: str) -> list[int]:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(PRETRAINED)(text, verbose=False).input_ids


class Task(NamedTuple):
    model: Callable[[], nn.Module]
    encode: Callable[[str], Iterable[int]]
    lr: float
    steps: int
    batch: int
    held_out: int


TASKS = {
    "small": Task(Model, str.encode, lr=1e-3, steps=2000, batch=16, held_out=512),
    "distilgpt2": Task(Pretrained, tokens_of, lr=1e-4, steps=100, batch=2, held_out=32),
}


def loss_of(model: nn.Module, text: torch.Tensor) -> torch.Tensor:
    """Activations are float32 in every run. Only storage is on trial, and few CPUs multiply bfloat16."""
    weights = {name: param.float() for name, param in model.named_parameters()}
    return torch.func.functional_call(model, weights, text)


def held_out_losses(task: Task, label: str) -> list[float]:
    dtype, options = RUNS[label]
    text = torch.tensor(list(task.encode("".join(topics.values())))).unfold(0, CONTEXT + 1, CONTEXT)
    torch.manual_seed(0)
    text, model = text[torch.randperm(len(text))], task.model().to(dtype)
    held_out, training = text[: task.held_out], text[task.held_out :]
    optimizer = oc.AdamW(model.parameters(), lr=task.lr, fused=True, max_grad_norm=1.0, **options)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, task.steps)
    torch.manual_seed(1 if "other batches" in label else 0)
    losses = []
    for step in range(1, task.steps + 1):
        optimizer.zero_grad()
        loss_of(model, training[torch.randint(len(training), (task.batch,))]).backward()
        optimizer.step()
        schedule.step()
        if step % (task.steps // 4) == 0:
            with torch.no_grad():
                losses.append(loss_of(model, held_out).item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", nargs="?", choices=TASKS, default="small")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=list(RUNS))
    args = parser.parse_args()
    task = TASKS[args.task]
    print(f"| Held-out loss at step | {' | '.join(str(task.steps // 4 * part) for part in range(1, 5))} |")
    for label in args.runs:
        print(
            f"| {label} | {' | '.join(f'{loss:.3f}' for loss in held_out_losses(task, label))} |", flush=True
        )


if __name__ == "__main__":
    main()
