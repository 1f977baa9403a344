"""Text to fine-tune on with no data set to download: Python's own help topics."""

from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer

MODEL = "distilbert/distilgpt2"


def samples(count: int, length: int) -> list[dict[str, torch.Tensor]]:
    text = " ".join(" ".join(topics.values()).split())
    tokens = AutoTokenizer.from_pretrained(MODEL)(text, truncation=True, max_length=count * length).input_ids
    return [{"input_ids": row, "labels": row} for row in torch.tensor(tokens).view(count, length)]
