"""Fine-tunes distilgpt2 in an Accelerate loop, stops halfway, and resumes from the checkpoint."""

import tempfile

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from help_text import MODEL, samples
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

import optim_compile as oc

ACCUMULATION = 2


def train(
    folder: str,
    compiled: bool = True,
    steps: int = 10,
    batch: int = 2,
    length: int = 64,
    stop_at: int | None = None,
    resume: bool = False,
) -> tuple[torch.nn.Module, list[float]]:
    """Returns the model, and the loss of the last batch of each step that this call took."""
    set_seed(0)
    accelerator = Accelerator(gradient_accumulation_steps=ACCUMULATION)
    model = AutoModelForCausalLM.from_pretrained(MODEL).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, weight_decay=0.1)
    if compiled:
        oc.compile(optimizer, strict=True, max_grad_norm=1.0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    # With its own generator, starting the loader again does not shift dropout's random numbers.
    loader = DataLoader(samples(steps * ACCUMULATION * batch, length), batch, generator=torch.Generator())
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, schedule)
    if resume:
        accelerator.load_state(folder)
        loader = accelerator.skip_first_batches(loader, schedule.last_epoch * ACCUMULATION)

    losses = []
    for inputs in loader:
        with accelerator.accumulate(model):
            loss = model(**inputs).loss
            accelerator.backward(loss)
            if accelerator.sync_gradients and not compiled:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            losses.append(loss.item())
            if schedule.last_epoch == stop_at:
                accelerator.save_state(folder)
                break
    return accelerator.unwrap_model(model), losses


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print("losses:", *(f"{loss:.3f}" for loss in train(folder, stop_at=5)[1]))
        print("resumed:", *(f"{loss:.3f}" for loss in train(folder, resume=True)[1]))
