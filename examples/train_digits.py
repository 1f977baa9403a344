"""Trains a small network on the UCI handwritten digits (Alpaydin and Kaynak), eager beside compiled."""

import statistics
import time

import torch
from rich.console import Console
from rich.table import Table
from sklearn.datasets import load_digits
from torch import nn

import optim_compile as oc
from optim_compile.testing import count_launches

STEPS, BATCH, HELD_OUT = 600, 64, 300


def train(images: torch.Tensor, labels: torch.Tensor, compiled: bool) -> dict[str, str]:
    torch.manual_seed(0)
    hidden = [
        layer for width in (64, 128, 128) for layer in (nn.Linear(width, 128), nn.LayerNorm(128), nn.GELU())
    ]
    model = nn.Sequential(*hidden, nn.Linear(128, 10))
    optimizer = torch.optim.AdamW(model.parameters())
    if compiled:
        oc.compile(optimizer, strict=True)  # the only difference
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=STEPS)

    report, seconds = {}, []
    for step in range(STEPS):
        batch = torch.randint(HELD_OUT, len(images), (BATCH,))
        loss = nn.functional.cross_entropy(model(images[batch]), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        start = time.perf_counter()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
        scheduler.step()
        if step in (0, 50, 200, STEPS - 1):
            report[f"loss at step {step + 1}"] = f"{loss.item():.5f}"

    correct = model(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]
    with count_launches() as launches:
        optimizer.step()
    return report | {
        "held-out accuracy": f"{correct.float().mean():.1%}",
        "first step, with any compiling": f"{seconds[0] * 1e3:.1f} ms",
        "median step": f"{statistics.median(seconds) * 1e3:.3f} ms",
        "generated kernels a step": str(launches.kernels),
        "ATen ops a step": str(len(launches.aten)),
    }


def main() -> None:
    digits = load_digits()
    images, labels = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)
    eager, compiled = (train(images, labels, compiled) for compiled in (False, True))
    table = Table("AdamW under OneCycleLR", "torch eager", "optim_compile")
    for name in eager:
        table.add_row(name, eager[name], compiled[name])
    Console().print(table)


if __name__ == "__main__":
    main()
