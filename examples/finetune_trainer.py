"""Fine-tunes distilgpt2 with Hugging Face's Trainer, stops halfway, and resumes from the checkpoint."""

import tempfile

import torch
from help_text import MODEL, samples
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

import optim_compile as oc

ACCUMULATION, LR = 2, 5e-5


class SaveAndStop(TrainerCallback):
    def __init__(self, step: int | None) -> None:
        self.step = step

    def on_step_end(self, args, state, control, **kwargs) -> None:
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def train(
    folder: str,
    compiled: bool = True,
    steps: int = 10,
    batch: int = 2,
    length: int = 64,
    stop_at: int | None = None,
    resume: bool = False,
) -> tuple[torch.nn.Module, list[float]]:
    """Returns the model, and the loss at each step since the first."""
    arguments = TrainingArguments(
        folder,
        max_steps=steps,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=ACCUMULATION,
        learning_rate=LR,
        weight_decay=0.1,
        max_grad_norm=0 if compiled else 1.0,  # the kernel clips instead
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(MODEL),
        arguments,
        train_dataset=samples(steps * ACCUMULATION * batch, length),
        callbacks=[SaveAndStop(stop_at)],
    )
    if compiled:  # Trainer builds the optimizer, so that all of its arguments apply
        oc.compile(trainer.create_optimizer(), max_grad_norm=1.0)
    trainer.train(resume_from_checkpoint=resume)
    return trainer.model, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train(folder, stop_at=5)
        print("losses:", *(f"{loss:.3f}" for loss in train(folder, resume=True)[1]))
