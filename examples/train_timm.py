"""Trains timm's ResNet-18 in channels_last to memorise one batch of random images."""

import timm
import torch
from timm.optim import create_optimizer_v2
from timm.scheduler import CosineLRScheduler

import optim_compile as oc


def train(
    compiled: bool = True, steps: int = 20, batch: int = 16, size: int = 64
) -> tuple[torch.nn.Module, list[float]]:
    """Returns the model, and the loss at each step."""
    torch.manual_seed(0)
    model = timm.create_model("resnet18", num_classes=10).to(memory_format=torch.channels_last)
    optimizer = create_optimizer_v2(model, "nesterov", lr=0.01, weight_decay=1e-4)
    if compiled:
        oc.compile(optimizer, strict=True)  # the only difference
    scheduler = CosineLRScheduler(optimizer, t_initial=steps)
    images = torch.randn(batch, 3, size, size).to(memory_format=torch.channels_last)
    labels = torch.randint(10, (batch,))

    losses = []
    for step in range(steps):
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step(step + 1)
        losses.append(loss.item())
    return model, losses


if __name__ == "__main__":
    for name, compiled in (("torch eager  ", False), ("optim_compile", True)):
        print(name, *(f"{loss:.4f}" for loss in train(compiled)[1][::3]))
