"""Shapes of real models' parameters, read off the models on the meta device."""

from functools import cache

import torch
from torch import nn


def _shapes(model: nn.Module) -> list[tuple[int, ...]]:
    return [tuple(param.shape) for param in model.parameters()]


def _rl_policy() -> list[tuple[int, ...]]:
    """An actor and a critic, each a 17-64-64 MLP, and the actor's log standard deviation."""
    actor, critic = (nn.Sequential(nn.Linear(17, 64), nn.Linear(64, 64), nn.Linear(64, n)) for n in (6, 1))
    return [*_shapes(actor), *_shapes(critic), (6,)]


def _torchvision(name: str) -> list[tuple[int, ...]]:
    import torchvision

    return _shapes(torchvision.models.get_model(name))


def _gpt2() -> list[tuple[int, ...]]:
    from transformers import GPT2Config, GPT2Model

    return _shapes(GPT2Model(GPT2Config()))


def _lora() -> list[tuple[int, ...]]:
    """Rank 8 on the seven projections of each layer of an 8B Llama."""
    from transformers import LlamaConfig, LlamaModel

    layers = LlamaModel(LlamaConfig(intermediate_size=14336, num_key_value_heads=8)).layers
    linears = (module for module in layers.modules() if isinstance(module, nn.Linear))
    return [shape for linear in linears for shape in ((8, linear.in_features), (linear.out_features, 8))]


SETS = {
    "rl": _rl_policy,
    "mobilenet": lambda: _torchvision("mobilenet_v3_small"),
    "lora": _lora,
    "resnet50": lambda: _torchvision("resnet50"),
    "gpt2": _gpt2,
}


@cache
def shapes_of(name: str) -> list[tuple[int, ...]]:
    with torch.device("meta"):
        return SETS[name]()
