"""Fits a Lightning module to a noisy curve, stops halfway, resumes, and evaluates the averaged weights."""

import tempfile
from pathlib import Path

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import optim_compile as oc

BATCH, ACCUMULATION = 32, 2


def curve(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    inputs = 2 * torch.randn(count, 1)
    return inputs, inputs.sin() + 0.1 * torch.randn(count, 1)


class Regression(lightning.LightningModule):
    def __init__(self, compiled: bool) -> None:
        super().__init__()
        self.compiled = compiled
        self.net = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.02)
        if self.compiled:
            oc.compile(optimizer, strict=True, max_grad_norm=1.0, ema_decay=0.9)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)]


def train(
    folder: str, compiled: bool = True, epochs: int = 20, batches: int = 32, resume: bool = False
) -> Regression:
    """Trains up to `epochs` in all, and leaves a checkpoint in `folder`."""
    torch.manual_seed(0)
    module, checkpoint = Regression(compiled), Path(folder, "last.ckpt")
    trainer = lightning.Trainer(
        devices=1,
        max_epochs=epochs,
        accumulate_grad_batches=ACCUMULATION,
        gradient_clip_val=None if compiled else 1.0,  # the kernel clips instead
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loader = DataLoader(TensorDataset(*curve(batches * BATCH)), BATCH)
    trainer.fit(module, loader, ckpt_path=checkpoint if resume else None)
    trainer.save_checkpoint(checkpoint)
    return module


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train(folder, epochs=10)
        module = train(folder, resume=True)
    held_out = curve(1000)
    print(f"held-out loss: {module.training_step(held_out):.4f}")
    with oc.ema_weights(module.optimizers(), module):
        print(f"with the averaged weights: {module.training_step(held_out):.4f}")
