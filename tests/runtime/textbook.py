"""Lamb and Lion with their default settings, in plain tensor ops, since torch has neither.

The GPU tests cannot count on timm being installed.
"""

import torch


class Lamb(torch.optim.Optimizer):
    """It leaves the clipping to its caller."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.steps = 0

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        self.steps += 1
        for param in group["params"]:
            state = self.state[param]
            mean = state["exp_avg"] = 0.9 * state.get("exp_avg", 0) + 0.1 * param.grad
            square = state["exp_avg_sq"] = 0.999 * state.get("exp_avg_sq", 0) + 0.001 * param.grad**2
            mean, square = mean / (1 - 0.9**self.steps), square / (1 - 0.999**self.steps)
            update = mean / (square.sqrt() + 1e-6) + 0.01 * param
            param -= group["lr"] * param.norm() / update.norm() * update


class Lion(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for param in group["params"]:
            mean = self.state[param].get("exp_avg", 0)
            param -= group["lr"] * (0.9 * mean + 0.1 * param.grad).sign()
            self.state[param]["exp_avg"] = 0.99 * mean + 0.01 * param.grad
