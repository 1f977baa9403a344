"""Reference trajectories of `torch.optim`, for people who port an optimizer to another language."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

Sample = list[list[float]]  # It holds each parameter, flattened.

_DECAY = {"weight_decay": 1e-2}
BASELINES: dict[str, tuple[str, dict[str, Any]]] = {
    "Adam": ("Adam", {"lr": 1e-2}),
    "Adam_with_weight_decay": ("Adam", {"lr": 1e-2, **_DECAY}),
    "Adam_with_weight_decay_and_amsgrad": ("Adam", {"lr": 1e-2, **_DECAY, "amsgrad": True}),
    "Adagrad": ("Adagrad", {"lr": 0.1}),
    "Adagrad_with_weight_decay": ("Adagrad", {"lr": 0.1, **_DECAY}),
    "Adagrad_with_weight_decay_and_lr_decay": ("Adagrad", {"lr": 0.1, **_DECAY, "lr_decay": 1e-3}),
    "RMSprop": ("RMSprop", {"lr": 1e-3}),
    "RMSprop_with_weight_decay": ("RMSprop", {"lr": 1e-3, **_DECAY}),
    "RMSprop_with_weight_decay_and_centered": ("RMSprop", {"lr": 1e-3, **_DECAY, "centered": True}),
    "RMSprop_with_weight_decay_and_centered_and_momentum": (
        "RMSprop",
        {"lr": 1e-4, **_DECAY, "centered": True, "momentum": 0.9},
    ),
    "SGD": ("SGD", {"lr": 0.1}),
    "SGD_with_weight_decay": ("SGD", {"lr": 0.1, **_DECAY}),
    "SGD_with_weight_decay_and_momentum": ("SGD", {"lr": 0.1, **_DECAY, "momentum": 0.9}),
    "SGD_with_weight_decay_and_nesterov_momentum": (
        "SGD",
        {"lr": 0.1, **_DECAY, "momentum": 0.9, "nesterov": True},
    ),
}
SHAPES = {"first.weight": (3, 2), "first.bias": (3,), "second.weight": (1, 3), "second.bias": (1,)}
INPUTS = [[0.1, 0.2], [0.3, 0.4], [0.5, 0.6]]
NETWORK = "loss = sum(sigmoid(second(sigmoid(first(inputs))))), where each layer is x @ weight.T + bias"


def _initial_parameters() -> list[Tensor]:
    random = torch.Generator().manual_seed(0)
    return [torch.rand(shape, generator=random, dtype=torch.float64) - 0.5 for shape in SHAPES.values()]


def _flattened(params: list[Tensor]) -> Sample:
    return [param.flatten().tolist() for param in params]


def trajectory(make: Callable[[list[Tensor]], Optimizer], iterations: int, sample_every: int) -> list[Sample]:
    """The parameters after the steps numbered 0, `sample_every`, and so on."""
    params = [param.requires_grad_() for param in _initial_parameters()]
    optimizer, inputs, samples = make(params), torch.tensor(INPUTS, dtype=torch.float64), []
    for iteration in range(iterations):
        optimizer.zero_grad()
        hidden = torch.nn.functional.linear(inputs, *params[:2]).sigmoid()
        torch.nn.functional.linear(hidden, *params[2:]).sigmoid().sum().backward()
        optimizer.step()
        if iteration % sample_every == 0:
            samples.append(_flattened(params))
    return samples


def record(names: list[str], iterations: int, sample_every: int) -> dict[str, Any]:
    def entry(optimizer: str, options: dict[str, Any]) -> dict[str, Any]:
        samples = trajectory(
            lambda p: getattr(torch.optim, optimizer)(p, **options), iterations, sample_every
        )
        return {"optimizer": optimizer, "options": options, "samples": samples}

    return {
        "torch": torch.__version__,
        "network": NETWORK,
        "shapes": SHAPES,
        "inputs": INPUTS,
        "initial_parameters": _flattened(_initial_parameters()),
        "iterations": iterations,
        "sample_every": sample_every,
        "trajectories": {name: entry(*BASELINES[name]) for name in names},
    }


def as_json(recording: dict[str, Any]) -> str:
    return json.dumps(recording, indent=1) + "\n"


def _tensors(sample: Sample, indent: str) -> list[str]:
    return [
        f"{indent}torch::tensor({{{', '.join(map(repr, values))}}}, torch::kFloat64)," for values in sample
    ]


def as_cpp(recording: dict[str, Any]) -> str:
    lines = [
        f"// Written by `optim-compile baseline` with torch {recording['torch']}.",
        f"// {NETWORK}",
        f"// Inputs: {INPUTS}. Parameters, flattened: {SHAPES}.",
        f"// Sampled after steps 0, {recording['sample_every']}, ... of {recording['iterations']}.",
        *("#pragma once", "", "#include <torch/types.h>", "", "#include <vector>", ""),
        *("namespace expected_parameters {", ""),
        *("inline std::vector<torch::Tensor> initial() {", "  return {"),
        *_tensors(recording["initial_parameters"], "    "),
        *("  };", "}", ""),
    ]
    for name, entry in recording["trajectories"].items():
        lines += [f"// {entry['optimizer']}: {json.dumps(entry['options'])}"]
        lines += [f"inline std::vector<std::vector<torch::Tensor>> {name}() {{", "  return {"]
        for sample in entry["samples"]:
            lines += ["    {", *_tensors(sample, "      "), "    },"]
        lines += ["  };", "}", ""]
    return "\n".join([*lines, "}  // namespace expected_parameters", ""])
