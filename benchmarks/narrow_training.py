"""Whether narrow state trains like float32: a small transformer learns the bytes of Python's manual."""

import argparse
from pydoc_data.topics import topics

import torch
from torch import nn

import optim_compile as oc

WIDTH, CONTEXT, BATCH = 96, 64, 16
RUNS = {
    "float32": (torch.float32, {}),
    "float32, other batches": (torch.float32, {}),
    "bfloat16 state": (torch.float32, {"state_dtype": torch.bfloat16}),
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
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, dtype=self.head.weight.dtype)
        hidden = self.layers(self.bytes(text[:, :-1]) + self.places.weight, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).float().mT, text[:, 1:])


def held_out_losses(label: str, steps: int) -> list[float]:
    dtype, options = RUNS[label]
    text = torch.tensor(list("".join(topics.values()).encode())).unfold(0, CONTEXT + 1, CONTEXT)
    torch.manual_seed(0)
    text, model = text[torch.randperm(len(text))], Model().to(dtype)
    held_out, training = text[:512], text[512:]
    optimizer = oc.AdamW(model.parameters(), lr=1e-3, fused=True, max_grad_norm=1.0, **options)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    torch.manual_seed(1 if "other batches" in label else 0)
    losses = []
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        model(training[torch.randint(len(training), (BATCH,))]).backward()
        optimizer.step()
        schedule.step()
        if step % (steps // 4) == 0:
            with torch.no_grad():
                losses.append(model(held_out).item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps
    print(f"| Held-out loss at step | {' | '.join(str(steps // 4 * part) for part in range(1, 5))} |")
    for label in RUNS:
        print(
            f"| {label} | {' | '.join(f'{loss:.3f}' for loss in held_out_losses(label, steps))} |", flush=True
        )


if __name__ == "__main__":
    main()
